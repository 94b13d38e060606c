"""The `Source` and `Shard` interfaces: splits consist of shards that can be read from any chunk."""

import abc
import dataclasses
import functools
import itertools
import json
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Protocol

from t5jax.data.examples import Record
from t5jax.data.sources.schema import Schema
from t5jax.errors import UserError
from t5jax.io.progress_bar import report_progress
from t5jax.io.scratch import ScratchFile

_SPOOLED_SHARD_BYTES = 1 << 20
_DECODER = json.JSONDecoder()


class MissingSplitError(UserError):
    """The split's files were not found or, if `is_by_design`, the data set has no such split."""

    def __init__(self, message: str, is_by_design: bool = False):
        super().__init__(message)
        self.is_by_design = is_by_design


class Shard(Protocol):
    """A file, or a part of one, that is read sequentially.

    Reading yields raw items, which are cheap to store and to shuffle. Only the items that are about
    to be used are parsed, in any order. Raw items must be picklable.
    """

    @property
    def name(self) -> str:
        """Identifies the shard; unchanged when its directory is moved. Part of the fingerprint."""

    @property
    def size(self) -> int:
        """The approximate size of the shard's text, in bytes. Part of the fingerprint."""

    @property
    def start(self) -> int:
        """The byte offset of the shard in its file; 0 for exactly one shard of each file."""

    def read_chunks(
        self, chunk_bytes: int, start_chunk: int = 0
    ) -> Generator[list[Any], None, None]:
        """Yields lists of raw items, about `chunk_bytes` each, from chunk index `start_chunk`."""

    def estimate_item_bytes(self, item: Any) -> int:
        """Returns the approximate size of the text of a raw `item`, in bytes."""

    def parse_item(self, item: Any) -> Record | None:
        """Returns the record of a raw `item`, or None if the item is not part of the split."""


class Source(abc.ABC):
    """The records of a task, by split."""

    @property
    @abc.abstractmethod
    def splits(self) -> Sequence[str]:
        """The names of the available splits."""

    @abc.abstractmethod
    def get_shards(self, split: str) -> Sequence[Shard]:
        """Returns the shards of `split`.

        Raises:
            UserError: if the split is missing. The message says which data to obtain.
        """

    @abc.abstractmethod
    def count_records(self, split: str) -> int | None:
        """Returns the number of records in `split`, or None if that requires reading a corpus."""

    @property
    def revision(self) -> str:
        """Changes when the same shards yield different records. Part of a task's fingerprint."""
        return ""

    def get_schema(self) -> Schema | None:
        """Returns the columns and labels of the user's table; None for any other source."""
        return None

    def get_skipped_rows(self, split: str) -> Sequence[int]:
        """Returns the 0-based indices of the rows of the user's table that have no record.

        These are the blank rows and repeated headers of `split`. `predict` writes an output row for
        each of them.
        """
        return ()

    def describe_format(self) -> list[str]:
        """Returns log messages about the detected file format."""
        return []

    def describe_skipped_records(self, task_name: str) -> list[str]:
        """Returns log messages about the records that this process has skipped so far."""
        return []


@dataclasses.dataclass(frozen=True)
class CountedShard:
    """A `Shard` with a known number of items.

    Attributes:
        read_items: `read_items(skip_count)` yields the raw items after the first `skip_count`.
        parse_record: parses a raw item; returns None to exclude it from the split.
    """

    name: str
    size: int
    item_count: int
    read_items: Callable[[int], Iterable[Any]]
    parse_record: Callable[[Any], Record | None]
    start: int = 0

    def read_chunks(
        self, chunk_bytes: int, start_chunk: int = 0
    ) -> Generator[list[Any], None, None]:
        items_per_chunk = max(1, chunk_bytes * self.item_count // max(1, self.size))
        items = iter(self.read_items(start_chunk * items_per_chunk))
        while chunk := list(itertools.islice(items, items_per_chunk)):
            yield chunk

    def estimate_item_bytes(self, item: Any) -> int:
        return max(1, self.size // self.item_count)

    def parse_item(self, item: Any) -> Record | None:
        return self.parse_record(item)


def spool_records(records: Iterable[Record]) -> list[CountedShard]:
    """Copies sequential `records`, such as a CSV file's, to small shards in a scratch file.

    Every parse error is therefore raised immediately, and later epochs parse only JSON.
    """
    scratch = ScratchFile()

    def read_lines(offset: int, size: int, skip_count: int) -> list[bytes]:
        return scratch.read(offset, size).splitlines()[skip_count:]

    shards: list[CountedShard] = []
    lines = (json.dumps(record).encode() + b"\n" for record in records)
    with report_progress("Reading the data", "records") as advance:
        while True:
            data, record_count = bytearray(), 0
            while len(data) < _SPOOLED_SHARD_BYTES and (line := next(lines, None)):
                data += line
                record_count += 1
            if not record_count:
                return shards
            name, size, offset = str(zlib.crc32(data)), len(data), scratch.append(data)
            read_items = functools.partial(read_lines, offset, size)
            shards.append(
                CountedShard(name, size, record_count, read_items, _parse_spooled_line, offset)
            )
            advance(record_count)


def _parse_spooled_line(line: bytes) -> Record:
    """Parses `line` without the encoding and whitespace detection that dominate `json.loads`."""
    return _DECODER.raw_decode(line.decode())[0]


class CountedSource(Source):
    """A source whose shards are all `CountedShard`s."""

    @abc.abstractmethod
    def get_shards(self, split: str) -> Sequence[Any]: ...

    def count_records(self, split: str) -> int:
        return sum(shard.item_count for shard in self.get_shards(split))


def iterate_records(source: Source, split: str) -> Iterator[Record]:
    """Yields every record of `split`, in file order."""
    for shard in source.get_shards(split):
        for chunk in shard.read_chunks(1 << 20):
            yield from (record for record in map(shard.parse_item, chunk) if record is not None)
