"""`best` links to the saved checkpoint with the highest score on the current validation data."""

import math
import shutil

import pytest

from t5jax.training.progress import TrainProgress
from tests import support
from tests.training.test_finetuning import make_finetuning_args  # noqa: F401 (a fixture)


def test_tie_selects_lower_loss_without_resetting_patience():
    progress = TrainProgress()
    for step, score, loss in [(1, math.nan, 0.1), (2, 90, 0.5), (3, 90, 0.3), (4, 90, 0.4)]:
        progress.record_evaluation(step, score, loss)
    progress.record_evaluation(5, 89, 0.2)
    assert (progress.best_step, progress.evaluations_since_best) == (3, 3)


@pytest.fixture
def train(run_cli, make_finetuning_args):  # noqa: F811
    def train_model(**settings):
        defaults = {"SAVE_PERIOD": 20, "EVAL_PERIOD": 20, "EVALUATOR_NUM_EXAMPLES": 0}
        return run_cli(*make_finetuning_args(**defaults | settings)).err

    return train_model


def test_best_is_reselected_after_deletion_or_new_validation_data(train, tmp_path):
    run_directory, validation_file = tmp_path / "run", tmp_path / "validation.csv"
    validation_file.write_text("text,label\nfog red,red\nblue bay,blue\n")
    train(TRAIN_STEPS=80, VALIDATION_FILES=validation_file)
    losses = {line["step"]: line.get("eval/loss") for line in support.read_metrics(run_directory)}
    best_step = min((20, 40, 60, 80), key=losses.get)
    assert (run_directory / "best").resolve().name == f"checkpoint_{best_step}"

    # Labels that are not in the training data become less likely at every step.
    validation_file.write_text("text,label\nfog red,harbour\nblue bay,mountain\n")
    assert "have changed" in train(TRAIN_STEPS=81, VALIDATION_FILES=validation_file)
    assert (run_directory / "best").resolve().name == "checkpoint_20" != f"checkpoint_{best_step}"

    shutil.rmtree(run_directory / "checkpoint_20")
    assert "step 20, is missing" in train(TRAIN_STEPS=82, VALIDATION_FILES=validation_file)
    assert (run_directory / "best").resolve().name == "checkpoint_40"

    train(TRAIN_STEPS=83, VALIDATION_FILES=validation_file, Run__keep_best=False)
    assert not (run_directory / "best").is_symlink()
