"""Metric writers for `metrics.jsonl`, TensorBoard and the terminal."""

import contextlib
import json
import logging
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tqdm
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm.contrib.logging import logging_redirect_tqdm

from t5jax.io import storage
from t5jax.parallel import distributed
from t5jax.training.log_files import LogFiles

log = logging.getLogger(__name__)


class MetricWriters(contextlib.ExitStack):
    """Writes metrics to all three destinations. Only host 0 writes files.

    Args:
        log_files: opens `metrics.jsonl` and the event file.
        logged_step: the metrics of later steps are discarded, since those steps run again.
        step: the step that the progress bar starts at.
        total_steps: the step that the progress bar ends at.
    """

    def __init__(self, log_files: LogFiles, logged_step: int, step: int, total_steps: int):
        super().__init__()
        self._writers: list[_JsonLinesWriter | _TensorBoardWriter | _TerminalWriter] = []
        if distributed.is_primary_host():
            for writer_type in (_JsonLinesWriter, _TensorBoardWriter):
                writer = writer_type(log_files, logged_step)
                self._writers.append(writer)
                self.callback(writer.file.close)
        self._terminal = self.enter_context(_TerminalWriter(step, total_steps))
        self._writers.append(self._terminal)

    def update_progress_bar(self, loss: float, tokens_per_second: float) -> None:
        """Advances the progress bar by one step."""
        self._terminal.advance(loss, tokens_per_second)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Records `metrics` at `step`. Raises `WriteError` if a file cannot be written."""
        for writer in self._writers:
            writer.write(step, metrics)


class _JsonLinesWriter:
    def __init__(self, log_files: LogFiles, logged_step: int):
        path = log_files.directory / "metrics.jsonl"
        content = b"".join(_read_lines_up_to(path, logged_step)) if storage.exists(path) else b""
        self.file = log_files.open(path.name, content)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self.file.write(json.dumps({"step": step, **metrics}).encode() + b"\n")


class _TensorBoardWriter:
    """Uses TensorBoard's `RecordWriter` on a `LogFile`, which retries and checks the lease.

    TensorBoard's `EventFileWriter` does neither, and opens files through TensorFlow.
    """

    def __init__(self, log_files: LogFiles, logged_step: int):
        self.file = log_files.open(f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}")
        self._record_writer = RecordWriter(self.file)
        self._write_event(file_version="brain.Event:2")
        # On this event, TensorBoard discards the events of earlier files from `step` on.
        session_start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write_event(step=logged_step + 1, session_log=session_start)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [
            summary_pb2.Summary.Value(tag=name, simple_value=value)
            for name, value in metrics.items()
        ]
        self._write_event(step=step, summary=summary_pb2.Summary(value=values))

    def _write_event(self, **fields: Any) -> None:
        event = event_pb2.Event(wall_time=time.time(), **fields)
        self._record_writer.write(event.SerializeToString())


class _TerminalWriter(contextlib.ExitStack):
    """A progress bar if standard error is a terminal, and otherwise log lines."""

    def __init__(self, step: int, total_steps: int):
        super().__init__()
        self._total_steps = total_steps
        self._bar = self.enter_context(
            tqdm.tqdm(
                initial=step,
                total=total_steps,
                disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}%|{bar}| {n:,}/{total:,}{postfix}, {remaining} left",
            )
        )
        if not self._bar.disable:
            self.enter_context(logging_redirect_tqdm([logging.getLogger("t5jax")]))

    def advance(self, loss: float, tokens_per_second: float) -> None:
        self._bar.set_postfix_str(_format_summary(loss, tokens_per_second), refresh=False)
        self._bar.update()

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._bar.disable and "loss" in metrics:
            remaining_time = tqdm.tqdm.format_interval(
                (self._total_steps - step) * metrics["seconds_per_step"]
            )
            summary = _format_summary(metrics["loss"], metrics["tokens_per_second"])
            log.info(
                "Step %s/%s: %s, %s left",
                f"{step:,}",
                f"{self._total_steps:,}",
                summary,
                remaining_time,
            )
        eval_metrics = [
            f"{name.removeprefix('eval/')} {value:.4g}"
            for name, value in metrics.items()
            if name.startswith("eval/")
        ]
        if eval_metrics:
            log.info("Validation at step %s: %s", f"{step:,}", ", ".join(eval_metrics))


def _format_summary(loss: float, tokens_per_second: float) -> str:
    return f"loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s"


def _read_lines_up_to(path: Path, step: int) -> Iterator[bytes]:
    for line in storage.read_bytes(path).splitlines():
        with contextlib.suppress(ValueError):  # A killed process can leave a partial line.
            if json.loads(line)["step"] <= step:
                yield line + b"\n"
