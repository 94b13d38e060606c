"""tpu.sh with TPU7x slices, against a fake of Compute Engine."""

import contextlib

import pytest

from tests.launch.sandbox import SPECIAL_ARGUMENTS, LaunchSandbox

TEMPLATES, POLICIES, GROUPS = "instanceTemplates", "resourcePolicies", "instanceGroupManagers"
CREATE, DESCRIBE, DELETE = (
    f"instance-groups managed {verb}" for verb in ("create", "describe", "delete")
)


@pytest.fixture
def sandbox(tmp_path):
    with contextlib.closing(LaunchSandbox(tmp_path)) as sandbox:
        yield sandbox


def start_watching(sandbox, create_options, run_options):
    sandbox.run_tpu("create", "--type=tpu7x-16", *create_options)
    sandbox.run_tpu("setup", "--type=tpu7x-16")
    sandbox.write_state("plan", [["runs", "runs"], [0, 0]])
    watcher = sandbox.start_tpu("run", "--type=tpu7x-16", *run_options, "--", "train")
    sandbox.wait_for_starts(2)
    return watcher


def stop_instances(sandbox, **fields):
    with sandbox.pause_call(DESCRIBE):
        sandbox.kill_workers()
        sandbox.update_state(GROUPS, **fields)


@pytest.mark.parametrize(
    ("type_name", "topology", "host_count"),
    [("tpu7x-8", None, 1), ("v7x-64", "2x4x4", 8), ("tpu7x-4096", "8x16x16", 512)],
)
def test_create_selects_the_topology_and_the_image(sandbox, type_name, topology, host_count):
    sandbox.run_tpu(
        "create", f"--type={type_name}", "--project=ours", "--create-flag=--network=mine"
    )
    assert (sandbox.read_state(POLICIES) or {}).get("accelerator-topology") == topology
    assert sandbox.read_state(GROUPS)["targetSize"] == host_count
    expected = {
        "machine-type": "tpu7x-standard-4t",
        "image-family": "ubuntu-accel-2404-amd64-tpu-tpu7x",
        "image-project": "ubuntu-os-accelerator-images",
        "scopes": "cloud-platform",
        "region": "us-central1",
        "network": "mine",
    }
    assert expected.items() <= sandbox.read_state(TEMPLATES).items()
    assert {call["project"] for call in sandbox.read_records("calls")} == {"ours"}


@pytest.mark.slow
def test_create_waits_for_capacity_and_keeps_an_existing_slice(sandbox):
    sandbox.inject_faults(CREATE, "error")
    sandbox.run_tpu("create", "--type=tpu7x-16", "--spot", status=1)
    sandbox.write_state("initial statuses", ["RUNNING", None])
    create = sandbox.start_tpu("create", "--type=tpu7x-16")
    sandbox.wait_for_more_calls("instances list", 2)
    sandbox.update_state(GROUPS, statuses=["RUNNING", "RUNNING"])
    assert "1 of 2 VMs" in sandbox.wait_for_exit(create)
    assert "provisioning-model" not in sandbox.read_state(TEMPLATES)
    assert "Cannot create pod" in sandbox.run_tpu("create", "--type=tpu7x-32", status=1)
    assert sandbox.read_state(POLICIES)["accelerator-topology"] == "2x2x2"


@pytest.mark.slow
def test_commands_find_the_slice_without_its_type(sandbox):
    sandbox.run_tpu("create", "--type=tpu7x-16")
    sandbox.inject_faults("ssh", "error")
    sandbox.inject_faults("scp", "error")
    sandbox.run_tpu("setup", "--internal-ip")
    assert all(
        "internal-ip" in call for call in sandbox.get_calls("ssh") + sandbox.get_calls("scp")
    )
    sandbox.write_state("plan", [[0, 0]])
    sandbox.inject_faults("tpus tpu-vm describe", "error")  # As in a project without that API.
    assert "finished" in sandbox.run_tpu("run", "--", *SPECIAL_ARGUMENTS)
    sandbox.assert_workers_received(SPECIAL_ARGUMENTS, 8476)
    lines = sandbox.run_tpu("logs", "--worker=1", "--no-follow").splitlines()
    assert {line[:2] for line in lines} == {"1:"}
    assert "worker '2'" in sandbox.run_tpu("logs", "--worker=2", status=1)
    sandbox.run_tpu("stop")
    sandbox.run_tpu("delete")
    assert [sandbox.read_state(name) for name in (GROUPS, TEMPLATES, POLICIES)] == [None] * 3
    assert not sandbox.get_verbs_without_timeout()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_options", "fields", "expected_wait_count"),
    [
        (["--spot"], {"statuses": ["RUNNING", "TERMINATED"]}, 0),
        ([], {"statuses": ["REPAIRING", "TERMINATED"]}, 1),
        ([], {"statuses": [], "targetSize": 0}, 0),
    ],
    ids=["preempted", "not repaired", "instances deleted"],
)
def test_failed_slice_is_recreated(sandbox, create_options, fields, expected_wait_count):
    watcher = start_watching(sandbox, create_options, ["--recreate", "--repair-polls=1"])
    stop_instances(sandbox, **fields)
    output = sandbox.wait_for_exit(watcher)
    assert output.count("Waiting for it to recover") == expected_wait_count
    assert len(sandbox.get_calls(DELETE)) == 1
    first, second = sandbox.get_calls("instance-templates create")
    assert first == second


@pytest.mark.slow
def test_job_survives_api_outages_and_resumes_after_maintenance(sandbox):
    watcher = start_watching(sandbox, [], ["--recreate", "--repair-polls=100000"])
    for verb in (DESCRIBE, "instance-groups managed list-instances", "instances list", "ssh"):
        sandbox.inject_faults(verb, "hang")
    sandbox.wait_until(lambda: not sandbox.get_remaining_faults())
    stop_instances(sandbox, statuses=["TERMINATED", "TERMINATED"])
    sandbox.wait_for_more_calls(DESCRIBE, 2)
    sandbox.update_state(GROUPS, statuses=["RUNNING", "RUNNING"])
    assert "lost lost. Restart 1 of 5" in sandbox.wait_for_exit(watcher)
    assert not sandbox.get_calls(DELETE)
