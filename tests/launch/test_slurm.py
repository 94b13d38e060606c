"""slurm.sh and its batch script, against a fake of Slurm."""

import contextlib
import os
import signal
import time

import pytest

from tests.launch.sandbox import (
    CPU_ENVIRONMENT,
    SPECIAL_ARGUMENTS,
    LaunchSandbox,
    assert_trained,
    find_free_port,
)


@pytest.fixture
def sandbox(tmp_path):
    with contextlib.closing(LaunchSandbox(tmp_path)) as sandbox:
        yield sandbox


def read_log(sandbox):
    return (sandbox.checkout / "slurm-4242.out").read_text()


def start_job(sandbox, outcome="runs"):
    """Returns `slurm.sh` once the tasks are running. The job's second attempt would finish."""
    sandbox.write_state("plan", [[outcome, outcome], [0, 0]])
    job = sandbox.start_slurm("--", "train")
    sandbox.wait_for_starts(2)
    sandbox.wait_until(
        lambda: sandbox.read_state("tasks") and read_log(sandbox).count("started.") == 2
    )
    return job


def send_time_limit_warning(sandbox):
    os.kill(sandbox.read_state("batch"), signal.SIGUSR1)


def assert_saved_and_requeued(sandbox, job):
    sandbox.wait_for_exit(job)
    assert sorted(sandbox.read_records("saves")) == [0, 1], read_log(sandbox)
    assert (sandbox.read_state("job status"), len(sandbox.get_calls("srun"))) == (0, 2)
    assert sandbox.get_calls("requeue")


def test_each_node_starts_one_task_with_unchanged_arguments(sandbox):
    sandbox.write_state("plan", [[0, 0]])
    options = ["--gpus-per-node=8", "--time=1:00:00", "--save-seconds=200"]
    sandbox.run_slurm(*options, "--", *SPECIAL_ARGUMENTS)
    sandbox.assert_workers_received(SPECIAL_ARGUMENTS, 24242)
    assert sandbox.read_state("job status") == 0
    [sbatch], [srun] = sandbox.get_calls("sbatch"), sandbox.get_calls("srun")
    expected = {"gpus-per-node": "8", "exclusive": "", "mem": "0", "signal": "B:USR1@200"}
    assert expected.items() <= sbatch.items()
    assert sbatch["ntasks-per-node"] == srun["ntasks-per-node"] == "1"
    assert srun["kill-on-bad-exit"] == "0"  # Otherwise the first exit would end the others' save.


@pytest.mark.parametrize("option", ["--share-nodes", "--oversubscribe"])
def test_shared_nodes_are_not_allocated_exclusively(sandbox, option):
    sandbox.write_state("plan", [[0, 0]])
    sandbox.run_slurm(option, "--cpus-per-task=12", "--port=5555", "--", "eval")
    sandbox.assert_workers_received(["eval"], 5555)
    assert not {"exclusive", "mem"} & sandbox.get_calls("sbatch")[0].keys()
    assert [start["cpus"] for start in sandbox.read_records("starts")] == ["12", "12"]


@pytest.mark.parametrize("name", ["mem", "mem-per-cpu", "mem-per-gpu"])
def test_memory_option_replaces_the_default(sandbox, name):
    sandbox.write_state("plan", [[0, 0]])
    sandbox.environment["SLURM_MEM_PER_CPU"] = "1000"  # As when submitting from another allocation.
    sandbox.run_slurm(f"--{name}=64G", "--", "train")
    assert {name: "64G", "exclusive": ""}.items() <= sandbox.get_calls("sbatch")[0].items()
    assert sandbox.read_state("job status") == 0


def test_memory_and_time_in_the_environment_take_effect(sandbox):
    sandbox.environment |= {"SBATCH_MEM_PER_GPU": "64G", "SBATCH_TIMELIMIT": "10"}
    words = sandbox.run_slurm("--dry-run", "--", "train").split()
    assert "--mem=0" not in words and "--signal=B:USR1@120" in words


def test_default_save_seconds_fit_the_time_limit(sandbox):
    for options, expected in {
        "--time=5": 60,
        "-t3": 36,
        "--time=4:01": 60,  # sbatch rounds up to whole minutes.
        "--time=00:08:00": 96,
        "--time=0-00:09": 108,
        "--time=0-0:9:01": 120,
        "--time-min=5 --time=12:00:00": 60,
        "--time=12:00:00": 300,
        "--time=1-0": 300,
        "--time=0": 300,
        "--time=UNLIMITED": 300,
    }.items():
        words = sandbox.run_slurm("--dry-run", *options.split(), "--", "train").split()
        assert f"--signal=B:USR1@{expected}" in words, options


def test_short_time_limit_from_the_partition_is_an_error(sandbox):
    sandbox.write_state("time limit", "00:05:00")
    sandbox.run_slurm("--", "train")
    assert sandbox.read_state("job status") == 1
    assert "time limit of 5 minutes" in read_log(sandbox)
    assert sandbox.get_calls("srun") == sandbox.get_calls("requeue") == []
    sandbox.write_state("plan", [[0, 0]])
    sandbox.run_slurm("--time=5", "--", "train")
    assert sandbox.read_state("job status") == 0


def test_dry_run_runs_nothing_and_prints_a_valid_command(sandbox):
    sandbox.write_state("plan", [[0, 0]])
    output = sandbox.run_slurm("--dry-run", "--", *SPECIAL_ARGUMENTS)
    assert not sandbox.read_records("calls")
    sandbox.run_command("bash", "-c", output.partition("\n# ")[0])
    sandbox.assert_workers_received(SPECIAL_ARGUMENTS, 24242)


@pytest.mark.parametrize(
    ("plan", "status", "requeue_count"),
    [
        ([[75, 0], [1, 75], [1, 2]], 2, 0),
        ([[1, "killed"], [0, "group killed"], [0, 0]], 0, 0),
        ([[143, "killed"]] * 3, 137, 0),
        ([[75, 75]] * 3, 75, 0),
        ([[143, 143], [143, 75]], 143, 1),
    ],
    ids=["user error", "out of memory", "always out of memory", "always faults", "always SIGTERM"],
)
def test_restarts_only_after_a_fault(sandbox, plan, status, requeue_count):
    sandbox.write_state("plan", [*plan, [0, 0]])
    sandbox.run_slurm("--restarts=2", "--requeues=1", "--", "train")
    assert len(sandbox.read_records("starts")) == 2 * len(plan)
    assert sandbox.read_state("job status") == status
    assert len(sandbox.get_calls("requeue")) == requeue_count


def test_failed_launch_is_restarted(sandbox):
    sandbox.write_state("plan", [[0, 0]])
    sandbox.inject_faults("srun", "error", "error")
    sandbox.run_slurm("--", "train")
    assert (sandbox.read_state("job status"), len(sandbox.get_calls("srun"))) == (0, 3)


@pytest.mark.slow
def test_launch_that_hangs_is_restarted(sandbox):
    sandbox.write_state("plan", [[0, 0]])
    sandbox.inject_faults("srun", "hang")
    sandbox.run_slurm("--", "train")
    assert (sandbox.read_state("job status"), len(sandbox.get_calls("srun"))) == (0, 2)


def test_preempted_job_saves_and_is_requeued(sandbox):
    job = start_job(sandbox)
    sandbox.run_command("scancel", "--signal=TERM", "4242")
    assert_saved_and_requeued(sandbox, job)
    assert "attempt 0 of worker 1" in read_log(sandbox)
    assert "attempt 1 of worker 1" in read_log(sandbox)


def test_job_saves_and_is_requeued_at_the_time_limit_despite_controller_outages(sandbox):
    sandbox.inject_faults("show hostnames", "error", "hang")
    job = start_job(sandbox)
    sandbox.inject_faults("scancel", "error", "hang")
    sandbox.inject_faults("show job", "error", "hang", "lost reply")
    sandbox.inject_faults("requeue", "error", "hang", "lost reply")
    send_time_limit_warning(sandbox)
    assert_saved_and_requeued(sandbox, job)
    assert not sandbox.get_remaining_faults()
    assert sandbox.get_verbs_without_timeout() == {"srun"}


def test_time_limit_warning_during_the_launch_reaches_the_tasks(sandbox):
    sandbox.write_state("plan", [["runs", "runs"], [0, 0]])
    sandbox.inject_faults("srun", "pause")
    sandbox.inject_faults("scancel", "pause")
    job = sandbox.start_slurm("--", "train")
    sandbox.wait_for_pause("srun")
    send_time_limit_warning(sandbox)
    time.sleep(0.5)
    assert not sandbox.get_calls("scancel")  # There are no tasks to signal yet.
    sandbox.resume_call("srun")
    sandbox.wait_for_pause("scancel")
    sandbox.wait_for_starts(2)
    sandbox.resume_call("scancel")
    assert_saved_and_requeued(sandbox, job)


@pytest.mark.slow
def test_job_is_requeued_if_its_save_outlasts_the_time_limit(sandbox):
    job = start_job(sandbox, "hangs")
    send_time_limit_warning(sandbox)
    sandbox.wait_until(lambda: sandbox.get_calls("scancel"))
    sandbox.write_state("job state", "COMPLETING Reason=TimeLimit")
    os.killpg(sandbox.read_state("batch"), signal.SIGTERM)
    sandbox.wait_for_exit(job)
    assert "longer than --save-seconds=300" in read_log(sandbox)
    assert (sandbox.read_state("job status"), len(sandbox.get_calls("requeue"))) == (0, 1)


def test_cancelled_job_saves_and_stays_cancelled(sandbox):
    job = start_job(sandbox)
    sandbox.run_command("scancel", "4242")
    sandbox.wait_for_exit(job)
    assert sorted(sandbox.read_records("saves")) == [0, 1]
    assert (sandbox.read_state("job status"), sandbox.get_calls("requeue")) == (143, [])


@pytest.mark.slow
def test_job_that_is_cancelled_during_its_requeue_stays_cancelled(sandbox):
    job = start_job(sandbox)
    sandbox.inject_faults("requeue", "pause")
    send_time_limit_warning(sandbox)
    sandbox.wait_for_pause("requeue")
    sandbox.write_state("job state", "COMPLETING Reason=None")
    sandbox.resume_call("requeue")
    sandbox.wait_for_exit(job)
    assert len(sandbox.get_calls("srun")) == 1


@pytest.mark.slow
def test_slurm_trains_on_real_workers(sandbox, make_tiny_flags, tmp_path):
    sandbox.use_real_workers()
    sandbox.environment |= CPU_ENVIRONMENT
    sandbox.run_slurm(
        f"--port={find_free_port()}", "--restarts=0", "--", "train", *make_tiny_flags()
    )
    assert sandbox.read_state("job status") == 0, read_log(sandbox)
    assert_trained(tmp_path / "run")
