#!/usr/bin/env bash
# The batch script that slurm.sh submits:
#   slurm_job.sh PORT RESTARTS REQUEUES SAVE_SECONDS COMMAND ...
# Slurm runs a copy of it in its spool directory, so it sources no other file.
# No errexit: with it, bash 5.2 exits if a trap runs during a pipeline that fails, even inside `if`.
set -u

stop_requested='' terminated=''
# The time limit is SAVE_SECONDS away.
trap 'stop_requested=yes' USR1
# Slurm is ending the job, and signals the tasks too. If this script exited, Slurm would kill them.
trap 'stop_requested=yes terminated=yes' TERM

stable_seconds=3600   # An attempt that lasts this long resets the restart count.
straggler_seconds=900 # How long tasks may outlive the first one that exits.
launch_seconds=900    # How long srun may take to start all tasks.
command_seconds=60    # The timeout of scontrol and scancel.
max_command_attempts=20

print_message() {
  echo "slurm_job.sh: $*" >&2
}

# Sleeps for 2 ** $1 seconds, and at most 32.
back_off() {
  sleep $((2 ** ($1 < 5 ? $1 : 5)))
}

call_slurm() {
  timeout --kill-after=10 "$command_seconds" "$@"
}

retry_command() {
  local attempt
  for ((attempt = 1; attempt < max_command_attempts; attempt++)); do
    if "$@"; then return; fi
    print_message "Attempt $attempt of $max_command_attempts failed: $*"
    back_off "$attempt"
  done
  "$@"
}

# Sets $job_description. Fails if the controller does not respond.
describe_job() {
  job_description=$(call_slurm scontrol show job "$SLURM_JOB_ID") &&
    [[ $job_description == *JobState=* ]]
}

has_timed_out() {
  [[ $job_description =~ JobState=(TIMEOUT|COMPLETING)\ Reason=TimeLimit ]]
}

# slurm.sh checks a limit that it is given. This checks one that the partition or the site set.
check_time_limit() {
  [[ $job_description =~ TimeLimit=([0-9]+):([0-9]+):([0-9]+) ]] || return 0
  local limit_minutes=$((10#${BASH_REMATCH[1]} * 60 + 10#${BASH_REMATCH[2]}))
  ((limit_minutes * 60 < save_seconds + 120)) || return 0
  print_message "error: The time limit of $limit_minutes minutes leaves no time to work before" \
    "--save-seconds=$save_seconds. Submit the job with --time."
  exit 1
}

# shellcheck disable=SC2329 # Called through retry_command.
requeue_job() {
  describe_job || return
  if has_timed_out; then
    print_message "The save took longer than --save-seconds=$save_seconds. Requeueing."
    call_slurm scontrol requeue "$SLURM_JOB_ID"
  elif [[ $job_description == *JobState=RUNNING* ]]; then
    print_message "Requeueing."
    # Without Incomplete, this would also requeue a job that has just been cancelled.
    call_slurm scontrol requeue Incomplete "$SLURM_JOB_ID"
  else
    print_message "Slurm has ended the job."
  fi
}

# Runs on each node. srun's own status cannot distinguish a user error from a crash: it is 1 after
# an out-of-memory kill or a failed launch. So each task reports on its standard output, which needs
# no shared file system.
# shellcheck disable=SC2329 # Called by srun.
run_task() {
  "$@" "--process_index=$SLURM_PROCID" &
  local pid=$!
  trap 'kill -TERM "$pid" 2>/dev/null' TERM
  echo "slurm_job.sh: Task $SLURM_PROCID started."
  while kill -0 "$pid" 2>/dev/null; do wait "$pid"; done # A signal interrupts wait.
  wait "$pid"
  local status=$?
  echo "slurm_job.sh: Task $SLURM_PROCID exited with status $status."
  return "$status"
}

# Sets $srun_pid and $tee_pid. The tasks' standard output goes to the log and to $task_output.
start_tasks() {
  : >"$task_output"
  (trap '' TERM && exec tee -a "$task_output") <"$srun_pipe" &
  tee_pid=$!
  srun "--nodes=$node_count" "--ntasks=$node_count" --ntasks-per-node=1 --cpu-bind=none --label \
    --kill-on-bad-exit=0 "--wait=$straggler_seconds" \
    "$BASH" -c "$(declare -f run_task); run_task \"\$@\"" t5jax "${command[@]}" >"$srun_pipe" &
  srun_pid=$!
}

# Bash 5.2 fails to run a trap whose signal arrives while it parses a command substitution, so the
# polling loop avoids them until the job is ending.
have_all_tasks_started() {
  grep -c 'slurm_job.sh: Task [0-9]* started' "$task_output" | grep -qx "$node_count"
}

# Returns when srun has exited, or at the time limit, when little time remains for requeueing.
supervise_tasks() {
  local poll_count=0 started='' signal_sent=''
  while kill -0 "$srun_pid" 2>/dev/null || kill -0 "$tee_pid" 2>/dev/null; do
    if [[ $terminated ]]; then
      if describe_job && has_timed_out; then return; fi
    elif [[ -z $started ]]; then
      if have_all_tasks_started; then
        started=yes
      elif ((++poll_count % launch_seconds == 0)); then
        print_message "srun has not started all tasks within $poll_count seconds. Terminating it."
        kill -TERM "$srun_pid" 2>/dev/null
      fi
    elif [[ $stop_requested && -z $signal_sent ]]; then
      # This signals only tasks that exist, and not this script. A failure is retried.
      if call_slurm scancel --signal=TERM "$SLURM_JOB_ID"; then signal_sent=yes; fi
    fi
    sleep 1
  done
}

# Sets $status to the tasks' highest exit status, or to 137 if any was killed or did not report.
# Slurm may then have sent SIGTERM to the others, whose status 143 does not mean preemption.
read_attempt_status() {
  local line pattern='slurm_job.sh: Task [0-9]+ exited with status ([0-9]+)' report_count=0
  status=0
  while IFS= read -r line; do
    if [[ $line =~ $pattern ]] && ((BASH_REMATCH[1] != 137)); then
      report_count=$((report_count + 1))
      ((BASH_REMATCH[1] <= status)) || status=${BASH_REMATCH[1]}
    fi
  done <"$task_output"
  ((report_count == node_count)) || status=137
}

# Exits if the tasks finish or fail permanently. Returns if the job has to be requeued.
run_attempts() {
  local restart_count=0 start_time status failure
  until [[ $stop_requested ]]; do
    start_time=$SECONDS
    start_tasks
    supervise_tasks
    read_attempt_status
    ((status > 2)) || exit "$status" # Finished, or a user's error, which a restart would repeat.
    if [[ $stop_requested ]] || ((status == 143)); then return; fi
    failure="The tasks exited with status $status."
    ((status != 137)) || failure="A task was killed, as when out of memory, or did not start."
    ((SECONDS - start_time < stable_seconds)) || restart_count=0
    if ((++restart_count > restarts)); then
      print_message "$failure Giving up after $restarts consecutive restarts."
      exit "$status"
    fi
    print_message "$failure Restart $restart_count of $restarts."
    back_off "$restart_count"
    retry_command describe_job # Without the controller, srun would fail again.
  done
}

if [[ -z ${SLURM_JOB_ID-} ]] || (($# < 5)); then
  print_message "error: This script is for slurm.sh to submit. See launch/slurm.sh --help."
  exit 1
fi
port=$1 restarts=$2 requeues=$3 save_seconds=$4 node_count=$SLURM_JOB_NUM_NODES
shift 4
# Jobs that share a node must not share a port.
if [[ $port == auto ]]; then port=$((20000 + SLURM_JOB_ID % 10000)); fi
export PYTHONUNBUFFERED=1
# Some releases of srun do not inherit this from sbatch.
if [[ ${SLURM_CPUS_PER_TASK-} ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

temporary_directory=$(mktemp -d) || exit
trap 'rm -rf "$temporary_directory"' EXIT
task_output=$temporary_directory/output srun_pipe=$temporary_directory/pipe
mkfifo "$srun_pipe" || exit

if retry_command describe_job; then check_time_limit; fi
if hosts=$(retry_command call_slurm scontrol show hostnames "$SLURM_JOB_NODELIST"); then
  command=("$@" "--coordinator_address=${hosts%%$'\n'*}:$port" "--process_count=$node_count")
  run_attempts
fi
if ((${SLURM_RESTART_COUNT:-0} >= requeues)); then
  print_message "Giving up after $requeues requeues. Submit the job again to resume."
elif ! retry_command requeue_job; then
  print_message "error: The job could not be requeued. Submit it again to resume."
fi
# At the time limit the tasks are still saving. Slurm kills them after its KillWait.
until wait; do :; done
exit 143
