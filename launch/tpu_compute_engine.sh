# shellcheck shell=bash disable=SC2034,SC2154 # The tpu_*.sh files share tpu.sh's variables.
# TPU7x slices, which Compute Engine serves. tpu_slice.sh describes these functions.
# A slice is a managed instance group, made from an instance template and, if it has several
# hosts, a workload policy.

instances=() # The workers' names, in order.

# Templates are global, so the name includes the zone. The prefix avoids the user's own resources.
get_resource_name() {
  echo "t5jax-$name-$zone"
}

is_not_found_error() {
  [[ $error_output == *"/$(get_resource_name)' was not found"* ]]
}

compute_engine_resolve_type() {
  # The number in a type counts TensorCores: 2 on a chip, and 8 on a host.
  case ${type#*-} in
    8) topology=2x2x1 ;;
    16) topology=2x2x2 ;;
    32) topology=2x2x4 ;;
    64) topology=2x4x4 ;;
    128) topology=4x4x4 ;;
    256) topology=4x4x8 ;;
    512) topology=4x8x8 ;;
    1024) topology=8x8x8 ;;
    2048) topology=8x8x16 ;;
    4096) topology=8x16x16 ;;
    *) exit_with_error "The size in --type=$type has to be a power of 2 from 8 to 4096." ;;
  esac
  host_count=$((${type#*-} / 8))
  runtime=${runtime:-ubuntu-accel-2404-amd64-tpu-tpu7x}
}

# delete_if_present COLLECTION [FLAG ...]
delete_if_present() {
  capture_output run_gcloud "$query_timeout" "$1" delete "$(get_resource_name)" "${@:2}" --quiet ||
    is_not_found_error || {
    print_message "$error_output"
    return 1
  }
}

delete_template_and_policy() {
  delete_if_present instance-templates && delete_if_present resource-policies "--region=${zone%-*}"
}

create_template() {
  # The default scopes cannot write to Cloud Storage, and the default disk cannot hold t5jax.
  run_gcloud "$query_timeout" instance-templates create "$(get_resource_name)" \
    "--region=${zone%-*}" --machine-type=tpu7x-standard-4t --maintenance-policy=TERMINATE \
    "--image-family=$runtime" --image-project=ubuntu-os-accelerator-images \
    --scopes=cloud-platform --boot-disk-size=100GB \
    ${spot:+--provisioning-model=SPOT --instance-termination-action=STOP} \
    ${create_flags[@]+"${create_flags[@]}"}
}

compute_engine_create() {
  local resource policy_url='' region=${zone%-*}
  resource=$(get_resource_name)
  if [[ -z $dry_run ]]; then
    compute_engine_describe
    if [[ $state != MISSING ]]; then
      print_message "Cannot create $name. $state_description"
      return 1
    fi
  fi
  delete_template_and_policy || return # A failed attempt may have left them.
  create_template || return
  if ((host_count > 1)); then
    run_gcloud "$query_timeout" resource-policies create workload-policy "$resource" \
      --type=high-throughput "--accelerator-topology=$topology" "--region=$region" || return
    query_gcloud resource-policies describe "$resource" "--region=$region" \
      '--format=value(selfLink)' || {
      print_message "$error_output"
      return 1
    }
    policy_url=${output:-POLICY_URL}
  fi
  run_gcloud "$operation_timeout" instance-groups managed create "$resource" "--zone=$zone" \
    "--template=$resource" "--size=$host_count" --default-action-on-vm-failure=do-nothing \
    ${policy_url:+--target-size-policy-mode=bulk "--workload-policy=$policy_url"}
}

compute_engine_delete() {
  run_gcloud "$operation_timeout" instance-groups managed delete "$(get_resource_name)" \
    "--zone=$zone" "$@" && delete_template_and_policy
}

# Sets $instances, $addresses and $is_spot, and the caller's $target_size and $statuses.
# Fails if the API does not respond.
query_instances() {
  local resource instance status address provisioning_model
  resource=$(get_resource_name)
  query_gcloud instance-groups managed describe "$resource" "--zone=$zone" \
    '--format=value(targetSize)' || return
  target_size=${output:-0}
  query_gcloud instance-groups managed list-instances "$resource" "--zone=$zone" \
    '--format=value(name)' || return
  instances=() statuses='' addresses='' is_spot=''
  [[ $output || $dry_run ]] || return 0
  query_gcloud instances list "--zones=$zone" "--filter=name=(${output//$'\n'/ })" --sort-by=name \
    '--format=value(name,status,networkInterfaces[0].networkIP,scheduling.provisioningModel)' ||
    return
  while IFS='|' read -r instance status address provisioning_model; do
    [[ $instance ]] || continue
    instances+=("$instance")
    statuses+=" $status" addresses+=${addresses:+;}$address
    if [[ $provisioning_model == SPOT ]]; then is_spot=yes; fi
  done <<<"$output"
}

compute_engine_describe() {
  local target_size statuses
  if ! query_instances; then
    if is_not_found_error; then
      state=MISSING state_description="$name is MISSING."
    else
      state=NO_RESPONSE state_description="Compute Engine has not responded: $(summarize_error)"
    fi
    return 0
  fi
  state_description="$name has ${#instances[@]} of $target_size VMs${statuses:+:$statuses}."
  if ((target_size == 0)) || [[ $is_spot && $statuses =~ TERMINATED|STOPPED ]]; then
    state=FAILED # Compute Engine does not restart a preempted TPU VM.
  elif [[ $statuses =~ REPAIRING|STOPPING|TERMINATED|STOPPED ]]; then
    state=REPAIRING # Maintenance stops a VM, and then restarts it.
  elif [[ $statuses =~ ^(\ RUNNING)+$ ]] && ((${#instances[@]} == target_size)); then
    state=READY
  else
    state=PENDING
  fi
}

# run_for_instances SECONDS WORKER SUFFIX ARGUMENT ... runs gcloud once for each selected instance,
# in parallel, with the instance's name and SUFFIX as the last argument.
run_for_instances() {
  local targets gcloud=(gcloud compute "${@:4}" "--zone=$zone" --quiet)
  gcloud+=(${project:+"--project=$project"} ${internal_ip:+--internal-ip})
  if [[ $dry_run ]]; then
    quote_arguments "${gcloud[@]}" "EACH_INSTANCE$3"
    return
  fi
  if [[ $2 == all ]] && ((${#instances[@]})); then
    targets=("${instances[@]}")
  elif [[ $2 =~ ^(0|[1-9][0-9]*)$ ]] && (($2 < ${#instances[@]})); then
    targets=("${instances[$2]}")
  else
    print_message "Cannot connect to worker '$2'. $state_description"
    return 1
  fi
  printf "%s$3\n" "${targets[@]}" |
    xargs -n 1 -P "${#targets[@]}" "${timeout_command[@]}" "$1" "${gcloud[@]}"
}

compute_engine_ssh() {
  run_for_instances "$1" "$2" '' ssh "--ssh-flag=$ssh_keepalive" "--command=$3"
}

compute_engine_scp() {
  # The first connection may create an SSH key and add it to the project, so it is made alone.
  # A new VM is RUNNING before it accepts connections.
  retry_command 10 compute_engine_ssh "$query_timeout" 0 true &&
    retry_command 10 run_for_instances "$operation_timeout" all : \
      scp "--scp-flag=$ssh_keepalive" "$@"
}
