# shellcheck shell=bash disable=SC2034,SC2154 # The tpu_*.sh files share tpu.sh's variables.
# Slices of the Cloud TPU API, which serves v2 to v6e. tpu_slice.sh describes these functions.

# call_cloud_tpu SECONDS ARGUMENT ...
call_cloud_tpu() {
  run_gcloud "$1" tpus tpu-vm "${@:2}" "--zone=$zone"
}

cloud_tpu_resolve_type() {
  [[ -z $runtime ]] || return 0
  case $type in
    v[234]-*) runtime=tpu-ubuntu2204-base ;;
    v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    v5e-*) exit_with_error "gcloud calls that type v5litepod-${type#*-}." ;;
    *) exit_with_error "No runtime is known for --type=$type. Set one with --runtime=VERSION." ;;
  esac
}

cloud_tpu_create() {
  call_cloud_tpu "$operation_timeout" create "$name" "--accelerator-type=$type" \
    "--version=$runtime" ${spot:+--spot} ${create_flags[@]+"${create_flags[@]}"}
}

cloud_tpu_delete() {
  call_cloud_tpu "$operation_timeout" delete "$name" "$@"
}

cloud_tpu_describe() {
  local node_state health spot_field
  local format='value(state,health,schedulingConfig.spot,networkEndpoints[].ipAddress)'
  if ! query_gcloud tpus tpu-vm describe "$name" "--zone=$zone" "--format=$format"; then
    if [[ $error_output == *NOT_FOUND* ]]; then
      state=MISSING state_description="$name is MISSING."
    else
      state=NO_RESPONSE state_description="The Cloud TPU API has not responded: $(summarize_error)"
    fi
    return 0
  fi
  IFS='|' read -r node_state health spot_field addresses <<<"$output"
  state_description="$name is $node_state${health:+, with health $health}."
  is_spot=''
  if [[ $spot_field == True || $node_state == PREEMPTED ]]; then is_spot=yes; fi
  case $node_state/$health in
    PREEMPTED/* | TERMINATED/* | UNKNOWN/*) state=FAILED ;; # UNKNOWN follows a failed repair.
    STOPPING/* | STOPPED/* | DELETING/*) state=STOPPED ;;
    REPAIRING/* | */UNHEALTHY_MAINTENANCE) state=REPAIRING ;;
    READY/TIMEOUT) state=UNRESPONSIVE ;;
    READY/*) state=READY ;;
    *) state=PENDING ;;
  esac
}

cloud_tpu_ssh() {
  call_cloud_tpu "$1" ssh "$name" "--worker=$2" "--ssh-flag=$ssh_keepalive" \
    ${internal_ip:+--internal-ip} "--command=$3"
}

cloud_tpu_scp() {
  call_cloud_tpu "$operation_timeout" scp "$@" "$name:" --worker=all "--scp-flag=$ssh_keepalive" \
    ${internal_ip:+--internal-ip}
}
