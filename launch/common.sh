# shellcheck shell=bash
# Functions for tpu.sh and slurm.sh. These scripts run on bash 3.2, which macOS ships.

dry_run=

# "${timeout_command[@]}" SECONDS COMMAND ... runs COMMAND in the foreground, where it can prompt
# and receive Ctrl-C, and kills it after SECONDS. macOS has perl, but no timeout.
timeout_command=(timeout --foreground --kill-after=10)
if ! command -v timeout >/dev/null; then
  # shellcheck disable=SC2034 # Used by the scripts that source this file.
  timeout_command=(perl -e 'alarm shift; exec @ARGV; exit 127')
fi

print_message() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
}

exit_with_error() {
  print_message "error: $*"
  exit 1
}

# Prints a line that a shell parses into exactly these arguments.
quote_arguments() {
  local word line='' quote="'" escaped_quote="'\"'\"'"
  for word in "$@"; do
    case $word in
      *[\"\$\`\\!]*) word=$quote${word//$quote/$escaped_quote}$quote ;;
      '' | *[!a-zA-Z0-9_./:,=@+-]*) word=\"$word\" ;;
    esac
    line="$line $word"
  done
  printf '%s\n' "${line# }"
}

# run_command SECONDS COMMAND ... runs COMMAND with a timeout, where 0 means none.
# In a dry run it prints COMMAND.
run_command() {
  local status=0
  if [[ $dry_run ]]; then
    quote_arguments "${@:2}"
    return
  fi
  "${timeout_command[@]}" "$@" || status=$?
  # 124 is the status of timeout, and 142 that of SIGALRM.
  if ((status == 124 || status == 142)); then print_message "$2 timed out after $1 seconds."; fi
  return "$status"
}

# Takes a complete option, --name=value.
require_integer() {
  [[ ${1#*=} =~ ^(0|[1-9][0-9]{0,8})$ ]] ||
    exit_with_error "${1%%=*} must be a non-negative integer, not '${1#*=}'."
}

require_t5jax_command() {
  case ${1-} in
    train | eval | bench) ;;
    *) exit_with_error "End the command with -- and then train, eval or bench with its flags." ;;
  esac
}
