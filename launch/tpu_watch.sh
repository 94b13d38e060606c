# shellcheck shell=bash disable=SC2034,SC2154 # The tpu_*.sh files share tpu.sh's variables.
# The run command of tpu.sh: polls a slice and its workers, and restarts the job after a failure.

stable_seconds=3600 # An attempt that lasts this long resets the restart count.
restart_count=0 repair_poll_count=0
# The next step: create, setup, start or restart, each repeated until it succeeds, or watch.
next_step=''

# schedule_attempt start|restart. A worker starts the job once for each $attempt_id, so a request
# whose reply was lost can be repeated.
schedule_attempt() {
  next_step=$1 attempt_id=$(date +%s)-$RANDOM$RANDOM
  attempt_start_time=$SECONDS first_exit_time=''
}

request_attempt() {
  query_workers "$1" "$attempt_id" "$addresses" "$port" "${job[@]}"
}

fail_job() {
  print_logs all || true
  exit_with_error "$@"
}

count_restart() {
  ((SECONDS - attempt_start_time < stable_seconds)) || restart_count=0
  ((++restart_count <= restarts)) || fail_job "$1 Giving up after $restarts consecutive restarts."
  print_message "$1 Restart $restart_count of $restarts."
}

replace_slice() {
  [[ $recreate ]] ||
    exit_with_error "$* With --recreate and --type, run deletes it and creates it again."
  print_message "$* Deleting it and creating it again."
  if [[ $is_spot ]]; then spot=yes; fi
  # A deletion may take effect although gcloud reports a failure.
  next_step=create
  "${api}_delete" --quiet || count_wait "$name could not be deleted."
}

create_replacement() {
  if "${api}_create"; then
    next_step=setup
  else
    count_wait "$name could not be created."
  fi
}

set_up_replacement() {
  if install_archive; then
    restart_count=0 wait_count=0
    schedule_attempt start
  else
    attempt_start_time=$SECONDS
    count_restart "$name could not be set up."
  fi
}

# The workers cannot be reached, or cannot run the job yet.
wait_for_workers() {
  if [[ $state == READY ]]; then
    count_wait "Not every worker responds: $(summarize_error)"
  elif ((++repair_poll_count <= repair_polls)); then
    print_message "$state_description Waiting for it to recover."
  else
    repair_poll_count=0
    replace_slice "$state_description It has not recovered in --repair-polls=$repair_polls polls."
  fi
}

handle_uninstalled_worker() {
  [[ $recreate ]] ||
    exit_with_error "t5jax is not installed on every worker of $name. Has setup been run?" \
      "A repair can also replace a worker's disk."
  print_message "t5jax is not installed on every worker of $name. Setting it up."
  run_action "$stop_timeout" all end || true
  next_step=setup
}

start_attempt() {
  if ! request_attempt "$next_step"; then
    wait_for_workers
  elif [[ $replies == *busy* ]]; then
    exit_with_error "Another job is running on $name. Stop it first."
  elif [[ $replies == *refused* ]]; then
    exit_with_error "The job could not be started: $(summarize_error)"
  elif [[ $replies == *uninstalled* ]]; then
    handle_uninstalled_worker
  else
    [[ $next_step == restart ]] ||
      print_message "Monitoring the job; 'logs' shows its output. Ctrl-C stops only the monitoring."
    next_step=watch attempt_start_time=$SECONDS
  fi
}

handle_worker_failure() {
  # The slice may have been preempted since this poll began, and then the job is not at fault.
  "${api}_describe"
  if [[ $state == REPAIRING ]]; then
    wait_for_workers
  elif [[ $state != READY && $state != UNRESPONSIVE ]]; then
    count_wait "$state_description"
  elif [[ $replies == *uninstalled* ]]; then
    handle_uninstalled_worker
  elif [[ $replies =~ ^([012]\ )+$ ]]; then
    fail_job "The job failed with a permanent error. The end of its log is above."
  else
    count_restart "The workers exited with: ${replies% }."
    schedule_attempt restart
    start_attempt
  fi
}

# Each worker replies running, stopped, lost, uninstalled, or the job's exit status.
check_workers() {
  if ! query_workers status; then
    wait_for_workers
    return
  fi
  wait_count=0
  if [[ $replies =~ ^(0\ )+$ ]]; then
    print_logs all || true
    print_message "The job has finished. $name is billed until you delete it."
    exit 0
  elif [[ $replies =~ ^(running\ )+$ ]]; then
    repair_poll_count=0
  elif [[ $replies == *running* ]]; then
    first_exit_time=${first_exit_time:-$SECONDS}
    if ((SECONDS - first_exit_time >= linger)); then run_action "$stop_timeout" all end || true; fi
  elif [[ $replies == *stopped* ]]; then
    print_message "The job was stopped. Run the same command to resume it."
    exit 143
  else
    handle_worker_failure
  fi
}

run_next_step() {
  case $next_step/$state in
    create/MISSING) create_replacement ;;
    create/STOPPED | */PENDING | */NO_RESPONSE) count_wait "$state_description" ;;
    */MISSING | */STOPPED) exit_with_error "$state_description The job cannot continue." ;;
    */FAILED) replace_slice "$state_description" ;;
    watch/*) check_workers ;;
    */REPAIRING) wait_for_workers ;;
    create/* | setup/*) set_up_replacement ;;
    *) start_attempt ;;
  esac
}

print_dry_run() {
  "${api}_describe"
  addresses=WORKER_ADDRESSES attempt_id=ATTEMPT_ID
  request_attempt start
  echo "# Every $poll seconds, the slice is described again, and then:"
  query_workers status
  echo "# After a failure:"
  request_attempt restart
  if [[ $recreate ]]; then
    echo "# Only if the slice is preempted or does not recover; a spot slice is replaced by one:"
    "${api}_delete" --quiet
    "${api}_create"
    install_archive
    request_attempt start
  fi
}

# locate_slice has set $state.
run_job() {
  # Archived now, so that edits made while the job runs cannot reach it through a preemption.
  if [[ $recreate ]]; then archive_checkout; fi
  if [[ $dry_run ]]; then
    print_dry_run
    return
  fi
  schedule_attempt start
  while true; do
    if [[ $state == READY ]]; then repair_poll_count=0; fi
    run_next_step
    sleep "$poll"
    "${api}_describe"
  done
}
