"""A fake of Compute Engine, with at most one resource in each collection.

It enforces what Google's documentation requires of a managed instance group of TPU VMs.
"""

import functools
import math
import sys

from shared_state import read_state, write_state
from virtual_machines import copy_files, delete_disks, get_address, print_values, run_over_ssh

TEMPLATES, POLICIES, GROUPS = "instanceTemplates", "resourcePolicies", "instanceGroupManagers"


def check_precondition(condition, message):
    if not condition:
        sys.exit(f"ERROR: Could not fetch resource:\n - {message}\n")


def get_path(collection, flags, name):
    location = {
        TEMPLATES: "global",
        POLICIES: f"regions/{flags.get('region')}",
        GROUPS: f"zones/{flags.get('zone')}",
    }[collection]
    return f"projects/{flags.get('project', 'default')}/{location}/{collection}/{name}"


def find_resource(collection, flags, name):
    resource, path = read_state(collection), get_path(collection, flags, name)
    check_precondition(
        resource and resource["selfLink"] == path, f"The resource '{path}' was not found"
    )
    return resource


def create_resource(collection, flags, name, **fields):
    check_precondition(not read_state(collection), f"The resource '{name}' already exists")
    write_state(collection, {"selfLink": get_path(collection, flags, name), **flags, **fields})


def describe_resource(collection, flags, name):
    print_values(flags, find_resource(collection, flags, name))


def delete_resource(collection, flags, name):
    find_resource(collection, flags, name)
    if collection == GROUPS:
        delete_disks()
    else:
        check_precondition(not read_state(GROUPS), f"The resource '{name}' is already being used")
    write_state(collection, None)


def create_group(flags, name):
    template, size = find_resource(TEMPLATES, flags, flags["template"]), int(flags["size"])
    check_precondition(template["maintenance-policy"] == "TERMINATE", "TPU VMs cannot migrate live")
    if size > 1:
        policy = read_state(POLICIES)
        check_precondition(
            policy and flags["workload-policy"] == policy["selfLink"], "No such policy"
        )
        chip_count = math.prod(map(int, policy["accelerator-topology"].split("x")))
        check_precondition(chip_count == 4 * size, "The size does not match the topology")
        check_precondition(flags["target-size-policy-mode"] == "bulk", "A slice needs bulk mode")
        check_precondition(
            flags["default-action-on-vm-failure"] == "do-nothing", "Repairs must be off"
        )
    write_state("unreachable workers", [])
    statuses = read_state("initial statuses", ["RUNNING"] * size)
    create_resource(GROUPS, flags, name, targetSize=size, statuses=statuses)


def get_instances():
    group, template = read_state(GROUPS), read_state(TEMPLATES)
    return [
        {
            "name": f"{group['selfLink'].rpartition('/')[2]}-{index:04}",
            "status": status,
            "networkInterfaces[0].networkIP": get_address(index),
            "scheduling.provisioningModel": template.get("provisioning-model", "STANDARD"),
        }
        for index, status in enumerate(group["statuses"] if group else [])
    ]


def list_managed_instances(flags, name):
    find_resource(GROUPS, flags, name)
    for instance in get_instances():
        print_values(flags, instance)


def list_instances(flags):
    """An instance without a status has a name in its group, but does not exist yet."""
    names = flags["filter"].removeprefix("name=(").removesuffix(")").split()
    instances = get_instances()
    if flags.get("sort-by") != "name":
        instances.reverse()
    for instance in instances:
        if instance["name"] in names and instance["status"]:
            print_values(flags, instance)


def find_running_instance(name):
    running = {
        instance["name"]: index
        for index, instance in enumerate(get_instances())
        if instance["status"] == "RUNNING"
    }
    check_precondition(name in running, f"The instance '{name}' is not running")
    return running[name]


def run_ssh(flags, name):
    run_over_ssh(flags["command"], [find_running_instance(name)])


def run_scp(_, *paths):
    copy_files(paths[:-1], [find_running_instance(paths[-1].removesuffix(":"))])


COMMANDS = {
    "instance-templates create": (
        functools.partial(create_resource, TEMPLATES),
        "region= machine-type= maintenance-policy= image-family= image-project= scopes= network= "
        "boot-disk-size= provisioning-model= instance-termination-action=",
    ),
    "instance-templates delete": (functools.partial(delete_resource, TEMPLATES), ""),
    "resource-policies create workload-policy": (
        functools.partial(create_resource, POLICIES),
        "region= type= accelerator-topology=",
    ),
    "resource-policies describe": (functools.partial(describe_resource, POLICIES), "region="),
    "resource-policies delete": (functools.partial(delete_resource, POLICIES), "region="),
    "instance-groups managed create": (
        create_group,
        "zone= template= size= default-action-on-vm-failure= target-size-policy-mode= "
        "workload-policy=",
    ),
    "instance-groups managed describe": (functools.partial(describe_resource, GROUPS), "zone="),
    "instance-groups managed delete": (functools.partial(delete_resource, GROUPS), "zone="),
    "instance-groups managed list-instances": (list_managed_instances, "zone="),
    "instances list": (list_instances, "zones= filter= sort-by="),
    "ssh": (run_ssh, "zone= command= internal-ip ssh-flag="),
    "scp": (run_scp, "zone= internal-ip scp-flag="),
}
