"""The `Evaluator` protocol and its result type."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from t5jax.data.objectives.supervised import OfficialSplits
from t5jax.inference.config import Decoding
from t5jax.inference.predictor import Predictor


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    """The result of evaluating one split of a task.

    Attributes:
        metrics: values by metric name; empty if the split's labels are hidden.
        score: the mean of the primary metrics, by which checkpoints and tasks are compared.
        predictions: a JSON object for each example.
    """

    metrics: dict[str, float]
    score: float | None
    predictions: list[dict[str, Any]]


class Evaluator(Protocol):
    """Holds the examples of one split of a task, and computes their metrics."""

    @property
    def example_count(self) -> int:
        """The number of examples that are evaluated."""

    @property
    def scoring_rules(self) -> str:
        """A description of how the metrics are computed, stored with the results."""

    @property
    def target_length(self) -> int:
        """The task's maximum prediction length in tokens, including EOS."""

    @property
    def cache_key(self) -> Any:
        """Everything in the task that the result depends on, serializable as JSON."""

    @property
    def primary_metrics(self) -> Sequence[str]:
        """The metrics that are compared with a published score; empty means all."""

    @property
    def official_splits(self) -> OfficialSplits:
        """The official split sizes, the default split and the submission format."""

    @property
    def skipped_rows(self) -> Sequence[int]:
        """The indices of the rows of the user's table that have no example."""

    @property
    def is_cacheable(self) -> bool:
        """Whether `cache_key` covers all metric code, so that stored results can be reused."""

    def get_max_length(self, trained_target_length: int) -> int:
        """Returns the default decoding limit for a model with `trained_target_length`."""

    def get_subject_texts(self) -> list[str]:
        """Returns each example's text for the vocabulary overlap; empty if unavailable."""

    def describe_result(self, result: EvaluationResult) -> Iterable[str]:
        """Returns notes on the predictions and scores of `result`."""

    def format_submission(self, predictions: Sequence[str]) -> Iterable[str]:
        """Returns the lines of the `official_splits.submission` file, if there is one."""

    def get_metric_names(self) -> list[str] | None:
        """Returns the keys of `EvaluationResult.metrics` without a model, or None if unknown."""

    def run_evaluation(self, predictor: Predictor, decoding: Decoding) -> EvaluationResult:
        """Runs `predictor` on every example with `decoding`, and computes the metrics."""
