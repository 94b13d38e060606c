"""A fake of the Cloud TPU API, with at most one node, behind `gcloud compute tpus tpu-vm`."""

import sys

from shared_state import read_state, write_state
from virtual_machines import copy_files, delete_disks, get_address, print_values, run_over_ssh

UNUSABLE_STATES = {"STOPPED", "STOPPING", "DELETING", "HIDDEN", "PREEMPTED", "TERMINATED"}


def find_node(flags, name):
    node = read_state("node")
    if not node or (node["name"], node["zone"]) != (name, flags["zone"]):
        sys.exit(f"ERROR: NOT_FOUND: Resource 'nodes/{name}' was not found")
    return node


def select_workers(flags, name):
    node = find_node(flags, name)
    # With `stale_state`, the state has changed between gcloud's check and its connection.
    if (state := node.get("stale_state", node["state"])) in UNUSABLE_STATES:
        sys.exit(f'ERROR: This TPU has state "{state}", so it cannot be used')
    worker = flags.get("worker", "0")
    return range(read_state("host count")) if worker == "all" else [int(worker)]


def create_node(flags, name):
    if read_state("node"):
        sys.exit("ERROR: ALREADY_EXISTS")
    if "version" not in flags or "7x" in flags["accelerator-type"]:
        sys.exit("ERROR: INVALID_ARGUMENT")
    write_state("unreachable workers", [])
    node = {"name": name, "zone": flags["zone"], "spot": "spot" in flags}
    write_state("node", {**node, "state": "READY", "health": None})


def describe_node(flags, name):
    node = find_node(flags, name)
    addresses = ";".join(map(get_address, range(read_state("host count"))))
    nested = {"schedulingConfig.spot": node["spot"], "networkEndpoints[].ipAddress": addresses}
    print_values(flags, {**node, **nested})


def delete_node(flags, name):
    find_node(flags, name)
    delete_disks()
    write_state("node", None)


def run_ssh(flags, name):
    run_over_ssh(flags["command"], select_workers(flags, name))


def run_scp(flags, *paths):
    copy_files(paths[:-1], select_workers(flags, paths[-1].removesuffix(":")))


COMMANDS = {
    "tpus tpu-vm create": (
        create_node,
        "zone= version= accelerator-type= spot preemptible reserved network= subnetwork= "
        "service-account= scopes= internal-ips labels= metadata= tags=",
    ),
    "tpus tpu-vm describe": (describe_node, "zone="),
    "tpus tpu-vm delete": (delete_node, "zone="),
    "tpus tpu-vm ssh": (run_ssh, "zone= worker= command= internal-ip ssh-flag="),
    "tpus tpu-vm scp": (run_scp, "zone= worker= internal-ip scp-flag= recurse compress"),
}
