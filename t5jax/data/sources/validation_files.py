"""Excludes every mixture member's validation data from training, by file and by record."""

import functools
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.sources import language_files
from t5jax.data.sources.language_files import PathsByLanguage
from t5jax.data.sources.leakage import ValidationIndex
from t5jax.io import storage

log = logging.getLogger(__name__)

_C4_VALIDATION_SHARD = re.compile(r"c4(-[\w-]+)?-validation\.")


class ValidationFilter:
    """Removes a mixture's validation files and examples from its training data.

    Args:
        configs: the settings of the members that read the user's files.
    """

    def __init__(self, configs: Iterable[DataConfig]):
        self.index = ValidationIndex()
        self._is_same_data: dict[str, bool] = {}
        self._validation_paths = _resolve_paths(
            path
            for config in configs
            if config.validation_files
            for path in language_files.list_all_files(config.validation_files)
        )

    def find_files(self, config: DataConfig) -> tuple[PathsByLanguage, PathsByLanguage]:
        """Returns a member's training and validation files, under "" if they are not by language.

        A pattern for training files often matches validation files too; those are removed.
        """
        train_patterns = config.train_files or ()
        validation_patterns = config.validation_files or ()
        is_by_language = any(
            map(language_files.is_by_language, (train_patterns, validation_patterns))
        )
        train = language_files.find_files(train_patterns, "train", is_by_language)
        validation = language_files.find_files(validation_patterns, "validation", is_by_language)
        paths = [path for group in train.values() for path in group]
        removed = [path for path in paths if self._is_validation_file(path)]
        if 0 < len(removed) < len(paths):
            log.info(
                "%d validation file(s), such as %s, are not trained on.", len(removed), removed[0]
            )
            train = {language: sorted({*group} - {*removed}) for language, group in train.items()}
        return {language: group for language, group in train.items() if group}, validation

    def make_pair_filter(
        self, task_name: str, config: DataConfig
    ) -> Callable[[Iterable[Record]], Iterable[Record]]:
        """Returns the function that drops validation examples from a task's training pairs."""
        if self.trains_on_validation_files(config):
            return iter
        return functools.partial(self.index.filter_pairs, task_name)

    def trains_on_validation_files(self, config: DataConfig) -> bool:
        """Returns whether all training files are also validation files, as in overfitting tests."""
        train, validation = config.train_files, config.validation_files
        if not (train and validation):
            return False
        key = repr((train, validation))
        if key not in self._is_same_data:
            train_paths = _resolve_paths(language_files.list_all_files(train, "train"))
            validation_paths = _resolve_paths(language_files.list_all_files(validation))
            self._is_same_data[key] = train_paths <= validation_paths
        return self._is_same_data[key]

    def _is_validation_file(self, path: Path) -> bool:
        return storage.make_absolute(path) in self._validation_paths or bool(
            _C4_VALIDATION_SHARD.match(path.name)
        )


def _resolve_paths(paths: Iterable[Path]) -> set[Path]:
    return set(map(storage.make_absolute, paths))
