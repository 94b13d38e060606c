"""Tasks mixed at given rates. A single task is a mixture of one."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean

import numpy as np

from t5jax.data.examples import Json
from t5jax.data.task import ExampleIterator, ReadOptions, Task
from t5jax.errors import UserError

log = logging.getLogger(__name__)

_DRAW_BATCH_SIZE = 4096


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Tasks with their sampling rates.

    Attributes:
        rates: relative numbers of examples, not tokens. A task with rate 0 is only evaluated.
        optional_tasks: tasks that are excluded, with a warning, if their training data is missing.
        benchmark_groups: groups of tasks that each count once in the published average.
        is_multilingual: whether there is one task per language.
    """

    name: str
    rates: Sequence[tuple[Task, float]]
    description: str = ""
    optional_tasks: Sequence[str] = ()
    benchmark_groups: Sequence[Sequence[str]] = ()
    is_multilingual: bool = False

    @classmethod
    def from_task(cls, task: Task) -> "Mixture":
        return cls(task.name, [(task, 1.0)])

    @classmethod
    def from_mixtures(cls, name: str, parts: Sequence[tuple["Mixture", float]]) -> "Mixture":
        """Flattens `(mixture, rate)` pairs, dividing each rate in proportion to `task_fractions`.

        Raises:
            UserError: a task occurs in more than one of `parts`.
        """
        rates: dict[str, tuple[Task, float]] = {}
        groups: list[Sequence[str]] = []
        for part, rate in parts:
            fractions: dict[str, float] = (
                {task.name: fraction for task, fraction in part.task_fractions} if rate else {}
            )
            for task in part.tasks:
                if task.name in rates:
                    raise UserError(f"{task.name} is in the mixture twice. Name it only once.")
                rates[task.name] = task, rate * fractions.get(task.name, 0.0)
            groups += part.benchmark_groups or [[task.name] for task in part.tasks]
        return cls(name, list(rates.values()), benchmark_groups=groups)

    @property
    def tasks(self) -> list[Task]:
        return [task for task, _ in self.rates]

    def map_tasks(self, transform: Callable[[Task], Task]) -> "Mixture":
        return dataclasses.replace(
            self, rates=[(transform(task), rate) for task, rate in self.rates]
        )

    def exclude_tasks(self, names: Collection[str]) -> "Mixture":
        rates = [(task, rate) for task, rate in self.rates if task.name not in names]
        return dataclasses.replace(self, rates=rates)

    @functools.cached_property
    def task_fractions(self) -> list[tuple[Task, float]]:
        """The tasks that are trained on, each with its sampling probability."""
        rates = [(task, rate) for task, rate in self.rates if rate > 0]
        for task, rate in list(rates):
            if task.name in self.optional_tasks and "train" not in task.splits:
                log.warning(
                    "The files of %s are missing, so it is excluded from %s.", task.name, self.name
                )
                rates.remove((task, rate))
        total = sum(rate for _, rate in rates)
        if total <= 0:
            raise UserError(f"{self.name} has no task with a rate above 0 to train on.")
        return [(task, rate / total) for task, rate in rates]

    def average_scores(self, scores: Mapping[str, float]) -> float | None:
        """Returns the mean of `scores`, by task name, over `benchmark_groups` or else all tasks.

        Tasks without a score are ignored. The result is None if `scores` is empty.
        """
        group_scores = [
            [scores[name] for name in group if name in scores] for group in self.benchmark_groups
        ]
        means = [fmean(group) for group in group_scores if group] or list(scores.values())
        return fmean(means) if means else None

    def iterate_examples(self, options: ReadOptions, position: Json = None) -> ExampleIterator:
        """Yields the examples after `position`, sampling each one's task independently.

        `t5jax.data.stored_position` describes the format of a position.
        """
        start: Json = position or (0, {})
        draw_count, positions, *inactive = start
        names = [task.name for task, _ in self.task_fractions]
        probabilities = [fraction for _, fraction in self.task_fractions]
        streams = [
            task.iterate_examples(
                scale_resource_fraction(options, fraction), positions.get(task.name)
            )
            for task, fraction in self.task_fractions
        ]
        with contextlib.ExitStack() as stack:
            for stream in streams:
                stack.callback(stream.close)
            while True:
                draw_batch_index, offset = divmod(draw_count, _DRAW_BATCH_SIZE)
                rng = np.random.default_rng(
                    [options.seed, draw_batch_index, *options.shard_info.salt]
                )
                task_indices = rng.choice(len(names), _DRAW_BATCH_SIZE, p=probabilities)
                for task_index in task_indices[offset:].tolist():
                    item = next(streams[task_index], None)
                    if item is None:
                        return
                    example, task_position = item
                    draw_count += 1
                    positions = {**positions, names[task_index]: task_position}
                    yield example, (draw_count, positions, *inactive)


def scale_resource_fraction(options: ReadOptions, fraction: float) -> ReadOptions:
    """Returns the `ReadOptions` of a task that makes up `fraction` of its mixture."""
    return dataclasses.replace(
        options,
        resource_fraction=fraction * options.resource_fraction,
        lookahead_fraction=fraction * options.lookahead_fraction,
    )
