"""Translation tasks from the user's parallel text: line-aligned files for each language."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.mixtures import languages
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.supervised import Pair, Scoring, SupervisedObjective, Translation
from t5jax.data.prompts.special_tokens import strip_special_tokens
from t5jax.data.sources import language_files, parallel_text
from t5jax.data.sources.base import CountedSource, MissingSplitError, Shard, spool_records
from t5jax.data.sources.validation_files import ValidationFilter
from t5jax.data.task import SupervisedTask
from t5jax.errors import UserError
from t5jax.metrics import generation
from t5jax.tasks.pair_files import RecordFilter

_RULES = "sacreBLEU's BLEU (intl, or char for scripts without spaces) and chrF."


def create_mixture(config: DataConfig, name: str, validation_filter: ValidationFilter) -> Mixture:
    """Returns a mixture called `name` with a task for each direction, all at the same rate.

    Raises:
        UserError: if the file patterns lack `{language}`, or a direction has no files.
    """
    pattern_lists = config.train_files or (), config.validation_files or ()
    if not all(language_files.is_by_language(patterns) for patterns in pattern_lists if patterns):
        raise UserError("Parallel files must be named by language, as in 'train.{language}'.")
    train, validation = validation_filter.find_files(config)
    paths = {"train": train, "validation": validation}
    available_languages = sorted(
        {language for paths_by_language in paths.values() for language in paths_by_language}
    )
    codes = languages.select_languages(config.languages, available_languages, "the parallel files")
    language_pairs = {
        f"{source}-{target}": (source, target)
        for source, target in itertools.permutations(codes, 2)
    }
    if not language_pairs or set(config.directions) - set(language_pairs):
        raise UserError(
            f"The parallel files are in {', '.join(codes)}, so the directions that Data.directions "
            f"can name are: {', '.join(language_pairs) or 'none'}."
        )
    make_filter = functools.partial(validation_filter.make_pair_filter, config=config)
    directions = config.directions or language_pairs
    tasks = [
        _create_task(name, paths, *language_pairs[direction], make_filter)
        for direction in directions
    ]
    return Mixture(
        name, [(task, float("train" in task.splits)) for task in tasks], is_multilingual=True
    )


def _create_task(
    name: str,
    paths: Mapping[str, Mapping[str, list[Path]]],
    source: str,
    target: str,
    make_filter: Callable[[str], RecordFilter],
) -> SupervisedTask:
    def create_pair(record: Record) -> Pair:
        return Pair(f"translate {source} to {target}: {record['input']}", record["target"])

    objective = SupervisedObjective(
        create_pair,
        Scoring(_compute_metrics, _RULES, primary_metrics=("bleu",)),
        target_length=512,
        translation=Translation(target, lambda record: Pair(record["input"], record["target"])),
    )
    path_pairs = {
        split: (paths_by_language[source], paths_by_language[target])
        for split, paths_by_language in paths.items()
        if source in paths_by_language and target in paths_by_language
    }
    name = languages.get_task_name(name, f"{source}_{target}")
    return SupervisedTask(
        name, _AlignedFiles(name, path_pairs, make_filter(name)), objective, language=source
    )


@dataclasses.dataclass(eq=False)
class _AlignedFiles(CountedSource):
    name: str
    path_pairs: Mapping[str, tuple[Sequence[Path], Sequence[Path]]]
    filter_train: RecordFilter

    @property
    def splits(self) -> Sequence[str]:
        return list(self.path_pairs)

    @functools.cache  # noqa: B019 (a source lives as long as the process)
    def get_shards(self, split: str) -> Sequence[Shard]:
        if split not in self.path_pairs:
            raise MissingSplitError(f"{self.name} has no {split} files.", is_by_design=True)
        source_paths, target_paths = self.path_pairs[split]
        if len(source_paths) != len(target_paths):
            raise UserError(
                f"{self.name} has {len(source_paths)} source file(s), "
                f"but {len(target_paths)} target file(s)."
            )
        pairs = itertools.chain.from_iterable(
            map(parallel_text.read_sentence_pairs, source_paths, target_paths)
        )
        records = (
            {"input": strip_special_tokens(source), "target": strip_special_tokens(target)}
            for source, target in pairs
        )
        return spool_records(self.filter_train(records) if split == "train" else records)


def _compute_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
    return generation.compute_translation_metrics(
        [record["target"] for record in records], predictions
    )
