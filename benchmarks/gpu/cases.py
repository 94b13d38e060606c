"""A benchmark case, and the context that it runs in."""

import argparse
import asyncio
import contextlib
import dataclasses
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.processes import Process, start_process
from benchmarks.gpu.report import Report

PRECISIONS = ("bfloat16", "float8")
TINY_BINDINGS = [
    "Model.d_model=32",
    "Model.d_ff=64",
    "Model.num_heads=2",
    "Model.d_kv=16",
    "Model.num_encoder_layers=1",
    "Model.num_decoder_layers=1",
    "BATCH_SIZE=16",
    "TASK_FEATURE_LENGTHS={'inputs': 32, 'targets': 16}",
]


@dataclasses.dataclass(frozen=True)
class Case:
    """`run` records its result, or raises. A timed case first calls `Context.wait_for_turn`.

    Attributes:
        workload: the variants of one workload are compared with each other.
        niceness: of its processes; 0 for the cases that take longest to compile.
        is_peer: a peer's failure is reported, but does not affect the exit status.
    """

    workload: str
    variant: str
    run: Callable[["Context"], Awaitable[None]]
    niceness: int = 0
    is_peer: bool = False

    @property
    def title(self) -> str:
        return f"{self.workload}: {self.variant}"


@dataclasses.dataclass
class Context:
    """The state of one case. `temporary_directory` is empty at first, and is not shared.

    Attributes:
        autotuning_slots: limits the processes that hold gigabytes of GPU memory while compiling.
    """

    case: Case
    arguments: argparse.Namespace
    report: Report
    environment: dict[str, str]
    autotuning_slots: asyncio.Semaphore
    temporary_directory: Path
    ready: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    turn: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)

    @property
    def log_path(self) -> Path:
        return self.temporary_directory / "log"

    async def wait_for_turn(self) -> None:
        """Returns when no other case is compiling or running."""
        self.report.log(f"{self.case.title}: compiled")
        self.ready.set()
        await self.turn.wait()

    def start_process(
        self, command: Sequence[Any], **environment: str
    ) -> contextlib.AbstractAsyncContextManager[Process]:
        environment = self.environment | environment
        return start_process(command, environment, self.log_path, self.case.niceness)

    async def run_module(self, *arguments: Any, **environment: str) -> None:
        async with self.start_process([sys.executable, "-m", *arguments], **environment) as process:
            await process.wait_for_exit()

    def record_result(self, status: str, **fields: Any) -> None:
        """`status` is passed, failed or skipped."""
        case = self.case
        identity = {"workload": case.workload, "variant": case.variant, "is_peer": case.is_peer}
        self.report.record_result(case.title, {**identity, "status": status, **fields})
