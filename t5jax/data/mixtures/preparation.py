"""Adapts the tasks of a mixture to the run's objectives and model architecture."""

import dataclasses

from t5jax.data.feature_converter import FeatureConverter
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.config import Pretraining
from t5jax.errors import UserError

_MAX_LABEL_COUNT = 10_000


def collect_languages(mixture: Mixture) -> tuple[str, ...]:
    """Returns the sorted source and target languages of all tasks."""
    languages = {code for task in mixture.tasks for code in (task.language, task.target_language)}
    return tuple(sorted(filter(None, languages)))


def collect_labels(
    mixture: Mixture, feature_converter: FeatureConverter, split: str
) -> tuple[str, ...]:
    """Returns the sorted labels in `split` of all trained tasks.

    Raises:
        UserError: there are fewer than 2 labels, or more than `_MAX_LABEL_COUNT`.
    """
    labels = {
        label
        for task, _ in mixture.task_fractions
        for label in task.collect_labels(feature_converter, split)
    }
    if not 1 < len(labels) <= _MAX_LABEL_COUNT:
        raise UserError(
            f"{mixture.name} has {len(labels):,} distinct labels, but a classification head "
            f"needs 2 to {_MAX_LABEL_COUNT:,}."
        )
    return tuple(sorted(labels))


def adapt_to_model(mixture: Mixture, feature_converter: FeatureConverter) -> Mixture:
    """Returns `mixture` with each supervised task in the format that the model predicts."""
    return mixture.map_tasks(lambda task: task.adapt_to_model(feature_converter))


def prepare_for_training(
    mixture: Mixture, feature_converter: FeatureConverter, pretraining: Pretraining
) -> Mixture:
    """Applies `adapt_to_model`, and expands each corpus into one task per objective."""
    languages = sorted({task.language or "" for task in mixture.tasks if task.is_corpus})
    rates = []
    for task, rate in adapt_to_model(mixture, feature_converter).rates:
        training_tasks = task.prepare_for_training(feature_converter, pretraining, languages)
        rates += [(training_task, rate / len(training_tasks)) for training_task in training_tasks]
    return dataclasses.replace(mixture, rates=rates)
