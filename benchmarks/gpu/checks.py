"""The untimed checks: T5X's golden values, the GPU kernels, and a bitwise resume."""

import argparse
import asyncio
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from benchmarks.common import make_gin_flags
from benchmarks.gpu.cases import PRECISIONS, TINY_BINDINGS, Case, Context
from benchmarks.gpu.processes import ROOT
from tests import support

_STOP_STEP, _LAST_STEP = 4, 8
_RESUME_FILES = ["gin/runs/pretrain.gin", "gin/sizes/t5_1_1/tiny.gin"]
_RESUME_MODEL = ["Model.d_model=256", "Model.d_ff=512", "Model.d_kv=64", "BATCH_SIZE=16"]
_RESUME_MODEL += ["TASK_FEATURE_LENGTHS={'inputs': 256}"]


def make_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    yield Case("checks", "golden numbers", _check_golden_numbers)
    yield Case("checks", "kernels", _check_kernels)
    for precision in PRECISIONS:
        yield Case("checks", f"resume {precision}", functools.partial(_check_resume, precision))


async def _check_golden_numbers(context: Context) -> None:
    test_data = os.environ.get("T5JAX_TEST_DATA")
    if test_data and Path(test_data, "golden").is_dir():
        selection = ["-k", "test_logits and t5_1_1"] if context.arguments.tiny else []
        await _run_pytest(context, "training/test_golden_training.py", *selection)
    else:
        context.record_result("skipped", detail="T5JAX_TEST_DATA has no golden/ directory")


async def _check_kernels(context: Context) -> None:
    if context.arguments.tiny:
        context.record_result("skipped", detail="--tiny runs on the CPU")
    else:
        await _run_pytest(context, "training/test_gpu.py", "-m", "gpu")


async def _run_pytest(context: Context, file_name: str, *flags: str) -> None:
    junit_path = context.temporary_directory / "junit.xml"
    flags += ("-v", "-rfEs", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={junit_path}")
    flags += (f"--basetemp={context.temporary_directory / 'pytest'}",)
    await context.run_module("pytest", ROOT / "tests" / file_name, *flags)
    counts = ElementTree.parse(junit_path).find("testsuite").attrib
    passed_count = int(counts["tests"]) - int(counts["skipped"])
    context.record_result(
        "passed" if passed_count else "skipped",
        detail=f"{passed_count} passed and {counts['skipped']} skipped in tests/{file_name}",
    )


async def _check_resume(precision: str, context: Context) -> None:
    """Each of the three processes compiles, and so autotunes, with an empty cache of its own."""
    temporary_directory = context.temporary_directory
    bindings = [
        *(TINY_BINDINGS if context.arguments.tiny else _RESUME_MODEL),
        f"TRAIN_FILES={support.write_corpus(temporary_directory / 'corpus.jsonl', 5000)}",
        f"VOCABULARY_PATH={support.FIXTURES / 'format_1' / 'spiece.model'}",
        "DROPOUT_RATE=0.1",
        "EVAL_STEPS=0",
        *context.arguments.bindings,
        f"PRECISION={precision}",
    ]

    async def train_model(name: str, step_count: int) -> str:
        """Returns the text of metrics.jsonl."""
        run_bindings = [
            *bindings,
            f"MODEL_DIR={temporary_directory / name}",
            f"TRAIN_STEPS={step_count}",
        ]
        cache = str(temporary_directory / f"cache_{name}_{step_count}")
        flags = make_gin_flags(_RESUME_FILES, run_bindings)
        await context.run_module("t5jax", "train", *flags, JAX_COMPILATION_CACHE_DIR=cache)
        return (temporary_directory / name / "metrics.jsonl").read_text()

    await train_model("uninterrupted", _LAST_STEP)
    stopped_metrics = await train_model("resumed", _STOP_STEP)
    # The lines contain timings, which a run that started again from step 0 would not reproduce.
    if not (await train_model("resumed", _LAST_STEP)).startswith(stopped_metrics):
        context.record_result("failed", detail=f"the run did not resume from step {_STOP_STEP}")
        return
    expected = await asyncio.to_thread(_load_weights, temporary_directory / "uninterrupted")
    actual = await asyncio.to_thread(_load_weights, temporary_directory / "resumed")
    different = [name for name in expected if expected[name].tobytes() != actual[name].tobytes()]
    max_difference = max(np.abs(expected[name] - actual[name]).max() for name in expected)
    detail = f"{len(different)} of {len(expected)} weights differ at step {_LAST_STEP}"
    if different:
        detail += f", by up to {max_difference:.2g}"
    context.record_result(
        "failed" if different else "passed", detail=detail, different_weights=different
    )


def _load_weights(run_directory: Path) -> dict[str, np.ndarray]:
    return {
        name: np.asarray(array)
        for name, array in support.load_model_and_params(run_directory)[1].items()
    }
