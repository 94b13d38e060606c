"""Evaluation of a SeqIO task with its own postprocessor and metric functions."""

import dataclasses
import numbers
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import tensorflow as tf

from t5jax.data.examples import Lengths
from t5jax.data.objectives.supervised import OfficialSplits
from t5jax.data.sources.tfds_source import convert_to_python
from t5jax.data.task import NoExamplesError, ReadOptions
from t5jax.data.task.evaluator_factory import SeqioExamples
from t5jax.errors import UserError
from t5jax.evaluation.base import EvaluationResult
from t5jax.evaluation.sampling import sample_indices
from t5jax.inference.config import Decoding
from t5jax.inference.counters import InferenceCounters
from t5jax.inference.predictor import Predictor
from t5jax.metrics.direction import is_quality_metric
from t5jax.vocabulary import Vocabulary

# A SeqIO source may repeat forever, so a sample is drawn from at most this many examples.
_MAX_SAMPLED_EXAMPLES = 1_000_000


@dataclasses.dataclass(frozen=True)
class SeqioEvaluator:
    """The `Evaluator` of a user's SeqIO task.

    Attributes:
        task: the `seqio.Task`.
        examples: the preprocessed examples, as NumPy arrays by feature name.
        target_length: the maximum prediction length in tokens.
        code_digest: a digest of the modules that define the task.
    """

    task: Any
    examples: Sequence[dict[str, Any]]
    target_length: int
    code_digest: str
    scoring_rules = "The task's own postprocessor and metric functions."
    primary_metrics = ()
    official_splits = OfficialSplits()
    skipped_rows = ()
    is_cacheable = False  # A change to code that the metric functions import is undetectable.

    @classmethod
    def from_task(
        cls,
        task: SeqioExamples,
        split: str,
        vocabulary: Vocabulary,
        lengths: Lengths,
        limit: int | None,
        sample: bool = False,
    ) -> "SeqioEvaluator":
        """Reads the examples of `split`. See `evaluators.create_evaluator` for the arguments."""
        if task.task.predict_with_aux_metric_fns:
            raise UserError(
                f"{task.task.name} has a metric that takes aux_values, which is not supported."
            )
        vocabulary.check_same_pieces(task.vocabulary)
        dataset = task.get_dataset(
            ReadOptions(split, vocabulary, lengths, shuffle=False, epoch_count=1)
        )
        if sample and limit:
            dataset = _sample_dataset(dataset, limit)
        examples = list(dataset.take(limit or -1).as_numpy_iterator())
        if not examples:
            raise NoExamplesError(task.task.name, split)
        return cls(task.task, examples, lengths.targets, task.code_digest)

    @property
    def example_count(self) -> int:
        return len(self.examples)

    @property
    def cache_key(self) -> Any:
        return self.code_digest, [
            [example[name].tolist() for name in Lengths._fields] for example in self.examples
        ]

    def get_max_length(self, trained_target_length: int) -> int:
        return self.target_length

    def get_subject_texts(self) -> list[str]:
        return []

    def describe_result(self, result: EvaluationResult) -> list[str]:
        return []

    def format_submission(self, predictions: Sequence[str]) -> list[str]:
        return []

    def get_metric_names(self) -> list[str] | None:
        """Calls the metric functions with the targets as predictions."""
        targets = self._get_texts("targets")
        try:
            return list(self._compute_metrics(targets, [0.0] * self.example_count))
        except Exception:  # The user's functions may reject placeholder predictions or scores.
            return None

    def run_evaluation(self, predictor: Predictor, decoding: Decoding) -> EvaluationResult:
        task = self.task
        inputs, targets = (
            [np.asarray(example[name], np.int32) for example in self.examples]
            for name in Lengths._fields
        )
        columns: dict[str, Sequence[Any]] = {
            "input": self._get_texts("inputs"),
            "target": self._get_texts("targets"),
        }
        if task.predict_metric_fns or not task.metric_fns:
            outputs = predictor.predict(inputs, decoding)
            columns["prediction"] = [self._decode_ids(best.ids) for best, *_ in outputs]
        if task.score_metric_fns:
            if "prediction" in columns:  # Do not count the same inputs twice.
                predictor = dataclasses.replace(predictor, counters=InferenceCounters())
            columns["score"] = predictor.score_ids(inputs, targets)

        metrics = self._compute_metrics(columns.get("prediction", ()), columns.get("score", ()))
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        quality_values = [value for name, value in metrics.items() if is_quality_metric(name)]
        return EvaluationResult(metrics, fmean(quality_values) if quality_values else None, rows)

    def _decode_ids(self, ids: list[int]) -> str:
        return self.task.output_features["targets"].vocabulary.decode(ids)

    def _get_texts(self, feature: str) -> list[str]:
        return [
            convert_to_python(example.get(f"{feature}_pretokenized"))
            or self._decode_ids(example[feature].tolist())
            for example in self.examples
        ]

    def _postprocess_texts(self, texts: Sequence[str], is_target: bool) -> list[Any]:
        return [
            self.task.postprocess_fn(text, example=example, is_target=is_target)
            for text, example in zip(texts, self.examples, strict=True)
        ]

    def _compute_metrics(
        self, predictions: Sequence[str], scores: Sequence[float]
    ) -> dict[str, float]:
        """Returns the scalar results of the task's metric functions."""
        gold = self._postprocess_texts(self._get_texts("targets"), is_target=True)
        metrics: dict[str, Any] = {}
        if self.task.predict_metric_fns:
            predicted = self._postprocess_texts(predictions, is_target=False)
            for metric_fn in self.task.predict_metric_fns:
                metrics |= metric_fn(gold, predicted)
        for metric_fn in self.task.score_metric_fns:
            metrics |= metric_fn(gold, scores)
        values = {name: getattr(value, "value", value) for name, value in metrics.items()}
        return {
            name: float(value) for name, value in values.items() if isinstance(value, numbers.Real)
        }


def _sample_dataset(dataset: tf.data.Dataset, sample_size: int) -> tf.data.Dataset:
    dataset = dataset.take(max(sample_size, _MAX_SAMPLED_EXAMPLES))
    total_count = int(dataset.reduce(0, lambda count, _: count + 1))
    if total_count <= sample_size:
        return dataset
    mask = np.zeros(total_count, bool)
    mask[sample_indices(total_count, sample_size)] = True
    masked = tf.data.Dataset.zip(dataset, tf.data.Dataset.from_tensor_slices(mask))
    return masked.filter(lambda _, is_selected: is_selected).map(lambda example, _: example)
