"""Throughput of span corruption into packed 512/114 batches, against SeqIO with the t5 package."""

import contextlib
import dataclasses
import functools
import itertools
import sys
import time
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.common import MODEL_NAME, BenchmarkContext, print_comparison
from t5jax.config.parsing import load_config
from t5jax.data.pipeline import DataPipeline
from t5jax.data.prefetch import prefetch_items
from t5jax.data.worker_pool import WorkerPool
from t5jax.io import hub
from t5jax.parallel import platform
from t5jax.setup.data import build_pipeline
from t5jax.setup.experiment import open_experiment

BATCH_SIZE = 128
WARMUP_BATCH_COUNT = 20
BATCH_COUNT = 300
ROUND_COUNT = 3
TARGET_CORE_COUNT = 16


class Throughput(NamedTuple):
    """A rate, and the CPU seconds per token that it took.

    Attributes:
        serial_seconds: of all threads of the main process, kernel time included. It is an upper
            bound on the time with the GIL held.
        worker_seconds: of the worker processes, which run in parallel.
    """

    tokens_per_second: float
    serial_seconds: float
    worker_seconds: float


@functools.cache
def get_worker_pool() -> WorkerPool:
    """Returns a pool in its steady state, which a run that waits for input reaches after 1 s."""
    pool = WorkerPool()
    pool.start_workers()
    return pool


def create_pipeline(context: BenchmarkContext, *files: str) -> DataPipeline:
    platform.configure_process()
    config = load_config(["gin/runs/pretrain.gin", *files], [f"TRAIN_FILES={context.corpus_path}"])
    pipeline = build_pipeline(open_experiment(config))
    return dataclasses.replace(pipeline, worker_pool=get_worker_pool())


def read_clocks() -> tuple[float, float, float]:
    """Returns the wall-clock time, and the CPU times of this process and of its live children."""
    child_times = [child.cpu_times() for child in psutil.Process().children()]
    child_seconds = sum(times.user + times.system for times in child_times)
    return time.perf_counter(), time.process_time(), child_seconds


def measure_throughput(pipeline: DataPipeline, batch_count: int = BATCH_COUNT) -> Throughput:
    with contextlib.closing(prefetch_items(pipeline.iterate_batches(), 1)) as batches:
        for _ in range(WARMUP_BATCH_COUNT):
            next(batches)
        start_times = read_clocks()
        token_count = sum(packed.token_count for packed in itertools.islice(batches, batch_count))
        wall_seconds, serial_seconds, worker_seconds = (
            (end - start) / token_count
            for start, end in zip(start_times, read_clocks(), strict=True)
        )
    return Throughput(1 / wall_seconds, serial_seconds, worker_seconds)


def compute_median(rounds: Sequence[Throughput]) -> Throughput:
    return Throughput(*map(median, zip(*rounds, strict=True)))


def print_scaling(throughput: Throughput) -> None:
    """Prints the serial fraction, and the rates that it implies on `TARGET_CORE_COUNT` cores."""
    _, serial_seconds, worker_seconds = throughput
    cpu_seconds = serial_seconds + worker_seconds
    bound = 1 / max(serial_seconds, cpu_seconds / TARGET_CORE_COUNT)
    amdahl_rate = 1 / (serial_seconds + worker_seconds / TARGET_CORE_COUNT)
    print(
        f"\nCPU time per token: {serial_seconds * 1e9:.0f} ns in the main process, "
        f"{worker_seconds * 1e9:.0f} ns in {get_worker_pool().worker_count} workers\n"
        f"  Serial fraction: {serial_seconds / cpu_seconds:.1%}\n"
        f"  Bound on {TARGET_CORE_COUNT} cores: {bound:,.0f} tokens/s, or {amdahl_rate:,.0f} if "
        "the main process never overlapped with the workers (Amdahl's law)",
        flush=True,
    )


def run_benchmark(context: BenchmarkContext) -> None:
    pipeline = create_pipeline(context)
    throughput = compute_median([measure_throughput(pipeline) for _ in range(ROUND_COUNT)])
    print_scaling(throughput)
    case = {
        "corpus": context.corpus_path,
        "vocabulary": hub.download_file(MODEL_NAME, "spiece.model"),
        "batch_size": BATCH_SIZE,
        "warmup_batch_count": WARMUP_BATCH_COUNT,
        "batch_count": BATCH_COUNT,
    }
    # The t5 package runs on this environment's SeqIO and TensorFlow.
    peer_rates = context.run_peer(
        "seqio_input.py", case, sys.executable, PYTHONPATH=str(context.peer_environment / "t5")
    )
    print_comparison(
        "Input: JSON lines to packed batches of 128 x (512, 114)",
        throughput.tokens_per_second,
        peer_rates,
    )
