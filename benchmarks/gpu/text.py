"""T5.1.1-Small on real text, through `t5jax train`: whether it learns, and its end-to-end speed."""

import argparse
import asyncio
import os
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import BenchmarkContext, make_gin_flags
from benchmarks.gpu.cases import TINY_BINDINGS, Case, Context
from tests import support

_FILES = ["gin/runs/pretrain.gin", "gin/sizes/t5_1_1/small.gin", "gin/schedules/linear.gin"]
_BINDINGS = ["TRAIN_STEPS=300", "WARMUP_STEPS=30", "LOG_PERIOD=20", "EVAL_STEPS=4"]
_MAX_LOSS_RATIO = 0.65  # Of the validation loss to the first training loss.


def make_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    yield Case("text", "tiny" if arguments.tiny else "T5.1.1-Small", _train_on_text, niceness=8)


async def _train_on_text(context: Context) -> None:
    arguments, temporary_directory = context.arguments, context.temporary_directory
    text, piece_count = await asyncio.to_thread(_find_text, context)
    bindings = [*_BINDINGS, f"TRAIN_FILES={text}"]
    vocabulary = arguments.vocabulary
    if not vocabulary:
        vocabulary = temporary_directory / "spiece.model"
        flags = [f"--input={text}", f"--output={vocabulary}", f"--size={piece_count}"]
        await context.run_module("t5jax", "vocab", *flags, "--sample-megabytes=10")
    if arguments.tiny:
        bindings += [*TINY_BINDINGS, "LEARNING_RATE=0.05"]
    bindings += [f"VOCABULARY_PATH={vocabulary}", *arguments.bindings]

    async def train_model(*run_bindings: str) -> None:
        await context.run_module(
            "t5jax", "train", *make_gin_flags(_FILES, [*bindings, *run_bindings])
        )

    async with context.autotuning_slots:  # One step fills the compilation cache.
        await train_model(f"MODEL_DIR={temporary_directory / 'warm_up'}", "TRAIN_STEPS=1")
    await context.wait_for_turn()
    await train_model(f"MODEL_DIR={temporary_directory / 'run'}")

    metrics = support.read_metrics(temporary_directory / "run")
    first, *later = metrics
    validation_loss = metrics[-1]["eval/loss"]
    max_loss = _MAX_LOSS_RATIO * first["loss"]
    rate = statistics.median(line["tokens_per_second"] for line in later)
    context.record_result(
        "passed" if validation_loss < max_loss else "failed",
        detail=f"first loss {first['loss']:.2f}, validation loss {validation_loss:.2f} (limit "
        f"{max_loss:.2f}) at step {metrics[-1]['step']}, {rate:,.0f} tokens/s on {text}",
        first_loss=first["loss"],
        validation_loss=validation_loss,
        tokens_per_second=rate,
        training_losses={line["step"]: line["loss"] for line in metrics},
    )


def _find_text(context: Context) -> tuple[str | Path, int]:
    """Returns the text, and a vocabulary size that it is long enough for."""
    if context.arguments.text:
        return context.arguments.text, 32000
    if context.arguments.tiny:
        return support.write_corpus(context.temporary_directory / "random_words.jsonl"), 300
    test_data = os.environ.get("T5JAX_TEST_DATA")
    if test_data and (directory := Path(test_data, "data", "text_en")).is_dir():
        return directory / "*", 32000  # The directory itself would be read as mC4.
    corpus_path = BenchmarkContext(Path(), context.temporary_directory).corpus_path
    return corpus_path.rename(context.temporary_directory / "python_docs.jsonl"), 8000
