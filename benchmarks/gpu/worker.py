"""The t5jax side of a timed case: `python -m benchmarks.gpu.worker KIND REQUEST_JSON`.

Without `settings` in the request, it compiles and sends the settings that it chose. With them, it
loads the same program from the compilation cache, waits for the start signal, times and profiles.
"""

import dataclasses
import functools
import json
import logging
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from benchmarks.gpu.kernel_profile import profile_kernels
from benchmarks.peers import protocol
from t5jax.config.parsing import load_config
from t5jax.parallel import platform
from t5jax.parallel.device_info import DeviceInfo, get_peak_flops
from t5jax.planning.hardware import Hardware
from t5jax.setup.execution import make_trainer
from t5jax.setup.workload import estimate_workload, resolve_without_data

_PROFILED_STEP_COUNT = 2


def describe_machine(request: dict[str, Any]) -> None:
    device_info = DeviceInfo.detect()
    protocol.send_message(
        platform=device_info.platform,
        devices=str(device_info),
        jax=jax.__version__,
        peak_flops=get_peak_flops(device_info, "bfloat16"),
    )


def run_step(request: dict[str, Any]) -> None:
    from t5jax.planning.bench import benchmark_train_step

    config = load_config(request["files"], request["bindings"])
    if "settings" in request:  # The choices of the process that compiled the step.
        config = dataclasses.replace(config, hardware=Hardware(**request["settings"]))
    workload = estimate_workload(config)
    resolved = resolve_without_data(config, workload)
    trainer = make_trainer(resolved)
    start_time = time.perf_counter()
    compiled = trainer.compile_train_step(workload.batch_size, workload.lengths)
    compile_seconds = time.perf_counter() - start_time
    if "settings" not in request:
        # Compiles the initializers.
        jax.block_until_ready(trainer.create_state(trainer.initialize_params(0)))
        settings = dataclasses.asdict(resolved.hardware)
        protocol.send_message(settings=settings, compile_seconds=compile_seconds)
        return

    hlo_text, idle_bytes = compiled.as_text() or "", _get_memory_statistic("pool_bytes")
    protocol.wait_for_start()
    speed = benchmark_train_step(trainer, workload, request["step_count"])
    protocol.send_message(
        seconds=speed.seconds_per_step,
        peak_bytes=speed.peak_bytes,
        layout=trainer.describe_hardware(),
        cache_load_seconds=compile_seconds,
        idle_bytes=idle_bytes,
    )

    def run_steps() -> int:
        """Counts the calls, since the benchmark adds warmup and calibration steps."""
        counted_step = mock.Mock(wraps=compiled)
        with mock.patch.object(type(trainer), "compile_train_step", return_value=counted_step):
            benchmark_train_step(trainer, workload, _PROFILED_STEP_COUNT)
        return counted_step.call_count

    protocol.send_message(
        profile=profile_kernels(run_steps, Path(request["temporary_directory"]), hlo_text)
    )


def run_decoding(request: dict[str, Any]) -> None:
    from benchmarks.decoding import make_random_decoder, make_random_inputs
    from t5jax.inference.config import Decoding

    workload = estimate_workload(load_config(request["files"], request["bindings"]))
    inputs = make_random_inputs(workload.model, workload.batch_size, workload.lengths.inputs)
    decode = functools.partial(
        make_random_decoder(workload.model, "bfloat16", inputs),
        Decoding(beam_size=request["beam_size"], max_length=workload.lengths.targets),
    )
    decode()
    if "settings" not in request:
        protocol.send_message(settings={})
        return

    protocol.wait_for_start()
    protocol.send_message(
        **protocol.time_decoding(decode, request["step_count"]),
        peak_bytes=_get_memory_statistic("peak_bytes_in_use"),
    )

    def decode_once() -> int:
        decode()
        return 1

    protocol.send_message(
        profile=profile_kernels(decode_once, Path(request["temporary_directory"]))
    )


def _get_memory_statistic(name: str) -> int:
    """0 on a CPU, which has no such statistics."""
    return (jax.local_devices()[0].memory_stats() or {}).get(name, 0)


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("t5jax").setLevel(logging.INFO)
    platform.configure_process()
    kinds = {"machine": describe_machine, "step": run_step, "decoding": run_decoding}
    kinds[sys.argv[1]](json.loads(sys.argv[2]))
