"""The launch scripts' command lines, and tpu.sh against a fake of the Cloud TPU API."""

import contextlib
import fcntl
import os
import re
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.launch.sandbox import (
    CPU_ENVIRONMENT,
    SPECIAL_ARGUMENTS,
    ZONE,
    LaunchSandbox,
    assert_trained,
    find_free_port,
)
from tests.support import ROOT

CREATE, DESCRIBE, DELETE, SSH, SCP = (
    f"tpus tpu-vm {verb}" for verb in ("create", "describe", "delete", "ssh", "scp")
)
RECREATE = ("--recreate", "--type=v5litepod-16", "--create-flag=--network=mine")


@pytest.fixture
def sandbox(tmp_path):
    with contextlib.closing(LaunchSandbox(tmp_path)) as sandbox:
        yield sandbox


@pytest.fixture
def pod(sandbox):
    """A sandbox with a slice that has been set up."""
    node = {"name": "pod", "zone": ZONE, "state": "READY", "health": "HEALTHY", "spot": False}
    sandbox.write_state("node", node)
    sandbox.run_tpu("setup")
    return sandbox


def start_watching(pod, *options, arguments=("train",)):
    """Returns `run` once it polls a running job. The job's second attempt would finish."""
    pod.write_state("plan", [["runs", "runs"], [0, 0]])
    watcher = pod.start_tpu("run", *options, "--", *arguments)
    pod.wait_for_starts(2)
    pod.wait_for_more_calls(DESCRIBE, 1)
    return watcher


def disable_slice(pod, **fields):
    with pod.pause_call(DESCRIBE):
        pod.kill_workers()
        pod.write_state("unreachable workers", [0, 1])
        pod.update_state("node", **fields)


@pytest.mark.parametrize("script", ["tpu.sh", "slurm.sh"])
def test_help_lists_every_option(sandbox, script):
    text = sandbox.run_command(f"launch/{script}", "--help")
    parser = (ROOT / "launch" / script).read_text().partition("while (($#))")[2]
    options = re.findall(r"^ +(--[a-z-]+)\S*\) ", parser, re.MULTILINE)
    assert len(options) > 5
    assert [option for option in options if option not in text] == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tpu.sh", "Specify a command"),
        ("tpu.sh delete pod", "--zone=ZONE"),
        ("tpu.sh delete pod other --zone=here", "Unexpected 'other'"),
        ("tpu.sh create pod --zone=here", "--type=TYPE"),
        ("tpu.sh create pod --zone=here --type=v5e-8", "v5litepod-8"),
        ("tpu.sh create pod --zone=here --type=v99-8", "--runtime=VERSION"),
        ("tpu.sh create pod --zone=here --type=tpu7x-24", "power of 2"),
        ("tpu.sh run pod --zone=here --gin_file=a.gin", "after --"),
        ("tpu.sh run pod --zone=here -- --gin_file=a.gin", "train, eval or bench"),
        ("tpu.sh run pod --zone=here --recreate -- train", "--type=TYPE"),
        ("tpu.sh run pod --zone=here --recreate -- train --gin.MODEL_DIR=runs/a", "gs://"),
        ("tpu.sh run pod --zone=here --restarts=few -- train", "non-negative integer"),
        ("slurm.sh --nodes 2 -- train", "--name=value"),
        ("slurm.sh --ntasks-per-node=8 -- train", "Remove"),
        ("slurm.sh --tasks-per-node=8 -- train", "Remove"),
        ("slurm.sh --nodes=2", "train, eval or bench"),
        ("slurm.sh -- train", "make install EXTRAS=cuda"),
        ("slurm.sh --time=2 -- train", "--time=3 "),
        ("slurm.sh --time=5 --save-seconds=300 -- train", "--time=7 "),
    ],
)
def test_invalid_command_line_gets_one_message_and_runs_nothing(sandbox, line, expected):
    [message] = sandbox.run_command(*f"launch/{line}".split(), status=1).splitlines()
    assert expected in message
    assert not sandbox.read_records("calls")


@pytest.mark.parametrize(("program", "status"), [("timeout", 124), ("perl", 142)])
def test_timeout_kills_a_command_that_hangs(sandbox, program, status):
    directory = sandbox.directory / "programs"
    directory.mkdir()
    for name in (program, "sleep"):
        (directory / name).symlink_to(shutil.which(name))
    script = 'PATH=$0; source launch/common.sh; run_command 1 sleep 1000; exit "$?"'
    output = sandbox.run_command("bash", "-c", script, directory, status=status)
    assert "sleep timed out after 1 seconds" in output


def test_fakes_reject_unknown_flags(sandbox):
    output = sandbox.run_tpu("create", "--type=v4-8", "--create-flag=--cheap", status=1)
    assert "unrecognized" in output
    assert "unrecognized" in sandbox.run_slurm("--cheap", "--", "train", status=1)


@pytest.mark.parametrize(
    ("type_name", "expected"), [("v4-8", "tpus tpu-vm"), ("tpu7x-16", "t5jax-pod|EACH_INSTANCE")]
)
def test_tpu_dry_runs_run_nothing(sandbox, type_name, expected):
    lines = [["create"], ["setup"], ["logs"], ["stop"], ["delete"]]
    for command, *args in [*lines, ["run", "--recreate", "--", "train"]]:
        output = sandbox.run_tpu(command, "--dry-run", f"--type={type_name}", *args)
        assert re.search(f"^gcloud compute .*({expected})", output, re.MULTILINE)
    assert not sandbox.read_records("calls")


def test_tpu_dry_run_keeps_quoting_and_shows_no_deletion_without_recreate(sandbox):
    words = shlex.split(
        sandbox.run_tpu("run", "--dry-run", "--", *SPECIAL_ARGUMENTS), comments=True
    )
    start = next(word for word in words if word.startswith("--command="))
    assert shlex.split(start)[-len(SPECIAL_ARGUMENTS) :] == SPECIAL_ARGUMENTS
    assert "delete" not in words


@pytest.mark.parametrize(
    ("options", "version"),
    [
        (["--type=v4-32"], "tpu-ubuntu2204-base"),
        (["--type=v5litepod-16", "--spot"], "v2-alpha-tpuv5-lite"),
        (["--type=v5p-64"], "v2-alpha-tpuv5"),
        (["--type=v6e-8"], "v2-alpha-tpuv6e"),
        (["--type=v99-8", "--runtime=mine"], "mine"),
    ],
)
def test_tpu_create_selects_the_runtime(sandbox, options, version):
    sandbox.run_tpu("create", "--project=ours", *options)
    [call] = sandbox.get_calls(CREATE)
    assert (call["version"], call["project"]) == (version, "ours")
    assert call["accelerator-type"] == options[0].removeprefix("--type=")
    assert ("spot" in call) == ("--spot" in options)


@pytest.mark.slow
def test_tpu_missing_slice_differs_from_an_api_outage(sandbox):
    assert "There is no slice pod" in sandbox.run_tpu("stop", status=1)
    sandbox.run_tpu("create", "--type=v4-8")
    sandbox.inject_faults(DESCRIBE, "error", "hang", "error")
    assert "Cannot tell whether pod exists" in sandbox.run_tpu("delete", status=1)
    sandbox.inject_faults(DESCRIBE, "error", "hang")
    sandbox.run_tpu("delete")
    assert not sandbox.read_state("node")


def test_tpu_setup_copies_the_checkout_and_installs_it(sandbox):
    included = ["gin/my run.gin", "tasks/mine.py", "-odd\nname"]
    excluded = [".venv/mine", "runs/old/weights", "tasks/__pycache__/mine.pyc", "removed", ".env"]
    for name in included + excluded:
        (sandbox.checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (sandbox.checkout / name).write_text(name)
    (sandbox.checkout / "link").symlink_to("gin")
    sandbox.run_command("git", "add", "removed", "Makefile")
    (sandbox.checkout / "removed").unlink()
    sandbox.run_tpu("create", "--type=v4-16")
    sandbox.run_tpu("setup", "--internal-ip")
    assert all("internal-ip" in call for call in sandbox.get_calls(SSH) + sandbox.get_calls(SCP))
    for home in map(sandbox.get_home, range(2)):
        assert [(home / "t5jax" / name).read_text() for name in included] == included
        assert not [name for name in [*excluded, ".git"] if (home / "t5jax" / name).exists()]
        assert (home / "t5jax" / "link").readlink() == Path("gin")
        assert "--editable .[dev,tpu]" in (home / "installs").read_text()


@pytest.mark.parametrize("host_count", [1, 3])
def test_tpu_run_passes_unchanged_arguments_to_every_worker(sandbox, host_count):
    sandbox.write_state("host count", host_count)
    sandbox.write_state("plan", [[0] * host_count])
    sandbox.run_tpu("create", "--type=v4-8")
    assert "Has setup been run?" in sandbox.run_tpu("run", "--", "train", status=1)
    sandbox.run_tpu("setup")
    assert "finished" in sandbox.run_tpu("run", "--env=NOTE=it's $HOME", "--", *SPECIAL_ARGUMENTS)
    sandbox.assert_workers_received(SPECIAL_ARGUMENTS, 8476)
    for start in sandbox.read_records("starts"):
        assert (start["directory"], start["note"]) == (f"{start['home']}/t5jax", "it's $HOME")
    assert not sandbox.get_calls(DELETE)
    sandbox.run_tpu("stop")
    sandbox.run_tpu("delete")
    assert len(sandbox.get_calls(DELETE)) == 1
    assert not sandbox.get_verbs_without_timeout()


@pytest.mark.parametrize(
    ("plan", "status"),
    [
        ([[75, "killed"], [143, 143], [0, 0]], 0),
        ([[1, 75], [1, 2]], 1),
        ([[75, 75]] * 3, 1),
    ],
    ids=["faults", "user error", "too many faults"],
)
def test_tpu_run_restarts_only_after_a_fault(pod, plan, status):
    pod.write_state("plan", [*plan, [0, 0]])
    output = pod.run_tpu("run", "--restarts=2", "--", "train", status=status)
    assert len(pod.read_records("starts")) == 2 * len(plan)
    assert f"1: attempt {len(plan) - 1} of worker 1" in output
    assert not pod.get_calls(DELETE)


@pytest.mark.slow
@pytest.mark.parametrize("peer_outcome", ["killed", 0])
def test_tpu_run_terminates_a_straggling_worker(pod, peer_outcome):
    pod.write_state("plan", [["runs", peer_outcome]])
    output = pod.run_tpu("run", "--linger=0", "--restarts=0", "--", "train", status=1)
    assert "0: Ended with status 143" in output
    assert pod.read_records("saves") == [0]


@pytest.mark.slow
def test_tpu_start_request_is_retried_and_idempotent(pod):
    pod.write_state("plan", [[0, 0], [1, 1]])
    pod.inject_faults(SSH, "hang", "lost reply", "pause")
    watcher = pod.start_tpu("run", "--restarts=0", "--", "train")
    pod.wait_for_pause(SSH)
    status_files = [pod.get_home(index) / "t5jax-job" / "status" for index in range(2)]
    pod.wait_until(lambda: all(path.exists() for path in status_files))
    pod.resume_call(SSH)
    assert "finished" in pod.wait_for_exit(watcher)
    assert len(pod.read_records("starts")) == 2


@contextlib.contextmanager
def ignore_hangup():
    """As under `nohup make test`."""
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, handler)


def test_tpu_job_outlives_the_connection_and_can_be_watched_again(pod):
    with ignore_hangup():
        first = start_watching(pod)
    os.killpg(first.pid, signal.SIGHUP)
    pod.wait_for_exit(first, -signal.SIGHUP)
    assert "Another job" in pod.run_tpu("run", "--", "train", "--gin.A=1", status=1)
    assert "Stop it first" in pod.run_tpu("setup", status=1)

    second = pod.start_tpu("run", "--restarts=0", "--", "train")
    pod.wait_for_more_calls(DESCRIBE, 2)
    pod.inject_faults(DESCRIBE, "error", "hang")
    pod.inject_faults(SSH, "error", "hang", "lost reply")
    pod.wait_until(lambda: not pod.get_remaining_faults())
    pod.write_state("finish", True)
    assert "worker 1 is done" in pod.wait_for_exit(second)
    assert len(pod.read_records("starts")) == 2


@pytest.mark.slow
def test_tpu_start_does_not_mistake_a_slow_status_query_for_a_running_job(pod):
    pod.write_state("plan", [[0, 0]])
    with open(pod.get_home(0) / "t5jax-job" / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        watcher = pod.start_tpu("run", "--", "train")
        pod.wait_for_starts(1)
        time.sleep(0.5)
    assert "finished" in pod.wait_for_exit(watcher)


@pytest.mark.slow
def test_tpu_stop_ends_a_job_that_is_still_starting(pod):
    # A worker calls date after it has locked the job, and before it has recorded the pid.
    date = pod.directory / "image" / "date"
    date.write_text(
        '#!/bin/sh\ntouch ~/starting\nexec flock --shared "$FAKE_STATE_DIRECTORY/gate" true\n'
    )
    date.chmod(0o755)
    pod.write_state("plan", [["runs", "runs"]])
    with open(pod.directory / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        watcher = pod.start_tpu("run", "--", "train")
        pod.wait_until(lambda: len(list(pod.directory.glob("homes/*/starting"))) == 2)
        stop = pod.start_tpu("stop")
        pod.wait_until(lambda: pod.get_calls(SSH)[-1]["command"].endswith(" stop"))
        time.sleep(0.5)
    assert pod.wait_for_exit(stop) == ""
    assert "was stopped" in pod.wait_for_exit(watcher, 143)


def test_tpu_stop_saves_and_is_not_undone_by_the_watcher(pod):
    watcher = start_watching(pod)
    pod.run_tpu("stop")
    assert sorted(pod.read_records("saves")) == [0, 1]
    assert "was stopped" in pod.wait_for_exit(watcher, 143)
    assert len(pod.read_records("starts")) == 2
    assert "finished" in pod.run_tpu("run", "--", "train")
    assert not pod.get_calls(DELETE)


def test_tpu_logs_are_printed_and_followed(pod):
    assert "No job" in pod.run_tpu("logs", status=1)
    watcher = start_watching(pod)
    os.killpg(watcher.pid, signal.SIGTERM)
    pod.wait_for_exit(watcher, -signal.SIGTERM)
    lines = pod.run_tpu("logs", "--no-follow").splitlines()
    assert {"0: attempt 0 of worker 0", "1: attempt 0 of worker 1"} <= set(lines)
    stream = pod.start_tpu("logs", "--worker=1").stdout
    assert pod.read_line(stream).startswith("1: Started")
    assert pod.read_line(stream) == "1: attempt 0 of worker 1\n"
    pod.write_state("finish", True)
    assert pod.read_line(stream) == "1: worker 1 is done\n"


def test_tpu_preempted_slice_is_recreated(pod):
    (pod.checkout / "mine.gin").write_text("as at the start")
    watcher = start_watching(pod, *RECREATE, "--restarts=0", arguments=SPECIAL_ARGUMENTS)
    (pod.checkout / "mine.gin").write_text("edited since")
    pod.inject_faults(DELETE, "error", "lost reply")
    pod.inject_faults(CREATE, "error", "hang", "lost reply")
    disable_slice(pod, state="PREEMPTED")
    assert "finished" in pod.wait_for_exit(watcher)
    assert (len(pod.get_calls(DELETE)), len(pod.get_calls(CREATE))) == (2, 3)
    assert {"spot": "", "network": "mine"}.items() <= pod.get_calls(CREATE)[-1].items()
    assert (pod.get_home(1) / "t5jax" / "mine.gin").read_text() == "as at the start"
    argvs = [start["argv"] for start in pod.read_records("starts")]
    assert sorted(argvs[:2]) == sorted(argvs[2:])


@pytest.mark.slow
def test_tpu_preemption_during_a_status_query_is_not_a_failure_of_the_job(pod):
    watcher = start_watching(pod, *RECREATE, "--restarts=0")
    with pod.pause_call(SSH):
        pod.kill_workers()
        for index in range(2):
            pod.run_command("flock", pod.get_home(index) / "t5jax-job" / "lock", "true")
        pod.update_state("node", state="PREEMPTED", stale_state="READY")
    assert "finished" in pod.wait_for_exit(watcher)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "health", "spot", "expected_wait_count"),
    [
        ("TERMINATED", "UNHEALTHY_MAINTENANCE", True, 0),
        ("UNKNOWN", None, False, 0),
        ("READY", "UNHEALTHY_MAINTENANCE", False, 2),
        ("READY", "TIMEOUT", True, 2),
        ("REPAIRING", None, False, 2),
    ],
)
def test_tpu_slice_that_does_not_recover_is_recreated_with_the_same_capacity(
    pod, state, health, spot, expected_wait_count
):
    watcher = start_watching(pod, *RECREATE, "--repair-polls=2", "--restarts=0")
    disable_slice(pod, state=state, health=health, spot=spot)
    output = pod.wait_for_exit(watcher)
    assert output.count("Waiting for it to recover") == expected_wait_count
    [call] = pod.get_calls(CREATE)
    assert ("spot" in call) == spot


@pytest.mark.parametrize(
    "fields", [{"state": "PREEMPTED"}, {"health": "UNHEALTHY_MAINTENANCE"}], ids=str
)
def test_tpu_failed_slice_is_reported_and_kept_without_recreate(pod, fields):
    watcher = start_watching(pod, "--type=v4-16", "--spot", "--repair-polls=1")
    disable_slice(pod, **fields)
    message = pod.wait_for_exit(watcher, 1).splitlines()[-1]
    assert all(word in message for word in [*fields.values(), "--recreate"])
    assert not pod.get_calls(DELETE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("health", "unreachable_workers"), [("UNHEALTHY_MAINTENANCE", []), ("HEALTHY", [1])]
)
def test_tpu_recreate_needs_both_bad_health_and_unusable_workers(pod, health, unreachable_workers):
    watcher = start_watching(pod, *RECREATE, "--repair-polls=0", "--restarts=0")
    pod.write_state("unreachable workers", unreachable_workers)
    pod.update_state("node", health=health)
    pod.wait_for_more_calls(DESCRIBE, 3)
    pod.write_state("unreachable workers", [])
    pod.write_state("finish", True)
    assert "finished" in pod.wait_for_exit(watcher)
    assert not pod.get_calls(DELETE)
    assert len(pod.read_records("starts")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("disk_replaced", [False, True])
def test_tpu_job_resumes_after_maintenance(pod, disk_replaced):
    watcher = start_watching(pod, *RECREATE, "--repair-polls=100000")
    disable_slice(pod, health="UNHEALTHY_MAINTENANCE")
    pod.wait_for_more_calls(DESCRIBE, 1)
    with pod.pause_call(DESCRIBE):
        if disk_replaced:
            shutil.rmtree(pod.get_home(1))
        pod.write_state("unreachable workers", [])
        pod.update_state("node", health="HEALTHY")
    assert "finished" in pod.wait_for_exit(watcher)
    assert not pod.get_calls(DELETE)
    assert len(pod.get_calls(SCP)) == 1 + disk_replaced


@pytest.mark.slow
@pytest.mark.parametrize("state", ["STOPPED", "MISSING"])
def test_tpu_recreate_does_not_undo_the_owners_stop_or_deletion(pod, state):
    watcher = start_watching(pod, *RECREATE)
    if state == "MISSING":
        pod.write_state("node", None)
    else:
        pod.update_state("node", state=state)
    assert f"pod is {state}" in pod.wait_for_exit(watcher, 1)
    assert pod.get_calls(CREATE) == pod.get_calls(DELETE) == []


@pytest.mark.slow
def test_tpu_trains_on_real_workers(sandbox, make_tiny_flags, tmp_path):
    sandbox.use_real_workers()
    sandbox.run_tpu("create", "--type=v4-16")
    sandbox.run_tpu("setup")
    options = [f"--env={name}={value}" for name, value in CPU_ENVIRONMENT.items()]
    options += [f"--port={find_free_port()}", "--poll=1", "--restarts=0"]
    try:
        sandbox.run_tpu("run", *options, "--", "train", *make_tiny_flags())
    finally:
        sandbox.run_tpu("stop")
    assert_trained(tmp_path / "run")
