"""The timed cases: training steps and decoding, of t5jax and of Transformers."""

import argparse
import asyncio
import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks import step
from benchmarks.common import PEER_SCRIPTS
from benchmarks.gpu.cases import PRECISIONS, TINY_BINDINGS, Case, Context
from benchmarks.gpu.processes import Process
from t5jax.config.parsing import load_config
from t5jax.planning.cost import Workload
from t5jax.setup.workload import estimate_workload

# With each one's niceness: deeper models take longer to compile.
_STEP_CASES = {
    "T5.1.1-Small": (step.StepCase("t5_1_1/small", 0.0, batch_size=128), 6),
    "T5.1.1-Base": (step.StepCase("t5_1_1/base", 0.0, batch_size=128), 3),
    "T5.1.1-Large": (step.StepCase("t5_1_1/large", 0.0, batch_size=64, lengths=(512, 128)), 0),
    "mT5-Base": (step.StepCase("mt5/base", 0.0, batch_size=64), 3),
}
_DECODING_CASE = step.StepCase("t5/small", 0.0, batch_size=256, lengths=(32, 32))
_DECODING_NICENESS = 6
_TINY_BINDINGS = [*TINY_BINDINGS, "Model.vocab_size=512"]
_STEP_COUNT, _DECODING_REPEAT_COUNT = 10, 5
_PROFILE_TIMEOUT_SECONDS = 30


def make_step_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    cases = {"tiny": _STEP_CASES["T5.1.1-Small"]} if arguments.tiny else _STEP_CASES
    for name, (case, niceness) in cases.items():
        size_bindings = _TINY_BINDINGS if arguments.tiny else []
        bindings = [*case.get_bindings(), *size_bindings, *arguments.bindings]
        workload = estimate_workload(load_config(case.get_gin_files(), bindings))
        workload_name = f"step {name} {_format_batch_shape(workload)}"
        for precision in PRECISIONS:
            request = {
                "files": case.get_gin_files(),
                "bindings": [*bindings, f"PRECISION={precision}"],
                "step_count": _STEP_COUNT,
            }
            run = functools.partial(_time_t5jax, "step", request, workload)
            yield Case(workload_name, f"t5jax {precision}", run, niceness)
        for attention in ("sdpa", "eager"):
            request = {"attention": attention, "step_count": _STEP_COUNT}
            run = functools.partial(_time_peer, "step_worker.py", request, workload)
            yield Case(workload_name, f"Transformers {attention}", run, niceness, is_peer=True)


def make_decoding_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    files = _DECODING_CASE.get_gin_files()
    bindings = _DECODING_CASE.get_bindings()
    if arguments.tiny:
        bindings += _TINY_BINDINGS
    workload = estimate_workload(load_config(files, bindings))
    name = "tiny" if arguments.tiny else "T5-Small"
    for beam_size in (1, 4):
        workload_name = f"decoding {name} {_format_batch_shape(workload)} beam {beam_size}"
        options = {"beam_size": beam_size, "step_count": _DECODING_REPEAT_COUNT}
        request = {**options, "files": files, "bindings": bindings}
        run = functools.partial(_time_t5jax, "decoding", request, workload)
        yield Case(workload_name, "t5jax bfloat16", run, _DECODING_NICENESS)
        for cache in ("dynamic", "static"):
            request = {**options, "attention": "sdpa", "cache": cache}
            run = functools.partial(_time_peer, "decoding_worker.py", request, workload)
            variant = f"Transformers {cache} cache"
            yield Case(workload_name, variant, run, _DECODING_NICENESS, is_peer=True)


def _format_batch_shape(workload: Workload) -> str:
    return f"{workload.batch_size} x {workload.lengths.inputs}/{workload.lengths.targets}"


async def _time_t5jax(
    kind: str, request: dict[str, Any], workload: Workload, context: Context
) -> None:
    """One process fills the compilation cache and exits, and a second one loads it and waits.

    JAX's allocator keeps the gigabytes that autotuning takes for the life of a process.
    """
    command = [sys.executable, "-m", "benchmarks.gpu.worker", kind]
    async with (
        context.autotuning_slots,
        context.start_process([*command, json.dumps(request)]) as process,
    ):
        compilation = await process.receive_message()
    request = {
        **request,
        "settings": compilation["settings"],
        "temporary_directory": str(context.temporary_directory),
    }
    async with context.start_process([*command, json.dumps(request)]) as process:
        await _measure_speed(context, process, workload, compilation)
        message = await asyncio.wait_for(process.receive_message(), _PROFILE_TIMEOUT_SECONDS)
        context.report.add_profile(context.case.title, message["profile"])


async def _time_peer(
    script: str, request: dict[str, Any], workload: Workload, context: Context
) -> None:
    arguments = context.arguments
    request = {
        **request,
        "config": step.make_transformers_config(workload.model, 0.0),
        "shape": (workload.batch_size, *workload.lengths),
        "device": "cpu" if arguments.tiny else "cuda",
        "precision": "bfloat16",
        "compile": not arguments.no_compile,
    }
    command = [arguments.peer_python, PEER_SCRIPTS / script, json.dumps(request)]
    async with context.start_process(command) as process:
        await _measure_speed(context, process, workload, {})


async def _measure_speed(
    context: Context, process: Process, workload: Workload, extra_fields: dict[str, Any]
) -> None:
    await process.receive_message()
    await context.wait_for_turn()
    process.send_start()
    measurement = await process.receive_message()
    seconds = measurement["seconds"]
    if "token_count" not in measurement:  # Decoding counts its output tokens; a step, all of them.
        measurement["token_count"] = workload.batch_size * sum(workload.lengths)
        measurement["utilisation"] = workload.flops / seconds / context.report.machine["peak_flops"]
    context.record_result(
        "passed",
        tokens_per_second=measurement["token_count"] / seconds,
        sequences_per_second=workload.batch_size / seconds,
        **measurement,
        **extra_fields,
    )
