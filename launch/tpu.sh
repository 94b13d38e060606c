#!/usr/bin/env bash
# Runs t5jax on a TPU VM or pod slice. This file parses the command line.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"
# shellcheck source=launch/tpu_slice.sh
source "$root/launch/tpu_slice.sh"
# shellcheck source=launch/tpu_cloud_tpu.sh
source "$root/launch/tpu_cloud_tpu.sh"
# shellcheck source=launch/tpu_compute_engine.sh
source "$root/launch/tpu_compute_engine.sh"
# shellcheck source=launch/tpu_watch.sh
source "$root/launch/tpu_watch.sh"

print_usage() {
  cat <<'END'
Usage: launch/tpu.sh COMMAND NAME --zone=ZONE [OPTION ...] [-- train|eval|bench FLAG ...]

Commands
  create   create the TPU VM or pod slice NAME
  setup    copy this checkout, except the files that git ignores, to every worker and install it
  run      start what follows -- on every worker, monitor it, and restart it after a failure;
           the job outlives this command, and the same command line reattaches to it
  logs     follow the job's output
  stop     make the job save and exit; the slice is still billed
  delete   delete the slice and its disks

For every command
  --zone=ZONE          required
  --project=PROJECT    default: gcloud's own
  --internal-ip        reach the workers by their internal addresses
  --dry-run            print the commands and run nothing; for a TPU7x, also pass --type
  --help
For create, and for run --recreate
  --type=TYPE          required; such as v4-32, v5litepod-16, v5p-64, v6e-8 or tpu7x-16
  --spot               spot capacity
  --runtime=VERSION    the runtime version, or a TPU7x's image family; default: the one for JAX
  --create-flag=FLAG   passed to gcloud's create; may be repeated
For run
  --recreate           when the slice is preempted or does not recover from maintenance:
                       delete it, create it again, set it up and resume
  --repair-polls=N     how many polls an unhealthy slice may take to recover; default 30
  --restarts=N         consecutive restarts before giving up; default 5
  --linger=SECONDS     how long workers may outlive the first one that exits; default 900
  --env=NAME=VALUE     an environment variable for t5jax; may be repeated
  --port=PORT          the coordinator's port on worker 0; default 8476
  --poll=SECONDS       the polling interval; default 60
For logs
  --worker=N           default: all
  --no-follow          print the last lines and return
END
}

command='' name='' zone='' project='' internal_ip='' type='' spot='' runtime='' recreate=''
repair_polls=30 restarts=5 linger=900 port=8476 poll=60 worker=all follow=follow
create_flags=() job=(env)

parse_arguments() {
  while (($#)); do
    case $1 in
      -h | --help) print_usage && exit ;;
      --dry-run) dry_run=yes ;;
      --zone=*) zone=${1#*=} ;;
      --project=*) project=${1#*=} ;;
      --internal-ip) internal_ip=yes ;;
      --type=*) type=${1#*=} ;;
      --spot) spot=yes ;;
      --runtime=*) runtime=${1#*=} ;;
      --create-flag=*) create_flags+=("${1#*=}") ;;
      --recreate) recreate=yes ;;
      --repair-polls=*) require_integer "$1" && repair_polls=${1#*=} ;;
      --restarts=*) require_integer "$1" && restarts=${1#*=} ;;
      --linger=*) require_integer "$1" && linger=${1#*=} ;;
      --env=[a-zA-Z_]*=*) job+=("${1#*=}") ;;
      --port=*) require_integer "$1" && port=${1#*=} ;;
      --poll=*) poll=${1#*=} ;;
      --worker=*) worker=${1#*=} ;;
      --no-follow) follow='' ;;
      --) shift && break ;;
      -*)
        exit_with_error "Unknown option $1. Write options as --name=value," \
          "and t5jax's flags after --."
        ;;
      *)
        [[ -z $name ]] || exit_with_error "Unexpected '$1'. t5jax's command goes after --."
        if [[ $command ]]; then name=$1; else command=$1; fi
        ;;
    esac
    shift
  done
  [[ $command =~ ^(create|setup|run|logs|stop|delete)$ ]] ||
    exit_with_error "Specify a command: create, setup, run, logs, stop or delete. See --help."
  [[ $name && $zone ]] || exit_with_error "Specify the slice's name and its --zone=ZONE."
  [[ $poll =~ ^[0-9]*\.?[0-9]+$ ]] || exit_with_error "--poll must be in seconds, not '$poll'."
  if [[ $command == run ]]; then
    require_t5jax_command "$@"
    [[ -z $recreate ]] || require_persistent_model_directory "$@"
    job+=(.venv/bin/python -m t5jax "$@")
  elif (($#)); then
    exit_with_error "Only run takes arguments after --."
  fi
  select_api
  if [[ $command == create || $recreate ]]; then
    [[ $type ]] || exit_with_error "Specify the slice type with --type=TYPE."
    "${api}_resolve_type"
  fi
}

# A relative path is on the workers' own disks. An absolute one may be on a shared file system.
require_persistent_model_directory() {
  local word directory=/ persistent_pattern="^[\"']?(gs:/)?/"
  for word in "$@"; do
    [[ $word != --gin.MODEL_DIR=* ]] || directory=${word#*=}
  done
  [[ $directory =~ $persistent_pattern ]] ||
    exit_with_error "--recreate would delete $directory with the slice." \
      "Set MODEL_DIR to a gs:// directory."
}

main() {
  parse_arguments "$@"
  if [[ -z $dry_run ]]; then
    command -v gcloud >/dev/null || exit_with_error "Install gcloud, the Google Cloud CLI."
    temporary_directory=$(mktemp -d)
    trap 'rm -rf "$temporary_directory"' EXIT
    [[ $command == create ]] || locate_slice
  fi
  case $command in
    create)
      "${api}_create"
      [[ $dry_run ]] || wait_until_ready
      ;;
    setup)
      archive_checkout
      install_archive
      ;;
    run) run_job ;;
    logs) print_logs "$worker" "$follow" ;;
    stop) retry_command 3 run_action "$stop_timeout" all stop ;;
    delete) "${api}_delete" ;;
  esac
  exit # Bash would continue reading this file, which may have changed during a long run.
}

main "$@"
