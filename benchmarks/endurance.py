"""Peak memory and resume time as the corpus and the run grow, and the blocking time of a save."""

import itertools
import math
import sys
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.common import MODEL_NAME, BenchmarkContext, make_minimal_run_flags, measure_command
from t5jax.checkpoints import open_checkpoint
from t5jax.checkpoints.native import CheckpointWriter, NativeCheckpoint
from t5jax.model import Model
from t5jax.parallel import platform

STEP_COUNT = 300
MIN_CORPUS_BYTES = 100 << 20  # Enough to fill the shuffle window.


def run_benchmark(context: BenchmarkContext) -> None:
    small_corpus = context.temporary_directory / "small.jsonl"
    large_corpus = context.temporary_directory / "large.jsonl"
    text = context.corpus_path.read_bytes()
    small_corpus.write_bytes(text * math.ceil(MIN_CORPUS_BYTES / len(text)))
    with large_corpus.open("wb") as file:
        file.writelines(itertools.repeat(small_corpus.read_bytes(), 10))
    _measure_training(context, small_corpus, "warm", 1)
    print()
    for corpus, step_count in (
        (small_corpus, STEP_COUNT),
        (large_corpus, STEP_COUNT),
        (large_corpus, 10 * STEP_COUNT),
    ):
        name = f"{corpus.stem}_{step_count}"
        peak_bytes, _ = _measure_training(context, corpus, name, step_count)
        _, seconds = _measure_training(context, corpus, name, step_count + 1)
        print(
            f"{corpus.stat().st_size >> 20:,} MB, {step_count:,} steps: "
            f"peak memory {peak_bytes >> 20} MB; "
            f"{seconds:.1f} s to resume, take a step and save",
            flush=True,
        )
    _measure_save_times(context)


def _measure_training(
    context: BenchmarkContext, corpus: Path, name: str, step_count: int
) -> tuple[int, float]:
    """Returns the peak memory of the training process, in bytes, and its duration."""
    bindings = "SAVE_PERIOD=100", "BATCH_SIZE=2", "TASK_FEATURE_LENGTHS={'inputs': 64}"
    flags = make_minimal_run_flags(
        corpus, context.temporary_directory / name, step_count, *bindings
    )
    return measure_command([sys.executable, "-m", "t5jax", "train", *flags])


def _measure_save_times(context: BenchmarkContext) -> None:
    platform.configure_process()
    checkpoint = open_checkpoint(MODEL_NAME)
    weights = checkpoint.read_weights(Model(checkpoint.config).shapes)
    metadata = NativeCheckpoint(context.temporary_directory / "warm" / "checkpoint_1").metadata
    writer = CheckpointWriter(checkpoint.config, checkpoint.vocabulary, lambda: None)
    optimizer_state = {"count": jax.numpy.int32(0)}
    blocking_times, copy_times, write_times = [], [], []
    for step in range(8):
        weights = jax.block_until_ready({name: weight + 0 for name, weight in weights.items()})
        start = time.perf_counter()
        [np.array(weight) for weight in weights.values()]
        copy_end = time.perf_counter()
        items = {"weights": weights, "optimizer": optimizer_state}
        finish_save = writer.start_save(
            context.temporary_directory / f"save_{step}", step, items, metadata
        )
        blocking_end = time.perf_counter()
        finish_save()
        copy_times.append(copy_end - start)
        blocking_times.append(blocking_end - copy_end)
        write_times.append(time.perf_counter() - blocking_end)
    print(
        f"Saving T5-Small blocks for {np.median(blocking_times[1:]):.3f} s, and writes for "
        f"{np.median(write_times[1:]):.2f} s more. "
        f"A plain copy of its weights takes {np.median(copy_times[1:]):.3f} s."
    )
