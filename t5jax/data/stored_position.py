"""Converts the data position in a checkpoint to that of a resumed or warm-started run.

A reader's position is `[draw count, {task name: position}]`. The first reader's may have a third
element, with the positions in data that the run or one of its ancestors has stopped reading. They
continue if that data is used again.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from t5jax.data.config import DataConfig
from t5jax.data.examples import Json
from t5jax.data.mixtures.mixture import Mixture, scale_resource_fraction
from t5jax.data.stored_run import MixingSettings, StoredRun
from t5jax.data.task import ReadOptions, Task, TaskHistory, make_reader_options


class _StoredTask(NamedTuple):
    """A task in a checkpoint, with one position per reader; None if the reader never sampled it."""

    name: str
    fingerprint: str | None
    positions: Sequence[Json]

    @property
    def first_position(self) -> Json:
        return next(filter(None, self.positions))


class _Match(NamedTuple):
    task: Task
    fraction: float
    stored: _StoredTask
    has_same_data: bool


@dataclasses.dataclass
class StoredPosition:
    """The position of `run`, matched to the tasks that `mixture` reads with `options`."""

    run: StoredRun
    config: DataConfig
    mixture: Mixture
    fingerprints: Mapping[str, str]
    options: ReadOptions

    def __post_init__(self) -> None:
        self._reader_count = self.config.readers or 1
        position: Json = self.run.position or (0, {})
        self._readers = [position]
        if isinstance(position, Mapping):
            self._readers = [position[key] for key in sorted(position, key=int)]
        names = dict.fromkeys(name for reader in self._readers for name in reader[1])
        self._stored_tasks = [
            _StoredTask(
                name,
                self.run.fingerprints.get(name),
                [reader[1].get(name) for reader in self._readers],
            )
            for name in names
        ]
        for inactive in self._readers[0][2:]:
            self._stored_tasks += [_StoredTask(*task) for task in inactive]
        self._matches = self._match_tasks()

    def get_reader_positions(self, is_new_run: bool) -> list[Json]:
        """Returns the position of each reader. A new run starts a full epoch of labelled tasks."""
        reader_options = make_reader_options(self.options, self._reader_count)
        task_positions: list[dict[str, Json]] = [{} for _ in reader_options]
        inactive = list(self._stored_tasks)
        for match in self._matches:
            task = match.task
            is_same_data = match.has_same_data or self._is_edited(match, is_new_run)
            is_restarted = is_new_run and not task.continues_in_new_run(self.options.split)
            positions = task.get_resume_positions(
                self._get_history(match),
                [scale_resource_fraction(options, match.fraction) for options in reader_options],
                skip_epoch=not is_same_data or is_restarted,
            )
            for reader_positions, position in zip(task_positions, positions, strict=True):
                reader_positions[task.name] = position
            if is_same_data:
                inactive.remove(match.stored)
        draw_counts = [reader[0] for reader in self._readers]
        if len(draw_counts) != self._reader_count:
            draw_counts = [max(draw_counts)] * self._reader_count
        first, *others = zip(draw_counts, task_positions, strict=True)
        return [(*first, inactive) if inactive else first, *others]

    def get_warnings(self) -> Iterator[str]:
        """Describes how the resumed data order differs from that of an uninterrupted run."""
        if len(self._readers) != self._reader_count:
            yield (
                f"The order of the data changes at step {self.run.step:,}: "
                f"{self._reader_count} reader(s) divide what {len(self._readers)} left of the "
                "epoch. No record is skipped or repeated."
            )
        if (self.run.seed, self.run.shuffle) != (self.options.seed, self.options.shuffle):
            yield (
                "The epoch in progress keeps its order, so that no record is skipped or repeated. "
                "RANDOM_SEED and SHUFFLE_TRAIN_EXAMPLES apply to the order of later epochs, except "
                "in user-defined SeqIO tasks."
            )
        for match in self._matches:
            yield from self._get_task_warnings(match)

    def _get_task_warnings(self, match: _Match) -> Iterator[str]:
        task = match.task
        if not match.has_same_data:
            outcome = (
                "It continues from about the same position, but its order may change."
                if self._is_edited(match, is_new_run=False)
                else "A new epoch of it begins."
            )
            yield (
                f"The training data, or the code that reads it, has changed for {task.name}. "
                f"{outcome}"
            )
            return
        options = make_reader_options(self.options, self._reader_count)[0]
        if warning := task.describe_order_change(
            match.stored.first_position,
            scale_resource_fraction(options, match.fraction),
            self._have_rates_changed(),
        ):
            yield warning

    def _have_rates_changed(self) -> bool:
        return len(self.run.fingerprints) > 1 and (
            self.run.fingerprints != self.fingerprints
            or self.run.mixing != MixingSettings.from_config(self.config)
        )

    def _match_tasks(self) -> list[_Match]:
        """Matches by name and data, then by data only, then by name only; each stored task once."""
        matches: dict[str, _Match] = {}
        unmatched = list(self._stored_tasks)
        for needs_name, needs_data in (True, True), (False, True), (True, False):
            for task, fraction in self.mixture.task_fractions:
                if task.name in matches:
                    continue
                for stored in unmatched:
                    has_same_data = stored.fingerprint == self.fingerprints[task.name]
                    name_matters = needs_name or not task.has_data_fingerprint
                    if (
                        task.accepts_position(stored.first_position)
                        and (stored.name == task.name or not name_matters)
                        and (has_same_data or not needs_data)
                    ):
                        matches[task.name] = _Match(task, fraction, stored, has_same_data)
                        unmatched.remove(stored)
                        break
        return list(matches.values())

    def _get_history(self, match: _Match) -> TaskHistory:
        options = dataclasses.replace(
            self.options, lengths=self.run.lengths, seed=self.run.seed, shuffle=self.run.shuffle
        )
        fraction = 1.0 if len(self.run.fingerprints) == 1 else match.fraction
        reader_options = make_reader_options(options, len(match.stored.positions))
        return TaskHistory(
            match.stored.name,
            match.stored.positions,
            [scale_resource_fraction(options, fraction) for options in reader_options],
        )

    def _is_edited(self, match: _Match, is_new_run: bool) -> bool:
        """Returns whether a changed fingerprint is only a small edit, such as a fixed line."""
        position = match.stored.first_position
        return match.task.has_same_files(position, self.options, allow_edits=not is_new_run)
