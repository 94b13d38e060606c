"""Multilingual mixtures, which have one task per language."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Literal

from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.sources import base
from t5jax.data.sources.text_corpus import Corpus
from t5jax.data.task import Task
from t5jax.errors import UserError

log = logging.getLogger(__name__)

_CODE_ALIASES = {"he": "iw", "iw": "he", "tl": "fil", "fil": "tl"}  # mC4 versus ISO 639.
_SAMPLE_BYTES = 64 << 20  # The total over all languages that is read to estimate sizes.
_SMALL_CORPUS_DOCUMENT_COUNT = 100
_LANGUAGES_AT_FULL_FOOTPRINT = 4
_MIN_FOOTPRINT = 1 / 16


def get_task_name(family: str, language: str) -> str:
    """Returns `family_language`, with underscores for hyphens, which SeqIO does not allow."""
    return f"{family}_{language.replace('-', '_')}"


def select_languages(
    requested: Sequence[str] | None, available: Sequence[str], source_name: str
) -> list[str]:
    """Returns the `requested` languages, or all, in the order and spelling of `available`.

    Raises:
        UserError: a requested language is not available. The message names `source_name`.
    """
    resolved, missing = [], []
    for code in requested or available:
        resolved_code = code if code in available else _CODE_ALIASES.get(code, code)
        resolved.append(resolved_code)
        if resolved_code not in available:
            missing.append(code)
    if missing:
        raise UserError(
            f"There is no language {', '.join(missing)} in {source_name}, only "
            f"{' '.join(available)}."
        )
    return [code for code in available if code in resolved]


def build_language_mixture(
    name: str, tasks: Sequence[Task], alpha: float, size_unit: Literal["documents", "text_bytes"]
) -> Mixture:
    """Mixes `tasks` at rates `size ** alpha`, and excludes those with no training text."""
    footprint = max(_MIN_FOOTPRINT, min(1, _LANGUAGES_AT_FULL_FOOTPRINT / len(tasks)))
    rates = []
    for task in tasks:
        if size := _estimate_task_size(task, size_unit, _SAMPLE_BYTES // len(tasks)):
            rates.append((task.with_footprint(footprint), size**alpha))
        else:
            log.warning(
                "%s has no text to train on, so it is excluded from %s.", task.language, name
            )
    return Mixture(name, rates, is_multilingual=True)


def _estimate_task_size(task: Task, size_unit: str, sample_bytes: int) -> float:
    if not isinstance(task.source, Corpus):
        return task.count_records("train") or 0
    corpus_size = task.source.estimate_size(sample_bytes)
    # A small corpus may be all validation data. An empty one may be malformed: reading reports it.
    is_small = corpus_size.document_count < _SMALL_CORPUS_DOCUMENT_COUNT
    if is_small and not next(base.iterate_records(task.source, "train"), None):
        return 0
    size = corpus_size.document_count if size_unit == "documents" else corpus_size.text_bytes
    return max(1.0, size)


def filter_languages(mixture: Mixture, requested: Sequence[str]) -> Mixture:
    """Restricts a benchmark to the `requested` languages.

    If none of them has training data, the English tasks are kept for training only.
    """
    available = sorted({task.language for task in mixture.tasks if task.language})
    codes = select_languages(requested, available, mixture.name)
    rates = [(task, rate) for task, rate in mixture.rates if task.language in codes]
    if not any(rate for _, rate in rates):
        rates += [
            (task.without_evaluation(), rate)
            for task, rate in mixture.rates
            if rate and task.language == "en"
        ]
    return dataclasses.replace(mixture, rates=rates)
