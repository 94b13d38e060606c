"""Vocabulary overlap between an evaluated and the training language (Pires et al., 2019)."""

import itertools
from collections.abc import Sequence

from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.sources import base
from t5jax.errors import UserError
from t5jax.vocabulary import Vocabulary

_MAX_RECORDS = 100_000


def collect_token_ids(texts: Sequence[str], vocabulary: Vocabulary) -> set[int]:
    """Returns the distinct token ids of `texts`."""
    return {token_id for ids in vocabulary.encode(texts) for token_id in ids.tolist()}


def collect_training_token_ids(
    mixture: Mixture, language: str | None, vocabulary: Vocabulary
) -> set[int]:
    """Returns the distinct token ids in the training data of a multilingual benchmark.

    Args:
        mixture: the benchmark. The result is empty for any other mixture.
        language: the training language. If None, the mixture's training tasks are used, provided
            that they have one language and their data is present.
        vocabulary: tokenizes the texts.

    Raises:
        UserError: if `language` is given and has no training data.
    """
    if language:
        tasks = [task for task, _ in mixture.rates if task.language == language]
    else:
        tasks = [task for task, rate in mixture.rates if rate]
    is_zero_shot = len({task.language for task in tasks}) == 1
    token_ids: set[int] = set()
    has_overlap_metric = mixture.is_multilingual and mixture.benchmark_groups and is_zero_shot
    for task in tasks:
        if has_overlap_metric and "train" in task.splits:
            records = itertools.islice(base.iterate_records(task.source, "train"), _MAX_RECORDS)
            token_ids |= collect_token_ids(task.get_subject_texts(list(records)), vocabulary)
    if language and not token_ids:
        raise UserError(f"{mixture.name} has no training data in {language} to compare with.")
    return token_ids


def compute_overlap(training_ids: set[int], evaluation_ids: set[int]) -> float:
    """Returns the Jaccard index of two sets of token ids, as a percentage."""
    return 100 * len(training_ids & evaluation_ids) / len(training_ids | evaluation_ids)
