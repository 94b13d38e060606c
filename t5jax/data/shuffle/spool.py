"""An external shuffle: a scratch copy of some shards, as buckets that are each a random sample.

The shards are read once, in runs that fit in memory. Each run is shuffled and distributed evenly
over all buckets. An epoch that takes the buckets in a random order, and shuffles each window of
them, is then uniform over the records, however the files are sorted or compressed.

Stored positions refer to the contents of the buckets, so the constants here must not change.
"""

import contextlib
import dataclasses
import hashlib
import pickle
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from t5jax.data.examples import Record
from t5jax.data.sources.base import Shard
from t5jax.io.progress_bar import report_progress
from t5jax.io.scratch import ScratchFile

_BUCKET_COUNT = 3 * 512  # Divisible by the common reader counts.
_RUN_BYTES = 32 << 20
_CHUNK_BYTES = 1 << 20
_ITEM_OVERHEAD_BYTES = 100  # Python's object overhead exceeds the text of a short record.

_Item = tuple[int, Any]
"""The index of a shard, and one of its raw items."""


class _Spool:
    def __init__(self, shards: Sequence[Shard], task_name: str):
        self._file = ScratchFile()
        self._offsets_by_run: list[np.ndarray] = []
        rng, item_count, total_bytes = np.random.default_rng(0), 0, 0
        for run, run_bytes in _read_runs(shards, task_name):
            shuffled = [run[index] for index in rng.permutation(len(run)).tolist()]
            # The round robin continues across runs, so bucket lengths differ by at most 1.
            extents = [
                pickle.dumps(shuffled[(bucket - item_count) % _BUCKET_COUNT :: _BUCKET_COUNT])
                for bucket in range(_BUCKET_COUNT)
            ]
            start = self._file.append(b"".join(extents))
            self._offsets_by_run.append(np.cumsum([start, *map(len, extents)]))
            item_count, total_bytes = item_count + len(run), total_bytes + run_bytes
        # The data order depends on this, so avoid the file size, which varies by Python version.
        self.bucket_bytes = max(1, total_bytes // _BUCKET_COUNT)

    def read_bucket(self, index: int) -> list[_Item]:
        items: list[_Item] = []
        for offsets in self._offsets_by_run:
            start, stop = offsets[index : index + 2].tolist()
            items += pickle.loads(self._file.read(start, stop - start))
        return items


def _read_runs(shards: Sequence[Shard], task_name: str) -> Iterator[tuple[list[_Item], int]]:
    """Yields runs of consecutive items, each with its approximate memory size in bytes."""
    run: list[_Item] = []
    run_bytes = 0
    with report_progress(f"Shuffling {task_name}", "records") as advance:
        for index, shard in enumerate(shards):
            for chunk in shard.read_chunks(_CHUNK_BYTES):
                run += [(index, item) for item in chunk]
                run_bytes += sum(map(shard.estimate_item_bytes, chunk))
                run_bytes += _ITEM_OVERHEAD_BYTES * len(chunk)
                advance(len(chunk))
                if run_bytes >= _RUN_BYTES:
                    yield run, run_bytes
                    run, run_bytes = [], 0
    yield run, run_bytes


@dataclasses.dataclass(frozen=True)
class _Bucket:
    """A `Shard` with a single chunk. The original `shards` parse its items."""

    spool: _Spool
    shards: Sequence[Shard]
    index: int
    start: int = 0

    @property
    def name(self) -> str:
        return f"bucket {self.index}"

    @property
    def size(self) -> int:
        return self.spool.bucket_bytes

    def read_chunks(
        self, chunk_bytes: int, start_chunk: int = 0
    ) -> Generator[list[_Item], None, None]:
        if start_chunk == 0:
            yield self.spool.read_bucket(self.index)

    def estimate_item_bytes(self, item: _Item) -> int:
        return self.shards[item[0]].estimate_item_bytes(item[1])

    def parse_item(self, item: _Item) -> Record | None:
        return self.shards[item[0]].parse_item(item[1])


class SpoolCache:
    """Keeps each spool for the life of the process. Splits of the same files share one."""

    def __init__(self) -> None:
        self._spools: dict[bytes, _Spool] = {}
        self._lock = threading.Lock()

    def get_buckets(self, shards: Sequence[Shard], task_name: str) -> list[Shard]:
        """Returns the buckets of `shards`, spooling them on first use. `task_name` is for logs."""
        # Names and sizes do not distinguish train/a.txt from validation/a.txt; the contents do.
        with contextlib.closing(shards[0].read_chunks(_CHUNK_BYTES)) as chunks:
            identity = [(shard.name, shard.size) for shard in shards], next(chunks, None)
        key = hashlib.sha256(repr(identity).encode()).digest()
        with self._lock:
            if key not in self._spools:
                self._spools[key] = _Spool(shards, task_name)
        return [_Bucket(self._spools[key], shards, index) for index in range(_BUCKET_COUNT)]
