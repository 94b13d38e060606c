"""The quickstart and installation, on real text."""

import math
import shutil
import subprocess
import sys
from collections import Counter

import jax
import numpy as np
import pytest

from t5jax.config.parsing import load_config
from t5jax.data.examples import Batch
from t5jax.data.unpacking import unpack_batch
from t5jax.setup.training_run import create_training_run
from t5jax.training.validation_data import ValidationData
from tests import support


def assert_learned_from_context(run):
    """Asserts that the validation loss, without sentinels and EOS, depends on the inputs."""
    model, params = support.load_model_and_params(run)
    training_run = create_training_run(load_config([str(run / "config.gin")], [f"MODEL_DIR={run}"]))
    pipeline = training_run.pipeline
    (rows,) = ValidationData(pipeline, training_run.config).loss_rows.values()
    inputs, input_segments, targets, segments = rows.batch
    is_word = (targets > 1) & ~np.isin(targets, pipeline.vocabulary.sentinel_ids)

    def compute_loss(inputs, input_segments):
        batch = unpack_batch(model.config, Batch(inputs, input_segments, targets, segments))
        states = model.compute_states(params, batch)
        log_probabilities = jax.nn.log_softmax(model.compute_logits(params, states))
        target_scores = np.take_along_axis(np.asarray(log_probabilities), targets[..., None], -1)
        return -target_scores[is_word].mean()

    # The unigram entropy of the validation words, a lower bound for any unigram model.
    frequencies = np.array(list(Counter(targets[is_word].tolist()).values())) / is_word.sum()
    entropy = -(frequencies * np.log(frequencies)).sum()
    loss = compute_loss(inputs, input_segments)
    swapped_loss = compute_loss(np.roll(inputs, 1, 0), np.roll(input_segments, 1, 0))
    print(f"word loss {loss:.3f}, unigram entropy {entropy:.3f}, swapped inputs {swapped_loss:.3f}")
    assert loss < entropy - 0.2
    assert swapped_loss > loss + 0.2


@pytest.mark.slow
def test_make_pretrain_learns_from_context(tmp_path):
    run = tmp_path / "it's a run"
    command = ["make", "pretrain", f"MODEL_DIR={run}", f"VENV={sys.prefix}", "ARGS="]
    result = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Prediction: [0]") == 4
    assert_learned_from_context(run)


def test_quickstart_recipe_runs(run_cli, tmp_path):
    flags = support.make_gin_flags(MODEL_DIR=tmp_path, TRAIN_STEPS=2, EVAL_STEPS=1)
    assert (
        run_cli("train", "--gin_file", "gin/recipes/quickstart.gin", *flags).out.count("Target:")
        == 4
    )
    assert support.read_metrics(tmp_path)[0]["loss"] == pytest.approx(math.log(2048), abs=0.7)


@pytest.mark.slow
@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_runs_quickstart_outside_checkout(tmp_path, install_method):
    def run_command(*command):
        result = subprocess.run(
            list(map(str, command)), cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    uv = sys.executable, "-m", "uv"
    package = f"git+{support.ROOT.as_uri()}"
    if install_method == "wheel":
        run_command("git", "clone", support.ROOT, "clone")
        run_command(*uv, "build", "clone", "--out-dir", "dist")
        shutil.rmtree(tmp_path / "clone")
        (package,) = (tmp_path / "dist").glob("*.whl")
    run_command(*uv, "venv", "--python", sys.executable, "env")
    constraints = support.ROOT / "constraints.txt"
    run_command(
        *uv, "pip", "install", "--python", "env/bin/python", package, "--constraint", constraints
    )
    flags = "--gin_file=gin/recipes/quickstart.gin", "--gin.TRAIN_STEPS=20"
    assert "Target:" in run_command(tmp_path / "env/bin/t5jax", "train", *flags)
    assert (tmp_path / "runs" / "quickstart" / "checkpoint_20").is_dir()
    shutil.rmtree(tmp_path / "env")


@pytest.mark.full
def test_t5_small_learns_real_text(run_cli, test_data_root, t5_vocabulary, tmp_path):
    flags = support.make_gin_flags(
        TRAIN_FILES=test_data_root / "data/text_en/*",
        MODEL_DIR=tmp_path,
        TRAIN_STEPS=80,
        BATCH_SIZE=4,
        EVAL_STEPS=8,
    )
    run_cli(
        "train", "--gin_file=gin/runs/pretrain.gin", "--gin_file=gin/sizes/t5/small.gin", *flags
    )
    first, *_, last = support.read_metrics(tmp_path)
    assert first["loss"] == pytest.approx(math.log(32128), abs=0.7)
    assert last["eval/loss"] < 7
