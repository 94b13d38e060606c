"""Subprocesses that log to a file, and are killed with their children on leaving their context."""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers.protocol import MESSAGE_PREFIX

ROOT = Path(__file__).parents[2]
_MAX_LINE_BYTES = 16 << 20


class ProcessError(Exception):
    """A subprocess failed. The details are in its log."""


@dataclasses.dataclass
class Process:
    handle: asyncio.subprocess.Process
    log_path: Path

    async def receive_message(self) -> dict[str, Any]:
        if (message := await self._read_message()) is None:
            raise self._make_error(await self.handle.wait())
        return message

    def send_start(self) -> None:
        self.handle.stdin.write(b"\n")

    async def wait_for_exit(self) -> None:
        while await self._read_message() is not None:
            pass
        if exit_status := await self.handle.wait():
            raise self._make_error(exit_status)

    async def _read_message(self) -> dict[str, Any] | None:
        """Returns None at the end of stdout. Other output goes to the log."""
        async for line in self.handle.stdout:
            if line.startswith(MESSAGE_PREFIX.encode()):
                return json.loads(line[len(MESSAGE_PREFIX) :])
            if line.strip():
                with self.log_path.open("ab") as log:
                    log.write(line)
        return None

    def _make_error(self, exit_status: int) -> ProcessError:
        lines = self.log_path.read_text(errors="replace").strip().splitlines() or [""]
        errors = [line for line in lines if re.match(r"[\w.]+Error: |t5jax: error|FAILED ", line)]
        return ProcessError(f"exit status {exit_status}: {(errors or lines)[-1][:200]}")


@contextlib.asynccontextmanager
async def start_process(
    command: Sequence[Any], environment: Mapping[str, str], log_path: Path, niceness: int = 0
) -> AsyncIterator[Process]:
    with log_path.open("ab") as log:
        handle = await asyncio.create_subprocess_exec(
            *map(str, ["nice", "-n", niceness, *command]),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            env={**os.environ, "PYTHONPATH": _get_python_path(), **environment},
            process_group=0,
            limit=_MAX_LINE_BYTES,
        )
    try:
        yield Process(handle, log_path)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(handle.pid, signal.SIGKILL)
        # Its GPU memory is free only once it has exited.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(handle.wait(), 15)


def _get_python_path() -> str:
    """The checkout need not be installed."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
