"""Multi-host jobs: two real processes with two devices each, connected over loopback."""

import ctypes
import json
import os
import shutil
import signal
import socket
import time
from types import SimpleNamespace

import jax
import pytest
from jax._src import distributed as jax_distributed

from t5jax.checkpoints.discovery import list_committed_checkpoints
from t5jax.errors import UserError
from t5jax.parallel import distributed
from tests import support
from tests.parallel.test_meshes import assert_same_losses
from tests.support import read_last_logged_step, start_t5jax, wait_for_exit, wait_until

FLOAT32_SETTINGS = {"PRECISION": "float32", "EVAL_PERIOD": 2, "SAVE_PERIOD": 2, "Hardware__fsdp": 4}
LONG_RUN_SETTINGS = {
    **FLOAT32_SETTINGS,
    "TRAIN_STEPS": 100_000,
    "EVAL_PERIOD": 100_000,
    "SAVE_PERIOD": 100_000,
}


@pytest.fixture
def start_job():
    """Returns a function that starts a command on each of two hosts."""
    started = []

    def start_processes(
        *args, second_host_flags=(), hosts=(0, 1), working_directories=(None, None)
    ):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        flags = *args, f"--coordinator_address={address}", "--process_count=2"
        env = {"JAX_NUM_CPU_DEVICES": "2"}
        processes = [
            start_t5jax(
                *flags,
                f"--process_index={host}",
                *(second_host_flags if host == 1 else ()),
                env=env,
                cwd=working_directories[host],
            )
            for host in hosts
        ]
        started.extend(processes)
        return processes

    yield start_processes
    for process in started:
        process.kill()
        process.communicate()


def wait_for_all(processes, status=0):
    return [wait_for_exit(process, status, timeout_seconds=120) for process in processes]


def remove_hardware_flags(flags):
    return [flag for flag in flags if "Hardware." not in flag]


@pytest.mark.slow
def test_two_host_training_matches_single_device(start_job, run_cli, make_tiny_flags, tmp_path):
    (_, first), (_, second) = wait_for_all(
        start_job("train", *make_tiny_flags(**FLOAT32_SETTINGS, TRAIN_STEPS=4))
    )
    assert "mesh 1 data x 4 fsdp" in first
    assert "Step 4/4" in first
    assert "Step" not in second
    assert len(list((tmp_path / "run").glob("events.*"))) == 1
    assert (
        "order of the data"
        not in run_cli("train", *remove_hardware_flags(make_tiny_flags(**FLOAT32_SETTINGS))).err
    )
    run_cli(
        "train",
        *remove_hardware_flags(
            make_tiny_flags(**FLOAT32_SETTINGS, MODEL_DIR=tmp_path / "one", Data__readers=2)
        ),
    )
    assert_same_losses(tmp_path / "run", tmp_path / "one")


@pytest.mark.slow
def test_two_host_checkpoint_under_glob_characters_opens_without_merged_index(
    start_job, make_tiny_flags, tmp_path
):
    run = tmp_path / "run[1]"
    wait_for_all(
        start_job("train", *make_tiny_flags(**FLOAT32_SETTINGS, TRAIN_STEPS=2, MODEL_DIR=run))
    )
    copy = shutil.copytree(run / "checkpoint_2", tmp_path / "copy")
    (copy / "weights" / "manifest.ocdbt").unlink()  # As version 0.3.0 left it.
    support.assert_checkpoints_identical(copy, run)


@pytest.mark.slow
def test_resume_on_two_hosts_warns_that_data_order_changes(
    start_job, run_cli, make_tiny_flags, tmp_path
):
    run_cli("train", *remove_hardware_flags(make_tiny_flags(**FLOAT32_SETTINGS, TRAIN_STEPS=2)))
    stderr = wait_for_all(start_job("train", *make_tiny_flags(**FLOAT32_SETTINGS, TRAIN_STEPS=4)))[
        0
    ][1]
    assert "The order of the data changes at step 2" in stderr
    assert [line["step"] for line in support.read_metrics(tmp_path / "run")] == [1, 2, 4]


@pytest.mark.slow
def test_tensor_parallelism_across_hosts_matches_single_device(
    start_job, run_cli, make_tiny_flags, tmp_path
):
    settings = {
        **FLOAT32_SETTINGS,
        "Model__num_heads": 4,
        "Hardware__fsdp": 1,
        "Hardware__tensor": 4,
    }
    wait_for_all(start_job("train", *make_tiny_flags(**settings)))
    run_cli(
        "train", *remove_hardware_flags(make_tiny_flags(**settings, MODEL_DIR=tmp_path / "one"))
    )
    assert_same_losses(tmp_path / "run", tmp_path / "one")


@pytest.mark.slow
def test_evaluation_on_two_hosts_counts_each_example_once(
    start_job, run_cli, pretrained_run, tmp_path
):
    pairs = [
        {"input": f"{text} <extra_id_0>", "target": text} for text in support.generate_documents(23)
    ]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    flags = (
        "eval",
        "--checkpoint",
        pretrained_run,
        "--files",
        tmp_path / "pairs.jsonl",
        "--max-length=9",
    )
    (table, _), (second_stdout, _) = wait_for_all(
        start_job(*flags, "--tensor=2", "--output-dir", tmp_path / "two")
    )
    assert run_cli(*flags, "--output-dir", tmp_path / "one").out in table
    assert "files" not in second_stdout
    one, two = (json.loads((tmp_path / n / "results.json").read_text()) for n in ("one", "two"))
    assert one == two
    assert [task["examples"] for task in two.values()] == [23]


@pytest.mark.slow
def test_resume_after_sigterm_host_failure_and_truncated_file_is_bitwise_identical(
    start_job, make_tiny_flags, tmp_path
):
    run, flags = tmp_path / "run", make_tiny_flags(**LONG_RUN_SETTINGS)
    for terminated_index in (1, 0):
        hosts, target_step = start_job("train", *flags), read_last_logged_step(run) + 10
        wait_until(
            lambda target_step=target_step: read_last_logged_step(run) >= target_step, hosts[0]
        )
        hosts[terminated_index].terminate()
        wait_for_all(hosts, 128 + signal.SIGTERM)
        assert max(list_committed_checkpoints(run)) >= target_step
    for killed_index in (1, 0):
        hosts, target_step = start_job("train", *flags), read_last_logged_step(run) + 10
        wait_until(
            lambda target_step=target_step: read_last_logged_step(run) >= target_step, hosts[0]
        )
        hosts[killed_index].kill()
        hosts[1 - killed_index].communicate(timeout=90)
        assert hosts[1 - killed_index].returncode in (75, -signal.SIGABRT)

    older, latest = list_committed_checkpoints(run)
    array_file = max(
        (run / f"checkpoint_{latest}").glob("weights/ocdbt.process_1/d/*"), key=get_file_size
    )
    array_file.write_bytes(array_file.read_bytes()[:100])
    steps_flag = f"--gin.TRAIN_STEPS={latest + 6}"
    stderr = wait_for_all(start_job("train", *flags, steps_flag))[0][1]
    assert f"checkpoint_{latest} is corrupt" in stderr
    assert f"at step {older:,} of" in stderr
    wait_for_all(
        start_job("train", *flags, steps_flag, f"--gin.MODEL_DIR={tmp_path / 'uninterrupted'}")
    )
    support.assert_checkpoints_identical(run, tmp_path / "uninterrupted")
    assert support.read_metrics_without_timings(run) == support.read_metrics_without_timings(
        tmp_path / "uninterrupted"
    )


def get_file_size(path):
    return path.stat().st_size


@pytest.mark.slow
def test_data_error_on_one_host_saves_and_stops_both(start_job, make_tiny_flags, corpus, tmp_path):
    module = tmp_path / "failing.py"
    module.write_text(FAILING_TASK)
    task = {"MIXTURE_OR_TASK_MODULE": module, "MIXTURE_OR_TASK_NAME": "failing"}
    lengths = {
        "TASK_FEATURE_LENGTHS": {"inputs": 8, "targets": 8},
        "EVAL_STEPS": 0,
        "BATCH_SIZE": 64,
    }
    flags = [
        flag
        for flag in make_tiny_flags(**LONG_RUN_SETTINGS, **task, **lengths)
        if "TRAIN_FILES" not in flag
    ]
    for _, stderr in wait_for_all(
        start_job("train", *flags, "--gin.SHUFFLE_TRAIN_EXAMPLES=False"), 1
    ):
        assert "failed in tf.data" in stderr
    assert max(list_committed_checkpoints(tmp_path / "run")) > 30


FAILING_TASK = f"""
import seqio, tensorflow as tf

def make_example(number):
    ids = tf.fill([7], 3 + number % 50) // tf.cast(number != 3001, tf.int64)
    return {{"inputs": tf.cast(ids, tf.int32), "targets": tf.cast(ids, tf.int32)}}

vocabulary = seqio.SentencePieceVocabulary("{support.FIXTURES}/format_1/spiece.model")
seqio.TaskRegistry.add(
    "failing",
    seqio.FunctionDataSource(lambda split, shuffle_files: tf.data.Dataset.range(5000), ["train"]),
    dict.fromkeys(("inputs", "targets"), seqio.Feature(vocabulary)),
    [lambda dataset: dataset.map(make_example)],
)
"""


@pytest.mark.slow
def test_mismatched_hosts_are_rejected_at_startup(start_job, make_tiny_flags, tmp_path):
    working_directories = [tmp_path / "a", tmp_path / "b"]
    for directory in working_directories:
        directory.mkdir()
    for _, stderr in wait_for_all(
        start_job(
            "train", *make_tiny_flags(MODEL_DIR="run"), working_directories=working_directories
        ),
        1,
    ):
        assert "Host 1 cannot see what host 0 writes" in stderr
    for _, stderr in wait_for_all(
        start_job("train", *make_tiny_flags(), second_host_flags=("--gin.RANDOM_SEED=5",)), 1
    ):
        assert "setting Run.seed differs between hosts 0 and 1" in stderr


@pytest.mark.slow
def test_stalled_host_exits_job_with_status_75(start_job, make_tiny_flags, tmp_path):
    """The stalled host keeps sending heartbeats, so JAX alone would wait forever."""
    module = tmp_path / "stalled.py"
    module.write_text(
        "import time\n"
        "from t5jax.parallel import distributed\n"
        "distributed.barrier()\n"
        "distributed.barrier() if distributed.is_primary_host() else time.sleep(600)\n"
    )
    flags = make_tiny_flags(
        TRAIN_FILES=None, MIXTURE_OR_TASK_MODULE=module, MIXTURE_OR_TASK_NAME="stalled"
    )
    first, _ = start_job("train", *flags, "--stall_timeout=3")
    assert "made no progress for 3 seconds" in wait_for_exit(first, 75)[1]


def test_join_timeout_exits_with_explanation(start_job, make_tiny_flags):
    started = time.monotonic()
    ((_, stderr),) = wait_for_all(
        start_job("train", *make_tiny_flags(), "--join_timeout=1", hosts=[0]), 75
    )
    assert "Start the same command on every host" in stderr
    assert time.monotonic() - started < 60


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--process_count=2"], "must be set together"),
        (["--coordinator_address=h", "--process_count=2", "--process_index=0"], "Add a port"),
        (["--coordinator_address=h:1", "--process_count=2", "--process_index=2"], "from 0 to 1"),
        (["--gin.Data.readers=3"], "Try one of 1, 2, 4, 8"),
    ],
)
def test_invalid_flags_are_rejected_before_connecting(
    get_cli_error, make_tiny_flags, flags, message
):
    assert message in get_cli_error("train", *make_tiny_flags(), *flags)


class ConnectionAttemptError(Exception):
    """Raised in place of JAX's coordination service and client, so that no socket is opened."""


@pytest.fixture
def get_visible_devices(monkeypatch):
    """Runs `initialize` with JAX's cluster detection, and returns the GPUs that JAX selects."""
    updates = {}

    def reject_connection(*args, **kwargs):
        raise ConnectionAttemptError

    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "MPI_", "MV2_")) or "VISIBLE_DEVICES" in name:
            monkeypatch.delenv(name)
    for name in ("get_distributed_runtime_service", "get_distributed_runtime_client"):
        monkeypatch.setattr(jax_distributed._jax, name, reject_connection)
    monkeypatch.setattr(jax_distributed, "global_state", jax_distributed.State())
    monkeypatch.setattr(jax_distributed.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(jax_distributed.config, "update", updates.__setitem__)
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)

    def initialize(environment, gpu_count, address=None):
        def write_count(pointer):
            pointer.contents.value = gpu_count
            return 0

        def load_driver(name):
            if gpu_count is None:
                raise OSError(name)
            return SimpleNamespace(cuInit=lambda flags: 0, cuDeviceGetCount=write_count)

        monkeypatch.setattr(ctypes, "CDLL", load_driver)
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(ConnectionAttemptError):
            distributed.initialize(
                *((address, 16, 1) if address else (None, None, None)), timeout_seconds=1
            )
        return updates.get("jax_cuda_visible_devices", "all")

    return initialize


def make_slurm_environment(tasks_per_node, local_rank, node_index=0, **variables):
    return {
        "SLURM_JOB_ID": 1,
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": 16,
        "SLURM_PROCID": 1,
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_NODEID": node_index,
        "SLURM_LOCALID": local_rank,
        **variables,
    }


def make_open_mpi_environment(task_count, local_rank):
    return {
        "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1",
        "OMPI_COMM_WORLD_SIZE": 16,
        "OMPI_COMM_WORLD_RANK": 1,
        "OMPI_COMM_WORLD_LOCAL_SIZE": task_count,
        "OMPI_COMM_WORLD_LOCAL_RANK": local_rank,
    }


@pytest.mark.parametrize("address", [None, "127.0.0.1:1"], ids=["multihost", "explicit_flags"])
@pytest.mark.parametrize(
    ("environment", "gpu_count", "expected"),
    [
        (make_slurm_environment("1(x16)", 0, 1), 8, "all"),
        (make_slurm_environment("8(x2)", 5, 1), 8, "5"),
        (make_slurm_environment("2(x8)", 1), 8, "4,5,6,7"),
        (make_slurm_environment("2(x3),4,1(x6)", 1, 3), 8, "2,3"),
        (make_slurm_environment("2(x3),4,1(x6)", 0, 4), 8, "all"),
        # Slurm has bound each task to its GPUs, so the visible ones are numbered from 0.
        (make_slurm_environment("8(x2)", 5), 1, "all"),
        (make_slurm_environment("2(x8)", 1, SLURM_GPUS_PER_TASK="h100:4"), 4, "all"),
        (make_slurm_environment("2(x8)", 1, SLURM_GPUS_ON_NODE=8), 4, "all"),
        # --gpus-per-task=4 --gpu-bind=none
        (make_slurm_environment("2", 1, SLURM_GPUS_PER_TASK=4, SLURM_GPUS_ON_NODE=8), 8, "4,5,6,7"),
        # No CUDA driver.
        (make_slurm_environment("2(x8)", 1, ROCR_VISIBLE_DEVICES="4,5,6,7"), None, "2,3"),
        (make_slurm_environment("8(x2)", 5), None, "5"),
        (make_slurm_environment("8(x2)", 5, JAX_LOCAL_DEVICE_IDS="0,7"), 8, "0,7"),
        (make_open_mpi_environment(1, 0), 8, "all"),
        (make_open_mpi_environment(8, 3), 8, "3"),
        (make_slurm_environment("1(x4)", 0) | make_open_mpi_environment(4, 3), 8, "6,7"),
    ],
)
def test_process_opens_its_subset_of_local_gpus(
    get_visible_devices, environment, gpu_count, expected, address
):
    assert get_visible_devices(environment, gpu_count, address) == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "all"),
        ({"SLURM_LOCALID": 0, "SLURM_NODEID": 0, "SLURM_TASKS_PER_NODE": 8}, "all"),  # No srun.
        ({"MPI_LOCALRANKID": 2, "MPI_LOCALNRANKS": 4}, "4,5"),
        ({"MV2_COMM_WORLD_LOCAL_RANK": 2, "MV2_COMM_WORLD_LOCAL_SIZE": 8}, "2"),
    ],
)
def test_explicit_process_flags_with_undetected_launcher(
    get_visible_devices, environment, expected
):
    assert get_visible_devices(environment, 8, "127.0.0.1:1") == expected


def test_gpus_left_unused_by_an_uneven_division_are_reported(get_visible_devices, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "t5jax.parallel.local_devices.log.warning", lambda text, *args: warnings.append(text % args)
    )
    assert get_visible_devices(make_slurm_environment("3", 0), 8) == "0,1"
    assert "leaves 2 unused" in warnings[0]


def test_open_mpi_5_without_mpi4py_is_a_user_error(get_visible_devices, monkeypatch):
    monkeypatch.setattr("jax._src.clusters.mpi4py_cluster.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"requires mpi4py.*Give --coordinator_address"):
        get_visible_devices(make_open_mpi_environment(8, 3) | {"OMPI_VERSION": "5.0.7"}, 8)
