"""A reader's position in one task, and how unread records are reassigned to other readers.

A reader reads one or more cursors, lowest epoch first. Exactly one has no `stop_epoch`.
The others hold the remainder of the epochs in progress when the order or the readers changed.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from t5jax.data.examples import Json, Lengths
from t5jax.data.shuffle.blocks import UNSHARDED, BlockIndex, ShardInfo
from t5jax.data.shuffle.order import Order

_FIRST_BLOCK = BlockIndex()


class Stage(NamedTuple):
    """`read_count` examples of a block were read at `lengths`; `shard_info` of the rest remain."""

    lengths: Lengths
    read_count: int
    shard_info: ShardInfo = UNSHARDED


@dataclasses.dataclass(frozen=True)
class Cursor:
    """The unread records of one shard of a task, from `block_index` until `stop_epoch`.

    Attributes:
        read_count: the number of examples read from the block at `lengths`, after `stages`.
        stages: one per resume within the block that changed the lengths or the reader count.
        subshards: one per split of the cursor among more readers. They select the records of every
            later block.
    """

    order: Order
    shard_info: ShardInfo
    lengths: Lengths
    epoch: int = 0
    block_index: BlockIndex = _FIRST_BLOCK
    read_count: int = 0
    stages: tuple[Stage, ...] = ()
    subshards: tuple[ShardInfo, ...] = ()
    stop_epoch: int | None = None

    @property
    def is_within_block(self) -> bool:
        return bool(self.read_count or self.stages)

    @property
    def has_begun_epoch(self) -> bool:
        return self.is_within_block or self.block_index != _FIRST_BLOCK

    @property
    def is_exhausted(self) -> bool:
        return self.stop_epoch is not None and self.epoch >= self.stop_epoch

    @property
    def block_subshards(self) -> tuple[ShardInfo, ...]:
        """The `subshards` that existed at the start of the block. `stages` has the later ones."""
        later_count = sum(stage.shard_info != UNSHARDED for stage in self.stages)
        return self.subshards[: len(self.subshards) - later_count]

    def move_to(self, epoch: int, block_index: BlockIndex = _FIRST_BLOCK) -> "Cursor":
        """Returns a copy at the first example of `block_index` in `epoch`."""
        return dataclasses.replace(
            self, epoch=epoch, block_index=block_index, read_count=0, stages=()
        )

    def change_lengths(self, lengths: Lengths) -> "Cursor":
        """Returns a cursor at `lengths`. A partly read block gains a `Stage` at the old ones."""
        if lengths == self.lengths:
            return self
        return dataclasses.replace(self._end_stage(UNSHARDED), lengths=lengths)

    def split(self, count: int) -> list["Cursor"]:
        """Returns `count` cursors that partition the unread records of this one."""
        if count == 1:
            return [self]
        subshards = (ShardInfo(index, count) for index in range(count))
        return [
            dataclasses.replace(self._end_stage(subshard), subshards=(*self.subshards, subshard))
            for subshard in subshards
        ]

    def _end_stage(self, shard_info: ShardInfo) -> "Cursor":
        if not self.is_within_block:
            return self
        stages = (*self.stages, Stage(self.lengths, self.read_count, shard_info))
        return dataclasses.replace(self, read_count=0, stages=stages)


def encode_position(cursors: Sequence[Cursor]) -> Json:
    """Returns `(epoch, group, window, block, read_count, state)`, with the first cursor's numbers.

    Only `read_count` changes within a block, so the positions of its examples share one `state`.
    """
    first, *queue = cursors
    state = {
        "order": dataclasses.asdict(first.order),
        "part": first.shard_info,
        "lengths": first.lengths,
        "stages": first.stages,
        "subparts": first.subshards,
        "stop_epoch": first.stop_epoch,
        "queue": [encode_position([cursor]) for cursor in queue],
    }
    return first.epoch, *first.block_index, first.read_count, state


def is_cursor_position(position: Json) -> bool:
    """Returns whether `position` is from `encode_position`, rather than from a `SeqioTask`."""
    return not isinstance(position, Mapping) and isinstance(position[0], int)


def is_legacy_position(position: Json) -> bool:
    """Returns whether `position` is from t5jax 0.3.0, which stored no `state`."""
    return not isinstance(position[-1], Mapping)


def decode_position(position: Json) -> list[Cursor]:
    """Inverts `encode_position`, also after a round trip through JSON."""
    epoch, *block_index, read_count, state = position
    first = Cursor(
        Order(**state["order"]),
        ShardInfo(*state["part"]),
        Lengths(*state["lengths"]),
        epoch,
        BlockIndex(*block_index),
        read_count,
        tuple(
            Stage(Lengths(*lengths), stage_read_count, ShardInfo(*shard_info))
            for lengths, stage_read_count, shard_info in state["stages"]
        ),
        tuple(ShardInfo(*shard_info) for shard_info in state["subparts"]),
        state["stop_epoch"],
    )
    return [first, *(cursor for queued in state["queue"] for cursor in decode_position(queued))]


def get_open_cursor(cursors: Sequence[Cursor]) -> Cursor:
    """Returns the one cursor that has no `stop_epoch`."""
    return next(cursor for cursor in cursors if cursor.stop_epoch is None)


def sort_cursors(cursors: Sequence[Cursor]) -> list[Cursor]:
    """Returns the non-exhausted `cursors` in reading order."""
    return sorted(
        (cursor for cursor in cursors if not cursor.is_exhausted), key=lambda cursor: cursor.epoch
    )


def get_next_epoch(readers: Sequence[Sequence[Cursor]]) -> int:
    """Returns the first epoch that none of `readers` has begun."""
    return max(cursor.epoch + cursor.has_begun_epoch for cursor in map(get_open_cursor, readers))


def reassign_cursors(
    readers: Sequence[Sequence[Cursor]], initial_cursors: Sequence[Cursor]
) -> list[list[Cursor]]:
    """Returns the cursors of the new readers, one reader per element of `initial_cursors`.

    They divide the remainder of the current epochs of `readers` equally, and then continue with
    `initial_cursors` at the next epoch.
    """
    next_epoch = get_next_epoch(readers)
    stopped = [
        [
            dataclasses.replace(cursor, stop_epoch=next_epoch)
            if cursor.stop_epoch is None
            else cursor
            for cursor in cursors
        ]
        for cursors in readers
    ]
    assigned = redistribute_items(stopped, len(initial_cursors), Cursor.split)
    return [
        sort_cursors([*cursors, initial.move_to(next_epoch)])
        for cursors, initial in zip(assigned, initial_cursors, strict=True)
    ]


def redistribute_items[T](
    readers: Sequence[Sequence[T]], new_count: int, split: Callable[[T, int], Sequence[T]]
) -> list[list[T]]:
    """Divides the work of `readers` equally among `new_count`, with as few splits as possible."""
    divisor = math.gcd(len(readers), new_count)
    merge_count, split_count = len(readers) // divisor, new_count // divisor
    assigned: list[list[T]] = [[] for _ in range(new_count)]
    for reader_index, items in enumerate(readers):
        first_target = reader_index // merge_count * split_count
        for item in items:
            for target, part in enumerate(split(item, split_count), first_target):
                assigned[target].append(part)
    return assigned
