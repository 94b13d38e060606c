"""A log of completed output rows, from which an interrupted command resumes."""

import array
import contextlib
import fcntl
import hashlib
import logging
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from t5jax.data.examples import Record
from t5jax.errors import UserError
from t5jax.inference.config import draw_seed
from t5jax.io import atomic_write

log = logging.getLogger(__name__)


class Journal:
    """An append-only log. Each entry is flushed immediately, so no signal handler is needed.

    An entry is one line: a CRC-32, then tab-separated fields. The header entry has the fingerprint
    of the model and options, and `seed`. Each later entry has a row index, a digest of that input
    row, and the output line. A row is reused only if both the fingerprint and the digest match.

    Attributes:
        seed: a random seed that stays the same when the command resumes.
        reused_count: the number of rows that `has_row` has found.
    """

    def __init__(self, file: IO[bytes], fingerprint: str):
        self._file = file
        self._offsets = array.array("q")  # By row index; 0 for a row that has no entry.
        self._size = self._row_count = self.reused_count = 0
        file.seek(0)
        header = _parse_entry(file.readline())
        if header and header[0] == fingerprint:
            self.seed, self._size = int(header[1]), file.tell()
            self._index_entries()
            return
        if header:
            log.info("Starting from row 1: the interrupted run used a different model or options.")
        self.seed = draw_seed()
        file.truncate(0)
        self._append_entry(fingerprint, str(self.seed))

    @property
    def is_empty(self) -> bool:
        return not self._offsets

    def has_row(self, index: int, record: Record) -> bool:
        """Returns whether an earlier run completed row `index`. Call it for every row, in order."""
        self._row_count = index + 1
        if index >= len(self._offsets) or not self._offsets[index]:
            return False
        if self._read_entry(index)[1] != _hash_record(record):
            return False
        self.reused_count += 1
        return True

    def add_row(self, index: int, record: Record, line: str) -> None:
        """Appends `line` as the output of `record`, the input row at `index`."""
        self._set_offset(index)
        self._append_entry(str(index), _hash_record(record), line)

    def read_lines(self) -> Iterator[str]:
        """Returns an iterator over the output lines, in input order."""
        return (self._read_entry(index)[2] for index in range(self._row_count))

    def _index_entries(self) -> None:
        """Records each entry's offset, and truncates the file at the first corrupt entry.

        A kill or a power failure can leave such an entry.
        """
        for line in self._file:
            if not (fields := _parse_entry(line)):
                break
            self._set_offset(int(fields[0]))
            self._size += len(line)
        self._file.truncate(self._size)

    def _set_offset(self, index: int) -> None:
        self._offsets.extend([0] * (index + 1 - len(self._offsets)))
        self._offsets[index] = self._size

    def _append_entry(self, *fields: str) -> None:
        content = "\t".join(fields).encode() + b"\n"
        self._size += self._file.write(b"%08x%s" % (zlib.crc32(content), content))
        self._file.flush()

    def _read_entry(self, index: int) -> list[str]:
        self._file.seek(self._offsets[index])
        if not (fields := _parse_entry(self._file.readline())):
            raise UserError(f"Row {index + 1} of the journal is corrupt. Run the command again.")
        return fields


@contextlib.contextmanager
def open_journal(output: Path, fingerprint: str) -> Iterator[Journal]:
    """Opens and locks the journal next to `output`.

    It is deleted on exit, unless the block raises an exception and the journal has rows.

    Raises:
        UserError: if another process holds the lock.
    """
    if atomic_write.is_special_file(output):
        with tempfile.TemporaryFile("a+b") as file:
            yield Journal(file, fingerprint)
        return
    path = atomic_write.get_scratch_path(output.resolve(), "journal")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", opener=atomic_write.open_private) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another t5jax process is writing {output}.") from None
        except OSError:
            pass  # The file system has no locks; the entries are still checksummed.
        journal = Journal(file, fingerprint)
        try:
            yield journal
        except BaseException:
            if journal.is_empty:
                path.unlink()
            raise
        path.unlink()


def _parse_entry(line: bytes) -> list[str] | None:
    """Returns the fields of the entry `line`, or None if its checksum does not match."""
    content = line[8:]
    if not content or line[:8] != b"%08x" % zlib.crc32(content):
        return None
    return content[:-1].decode().split("\t", 2)


def _hash_record(record: Record) -> str:
    return hashlib.blake2b(repr(record).encode(), digest_size=16).hexdigest()
