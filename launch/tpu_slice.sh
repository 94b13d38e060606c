# shellcheck shell=bash disable=SC2034,SC2154 # The tpu_*.sh files share tpu.sh's variables.
# Operations on a slice, whichever API serves it.
#
# $api is cloud_tpu or compute_engine. The file for each defines these functions:
#   API_resolve_type                 checks $type, and sets the default $runtime
#   API_create
#   API_delete [--quiet]
#   API_describe                     sets $state, $state_description, $addresses and $is_spot
#   API_ssh SECONDS WORKER COMMAND   WORKER is an index or "all"
#   API_scp FILE ...                 copies to every worker's home directory
#
# $addresses has the workers' internal addresses, in order, separated by semicolons. $state is:
#   READY
#   UNRESPONSIVE   running, but its health check gets no response
#   REPAIRING      under maintenance or repair, from which it may recover
#   FAILED         usable only after it is deleted and created again
#   PENDING        being created or started
#   STOPPED        stopped, or being deleted, by its owner
#   MISSING
#   NO_RESPONSE    the API has not responded, which says nothing about the slice

# Timeouts, in seconds.
query_timeout=300 stop_timeout=900 operation_timeout=3600
max_waits=720 # Consecutive polls that may pass without progress.
wait_count=0
# Without this, a connection to a worker that no longer exists can hang for hours.
ssh_keepalive=-oServerAliveInterval=30
temporary_directory=TEMPORARY_DIRECTORY

# Without --type, the API is unknown until locate_slice has found the slice.
select_api() {
  case $type in
    tpu7x-* | v7x-*) api=compute_engine ;;
    *) api=cloud_tpu ;;
  esac
}

# run_gcloud SECONDS ARGUMENT ...
run_gcloud() {
  run_command "$1" gcloud compute "${@:2}" ${project:+"--project=$project"}
}

# Runs a command, and sets $output and $error_output. A pipe would stay open after a timeout, for
# as long as gcloud's ssh processes lived, so this uses new files.
capture_output() {
  local status=0 path=$temporary_directory/captured
  if [[ $dry_run ]]; then
    output='' error_output=''
    "$@"
    return
  fi
  rm -f "$path.out" "$path.err"
  "$@" </dev/null >"$path.out" 2>"$path.err" || status=$?
  output=$(<"$path.out") error_output=$(<"$path.err")
  return "$status"
}

# Runs a read-only gcloud command, and sets $output. Fields are separated by |, because read would
# merge the tabs around an empty one.
query_gcloud() {
  capture_output run_gcloud "$query_timeout" "$@" --quiet && output=${output//$'\t'/|}
}

# Prints the end of $error_output as one line.
summarize_error() {
  tail -n 2 <<<"$error_output" | tr '\n' ' '
}

# retry_command ATTEMPTS COMMAND ...
retry_command() {
  local attempt
  for ((attempt = 1; attempt < $1; attempt++)); do
    if "${@:2}"; then return; fi
    print_message "Attempt $attempt of $1 failed. Retrying."
    sleep 10
  done
  "${@:2}"
}

count_wait() {
  ((++wait_count <= max_waits)) || exit_with_error "Giving up after $max_waits polls. $*"
  print_message "$* Waiting."
}

# Tries each API that may serve the slice. On success, $api is the one that does.
search_apis() {
  local apis='cloud_tpu compute_engine' all_responded=yes
  [[ -z $type ]] || apis=$api
  search_errors=''
  for api in $apis; do
    "${api}_describe"
    [[ $state == MISSING || $state == NO_RESPONSE ]] || return 0
    [[ $state == MISSING ]] || all_responded='' search_errors+=" $state_description"
  done
  [[ -z $all_responded ]] ||
    exit_with_error "There is no slice $name in $zone. Check the name, --zone and --project."
  return 1
}

locate_slice() {
  retry_command 3 search_apis ||
    exit_with_error "Cannot tell whether $name exists in $zone.$search_errors"
}

wait_until_ready() {
  while "${api}_describe" && [[ $state != READY && $state != UNRESPONSIVE ]]; do
    [[ $state == PENDING || $state == REPAIRING || $state == NO_RESPONSE ]] ||
      exit_with_error "$state_description"
    count_wait "$state_description"
    sleep "$poll"
  done
}

# Prints the shell command that runs an action of tpu_worker.sh, with a timeout on the worker too.
# format_action SECONDS ACTION [ARGUMENT ...]
format_action() {
  quote_arguments exec timeout "$1" bash tpu_worker.sh "${@:2}"
}

# run_action SECONDS WORKER ACTION [ARGUMENT ...]
run_action() {
  "${api}_ssh" "$1" "$2" "$(format_action "$1" "${@:3}")"
}

# Runs an action on all workers, and sets $replies to their replies, each followed by a space.
# Fails unless every worker has replied.
query_workers() {
  local separators=${addresses//[!;]/}
  local check='test -e tpu_worker.sh || exec echo t5jax-reply: uninstalled'
  capture_output "${api}_ssh" "$query_timeout" all \
    "$check; $(format_action "$query_timeout" "$@")" || return
  replies=$(sed -n 's/^t5jax-reply: //p' <<<"$output" | tr '\n' ' ')
  [[ $dry_run ]] || (($(wc -w <<<"$replies") == ${#separators} + 1))
}

# print_logs WORKER [follow]
print_logs() {
  if [[ ${2-} ]]; then
    # This ends with Ctrl-C or the connection, so it has no timeout.
    "${api}_ssh" 0 "$1" 'exec bash tpu_worker.sh logs follow'
  else
    run_action "$query_timeout" "$1" logs
  fi
}

# Writes t5jax.tar.gz and tpu_worker.sh to $temporary_directory.
archive_checkout() {
  local file file_list=$temporary_directory/files
  if [[ $dry_run ]]; then
    echo "# $temporary_directory gets tpu_worker.sh, and the checkout without what git ignores."
    return
  fi
  git -C "$root" ls-files -z --cached --others --exclude-standard --exclude='.*' >"$file_list" ||
    exit_with_error "$root has to be a git checkout, because git lists the files to copy."
  while IFS= read -r -d '' file; do
    # git also lists files that were removed since the last commit.
    if [[ -e $root/$file || -L $root/$file ]]; then printf './%s\0' "$file"; fi
  done <"$file_list" |
    COPYFILE_DISABLE=1 tar -czf "$temporary_directory/t5jax.tar.gz" -C "$root" --null -T -
  cp "$root/launch/tpu_worker.sh" "$temporary_directory"
}

install_archive() {
  "${api}_scp" "$temporary_directory/t5jax.tar.gz" "$temporary_directory/tpu_worker.sh" &&
    run_action "$operation_timeout" all setup
}
