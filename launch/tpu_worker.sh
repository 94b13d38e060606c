#!/usr/bin/env bash
# The part of tpu.sh that runs on each worker, from the home directory.
# A command whose connection broke is repeated, so every action is idempotent.
set -euo pipefail

checkout=$HOME/t5jax
job=$HOME/t5jax-job
save_seconds=600
lock_seconds=900

exit_with_error() {
  echo "error: $*" >&2
  exit 1
}

send_reply() {
  echo "t5jax-reply: $1"
}

# The job holds $job/lock exclusively until it exits, so a reboot leaves nothing stale.
is_running() {
  ! flock --shared --nonblock "$job/lock" true
}

# Serializes the actions that change the job. The lock lasts until this script exits.
acquire_action_lock() {
  exec 8>"$job/action_lock"
  flock --wait "$lock_seconds" 8 ||
    exit_with_error "Another setup, run or stop has not finished within $lock_seconds seconds."
}

install_package() {
  # A new VM installs updates of its own, which hold dpkg's lock.
  sudo apt-get update && sudo apt-get install --yes -o DPkg::Lock::Timeout=600 "$1"
}

install_checkout() {
  if is_running; then exit_with_error "A job is running from this copy. Stop it first."; fi
  mkdir -p "$checkout"
  tar -xzf "$HOME/t5jax.tar.gz" --touch --warning=no-unknown-keyword -C "$checkout"
  command -v make >/dev/null || install_package make
  python3 -m pip --version &>/dev/null || install_package python3-pip
  # The images' own Python is too old for t5jax, but can download a newer one.
  python3 -m pip install --quiet --upgrade --target "$job/uv" 'uv>=0.14.1,<1'
  local version python
  version=$(<"$checkout/.python-version")
  PYTHONPATH=$job/uv python3 -m uv python install "$version"
  python=$(PYTHONPATH=$job/uv python3 -m uv python find --managed-python --system "$version")
  make -C "$checkout" install EXTRAS=tpu "PYTHON=$python"
}

# launch_job ADDRESSES PORT COMMAND ...
launch_job() {
  local addresses port=$2 local_addresses index=0
  IFS=';' read -r -a addresses <<<"$1"
  shift 2
  local_addresses=" $(hostname -I) "
  until [[ $local_addresses == *" ${addresses[index]} "* ]]; do
    if ((++index == ${#addresses[@]})); then
      echo "None of the slice's addresses (${addresses[*]}) is this worker's." >&2
      send_reply refused
      exit 0
    fi
  done
  exec 9>"$job/lock"
  flock --wait "$lock_seconds" 9 # No job is running, so only is_running can hold the lock.
  rm -f "$job/pid" "$job/status" "$job/stopped"
  hash_command "$@" >"$job/command"
  echo "$index" >"$job/index"
  # With its own session and output, the job does not depend on the ssh connection.
  setsid bash "$0" supervise "$@" "--coordinator_address=${addresses[0]}:$port" \
    "--process_count=${#addresses[@]}" "--process_index=$index" \
    </dev/null >>"$job/log" 2>&1 8>&- &
  until [[ -s $job/pid ]] || ! kill -0 $! 2>/dev/null; do sleep 0.01; done
}

# The command itself is not stored, since it may contain a token.
hash_command() {
  printf '%s\0' "$@" | sha256sum
}

# start_job ATTEMPT_ID ADDRESSES PORT COMMAND ...
start_job() {
  if [[ ! -x $checkout/.venv/bin/python ]]; then
    send_reply uninstalled
    return
  elif is_running; then
    if [[ $(hash_command "${@:4}") != "$(<"$job/command")" ]]; then
      send_reply busy
      return
    fi
  elif ! grep --quiet --no-messages --line-regexp --fixed-strings "$1" "$job/attempt_id"; then
    launch_job "${@:2}"
  fi
  echo "$1" >"$job/attempt_id"
  send_reply started
}

supervise_job() {
  local status=0
  echo "Started at $(date -u '+%F %T') UTC."
  cd "$checkout"
  PYTHONUNBUFFERED=1 "$@" &
  echo $! >"$job/pid"
  wait $! || status=$?
  echo "$status" >"$job/status"
  echo "Ended with status $status."
}

get_status() {
  if is_running; then
    echo running
  elif [[ -e $job/stopped ]]; then
    echo stopped
  elif [[ -s $job/status ]]; then
    cat "$job/status"
  else
    echo lost
  fi
}

end_job() {
  is_running || return 0
  local pid
  pid=$(<"$job/pid")
  kill -TERM "$pid" || true
  flock --shared --wait "$save_seconds" "$job/lock" true || kill -KILL "$pid"
}

print_log() {
  [[ -e $job/log ]] || exit_with_error "No job has been started here."
  local options=(--lines=30)
  # The parent is the ssh server's end of the connection.
  if [[ $1 == follow ]]; then options+=(--follow "--pid=$PPID"); fi
  tail "${options[@]}" "$job/log" | sed --unbuffered "s/^/$(<"$job/index"): /"
}

main() {
  mkdir -p "$job"
  if [[ ${1-} =~ ^(setup|start|restart|end|stop)$ ]]; then acquire_action_lock; fi
  case ${1-} in
    setup) install_checkout ;;
    start) start_job "${@:2}" ;;
    restart) if [[ -e $job/stopped ]]; then send_reply stopped; else start_job "${@:2}"; fi ;;
    supervise) supervise_job "${@:2}" ;;
    logs) print_log "${2-}" ;;
    end) end_job ;;
    status) send_reply "$(get_status)" ;;
    stop)
      touch "$job/stopped"
      end_job
      ;;
    *) exit_with_error "This script is for tpu.sh to call. See launch/tpu.sh --help." ;;
  esac
  exit # Bash would continue reading this file, which a later setup may have replaced.
}

main "$@"
