"""A small version of the T5 paper's tables of architectures and objectives (2, 4, 5 and 7).

Each row pretrains a tiny model with the paper's recipe, then fine-tunes it on SST-2 and on Multi30k
English to German together. Run the same command again to resume.
"""

import argparse
from pathlib import Path

from benchmarks.experiments import Experiment, read_last_metrics
from t5jax.reports.comparison import write_report

# The recipe in gin/recipes/study, and the paper's GLUE average and English-German BLEU.
PAPER_SCORES = {
    "no_pretraining": (66.22, 25.86),
    "baseline": (83.28, 26.98),
    "architectures/shared_denoising": (82.81, 26.72),
    "architectures/half_depth_denoising": (80.88, 26.38),
    "architectures/language_model_denoising": (74.70, 25.09),
    "architectures/prefix_lm_denoising": (81.82, 26.43),
    "architectures/encoder_decoder_lm": (79.56, 26.27),
    "architectures/shared_lm": (79.60, 26.62),
    "architectures/half_depth_lm": (78.67, 26.13),
    "architectures/language_model_lm": (73.78, 25.23),
    "architectures/prefix_lm_lm": (79.68, 26.28),
    "objectives/bert_style": (82.96, 26.78),
    "objectives/deshuffle": (73.17, 26.11),
    "objectives/mass_style": (82.32, 26.79),
    "objectives/drop_tokens": (84.44, 27.07),
    "objectives/spans_of_3": (83.49, 26.86),
}


def run_row(
    study: Experiment, row: str, data_directory: Path, step_count: int, example_count: int
) -> Path:
    """Pretrains and fine-tunes the recipe `row`, and returns the fine-tuning run's directory."""
    text, pairs = data_directory / "text_en/*", data_directory / "multi30k"
    vocabulary = study.train_vocabulary(3996, data_directory / "text_en/c4*", pairs / "train.de*")
    name = row.rpartition("/")[2]
    schedule = "schedules/warmup_stable_decay"
    common = {
        "TRAIN_STEPS": step_count,
        "WARMUP_STEPS": step_count // 10,
        "LOG_PERIOD": 20,
        "EVAL_STEPS": 2,
    }
    common |= {"LEARNING_RATE": 0.03, "DROPOUT_RATE": 0, "VOCABULARY_PATH": vocabulary}
    files = [f"recipes/study/{row}", "sizes/t5/tiny", schedule]
    initialization = {}
    if row != "no_pretraining":
        lengths = {"TASK_FEATURE_LENGTHS": {"inputs": 64}, "BATCH_SIZE": 32}
        run_directory = study.train_model(
            f"pretraining/{name}", files, TRAIN_FILES=text, **lengths, **common
        )
        files = ["recipes/study/finetune", schedule]
        initialization = {"INITIAL_CHECKPOINT_PATH": run_directory}
    translation = {"parallel": f"{pairs}/train.{{language}}*", "languages": "en de"}
    return study.train_model(
        f"finetuning/{name}",
        files,
        MIXTURE_OR_TASK_NAME="glue_sst2",
        DATA_DIR=data_directory,
        MIXTURE={"multi30k": {**translation, "validation_files": f"{pairs}/val.{{language}}"}},
        Data__directions="en-de",
        TASK_FEATURE_LENGTHS={"inputs": 96, "targets": 48},
        BATCH_SIZE=16,
        EVALUATOR_NUM_EXAMPLES=example_count,
        Decoding__max_length=48,
        **initialization,
        **common,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="make study DATA=... ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--data", required=True, type=Path, help="contains text_en/, glue/SST-2/ and multi30k/")
    add(
        "--output-directory",
        type=Path,
        default=Path("runs/study"),
        help="(default: runs/study)",
    )
    add("--steps", type=int, default=400, help="steps in each of the two phases (default: 400)")
    add("--examples", type=int, default=872, help="validation examples per task (default: 872)")
    add(
        "--rows",
        nargs="+",
        choices=PAPER_SCORES,
        default=PAPER_SCORES,
        metavar="ROW",
        help="(default: all)",
    )
    args = parser.parse_args()
    study = Experiment(args.output_directory.absolute())
    runs = {
        row: run_row(study, row, args.data.absolute(), args.steps, args.examples)
        for row in args.rows
    }
    write_report(
        [str(run_directory) for run_directory in runs.values()],
        study.directory / "report.html",
        overwrite=True,
    )
    print("| Recipe | SST-2 | Multi30k BLEU | The paper's GLUE | Its EnDe BLEU |")
    print("|---|---|---|---|---|")
    for row, run_directory in runs.items():
        metrics = read_last_metrics(run_directory)
        scores = metrics["eval/glue_sst2/accuracy"], metrics["eval/multi30k_en_de/bleu"]
        cells = [f"{score:.1f}" for score in scores] + [
            f"{score:.2f}" for score in PAPER_SCORES[row]
        ]
        print(f"| `{row}` | {' | '.join(cells)} |")
    print(f"\nCurves: {study.directory / 'report.html'}")


if __name__ == "__main__":
    main()
