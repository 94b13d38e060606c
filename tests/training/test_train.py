"""End-to-end runs of `t5jax train`, in-process."""

import json
import math
import re
import shutil
import time

import jax
import pytest

from t5jax.checkpoints.discovery import list_committed_checkpoints
from t5jax.data.shuffle import blocks
from t5jax.training.checkpoint_saver import CheckpointSaver
from t5jax.training.loss import Loss
from t5jax.training.step import Trainer
from tests import support
from tests.support import assert_checkpoints_identical, read_metrics, read_metrics_without_timings


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


def list_saved_steps(run_directory):
    return list(list_committed_checkpoints(run_directory))


def test_run_writes_config_metrics_events_and_checkpoints(run_cli, make_tiny_flags, run_directory):
    output = run_cli("train", *make_tiny_flags(SAVE_PERIOD=4, EVAL_PERIOD=3))
    assert output.out == ""
    assert re.search(r"Step 4/6: loss \d\.\d+, [\d,]+ tokens/s, \d\d:\d\d left", output.err)
    assert re.search(r"about 48 examples and [\d,]+ tokens", output.err)
    assert re.search(r"[\d.]+ epochs", output.err)
    assert list_saved_steps(run_directory) == [4, 6]
    lines = read_metrics(run_directory)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 6]
    assert [line["step"] for line in lines if "eval/loss" in line] == [3, 6]
    assert lines[0]["loss"] == pytest.approx(math.log(384), abs=0.8)
    assert lines[-1]["learning_rate"] == pytest.approx(0.01)
    assert lines[-1]["eval/perplexity"] == pytest.approx(math.exp(lines[-1]["eval/loss"]))

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_directory)).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in lines])

    run_cli(
        "train",
        "--gin_file",
        run_directory / "config.gin",
        f"--gin.MODEL_DIR={run_directory}_again",
    )
    assert_checkpoints_identical(run_directory, f"{run_directory}_again")


def test_finished_run_can_be_moved_and_extended(
    run_cli, make_tiny_flags, run_directory, tmp_path, monkeypatch
):
    run_cli("train", *make_tiny_flags(MODEL_DIR=tmp_path / "uninterrupted", TRAIN_STEPS=10))
    monkeypatch.chdir(tmp_path)
    run_cli("train", *make_tiny_flags(MODEL_DIR="first"))
    shutil.move("first", run_directory)
    original_metrics = (run_directory / "metrics.jsonl").read_bytes()
    run_cli("train", *make_tiny_flags())
    assert (run_directory / "metrics.jsonl").read_bytes() == original_metrics
    assert (
        "TRAIN_STEPS was 6, and is 10 from here on"
        in run_cli("train", *make_tiny_flags(TRAIN_STEPS=10)).err
    )
    assert_checkpoints_identical(run_directory, tmp_path / "uninterrupted")
    assert (
        read_metrics_without_timings(run_directory)[-1]
        == read_metrics_without_timings(tmp_path / "uninterrupted")[-1]
    )


def test_resumed_run_keeps_its_stored_settings(run_cli, make_tiny_flags, run_directory):
    run_cli("train", *make_tiny_flags(Z_LOSS=0.5))
    run_cli("train", *make_tiny_flags(TRAIN_STEPS=8))
    assert Loss().z_loss != 0.5
    assert "Z_LOSS = 0.5" in (run_directory / "config.gin").read_text()


def test_format_1_fixture_opens_and_resumes(run_cli, run_directory, tmp_path):
    """`continuation.json` was recorded with the fixture. Never regenerate either."""
    fixture = support.FIXTURES / "format_1"
    shutil.copytree(fixture, run_directory)
    corpus = support.write_corpus(tmp_path / "corpus.jsonl")
    flags = support.make_gin_flags(MODEL_DIR=run_directory, TRAIN_FILES=corpus, TRAIN_STEPS=8)
    log = run_cli("train", *flags).err
    assert "training data" not in log
    assert "The order of the data changes at step 4: the run packed its rows in order" in log
    expected = json.loads((fixture / "continuation.json").read_text())
    actual = [line for line in read_metrics_without_timings(run_directory) if line["step"] > 4]
    expected[-1].pop("eval/loss")  # Its validation rows depended on the batch size.
    for line, expected_line in zip(actual, expected, strict=True):
        assert {key: line[key] for key in expected_line} == pytest.approx(expected_line, rel=1e-4)


def test_parse_error_saves_and_stops_and_can_be_skipped(
    run_cli, get_cli_error, make_tiny_flags, run_directory, tmp_path, corpus, monkeypatch
):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 4000)
    path = tmp_path / "broken.jsonl"
    path.write_text(support.write_corpus(path, 2500).read_text() + "{oops\n")
    settings = {"TRAIN_FILES": path, "VALIDATION_FILES": corpus, "SHUFFLE_TRAIN_EXAMPLES": False}
    flags = make_tiny_flags(**settings, TRAIN_STEPS=1400, LOG_PERIOD=100, SAVE_PERIOD=5000)
    assert "broken.jsonl, line 2501: it is not valid JSON" in get_cli_error("train", *flags)
    (stopped_step,) = list_saved_steps(run_directory)
    assert stopped_step > 500
    output = run_cli("train", *flags, "--gin.Data.skip_broken_lines=True").err
    assert f"at step {stopped_step:,}" in output
    assert "Skipped 1 broken line" in output


@pytest.mark.parametrize("name", ["config.gin", "metrics.jsonl", "checkpoint_5/checkpoint"])
def test_foreign_files_are_not_overwritten(get_cli_error, make_tiny_flags, run_directory, name):
    (run_directory / name).parent.mkdir(parents=True)
    (run_directory / name).write_text("user data")
    assert "is not from a t5jax run" in get_cli_error("train", *make_tiny_flags())
    assert (run_directory / name).read_text() == "user data"


def test_only_temporary_and_expired_checkpoints_are_pruned(
    run_cli, make_tiny_flags, run_directory, tmp_path
):
    run_cli("train", *make_tiny_flags(SAVE_PERIOD=3, TRAIN_STEPS=8, Run__save_minutes=1e-9))
    assert list_saved_steps(run_directory) == [3, 6, 7, 8]
    run_cli(
        "train", *make_tiny_flags(MODEL_DIR=tmp_path / "few", SAVE_PERIOD=1, KEEP_CHECKPOINTS=3)
    )
    assert list_saved_steps(tmp_path / "few") == [4, 5, 6]


def test_duration_in_epochs(run_cli, make_tiny_flags, run_directory, vocabulary):
    run_cli("train", *make_tiny_flags(TRAIN_STEPS=None, TRAIN_EPOCHS=0.25, LOG_PERIOD=1000))
    token_count = sum(map(len, vocabulary.encode(support.generate_documents(1000))))
    examples_per_epoch = token_count / 35  # 35 tokens give 32 inputs and 8 targets.
    assert read_metrics(run_directory)[-1]["examples"] == pytest.approx(
        examples_per_epoch / 4, rel=0.05
    )


@pytest.mark.slow
def test_evaluation_uses_no_dropout(run_cli, make_tiny_flags, tmp_path):
    for rate in (0.1, 0.5):
        model_directory = tmp_path / str(rate)
        run_cli(
            "train",
            *make_tiny_flags(
                MODEL_DIR=model_directory, DROPOUT_RATE=rate, LEARNING_RATE=1e-12, TRAIN_STEPS=1
            ),
        )
    low_dropout, high_dropout = (read_metrics(tmp_path / str(rate))[0] for rate in (0.1, 0.5))
    assert low_dropout["loss"] != high_dropout["loss"]
    assert low_dropout["eval/loss"] == pytest.approx(high_dropout["eval/loss"], rel=1e-6)


def test_warm_start_counts_steps_from_zero(run_cli, make_tiny_flags, run_directory, tmp_path):
    run_cli("train", *make_tiny_flags())
    for keep, expected_message in (
        (False, "optimizer state is reset"),
        (True, "optimizer state is kept"),
    ):
        model_directory = tmp_path / str(keep)
        flags = make_tiny_flags(
            MODEL_DIR=model_directory,
            INITIAL_CHECKPOINT_PATH=run_directory,
            Run__keep_optimizer_state=keep,
        )
        assert expected_message in run_cli("train", *flags).err
        assert list_saved_steps(model_directory) == [6]
        assert (
            read_metrics(model_directory)[-1]["eval/loss"]
            < read_metrics(run_directory)[-1]["eval/loss"]
        )
    assert (
        read_metrics(tmp_path / "True")[-1]["loss"] != read_metrics(tmp_path / "False")[-1]["loss"]
    )


def test_training_continues_during_checkpoint_write(
    run_cli, make_tiny_flags, run_directory, monkeypatch
):
    def wait_for_later_steps(self):
        deadline = time.monotonic() + 60
        while support.read_last_logged_step(run_directory) < 6:
            assert time.monotonic() < deadline, "the loop is waiting for the save"
            time.sleep(0.01)
        committed_steps.append(list(list_committed_checkpoints(run_directory)))

    committed_steps = []
    monkeypatch.setattr(CheckpointSaver, "_prepare_commit", wait_for_later_steps)
    run_cli("train", *make_tiny_flags(SAVE_PERIOD=4, TRAIN_STEPS=7))
    assert committed_steps == [[], [4]]


def test_asynchronous_dispatch_is_bitwise_identical(
    run_cli, make_tiny_flags, run_directory, monkeypatch
):
    settings = {"TRAIN_STEPS": 11, "SAVE_PERIOD": 4, "EVAL_PERIOD": 5, "LOG_PERIOD": 3}
    run_cli("train", *make_tiny_flags(**settings, MODEL_DIR=run_directory.parent / "synchronous"))
    monkeypatch.setattr(Trainer, "max_pending_steps", 1)
    run_cli("train", *make_tiny_flags(**settings))
    assert support.read_metrics_without_timings(
        run_directory
    ) == support.read_metrics_without_timings(run_directory.parent / "synchronous")
    for step in (4, 8, 11):
        name = f"checkpoint_{step}"
        support.assert_checkpoints_identical(
            run_directory / name, run_directory.parent / "synchronous" / name
        )


def test_profile_steps_sets_the_traced_step_count(run_cli, make_tiny_flags, tmp_path):
    run_cli("train", *make_tiny_flags(Run__profile_steps=2, TRAIN_STEPS=8))
    (path,) = (tmp_path / "run" / "plugins" / "profile").glob("*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = (
        dict(event.stats) for plane in planes for line in plane.lines for event in line.events
    )
    assert (
        len({stats["run_id"] for stats in events if stats.get("hlo_module") == "jit__run_step"})
        == 2
    )
