"""Tasks that t5jax reads itself: shuffling, sharding among readers, and exact resume."""

import contextlib
import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Self

import numpy as np

from t5jax.data.examples import Example, Json, Record
from t5jax.data.shuffle import blocks
from t5jax.data.shuffle.block_examples import Block, Objective
from t5jax.data.shuffle.cursor import (
    Cursor,
    decode_position,
    encode_position,
    get_next_epoch,
    get_open_cursor,
    is_cursor_position,
    is_legacy_position,
    reassign_cursors,
    sort_cursors,
)
from t5jax.data.shuffle.order import Order, Strategy, choose_strategy, get_salt, get_window_bytes
from t5jax.data.shuffle.spool import SpoolCache
from t5jax.data.sources.base import Shard, Source
from t5jax.data.sources.token_cap import TokenCap
from t5jax.data.task.base import SAMPLE_TOKEN_COUNT, SampleLimits, Task
from t5jax.data.task.read_options import ExampleIterator, NoExamplesError, ReadOptions, TaskHistory

_MAX_EMPTY_EPOCHS_PER_READER = 40
_SAMPLE_EXAMPLE_COUNT = 100_000
_MAX_EDIT_FRACTION = 0.01
SAMPLE_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class RecordTask(Task):
    """A source of records, and the objective that converts them to examples.

    It is the base class of `PretrainingTask` and `SupervisedTask`.

    Attributes:
        footprint: the task's fraction of the default number of open files and buffer sizes.
        token_cap: limits the training split to its first tokens.
        spool_cache: shared by the copies from `dataclasses.replace`, such as one per objective.
    """

    name: str
    source: Source
    objective: Objective
    description: str = ""
    language: str | None = None
    copy_of: str | None = None
    is_evaluated: bool = True
    footprint: float = 1.0
    token_cap: TokenCap | None = None
    statistics_cache: dict[Any, Any] | None = dataclasses.field(
        default_factory=dict, init=False, compare=False
    )
    spool_cache: SpoolCache = dataclasses.field(
        default_factory=SpoolCache, compare=False, repr=False
    )

    @property
    def splits(self) -> Sequence[str]:
        return [split for split in self.source.splits if self.is_evaluated or split == "train"]

    def without_evaluation(self) -> Self:
        return dataclasses.replace(self, is_evaluated=False)

    def with_footprint(self, footprint: float) -> Self:
        return dataclasses.replace(self, footprint=footprint)

    def get_fingerprint(self, split: str) -> str:
        identity: list[Any] = [(shard.name, shard.size) for shard in self.source.get_shards(split)]
        if self.token_cap:
            identity.append(("first tokens", self.token_cap.max_tokens))
        if self.source.revision:
            identity.append(("revision", self.source.revision))
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def get_shards(self, options: ReadOptions) -> Sequence[Shard]:
        """Returns the shards of one epoch of `options.split`, after any token cap."""
        if self.token_cap and self.token_cap.split == options.split:
            return self.token_cap.get_shards(self.source, options.vocabulary)
        return self.source.get_shards(options.split)

    def choose_order(self, options: ReadOptions) -> Order:
        """Returns the order of an epoch that begins with `options`."""
        shards = self.get_shards(options)
        window_bytes = get_window_bytes(min(options.resource_fraction, self.footprint))
        strategy: Strategy = "stream"
        if options.shuffle:
            strategy = choose_strategy(
                shards, window_bytes, self.footprint, options.shard_info.shard_count
            )
        return Order(
            seed=options.seed,
            salt=get_salt(self.name),
            shuffle=options.shuffle,
            window_bytes=window_bytes,
            footprint=self.footprint,
            strategy=strategy,
            file_names_crc=zlib.crc32(
                repr([shard.name for shard in shards if shard.start == 0]).encode()
            ),
            data_bytes=sum(shard.size for shard in shards),
        )

    def get_sample_limits(self, fraction: float) -> SampleLimits:
        return SampleLimits(_SAMPLE_EXAMPLE_COUNT, SAMPLE_TOKEN_COUNT * fraction * self.footprint)

    def sample_records(self, options: ReadOptions) -> list[Record]:
        shards, footprint = self._get_sample_shards(options), self.footprint
        sample = blocks.read_blocks(shards, (0,), window_bytes=SAMPLE_BYTES, footprint=footprint)
        return next((records for _, records in sample if records), [])

    def _get_sample_shards(self, options: ReadOptions) -> Sequence[Shard]:
        return self.get_shards(options)

    def get_target_texts(self, records: Sequence[Record]) -> list[str]:
        return self.objective.get_target_texts(records)

    def get_vocabulary_shards(self, split: str) -> Sequence[Shard]:
        """A shard larger than the window is spooled, or only its start would be sampled."""
        shards, window_bytes = self.source.get_shards(split), blocks.WINDOW_BYTES
        has_large_shard = any(shard.size > window_bytes for shard in shards)
        if has_large_shard and choose_strategy(shards, window_bytes, self.footprint) == "spool":
            return self.spool_cache.get_buckets(shards, self.name)
        return shards

    def accepts_position(self, position: Json) -> bool:
        return is_cursor_position(position)

    def describe_order_change(
        self, position: Json, options: ReadOptions, have_rates_changed: bool
    ) -> str | None:
        if not is_legacy_position(position):
            return None
        if have_rates_changed:
            return (
                f"The order of {self.name} may change, and repeat or skip records until its "
                "next epoch: the checkpoint is from t5jax 0.3.0, whose order depended on the "
                "rates of the mixture."
            )
        if self.choose_order(options).strategy == "stream":
            return None
        return (
            f"The order of {self.name} changes after the epoch in progress: the "
            "checkpoint is from t5jax 0.3.0, and later epochs are shuffled uniformly."
        )

    def has_same_files(self, position: Json, options: ReadOptions, allow_edits: bool) -> bool:
        """With `allow_edits`, sizes may differ by 1%, or by any amount for unshuffled files."""
        if is_legacy_position(position):
            return super().has_same_files(position, options, allow_edits)
        old_order = get_open_cursor(decode_position(position)).order
        new_order = self.choose_order(options)
        difference = abs(new_order.data_bytes - old_order.data_bytes)
        is_edit = not old_order.shuffle or difference <= _MAX_EDIT_FRACTION * old_order.data_bytes
        return old_order.file_names_crc == new_order.file_names_crc and (
            difference == 0 or (allow_edits and is_edit)
        )

    def iterate_examples(self, options: ReadOptions, position: Json = None) -> ExampleIterator:
        """`position` is from `encode_position`. Its `Order` overrides that of `options`."""
        (cursors,) = self._decode_history(TaskHistory(self.name, [position], [options]))
        shards = self.get_shards(options)
        get_buckets = functools.cache(lambda: self.spool_cache.get_buckets(shards, self.name))
        empty_epoch_count = 0
        while options.epoch_count is None or cursors[0].epoch < options.epoch_count:
            cursor, *queue = cursors
            cursor = cursor.change_lengths(options.lengths)
            epoch_shards = get_buckets() if cursor.order.strategy == "spool" else shards
            has_examples = yield from self._read_epoch(epoch_shards, options, cursor, queue)
            if has_examples:
                empty_epoch_count = 0
            elif not (queue or cursor.has_begun_epoch):
                empty_epoch_count += 1
            # With fewer records than readers, some epochs give a reader none, by chance.
            other_reader_count = cursor.shard_info.shard_count - 1
            if empty_epoch_count > _MAX_EMPTY_EPOCHS_PER_READER * other_reader_count:
                raise NoExamplesError(self.name, options.split)
            cursors = sort_cursors([*queue, cursor.move_to(cursor.epoch + 1)])

    def get_resume_positions(
        self, history: TaskHistory, reader_options: Sequence[ReadOptions], skip_epoch: bool = False
    ) -> list[Json]:
        readers = self._decode_history(history)
        order = self.choose_order(reader_options[0])
        initial_cursors = [
            Cursor(order, options.shard_info, options.lengths) for options in reader_options
        ]
        if skip_epoch:
            readers = [[cursor.move_to(get_next_epoch(readers))] for cursor in initial_cursors]
        elif len(readers) != len(reader_options) or get_open_cursor(readers[0]).order != order:
            readers = reassign_cursors(readers, initial_cursors)
        return [encode_position(cursors) for cursors in readers]

    def _decode_history(self, history: TaskHistory) -> list[list[Cursor]]:
        """Returns the cursors of each reader. A reader with no position starts at epoch 0.

        A legacy position stores no order, which therefore comes from `history.reader_options`.
        """
        known_position = next(filter(None, history.positions), None)
        if known_position and not is_legacy_position(known_position):
            order = get_open_cursor(decode_position(known_position)).order
        else:
            order = self.choose_order(history.reader_options[0])
            if known_position:
                order = dataclasses.replace(order, salt=get_salt(history.name), strategy="stream")

        def decode_cursors(options: ReadOptions, position: Json) -> list[Cursor]:
            if position and not is_legacy_position(position):
                return decode_position(position)
            epoch, *block_index, read_count = position or (0, 0)
            start = blocks.BlockIndex(*block_index)
            return [Cursor(order, options.shard_info, options.lengths, epoch, start, read_count)]

        return list(map(decode_cursors, history.reader_options, history.positions))

    def _read_epoch(
        self,
        shards: Sequence[Shard],
        options: ReadOptions,
        start: Cursor,
        queue: Sequence[Cursor],
    ) -> Generator[tuple[Example, Json], None, bool]:
        """Yields the rest of the epoch of `start`, and returns whether it had any examples."""
        order, epoch = start.order, start.epoch
        seed = (order.seed, order.salt, epoch)
        group_size = None
        if order.strategy == "spool":  # A bucket is read whole, so a group of them is one window.
            group_size = max(1, order.window_bytes // shards[0].size)
        # The shards rotate among the readers each epoch, so that unequal sizes average out.
        shard_info = rotated_shard_info = blocks.ShardInfo(
            (start.shard_info.shard_index + epoch) % start.shard_info.shard_count,
            start.shard_info.shard_count,
        )
        if order.strategy != "window":
            shards, shard_info = blocks.assign_shards(shards, rotated_shard_info)
        raw_blocks = blocks.read_raw_blocks(
            shards,
            seed if order.shuffle else None,
            start.block_index,
            order.window_bytes,
            shard_info,
            order.footprint,
            group_size,
        )

        def parse_blocks() -> Iterator[Block]:
            for block_index, items in raw_blocks:
                cursor = (
                    start if block_index == start.block_index else start.move_to(epoch, block_index)
                )
                entropy = [*seed, len(block_index), *block_index, *rotated_shard_info.salt]
                for subshard in cursor.block_subshards:
                    items = subshard.select_items(items, rotation=epoch + sum(block_index))
                    entropy += subshard
                yield Block(cursor, blocks.parse_items(items), np.random.default_rng(entropy))

        results = self._map_blocks(parse_blocks(), options)
        has_examples = False
        with contextlib.closing(raw_blocks), contextlib.closing(results):
            for (cursor, _, _), examples in results:
                block_index, state = cursor.block_index, encode_position([cursor, *queue])[-1]
                for read_count, example in enumerate(examples, cursor.read_count + 1):
                    yield example, (epoch, *block_index, read_count, state)
                has_examples |= bool(examples)
        return has_examples

    def _map_blocks(
        self, parsed_blocks: Iterator[Block], options: ReadOptions
    ) -> Generator[tuple[Block, list[Example]], None, None]:
        """Yields each block with its examples. A worker would lose a labelled task's `FieldIds`."""
        objective, vocabulary, pool = self.objective, options.vocabulary, options.worker_pool
        if pool and self.is_corpus:
            return pool.map_blocks(parsed_blocks, objective, vocabulary, options.lookahead_fraction)
        return ((block, block.make_examples(objective, vocabulary)) for block in parsed_blocks)
