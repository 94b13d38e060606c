"""Scratch space for data that does not fit in memory."""

import os
import tempfile
import weakref

from t5jax.errors import UserError


class ScratchFile:
    """An append-only file in TMPDIR. It is unlinked, so even a killed process leaves nothing."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self.size = 0

    def append(self, data: bytes | bytearray) -> int:
        """Appends `data` and returns its offset. Raises `UserError` if the write fails."""
        offset, remaining = self.size, memoryview(data)
        try:
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        except OSError as error:
            raise UserError(
                f"Cannot write a scratch copy of the data to {tempfile.gettempdir()} "
                f"({error.strerror}). Set TMPDIR to a directory with space for the uncompressed "
                "data."
            ) from error
        self.size += len(data)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        """Returns `size` bytes at `offset`."""
        return os.pread(self._file.fileno(), size, offset)
