"""A fine-tuning run that version 0.3.0 wrote. Never regenerate the fixture or its continuation."""

import json
import shutil
from pathlib import Path

import pytest

import t5jax
from t5jax.checkpoints import open_checkpoint
from tests import support


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The run names its files relative to the working directory. Its initial checkpoint is gone."""
    shutil.copytree(support.FIXTURES / "format_1_finetuned", tmp_path / "copy", symlinks=True)
    monkeypatch.chdir(tmp_path / "copy")
    return Path("run")


def test_best_checkpoint_opens_with_its_prefix(run, vocabulary):
    assert open_checkpoint(str(run)).step == 4
    assert t5jax.load(run).tokenize("fog") == [*vocabulary.encode(["a: fog"])[0].tolist(), 1]


def test_resume_matches_the_recorded_continuation(run_cli, run):
    settings = {"MODEL_DIR": run, "BATCH_SIZE": 4, "LEARNING_RATE": 0.03, "EVAL_PERIOD": 4}
    flags = support.make_gin_flags(**settings, TRAIN_STEPS=14)
    log = run_cli("train", "--gin_file=gin/runs/finetune.gin", *flags).err
    assert "training data" not in log
    lines = support.read_metrics(run)
    expected = json.loads(Path("continuation.json").read_text())
    for line, expected_line in zip(
        [entry for entry in lines if entry["step"] > 8], expected, strict=True
    ):
        assert {key: line[key] for key in expected_line} == pytest.approx(expected_line, rel=1e-4)
    ranks = {
        entry["step"]: (entry["eval/score"], -entry["eval/loss"])
        for entry in lines
        if "eval/score" in entry
    }
    assert (run / "best").resolve().name == f"checkpoint_{max(ranks, key=ranks.get)}"


def test_stored_config_resumes_with_a_warning_for_a_removed_setting(run_cli, run):
    log = run_cli("train", f"--gin_file={run}/config.gin", "--gin.TRAIN_STEPS=9").err
    assert "Data.pack_tightly has no effect in t5jax" in log
    assert "Resuming" in log
    assert "packed its rows in order" not in log
    assert "pack_tightly" not in (run / "config.gin").read_text()


def test_stored_decoding_limit_does_not_truncate_training_targets(run_cli, tmp_path, vocabulary):
    """The fixture's run has `Decoding.max_length = 8`."""
    target = "the bay " * 10 + "tower"
    (tmp_path / "long.csv").write_text(f"input,target\nfog,{target}\n")
    flags = support.make_gin_flags(
        INITIAL_CHECKPOINT_PATH=support.FIXTURES / "format_1_finetuned" / "run",
        TRAIN_FILES=tmp_path / "long.csv",
        Data__pack=False,
    )
    output = run_cli("preview", "--gin_file=gin/runs/finetune.gin", *flags, "--json", "-n1").out
    assert json.loads(output)["targets"] == [*vocabulary.encode([target])[0].tolist(), 1]
