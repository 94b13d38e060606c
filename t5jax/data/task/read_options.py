"""The options for reading a task, and the types that reading yields."""

import dataclasses
from collections.abc import Generator, Sequence
from typing import NamedTuple

from t5jax.data.examples import Example, Json, Lengths
from t5jax.data.shuffle import blocks
from t5jax.data.worker_pool import WorkerPool
from t5jax.errors import UserError
from t5jax.vocabulary import Vocabulary

_MAX_WINDOW_DIVISOR = 8

ExampleIterator = Generator[tuple[Example, Json], None, None]
"""Examples, each with the position from which a new iterator resumes after it."""


class NoExamplesError(UserError):
    """A full epoch of a split yielded no examples."""

    def __init__(self, task_name: str, split: str):
        super().__init__(
            f"The {split} split of {task_name} has no examples. Check that its files are not empty."
        )


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The options for iterating over a task.

    Attributes:
        epoch_count: the number of epochs; None to repeat indefinitely.
        resource_fraction: the task's fraction of the shuffle memory and of the statistics sample,
            which follows its fraction of the mixture.
        shard_info: identifies the reader. All readers together see each record once per epoch.
        worker_pool: computes the examples of a corpus; None computes them inline.
        lookahead_fraction: the fraction of this host's blocks in `worker_pool` that are for this
            task and reader.
    """

    split: str
    vocabulary: Vocabulary
    lengths: Lengths
    seed: int = 0
    shuffle: bool = True
    epoch_count: int | None = None
    resource_fraction: float = 1.0
    shard_info: blocks.ShardInfo = blocks.UNSHARDED
    worker_pool: WorkerPool | None = None
    lookahead_fraction: float = 1.0


def make_reader_options(options: ReadOptions, reader_count: int) -> list[ReadOptions]:
    """Returns `options` for each reader, with its data shard and its fraction of the memory."""
    fraction = options.resource_fraction / min(reader_count, _MAX_WINDOW_DIVISOR)
    return [
        dataclasses.replace(
            options, shard_info=blocks.ShardInfo(index, reader_count), resource_fraction=fraction
        )
        for index in range(reader_count)
    ]


class TaskHistory(NamedTuple):
    """A task's name, and each reader's position and options, when a checkpoint was saved."""

    name: str
    positions: Sequence[Json]
    reader_options: Sequence[ReadOptions]
