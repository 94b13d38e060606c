"""Benchmarks the train step on the current devices, with random weights and unpadded rows."""

import resource
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from t5jax import special_ids
from t5jax.data.examples import Batch
from t5jax.parallel import distributed
from t5jax.parallel.device_info import DeviceInfo, get_peak_flops
from t5jax.planning.cost import Workload
from t5jax.planning.plan import format_gigabytes
from t5jax.training.step import StepMetrics, Trainer

# On a CPU, the second step also incurs page faults, because glibc's heap is still growing.
_WARMUP_STEP_COUNT = 2


class BenchmarkResult(NamedTuple):
    """The measured speed and memory of the train step. The fields are the keys of `--json`.

    Attributes:
        utilisation: model FLOP/s as a fraction of `peak_flops` (MFU).
        peak_flops: the peak FLOP/s of all devices together.
        peak_bytes: the peak memory use of one device.
    """

    seconds_per_step: float
    tokens_per_second: float
    rows_per_second: float
    utilisation: float
    peak_flops: float
    peak_bytes: int
    compile_seconds: float

    def format_lines(self) -> Iterator[str]:
        """Yields the lines of the text report."""
        yield (
            f"Speed        {self.tokens_per_second:,.0f} tokens/s, {self.rows_per_second:,.1f} "
            f"rows/s, {self.seconds_per_step:.3g} s/step"
        )
        yield f"Utilisation  {self.utilisation:.1%} of {self.peak_flops / 1e12:,.3f} TFLOP/s"
        yield f"Peak memory  {format_gigabytes(self.peak_bytes)}"
        yield f"Compilation  {self.compile_seconds:.1f} s"


def benchmark_train_step(trainer: Trainer, workload: Workload, step_count: int) -> BenchmarkResult:
    """Compiles the train step, and returns the median of `step_count` steps after the warmup."""
    start_time = time.perf_counter()
    step = trainer.compile_train_step(workload.batch_size, workload.lengths)
    compile_seconds = time.perf_counter() - start_time

    rng = np.random.default_rng(0)
    inputs, targets = (
        rng.integers(2, workload.model.vocab_size, (workload.batch_size, length), np.int32)
        for length in workload.lengths
    )
    if workload.model.is_classifier:
        targets = special_ids.encode_index(targets % 2)
    host_batch = Batch(inputs, np.ones_like(inputs), targets, np.ones_like(targets))
    batch = distributed.make_global_batch(trainer.mesh, host_batch, workload.batch_size)
    state = trainer.create_state(trainer.initialize_params(0))
    state = trainer.calibrate_scaling(step, state, batch, 0, step_count)
    end_times = []
    dispatched_metrics: list[StepMetrics] = []
    total_count = _WARMUP_STEP_COUNT + step_count
    for step_index in range(total_count):
        dispatch_count = min(step_index + 1 + trainer.max_pending_steps, total_count)
        while len(dispatched_metrics) < dispatch_count:
            state, metrics = step(state, batch, 0, step_count)
            dispatched_metrics.append(metrics)
        jax.block_until_ready(dispatched_metrics[step_index])
        end_times.append(time.perf_counter())

    seconds = statistics.median(np.diff(end_times)[-step_count:].tolist())
    peak_bytes = _get_peak_bytes()
    del state
    peak_flops = get_peak_flops(DeviceInfo.detect(), trainer.model.compute.precision)
    return BenchmarkResult(
        seconds_per_step=seconds,
        tokens_per_second=workload.batch_size * sum(workload.lengths) / seconds,
        rows_per_second=workload.batch_size / seconds,
        utilisation=workload.flops / seconds / peak_flops,
        peak_flops=peak_flops,
        peak_bytes=peak_bytes,
        compile_seconds=compile_seconds,
    )


def _get_peak_bytes() -> int:
    """Returns the highest peak memory among the local accelerators, or on a CPU the peak RSS."""
    device_stats = [device.memory_stats() for device in jax.local_devices()]
    peaks = [stats["peak_bytes_in_use"] for stats in device_stats if stats]
    return max(peaks, default=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
