"""From a pretrained tiny model to a fine-tuned, evaluated and exported one."""

import json
import random

import pytest

import t5jax
from t5jax.checkpoints.discovery import list_committed_checkpoints
from t5jax.config.parsing import load_config
from t5jax.setup.training_run import create_training_run
from t5jax.training.preemption import TrainingInterrupted
from t5jax.training.validation import Validator
from tests import support
from tests.checkpoints.test_conversion import assert_matches_transformers
from tests.support import read_metrics


def write_pairs(path, count, seed):
    """Writes a task of naming the color in a text, as CSV with a BOM, semicolons and CRLF."""
    rng, rows = random.Random(seed), ["\ufeffText;Label"]
    for _ in range(count):
        color = rng.choice(["red", "green", "blue"])
        words = [*rng.choices(support.WORDS[:20], k=rng.randint(1, 3)), color]
        rows.append(f"{' '.join(rng.sample(words, len(words)))};{color}")
    path.write_text("\r\n".join(rows), newline="")
    return path


@pytest.fixture
def make_finetuning_args(pretrained_run, tmp_path):
    def make_command(**settings):
        defaults = {
            "INITIAL_CHECKPOINT_PATH": pretrained_run,
            "MODEL_DIR": tmp_path / "run",
            "TRAIN_FILES": write_pairs(tmp_path / "train.csv", 400, 0),
            "VALIDATION_FILES": write_pairs(tmp_path / "dev.csv", 60, 1),
            "TASK_FEATURE_LENGTHS": {"inputs": 32, "targets": 8},
            "LEARNING_RATE": 0.03,
            "LOG_PERIOD": 1000,
            "BATCH_SIZE": 8,
        }
        return (
            "train",
            "--gin_file=gin/runs/finetune.gin",
            *support.make_gin_flags(**defaults | settings),
        )

    return make_command


def test_finetune_evaluate_and_export(run_cli, run_peer_script, make_finetuning_args, tmp_path):
    run_cli(*make_finetuning_args(TRAIN_STEPS=1200, EVAL_PERIOD=400, INPUT_PREFIX="a:"))
    best = tmp_path / "run" / "best"
    run_cli(
        "eval",
        "--checkpoint",
        best,
        "--files",
        tmp_path / "dev.csv",
        "--output-dir",
        tmp_path / "out",
    )
    results = json.loads((tmp_path / "out" / "results.json").read_text())["files"]
    assert results["accuracy"] > 90
    assert results["macro_f1"] == max(
        line.get("eval/score", 0) for line in read_metrics(tmp_path / "run")
    )

    assert "'a:'" in run_cli("export", "--checkpoint", best, "--output", tmp_path / "exported").out
    texts = ["a: fog red bay", "a: blue tower", "a: island green"]
    (peer_results,) = run_peer_script("predict.py", [tmp_path / "exported", texts, True])
    assert [result["prediction"] for result in peer_results] == ["red", "blue", "green"]
    predictions = assert_matches_transformers(tmp_path / "exported", texts, peer_results, 1e-4)
    assert predictions == ["red", "blue", "green"]
    assert t5jax.load(best).score("blue tower", "blue") == t5jax.load(best).score(texts[1], "blue")


def test_best_checkpoint_is_kept_and_early_stopping_triggers(
    run_cli, make_finetuning_args, tmp_path
):
    run_directory = tmp_path / "run"
    flags = make_finetuning_args(
        TRAIN_STEPS=5000, EVAL_PERIOD=100, PATIENCE=3, KEEP_CHECKPOINTS=2, SAVE_PERIOD=100
    )
    assert "Stopped early" in run_cli(*flags).err
    scores = {
        line["step"]: line["eval/score"]
        for line in read_metrics(run_directory)
        if "eval/score" in line
    }
    losses = {
        line["step"]: line["eval/loss"]
        for line in read_metrics(run_directory)
        if "eval/score" in line
    }
    last_step = max(scores, key=scores.get) + 300
    best_step = max(scores, key=lambda step: (scores[step], -losses[step]))
    assert max(scores) == last_step
    assert (run_directory / "best").resolve().name == f"checkpoint_{best_step}"
    assert set(list_committed_checkpoints(run_directory)) == {best_step, last_step - 100, last_step}
    assert "Stopped early" in run_cli(*flags).err
    assert read_metrics(run_directory)[-1]["step"] == last_step


def test_truncated_examples_are_counted_before_and_during_training(
    run_cli, make_finetuning_args, tmp_path
):
    (tmp_path / "long.tsv").write_text("fog bay\tred\n" * 3 + "fog " * 50 + "\tred\n")
    output = run_cli(
        *make_finetuning_args(
            TRAIN_FILES=tmp_path / "long.tsv", VALIDATION_FILES=None, TRAIN_STEPS=2
        )
    ).err
    assert "1 of 4 examples of files are too long" in output
    assert "would fit them all" in output
    assert read_metrics(tmp_path / "run")[-1]["cut_examples"] > 0


def test_lengths_are_measured_and_dropout_is_enabled_for_t5_1_1(
    make_finetuning_args, tmp_path, vocabulary_file
):
    (tmp_path / "long.tsv").write_text("fog bay\tred\n" * 3 + "the " * 50 + "\tred\n")
    settings = {
        "TRAIN_FILES": tmp_path / "long.tsv",
        "TASK_FEATURE_LENGTHS": None,
        "TRAIN_EPOCHS": 100,
    }
    flags = make_finetuning_args(
        **settings, INITIAL_CHECKPOINT_PATH=None, VOCABULARY_PATH=vocabulary_file
    )[2:]
    files = ["gin/runs/finetune.gin", "gin/sizes/t5_1_1/tiny.gin"]
    training_run = create_training_run(
        load_config(files, [flag.removeprefix("--gin.") for flag in flags])
    )
    assert training_run.config.dropout_rate == 0.1
    assert not any(packed.truncated_count for packed in training_run.pipeline.sample_batches)
    assert (
        training_run.pipeline.lengths.inputs
        < 8 + training_run.pipeline.get_task_statistics()[0].max_lengths.inputs
    )
    assert training_run.total_steps * training_run.pipeline.examples_per_step == pytest.approx(
        400, rel=0.1
    )


@pytest.mark.parametrize(
    ("recipe", "task"),
    [
        ("cola", None),
        ("glue", None),
        ("super_glue", None),
        ("squad", None),
        ("translation", "wmt_en_ro"),
        ("summarisation", None),
    ],
)
def test_every_finetuning_recipe_trains(
    run_cli, pretrained_run, test_data_root, tmp_path, recipe, task
):
    settings = {
        "INITIAL_CHECKPOINT_PATH": pretrained_run,
        "MODEL_DIR": tmp_path,
        "DATA_DIR": test_data_root / "data",
        "TASK_FEATURE_LENGTHS": {"inputs": 32, "targets": 8},
        "BATCH_SIZE": 8,
        "TRAIN_STEPS": 2,
        "EVAL_STEPS": 1,
        "EVALUATOR_NUM_EXAMPLES": 2,
        "Decoding__max_length": 4,
        **({"MIXTURE_OR_TASK_NAME": task} if task else {}),
    }
    if recipe == "summarisation":  # Only a sample of the test split is available.
        settings |= {"Data__train_split": "test", "Data__validation_split": "test"}
    run_cli("train", f"--gin_file=gin/recipes/{recipe}.gin", *support.make_gin_flags(**settings))
    last_metrics = read_metrics(tmp_path)[-1]
    assert {"eval/loss", "eval/score"} <= last_metrics.keys()
    assert ("eval/glue_stsb/pearson" in last_metrics) == (recipe == "glue")


def test_run_interrupted_during_evaluation_links_best_on_resume(
    run_cli, make_finetuning_args, tmp_path, monkeypatch
):
    def raise_interrupt(*_):
        raise TrainingInterrupted(2)

    flags = make_finetuning_args(TRAIN_STEPS=2)
    with monkeypatch.context() as patch:
        patch.setattr(Validator, "compute_metrics", raise_interrupt)
        run_cli(*flags, status=130)
    run_cli(*flags)
    assert (tmp_path / "run" / "best").resolve().name == "checkpoint_2"
    assert [line["step"] for line in read_metrics(tmp_path / "run") if "eval/score" in line] == [2]


def test_finished_run_rejects_changes_without_further_steps(
    run_cli, get_cli_error, make_finetuning_args, tmp_path
):
    run_cli(*make_finetuning_args(TRAIN_STEPS=2))
    assert (
        "Nothing is left to train"
        in run_cli(*make_finetuning_args(TRAIN_STEPS=2, LOG_PERIOD=7)).err
    )
    assert "LEARNING_RATE" in get_cli_error(*make_finetuning_args(TRAIN_STEPS=2, LEARNING_RATE=0.1))
    other = write_pairs(tmp_path / "other.csv", 50, 2)
    assert "the training data" in get_cli_error(
        *make_finetuning_args(TRAIN_STEPS=2, TRAIN_FILES=other)
    )
    assert "from here on" in run_cli(*make_finetuning_args(TRAIN_STEPS=3, LEARNING_RATE=0.1)).err


def test_model_reuses_its_finetuning_columns(run_cli, make_finetuning_args, tmp_path):
    rows = [
        f"old {n},{text[:20]},{n % 2},x" for n, text in enumerate(support.generate_documents(20))
    ]
    path = tmp_path / "a.csv"
    path.write_text("\n".join(["title,text,rating,label", *rows]))
    columns = {"INPUT_COLUMN": ["title", "text"], "TARGET_COLUMN": "rating"}
    run_cli(
        *make_finetuning_args(TRAIN_STEPS=2, TRAIN_FILES=path, VALIDATION_FILES=None, **columns)
    )
    model_flags = "--checkpoint", tmp_path / "run", "--max-length", 4
    assert (
        "input: title, text; target: rating;" in run_cli("eval", *model_flags, "--files", path).err
    )
    assert '"title: old 0 text: ' in run_cli("predict", *model_flags, "--input", path, "--json").out
    other_table = "--input", tmp_path / "dev.csv"
    assert "also has 'title'" in run_cli("predict", *model_flags, *other_table, status=1).err
    assert (
        "input: Text" in run_cli("predict", *model_flags, *other_table, "--input-column=text").err
    )


def test_measured_lengths_fit_validation_examples(make_finetuning_args, tmp_path, vocabulary):
    (tmp_path / "long.csv").write_text(f"text,label\n{'the bay ' * 40},red")
    flags = make_finetuning_args(TRAIN_STEPS=1, VALIDATION_FILES=tmp_path / "long.csv")[2:]
    bindings = [flag.removeprefix("--gin.") for flag in flags if "LENGTHS" not in flag]
    pipeline = create_training_run(load_config(["gin/runs/finetune.gin"], bindings)).pipeline
    assert pipeline.lengths.inputs > len(vocabulary.encode(["the bay " * 40])[0])
