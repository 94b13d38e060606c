"""Handling SIGINT and SIGTERM: save a checkpoint within a grace period, and always exit."""

import contextlib
import itertools
import logging
import os
import select
import signal
import threading
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from t5jax.parallel import distributed, watchdog

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# The time that the current step has to finish. It is short for SIGINT, where a user is waiting.
_GRACE_PERIOD_SECONDS: dict[int | None, float] = {signal.SIGINT: 15, signal.SIGTERM: 120}
# The first two intervals between checks include preparing the data and compiling.
_STARTUP_CHECK_COUNT, _STARTUP_TIMEOUT_FACTOR = 2, 4
_SLOWEST_INTERVAL_FACTOR = 3


class TrainingInterrupted(Exception):
    """A signal has stopped training. `exit_status` is 128 plus `signal_number`."""

    def __init__(self, signal_number: int):
        super().__init__()
        self.exit_status = 128 + signal_number


class PreemptionHandler:
    """Defers signals until the training loop reaches a point at which it can save.

    The loop calls `check_for_signal` or `raise_if_signaled` at each such point. If those calls
    stop, the loop has stalled, and a watchdog terminates the process.
    """

    def __init__(self) -> None:
        self._received_signal: int | None = None
        self._is_acknowledged = False
        self._watchdog = watchdog.make_stall_watchdog(_STARTUP_TIMEOUT_FACTOR)
        self._check_count, self._slowest_interval_seconds = 0, 0.0

    def check_for_signal(self) -> None:
        """Collective. Raises `TrainingInterrupted` if any host has received a signal."""
        signal_counts = distributed.sum_across_hosts(self.get_signal_flags())
        self.raise_if_signaled(np.asarray(signal_counts).tolist())

    def get_signal_flags(self) -> list[int]:
        """Returns whether this host has received SIGINT, and whether SIGTERM."""
        return [self._received_signal == signal_number for signal_number in _SIGNALS]

    def raise_if_signaled(self, signal_counts: Sequence[int]) -> None:
        """Resets the watchdog, and raises `TrainingInterrupted` if any host has received a signal.

        Args:
            signal_counts: the sum of `get_signal_flags()` over all hosts.
        """
        self._reset_watchdog()
        for signal_number in itertools.compress(_SIGNALS, signal_counts):
            self._is_acknowledged = True
            raise TrainingInterrupted(signal_number)

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Installs the signal handlers and the watchdog. Does nothing outside the main thread.

        Python runs a handler only between bytecodes, so a long step or compilation delays it. A
        thread therefore reads signals from the wakeup file descriptor.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        read_fd, write_fd = os.pipe()
        os.set_blocking(write_fd, False)
        threading.Thread(target=self._monitor_signals, args=(read_fd,), daemon=True).start()
        previous_wakeup_fd = signal.set_wakeup_fd(write_fd)
        previous_handlers = [
            signal.signal(signal_number, lambda *_: None) for signal_number in _SIGNALS
        ]
        # A single CPU cannot hang in a collective or on a device, and its steps can be very slow.
        can_stall = jax.device_count() > 1 or jax.default_backend() != "cpu"
        try:
            with self._watchdog if can_stall else contextlib.nullcontext():
                yield
        finally:
            for signal_number, handler in zip(_SIGNALS, previous_handlers, strict=True):
                signal.signal(signal_number, handler)
            signal.set_wakeup_fd(previous_wakeup_fd)
            os.close(write_fd)

    def _reset_watchdog(self) -> None:
        self._check_count += 1
        slowest_seconds = max(self._slowest_interval_seconds, self._watchdog.elapsed_seconds)
        self._slowest_interval_seconds = slowest_seconds
        factor = _STARTUP_TIMEOUT_FACTOR if self._check_count < _STARTUP_CHECK_COUNT else 1
        timeout_seconds = factor * watchdog.stall_timeout_seconds
        self._watchdog.reset(max(timeout_seconds, _SLOWEST_INTERVAL_FACTOR * slowest_seconds))

    def _monitor_signals(self, read_fd: int) -> None:
        with open(read_fd, "rb", buffering=0) as pipe:
            while True:
                grace_seconds = None
                if not self._is_acknowledged:
                    grace_seconds = _GRACE_PERIOD_SECONDS.get(self._received_signal)
                if not select.select([pipe], [], [], grace_seconds)[0]:
                    if not self._is_acknowledged:
                        self._exit_immediately("The current step did not finish in time.")
                    continue
                received = pipe.read(1)
                if not received:
                    return
                signal_number = received[0]
                if signal_number == signal.SIGINT and self._received_signal == signal.SIGINT:
                    self._exit_immediately("Exiting without saving.")
                elif signal_number in _SIGNALS and self._received_signal is None:
                    self._received_signal = signal_number
                    log.info("Stopping and saving. Press Ctrl-C again to exit immediately.")

    def _exit_immediately(self, reason: str) -> None:
        log.info("%s The same command resumes from the last checkpoint.", reason)
        os._exit(128 + (self._received_signal or 0))
