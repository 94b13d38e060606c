"""Fault injection in a real subprocess. Kills and signals are tested in test_process.py.

The runs before and after a fault are in-process, which is faster.
"""

import re
import resource
import shutil
import signal

import pytest

from t5jax.checkpoints.discovery import COMMIT_FILE, list_committed_checkpoints
from tests import support
from tests.support import (
    assert_checkpoints_identical,
    read_metrics_without_timings,
    start_t5jax,
    wait_for_exit,
    wait_until,
)


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


def wait_for_error_message(process):
    """Returns the error message, which must be the only one and the last line of stderr."""
    lines = wait_for_exit(process, 1)[1].splitlines()
    assert [line for line in lines if line.startswith("t5jax: error: ")] == lines[-1:]
    return lines[-1]


@pytest.fixture(
    params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["in_process", "subprocess"]
)
def use_subprocess(request):
    """Whether to use a subprocess for a fault that can also be tested in-process."""
    return request.param


@pytest.fixture
def get_train_error(get_cli_error, make_tiny_flags, use_subprocess):
    def run_failing_command(**settings):
        command = "train", *make_tiny_flags(**settings)
        return (
            wait_for_error_message(start_t5jax(*command))
            if use_subprocess
            else get_cli_error(*command)
        )

    return run_failing_command


@pytest.mark.parametrize(
    ("max_file_bytes", "filename_pattern"),
    [(8000, r"checkpoint_\d+"), pytest.param(1, r"metrics\.jsonl", marks=pytest.mark.slow)],
)
def test_full_disk_error_names_the_file_and_resume_is_bitwise_identical(
    run_cli, make_tiny_flags, run_directory, max_file_bytes, filename_pattern
):
    settings = {"TRAIN_STEPS": 400, "SAVE_PERIOD": 100, "KEEP_CHECKPOINTS": 2}
    # The log period makes `filename_pattern` the first file to exceed the limit.
    settings["LOG_PERIOD"] = 1 if max_file_bytes == 1 else 50
    reference_directory = run_directory.with_name("reference")
    run_cli("train", *make_tiny_flags(**settings, MODEL_DIR=reference_directory))
    process = start_t5jax("train", *make_tiny_flags(**settings))
    wait_until((run_directory / "checkpoint_100").exists, process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    assert re.search(
        f"{filename_pattern} could not be saved.* Is the disk full", wait_for_error_message(process)
    )
    step = max(list_committed_checkpoints(run_directory))
    assert f"at step {step} of" in run_cli("train", *make_tiny_flags(**settings)).err
    assert_checkpoints_identical(run_directory, reference_directory)
    assert read_metrics_without_timings(run_directory) == read_metrics_without_timings(
        reference_directory
    )
    assert not list(run_directory.glob("*tmp*"))


def flip_weight_bit(checkpoint):
    largest = max((checkpoint / "weights").rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 4
    largest.write_bytes(content)


def truncate_optimizer_files(checkpoint):
    for path in (checkpoint / "optimizer").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:20])


def corrupt_manifest(checkpoint):
    path = checkpoint / "manifest" / "metadata"
    path.write_text(path.read_text().replace('"logged_step": ', '"logged_step": 1'))


def test_restore_falls_back_past_corrupt_checkpoints(run_cli, make_tiny_flags, run_directory):
    flags = make_tiny_flags(SAVE_PERIOD=2, TRAIN_STEPS=8)
    run_cli("train", *flags)
    reference_directory = shutil.copytree(run_directory, run_directory.with_name("reference"))
    corruptions = {4: flip_weight_bit, 6: truncate_optimizer_files, 8: corrupt_manifest}
    for step, corrupt in corruptions.items():
        corrupt(run_directory / f"checkpoint_{step}")
    stderr = wait_for_exit(start_t5jax("train", *flags))[1]
    for step in corruptions:
        assert f"checkpoint_{step} is corrupt" in stderr
        assert (run_directory / f"checkpoint_{step}.damaged").exists()
    assert "at step 2 of 8" in stderr
    assert_checkpoints_identical(run_directory, reference_directory)
    assert read_metrics_without_timings(run_directory) == read_metrics_without_timings(
        reference_directory
    )


def test_partially_deleted_checkpoint_is_removed_and_complete_ones_are_kept(
    run_cli, make_tiny_flags, run_directory
):
    run_cli("train", *make_tiny_flags(SAVE_PERIOD=2))
    shutil.rmtree(run_directory / "checkpoint_2" / "weights")
    (run_directory / "checkpoint_2").rename(
        run_directory / "checkpoint_2.orbax-checkpoint-tmp-deleting"
    )
    for step in (4, 6):  # As an incomplete copy might leave them.
        (run_directory / f"checkpoint_{step}" / COMMIT_FILE).unlink()
    assert "at step 6 of 8" in run_cli("train", *make_tiny_flags(TRAIN_STEPS=8)).err
    assert sorted(path.name for path in run_directory.glob("checkpoint_*")) == [
        f"checkpoint_{n}" for n in (4, 6, 8)
    ]


def test_concurrent_run_in_same_directory_is_rejected(
    run_cli, get_cli_error, make_tiny_flags, run_directory
):
    flags = make_tiny_flags(TRAIN_STEPS=100_000, LOG_PERIOD=1000)
    process = start_t5jax("train", *flags)
    try:
        wait_until(lambda: (run_directory / "metrics.jsonl").exists(), process)
        assert "Another run is using" in get_cli_error("train", *flags)
        wait_until(lambda: (run_directory / "metrics.jsonl").stat().st_size, process)
    finally:
        process.terminate()
    assert "The same command resumes" in wait_for_exit(process, 128 + signal.SIGTERM)[1]


def test_non_finite_loss_stops_the_run_without_saving(
    run_cli, get_train_error, make_tiny_flags, run_directory
):
    run_cli("train", *make_tiny_flags())
    reference_directory = shutil.copytree(run_directory, run_directory.with_name("reference"))
    assert "not finite at step 8" in get_train_error(
        TRAIN_STEPS=50, LEARNING_RATE=1e38, SAVE_PERIOD=10
    )
    assert list(list_committed_checkpoints(run_directory)) == [6]
    assert_checkpoints_identical(run_directory, reference_directory)


def test_changes_on_resume_are_rejected_or_logged(
    run_cli, get_train_error, make_tiny_flags, tmp_path, corpus, use_subprocess
):
    run_cli("train", *make_tiny_flags())
    assert "Model.d_ff is 64, but 32 in" in get_train_error(Model__d_ff=64)
    assert "another MODEL_DIR" in get_train_error(Optimizer__kind="adamw")
    run_cli("vocab", "--input", corpus, "--output", tmp_path / "other.model", "--size", 300)
    assert re.search(
        "has 384 ids, .* has 400", get_train_error(VOCABULARY_PATH=tmp_path / "other.model")
    )
    larger_corpus = support.write_corpus(tmp_path / "more.jsonl", 1100)
    command = "train", *make_tiny_flags(TRAIN_FILES=larger_corpus, TRAIN_STEPS=8)
    assert "data, or the code" in (
        wait_for_exit(start_t5jax(*command))[1] if use_subprocess else run_cli(*command).err
    )
