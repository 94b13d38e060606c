"""A source whose splits are derived from the splits of other sources."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from t5jax.data.examples import Record
from t5jax.data.sources.base import (
    CountedShard,
    CountedSource,
    MissingSplitError,
    Shard,
    Source,
    iterate_records,
    spool_records,
)


@dataclasses.dataclass(frozen=True)
class SplitSpec:
    """The concatenation of `splits` of a source whose shards are `CountedShard`s.

    Attributes:
        convert_record: transforms each record as it is read, or returns None to skip it.
        select_records: selects from the list of all records, which is read once for this purpose.
    """

    source: Source
    splits: Sequence[str]
    convert_record: Callable[[Record], Record | None] | None = None
    select_records: Callable[[list[Record]], Iterable[Record]] | None = None

    @functools.cached_property
    def shards(self) -> Sequence[Shard]:
        if self.select_records:
            records = [
                record for split in self.splits for record in iterate_records(self.source, split)
            ]
            shards: Sequence[Any] = spool_records(self.select_records(records))
        else:
            shards = [shard for split in self.splits for shard in self.source.get_shards(split)]
        return [self._convert_shard(shard) for shard in shards]

    def _convert_shard(self, shard: CountedShard) -> CountedShard:
        convert = self.convert_record
        if convert is None:
            return shard

        def parse_record(item: Any) -> Record | None:
            record = shard.parse_item(item)
            return record and convert(record)

        return dataclasses.replace(shard, parse_record=parse_record)


@dataclasses.dataclass(frozen=True)
class SourceView(CountedSource):
    """A source that defines each of its splits by a `SplitSpec`."""

    name: str
    split_specs: Mapping[str, SplitSpec]

    @property
    def splits(self) -> Sequence[str]:
        return [
            split
            for split, spec in self.split_specs.items()
            if {*spec.splits} <= {*spec.source.splits}
        ]

    def get_shards(self, split: str) -> Sequence[Shard]:
        if split not in self.split_specs:
            raise MissingSplitError(
                f"{self.name} has no {split} split, only {', '.join(self.split_specs)}.",
                is_by_design=True,
            )
        return self.split_specs[split].shards
