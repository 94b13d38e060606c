"""Append-only log files. An object store cannot append, so there the whole file is uploaded."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from t5jax.errors import retry_transient
from t5jax.io import storage
from t5jax.training.file_writes import WriteError, wrap_write_errors, write_file
from t5jax.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

_UPLOAD_INTERVAL_SECONDS = 10.0
_MIN_UPLOAD_INTERVAL_SECONDS = 1.0  # Cloud Storage allows one write per second to an object.

type LogFile = LocalLogFile | RemoteLogFile


class LogFiles:
    """The open log files of a run, which are synced before each checkpoint is committed.

    Args:
        run_directory: contains the files. It must be locked while they are open.
    """

    def __init__(self, run_directory: RunDirectory):
        self.directory = run_directory.path
        self._check_lock = run_directory.check_lock
        self._files: list[LogFile] = []

    def open(self, name: str, content: bytes = b"") -> LogFile:
        """Replaces the file `name` with `content`, and returns it for the caller to close."""
        path = self.directory / name
        if storage.is_remote(path):
            self._files.append(RemoteLogFile(path, content, self._check_lock))
        else:
            self._files.append(LocalLogFile(path, content))
        return self._files[-1]

    def sync(self) -> None:
        """Blocks until all earlier writes are stored. Raises `WriteError` on failure."""
        for file in self._files:
            file.sync()


class LocalLogFile:
    """A log file at the local `path`, which is first replaced with `initial_content`."""

    def __init__(self, path: Path, initial_content: bytes):
        self._path = path
        write_file(path, initial_content)

    def write(self, data: bytes) -> None:
        """Appends `data`, retrying transient errors. Raises `WriteError` on failure."""
        start_offset: int | None = None

        def append_data() -> None:
            nonlocal start_offset
            with self._path.open("ab") as file:
                if start_offset is None:
                    start_offset = file.tell()
                else:  # Discards what a failed attempt has written.
                    file.truncate(start_offset)
                file.write(data)

        with wrap_write_errors(self._path):
            retry_transient(append_data)

    def sync(self) -> None:
        """Does nothing, since writes are not buffered."""

    def close(self) -> None:
        """Does nothing, since the file is open only during a write."""


class RemoteLogFile:
    """A log file on an object store: a memory buffer that a thread uploads when it has grown.

    Args:
        path: the object, which is first replaced with `initial_content`.
        initial_content: the bytes that precede all writes.
        check_lock: called before each upload.
    """

    def __init__(self, path: Path, initial_content: bytes, check_lock: Callable[[], None]):
        self._path, self._check_lock = path, check_lock
        self._content = bytearray(initial_content)
        self._uploaded_size: int | None = None
        self._next_upload_time = 0.0
        self._upload_lock, self._close_event = threading.Lock(), threading.Event()
        self.sync()
        threading.Thread(target=self._upload_periodically, name=path.name, daemon=True).start()

    def write(self, data: bytes) -> None:
        """Appends `data` to the buffer."""
        self._content += data

    def sync(self) -> None:
        """Blocks until all earlier writes are uploaded. Raises `WriteError` on failure."""
        with self._upload_lock, wrap_write_errors(self._path):
            if len(self._content) != self._uploaded_size:
                time.sleep(max(0, self._next_upload_time - time.monotonic()))
                content = bytes(self._content)
                self._check_lock()
                self._path.write_bytes(content)
                self._uploaded_size = len(content)
                self._next_upload_time = time.monotonic() + _MIN_UPLOAD_INTERVAL_SECONDS

    def close(self) -> None:
        """Stops the upload thread, and syncs the file."""
        self._close_event.set()
        self.sync()

    def _upload_periodically(self) -> None:
        while not self._close_event.wait(_UPLOAD_INTERVAL_SECONDS):
            try:
                self.sync()
            except WriteError as error:
                log.warning("%s Retrying.", error)
