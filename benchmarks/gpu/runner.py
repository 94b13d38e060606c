"""The two phases: all cases compile concurrently, and then each is timed with the GPU to itself."""

import argparse
import asyncio
import re
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks.gpu import checks, speed, text
from benchmarks.gpu.cases import Case, Context
from benchmarks.gpu.processes import ProcessError, start_process
from benchmarks.gpu.report import Report
from t5jax.errors import UserError

# In the order of timing. A waiting worker's CUDA context takes about 0.5 GB, so the cases that need
# most memory come last.
_PARTS = {
    "checks": checks.make_cases,
    "decoding": speed.make_decoding_cases,
    "text": text.make_cases,
    "step": speed.make_step_cases,
}
_AUTOTUNING_SLOT_COUNT = 6
_TURN_TIMEOUT_SECONDS = 100
_RETRY_DELAY_SECONDS = 15
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|OUT_OF_MEMORY|ALLOC_FAILED|[Oo]ut of memory")


async def run_benchmark(arguments: argparse.Namespace, start_time: float) -> int:
    """Returns the exit status."""
    cases = _select_cases(arguments)
    if arguments.list:
        print(*(case.title for case in cases), sep="\n")
        return 0
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, asyncio.current_task().cancel)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        temporary_directory = Path(directory)
        environment = _make_environment(arguments, temporary_directory)
        machine = await _describe_machine(environment, temporary_directory)
        if machine["platform"] != "gpu" and not arguments.tiny:
            raise UserError(f"JAX found no GPU, only {machine['devices']}. --tiny runs on the CPU.")
        report = Report(arguments.output_directory, machine, start_time)
        slots = asyncio.Semaphore(_AUTOTUNING_SLOT_COUNT)
        contexts = [
            Context(case, arguments, report, environment, slots, temporary_directory / str(index))
            for index, case in enumerate(cases)
        ]
        await _run_phases(contexts, report, arguments)
        report.log_summary([case.title for case in cases])
    return int(report.has_failure())


def _select_cases(arguments: argparse.Namespace) -> list[Case]:
    try:
        pattern = re.compile(arguments.only)
    except re.error as error:
        raise UserError(f"--only {arguments.only!r} is not a regular expression: {error}") from None
    cases = [
        case
        for part, make_cases in _PARTS.items()
        if part in arguments.parts
        for case in make_cases(arguments)
        if pattern.search(case.title) and not (case.is_peer and arguments.no_peers)
    ]
    if not cases:
        raise UserError(f"--only {arguments.only!r} matches no case. --list prints the titles.")
    return cases


def _make_environment(arguments: argparse.Namespace, temporary_directory: Path) -> dict[str, str]:
    return {
        "JAX_PLATFORMS": "cpu" if arguments.tiny else "cuda,cpu",
        "JAX_COMPILATION_CACHE_DIR": str(temporary_directory / "jax_cache"),
        "XDG_CACHE_HOME": str(temporary_directory / "cache"),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TORCHINDUCTOR_CACHE_DIR": str(temporary_directory / "inductor_cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": "3",
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
    }


async def _describe_machine(
    environment: dict[str, str], temporary_directory: Path
) -> dict[str, object]:
    command = [sys.executable, "-m", "benchmarks.gpu.worker", "machine", "{}"]
    try:
        async with start_process(
            command, environment, temporary_directory / "machine.log"
        ) as process:
            return await process.receive_message()
    except ProcessError as error:
        raise UserError(f"JAX cannot use its device: {error}") from None


async def _run_phases(
    contexts: list[Context], report: Report, arguments: argparse.Namespace
) -> None:
    # The slowest to compile are started first, and so get the first autotuning slots.
    by_priority = sorted(contexts, key=lambda context: context.case.niceness)
    tasks = {context.case: asyncio.create_task(_run_case(context)) for context in by_priority}

    async def cancel_cases(selected: list[Context], reason: str) -> None:
        running = [
            tasks[context.case] for context in selected if tasks[context.case].cancel(reason)
        ]
        await asyncio.gather(*running, return_exceptions=True)

    try:
        waits = [asyncio.create_task(context.ready.wait()) for context in contexts]
        await asyncio.wait(waits, timeout=arguments.compile_timeout - report.elapsed_seconds)
        unready = [context for context in contexts if not context.ready.is_set()]
        await cancel_cases(unready, f"killed at --compile-timeout {arguments.compile_timeout:g}")
        report.log("The compile phase is over.")
        for context in contexts:
            timeout = min(_TURN_TIMEOUT_SECONDS, arguments.timeout - report.elapsed_seconds)
            if timeout <= 0:
                break
            context.turn.set()
            await asyncio.wait([tasks[context.case]], timeout=timeout)
            await cancel_cases([context], f"killed after a turn of {timeout:.0f} s")
        await cancel_cases(contexts, f"not timed within --timeout {arguments.timeout:g}")
    except asyncio.CancelledError:
        await cancel_cases(contexts, "interrupted by a signal")


async def _run_case(context: Context) -> None:
    """Records any error as the failure of this case alone."""
    try:
        await _run_with_retries(context)
    except (Exception, asyncio.CancelledError) as error:
        if not isinstance(error, ProcessError | asyncio.CancelledError):
            context.report.log(traceback.format_exc())
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if context.case.title in context.report.results:
            context.report.log(f"{context.case.title}: failed after its measurement: {reason}")
        else:
            context.record_result("failed", detail=reason)
    finally:
        context.ready.set()


async def _run_with_retries(context: Context) -> None:
    """In the compile phase, the other cases can exhaust the GPU's memory for a short time."""
    for remaining_retries in (2, 1, 0):
        shutil.rmtree(context.temporary_directory, ignore_errors=True)
        context.temporary_directory.mkdir()
        context.log_path.touch()
        try:
            return await context.case.run(context)
        except ProcessError:
            is_out_of_memory = _OUT_OF_MEMORY.search(context.log_path.read_text(errors="replace"))
            if context.ready.is_set() or not (is_out_of_memory and remaining_retries):
                raise
        finally:
            context.report.add_process_log(context.case.title, context.log_path)
        context.report.log(f"{context.case.title}: out of memory while compiling; retrying")
        await asyncio.sleep(_RETRY_DELAY_SECONDS)
    return None
