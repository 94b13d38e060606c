#!/usr/bin/env bash
# Submits t5jax to a Slurm cluster. The batch script is slurm_job.sh.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"

print_usage() {
  cat <<'END'
Usage: launch/slurm.sh [OPTION ...] [SBATCH OPTION ...] -- train|eval|bench FLAG ...

Submits a job with one t5jax process on each node, which uses all the job's GPUs there. The job
saves and is requeued before its time limit and on preemption, and is restarted after a failure.

  --python=PATH       an interpreter with t5jax, on every node; default: this checkout's .venv
  --save-seconds=N    how long before the time limit to save; default: 300, or a fifth of
                      --time if that is less
  --restarts=N        consecutive restarts after a failure before giving up; default 5
  --requeues=N        requeues before giving up; default 100
  --share-nodes       do not allocate whole nodes; then pass --cpus-per-task and --mem
  --port=PORT         the coordinator's port on the first node; default: derived from the job ID
  --dry-run           print the commands and run nothing
  --help

Any other option is forwarded to sbatch, such as --nodes=4 --gpus-per-node=8 --time=12:00:00.
Write each as one argument. The output goes to slurm-JOB.out, and 'scancel JOB' cancels the job.
END
}

python=$root/.venv/bin/python
save_seconds='' restarts=5 requeues=100 port=auto whole_nodes=yes sbatch_timeout=600
# sbatch reads these variables, but an option on its command line would override them.
memory_request=${SBATCH_MEM_PER_NODE-}${SBATCH_MEM_PER_CPU-}${SBATCH_MEM_PER_GPU-}
time_limit=${SBATCH_TIMELIMIT-} minimum_time_limit=''
sbatch_options=(--job-name=t5jax)

# Records the sbatch options that this script's own options depend on. sbatch accepts any
# unambiguous prefix of an option's name.
inspect_sbatch_option() {
  case $1 in
    -n* | --nt* | --tasks* | --si* | --no-r*)
      exit_with_error "Remove $1: this script sets the tasks, the signal and requeueing."
      ;;
    --mem=* | --mem-per-*) memory_request=$1 ;;
    -s | --overs*) whole_nodes='' ;; # sbatch rejects --oversubscribe with --exclusive.
    -t*) time_limit=${1#-t} ;;
    --time=*) time_limit=${1#*=} ;;
    --time-*=*) minimum_time_limit=${1#*=} ;;
    -W | --wait) sbatch_timeout=0 ;;
  esac
}

# Prints an sbatch time limit in seconds, rounded up to whole minutes as sbatch does. Prints 0 for
# no limit, and for an invalid value, which sbatch will report.
parse_time_limit() {
  local days=0 hours=0 minutes=0 seconds=0
  if [[ $1 =~ ^[0-9]+-[0-9]+(:[0-9]+){0,2}$ ]]; then
    IFS=:- read -r days hours minutes seconds <<<"$1"
  elif [[ $1 =~ ^[0-9]+:[0-9]+:[0-9]+$ ]]; then
    IFS=: read -r hours minutes seconds <<<"$1"
  elif [[ $1 =~ ^[0-9]+(:[0-9]+)?$ ]]; then
    IFS=: read -r minutes seconds <<<"$1"
  fi
  echo $((((10#$days * 24 + 10#$hours) * 60 + 10#0$minutes + (10#0$seconds + 59) / 60) * 60))
}

select_save_seconds() {
  local shortest_limit=${minimum_time_limit:-$time_limit} limit_seconds
  limit_seconds=$(parse_time_limit "$shortest_limit")
  if ((limit_seconds == 0 || limit_seconds > 1500)); then
    save_seconds=${save_seconds:-300}
  else
    save_seconds=${save_seconds:-$((limit_seconds / 5))}
  fi
  # Slurm may send the signal 60 seconds early. The job needs at least 60 more to do any work.
  ((limit_seconds == 0 || limit_seconds >= save_seconds + 120)) ||
    exit_with_error "A time limit of $shortest_limit leaves no time to work before" \
      "--save-seconds=$save_seconds. Use --time=$(((save_seconds + 179) / 60)) (minutes) or more."
}

while (($#)); do
  case $1 in
    -h | --help) print_usage && exit ;;
    --dry-run) dry_run=yes ;;
    --python=*) python=${1#*=} ;;
    --save-seconds=*) require_integer "$1" && save_seconds=${1#*=} ;;
    --restarts=*) require_integer "$1" && restarts=${1#*=} ;;
    --requeues=*) require_integer "$1" && requeues=${1#*=} ;;
    --share-nodes) whole_nodes='' ;;
    --port=*) require_integer "$1" && port=${1#*=} ;;
    --) shift && break ;;
    -*) inspect_sbatch_option "$1" && sbatch_options+=("$1") ;;
    *)
      exit_with_error "Unexpected '$1'. Write options as --name=value," \
        "and t5jax's command after --."
      ;;
  esac
  shift
done
require_t5jax_command "$@"
select_save_seconds
if [[ -z $dry_run ]]; then
  command -v sbatch >/dev/null ||
    exit_with_error "sbatch was not found. Use the cluster's login node."
  command -v "$python" >/dev/null ||
    exit_with_error "$python was not found. Run 'make install EXTRAS=cuda', or pass --python=PATH."
fi

# --mem=0 requests all of a node's memory. sbatch rejects it together with another memory option.
all_memory=$whole_nodes
if [[ $memory_request ]]; then all_memory=''; fi
# Inside another allocation these are set, and srun would find two memory options in the job.
unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU

t5jax_command=("$python" -m t5jax "$@")
# B: sends the signal to the batch script, which has to know why its tasks exit.
run_command "$sbatch_timeout" sbatch ${whole_nodes:+--exclusive} ${all_memory:+--mem=0} \
  --ntasks-per-node=1 --requeue --open-mode=append "--signal=B:USR1@$save_seconds" \
  "${sbatch_options[@]}" "$root/launch/slurm_job.sh" "$port" "$restarts" "$requeues" \
  "$save_seconds" "${t5jax_command[@]}"
if [[ $dry_run ]]; then
  echo "# slurm_job.sh then runs this on each node with srun:"
  quote_arguments "${t5jax_command[@]}" "--coordinator_address=FIRST_NODE:${port/auto/PORT}" \
    --process_count=NODES --process_index=INDEX
fi
