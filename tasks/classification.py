"""Prompts, labels and metrics of the classification tasks of GLUE, SuperGLUE and XTREME."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from t5jax.data.examples import Record
from t5jax.data.objectives.supervised import (
    HIDDEN_LABEL,
    UNLABELLED_TARGET,
    Pair,
    Scoring,
    SupervisedObjective,
)
from t5jax.io.files import ParseError
from t5jax.metrics import labels

Metric = Callable[[Sequence[int], Sequence[int]], float]

ACCURACY: Mapping[str, Metric] = {"accuracy": labels.compute_accuracy}
F1_AND_ACCURACY: Mapping[str, Metric] = {"f1": labels.compute_binary_f1, **ACCURACY}
ENTAILMENT = ("entailment", "not_entailment")
_RULES = "An answer that is not exactly one of the label words is wrong."


def format_prompt(prefix: str, fields: Sequence[str], record: Record) -> str:
    """Returns `prefix`, followed by `field: value` for each of the record's `fields`."""
    return " ".join([prefix, *(f"{field}: {record[field]}" for field in fields)])


@dataclasses.dataclass(frozen=True)
class Classification:
    """The definition of a classification task.

    Attributes:
        prefix: the first word of every input.
        fields: the record fields in the input, in order.
        label_words: the target text of each class.
        metrics: the metric functions, by name.
        label_aliases: other accepted predictions, with their class indices.
    """

    prefix: str
    fields: Sequence[str]
    label_words: Sequence[str]
    metrics: Mapping[str, Metric] = dataclasses.field(default_factory=lambda: ACCURACY)
    label_aliases: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def create_pair(self, record: Record) -> Pair:
        """Returns the input and target text of `record`."""
        target = (
            UNLABELLED_TARGET
            if record["label"] == HIDDEN_LABEL
            else self.label_words[record["label"]]
        )
        return Pair(format_prompt(self.prefix, self.fields, record), target)

    def parse_predictions(self, predictions: Sequence[str]) -> list[int]:
        """Returns the class index of each prediction, or `labels.INVALID`."""
        index_by_word = {
            **{word: index for index, word in enumerate(self.label_words)},
            **self.label_aliases,
        }
        return [index_by_word.get(prediction, labels.INVALID) for prediction in predictions]

    def get_submission_labels(self, predictions: Sequence[str]) -> list[int]:
        """Returns class indices. A submission cannot mark invalid predictions, so they are 0."""
        return [max(index, 0) for index in self.parse_predictions(predictions)]

    def compute_metrics(
        self, records: Sequence[Record], predictions: Sequence[str]
    ) -> dict[str, float]:
        """Returns each of `metrics` for the `predictions` of `records`."""
        gold = [record["label"] for record in records]
        predicted = self.parse_predictions(predictions)
        return {name: metric(gold, predicted) for name, metric in self.metrics.items()}

    def create_objective(self, target_length: int) -> SupervisedObjective:
        """Returns the task's objective, for predictions of up to `target_length` tokens."""
        valid_words = (*self.label_words, *self.label_aliases)
        return SupervisedObjective(
            self.create_pair,
            Scoring(self.compute_metrics, _RULES),
            target_length,
            label_words=valid_words,
        )

    def parse_label(self, label: object) -> int:
        """Returns the class index of a label in an official file, or `HIDDEN_LABEL` for None.

        Args:
            label: a label word, a class index or a boolean.

        Raises:
            ParseError: if `label` is not valid for this task.
        """
        if label is None:
            return HIDDEN_LABEL
        if label in self.label_words:
            return self.label_words.index(label)
        if label in (0, 1, "0", "1") and self.label_words[0] != "entailment":
            return int(label in (1, "1"))
        raise ParseError(f"its label {label!r} is not a valid label of {self.prefix}")
