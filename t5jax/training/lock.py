"""Exclusive access to a run directory: a file lock where supported, and otherwise a lease."""

import contextlib
import errno
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import tensorstore

from t5jax.errors import UserError, describe_error, retry_transient, wrap_error
from t5jax.io import storage
from t5jax.training.file_writes import wrap_write_errors

log = logging.getLogger(__name__)

_LEASE_FILENAME = ".lease"
_RENEWAL_INTERVAL_SECONDS = 5.0
_LEASE_TIMEOUT_SECONDS = 30.0
_REQUEST_TIMEOUT_SECONDS = 10.0
_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_REQUEST_ERRORS = (ValueError, TimeoutError)  # The only types that TensorStore raises.
_TENSORSTORE_CONTEXT = {
    # By default TensorStore retries for 15 minutes; here `retry_transient` does the retrying.
    "gcs_request_retries": {"max_retries": 1, "initial_delay": "100ms"},
    # A local lease is used only where locks are not supported.
    "file_io_locking": {"mode": "none"},
}


class DirectoryInUseError(UserError):
    """Another run holds the lock or the lease on `directory`."""

    def __init__(self, directory: Path):
        super().__init__(f"Another run is using {directory}. Stop it, or choose another MODEL_DIR.")


class DirectoryLock:
    """An exclusive lock on `directory`, which a crashed process does not keep.

    The operating system releases a file lock when its process ends, and a lease expires.
    """

    def __init__(self, directory: Path):
        self._directory = directory
        self._lease: Lease | None = None

    @contextlib.contextmanager
    def acquire(self) -> Iterator[None]:
        """Holds the lock within the context. Raises `DirectoryInUseError` if another run has it."""
        lock: Any = None
        if not storage.is_remote(self._directory):
            lock = retry_transient(self._acquire_file_lock)
        if lock is None:
            self._lease = Lease(self._directory)
            lock = self._lease.acquire()
        with lock:
            yield

    def check_ownership(self) -> None:
        """Must precede each write: a file lock cannot be lost, but a lease can."""
        if self._lease:
            self._lease.check_ownership()

    def _acquire_file_lock(self) -> filelock.AcquireReturnProxy | None:
        """Returns the acquired lock, or None if the file system does not support `flock`."""
        self._directory.mkdir(parents=True, exist_ok=True)
        # filelock's fallback is a marker file, which is never removed if its node crashes.
        lock = filelock.FileLock(self._directory / ".lock", fallback_to_soft=False)
        try:
            return lock.acquire(blocking=False)
        except filelock.Timeout:
            raise DirectoryInUseError(self._directory) from None
        except OSError as error:
            if error.errno not in _NO_FLOCK_ERRNOS:
                raise
            return None


class Lease:
    """A lease on `directory`: an object that its holder rewrites periodically.

    It expires after `_LEASE_TIMEOUT_SECONDS` without a renewal. Each process measures only its own
    intervals, so clocks need not be synchronized. Every write is conditional on the last observed
    generation, so only one of several contenders acquires the lease.
    """

    def __init__(self, directory: Path):
        self._directory = directory
        self._holder_id = (
            f"{socket.gethostname()}, process {os.getpid()}, {uuid.uuid4()}\n".encode()
        )
        self._generation: bytes | None = None  # None unless the lease is held.
        self._renewed_at = 0.0
        self._renewal_lock = threading.Lock()

    @contextlib.contextmanager
    def acquire(self) -> Iterator[None]:
        """Holds and renews the lease within the context.

        Raises:
            DirectoryInUseError: another run is renewing the lease.
            UserError: the directory is not writable.
        """
        try:
            self._acquire_lease()
        except _REQUEST_ERRORS as error:
            advice = "Check that it exists, and that this account may write to it."
            raise wrap_error(
                error, f"Nothing can be written to {self._directory}", advice
            ) from error
        release_event = threading.Event()
        threading.Thread(
            target=self._renew_periodically, args=(release_event,), name="lease", daemon=True
        ).start()
        try:
            yield
        finally:
            release_event.set()
            # If the deletion fails, the lease expires.
            with self._renewal_lock, contextlib.suppress(*_REQUEST_ERRORS):
                generation, self._generation = self._generation, None
                _wait_for_result(self._store.write(_LEASE_FILENAME, None, if_equal=generation))

    def check_ownership(self) -> None:
        """Must precede each write. Renews the lease if that is overdue; exits if it is lost."""
        if time.monotonic() - self._renewed_at > _LEASE_TIMEOUT_SECONDS / 2:
            with wrap_write_errors(self._directory / _LEASE_FILENAME):
                retry_transient(self._renew_lease)

    def _acquire_lease(self) -> None:
        spec = storage.make_kvstore_spec(self._directory)
        context = tensorstore.Context(_TENSORSTORE_CONTEXT)
        self._store = _wait_for_result(tensorstore.KvStore.open(spec, context=context))
        latest = initial = retry_transient(self._read_lease)
        if initial.state == "value":
            log.info(
                "Waiting up to %g seconds to see if the last run in %s is still alive.",
                _LEASE_TIMEOUT_SECONDS,
                self._directory,
            )
        deadline = time.monotonic() + _LEASE_TIMEOUT_SECONDS
        while latest.state == "value" and time.monotonic() < deadline:
            time.sleep(_RENEWAL_INTERVAL_SECONDS / 5)
            latest = retry_transient(self._read_lease)
            if latest.state == "value" and latest.stamp.generation != initial.stamp.generation:
                raise DirectoryInUseError(self._directory)
        if not retry_transient(lambda: self._write_lease(latest.stamp.generation)):
            raise DirectoryInUseError(self._directory)
        if not storage.is_remote(self._directory):
            # Without file locks the conditional write is not atomic, so it can succeed for two
            # runs. The last writer keeps the lease.
            time.sleep(_RENEWAL_INTERVAL_SECONDS / 5)
            if retry_transient(self._read_lease).value != self._holder_id:
                raise DirectoryInUseError(self._directory)

    def _read_lease(self) -> Any:
        return _wait_for_result(self._store.read(_LEASE_FILENAME))

    def _write_lease(self, expected_generation: bytes) -> bool:
        start_time = time.monotonic()
        generation = _wait_for_result(
            self._store.write(_LEASE_FILENAME, self._holder_id, if_equal=expected_generation)
        ).generation
        if not generation:
            # The condition also fails for a retry of a write whose response was lost.
            current = self._read_lease()
            return current.value == self._holder_id and self._write_lease(current.stamp.generation)
        self._generation, self._renewed_at = generation, start_time
        return True

    def _renew_lease(self) -> None:
        with self._renewal_lock:
            if self._generation is not None and not self._write_lease(self._generation):
                log.error("t5jax: error: Another run has taken over %s.", self._directory)
                os._exit(1)  # Only an immediate exit stops a save that is in progress.

    def _renew_periodically(self, release_event: threading.Event) -> None:
        while not release_event.wait(_RENEWAL_INTERVAL_SECONDS):
            try:
                self._renew_lease()
            except _REQUEST_ERRORS as error:
                reason = describe_error(error)
                log.warning("The lease on %s was not renewed: %s", self._directory, reason)


def _wait_for_result(request: tensorstore.Future) -> Any:
    try:
        return request.result(timeout=_REQUEST_TIMEOUT_SECONDS)
    except TimeoutError:
        request.cancel()
        raise TimeoutError(f"no response in {_REQUEST_TIMEOUT_SECONDS:g} seconds") from None
