"""Terminates a stalled process. A collective blocks in native code, where nothing can raise."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import ClassVar, Self

from t5jax.errors import TransientError

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5

stall_timeout_seconds: float = 1800
"""The maximum time without progress. `--stall_timeout` sets it."""


class Watchdog:
    """While entered, it logs `message` and exits with status 75 after `timeout_seconds`.

    `message` is a format string with the field `seconds`. Time is counted in ticks of a thread, so
    that it does not advance while the job is suspended.
    """

    _is_paused: ClassVar[bool] = False

    def __init__(self, timeout_seconds: float, message: str):
        self._timeout_seconds, self._message = timeout_seconds, message
        self._stopped = threading.Event()
        self.elapsed_seconds = 0.0

    def __enter__(self) -> Self:
        threading.Thread(target=self._count_ticks, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()

    def reset(self, timeout_seconds: float) -> None:
        """Restarts the countdown, with a new timeout."""
        self.elapsed_seconds, self._timeout_seconds = 0.0, timeout_seconds

    @classmethod
    @contextlib.contextmanager
    def pause_all(cls) -> Iterator[None]:
        """Pauses every watchdog, during a main-thread wait that has its own timeout."""
        cls._is_paused = True
        try:
            yield
        finally:
            cls._is_paused = False

    def _count_ticks(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            if not self._is_paused:
                self.elapsed_seconds += _TICK_SECONDS
            if self.elapsed_seconds >= self._timeout_seconds:
                log.error("t5jax: error: %s", self._message.format(seconds=self._timeout_seconds))
                os._exit(TransientError.exit_status)


def make_stall_watchdog(factor: float = 1) -> Watchdog:
    """Returns a watchdog whose timeout is `factor` times `stall_timeout_seconds`."""
    return Watchdog(
        factor * stall_timeout_seconds,
        "The job has made no progress for {seconds:g} seconds: a host, a device or a read has "
        "stalled. Run the same command again; if the job is only slow, raise --stall_timeout.",
    )
