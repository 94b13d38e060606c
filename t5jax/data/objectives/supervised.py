"""The supervised objective: formats a record as text, and defines how predictions are scored."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from t5jax.data.examples import Example, Lengths, Record, Rng
from t5jax.data.feature_converter import FeatureConverter
from t5jax.vocabulary import Vocabulary

HIDDEN_LABEL = -1
"""The label of a test record whose reference is not published."""
UNLABELLED_TARGET = "<unk>"
"""The target text of such a record."""

Scorer = Callable[[Sequence[Record], Sequence[str]], dict[str, float]]


class Pair(NamedTuple):
    """The input text and the target text of one example."""

    inputs: str
    targets: str


class Submission(NamedTuple):
    """The leaderboard submission file of one task.

    Attributes:
        format_lines: returns the file's lines, given the records and their predictions.
    """

    filename: str
    format_lines: Callable[[Sequence[Record], Sequence[str]], Iterable[str]]


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How predictions are scored.

    Attributes:
        compute_metrics: returns the metrics, given the records and their predictions.
        description: one sentence on how the metrics are computed, written with the results.
        primary_metrics: the metrics whose mean is the task's score; by default, all of them.
        postprocess: converts a prediction to the format of the data set's official scorer.
        compute_postprocessed_metrics: scores predictions in that format, if `compute_metrics`
            cannot.
        supports_unlabelled: whether there are metrics for records whose labels are hidden.
        get_subject: returns the text of a record that its score concerns, if that is not the whole
            prompt.
    """

    compute_metrics: Scorer
    description: str
    primary_metrics: Sequence[str] = ()
    postprocess: Callable[[Record, str], str] = lambda record, prediction: prediction
    compute_postprocessed_metrics: Scorer | None = None
    supports_unlabelled: bool = False
    get_subject: Callable[[Record], str] | None = None

    def fit_to_split(self, records: Iterable[Record]) -> Self:
        """Returns the scoring for a split with `records`, if the metrics depend on its targets."""
        return self

    def describe_scores(
        self, records: Sequence[Record], predictions: Sequence[str]
    ) -> Iterable[str]:
        """Returns notes on the scores of `predictions`."""
        return ()


@dataclasses.dataclass(frozen=True)
class OfficialSplits:
    """The splits on which a data set's scores are published.

    Attributes:
        sizes: the number of records in each split.
        default_split: the split that is evaluated unless another is specified.
        submission: the leaderboard's file for the test split.
    """

    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    default_split: str = "validation"
    submission: Submission | None = None


class Translation(NamedTuple):
    """Describes a translation task.

    Attributes:
        format_tagged_prompt: replaces `format_prompt` for a model that uses language tags.
    """

    target_language: str
    format_tagged_prompt: Callable[[Record], Pair]


@dataclasses.dataclass(frozen=True)
class SupervisedObjective:
    """The objective of a `SupervisedTask`. Records have TFDS's fields, whatever their source.

    Attributes:
        format_prompt: returns the input and the target of a record, for evaluation.
        target_length: the maximum number of tokens in a prediction, including EOS.
        label_words: in classification, the valid predictions.
        format_training_pairs: returns a record's training pairs, if they differ from the prompt.
        token_classification: the same task for a model that predicts one label per word.
        is_user_table: whether the records are the user's pairs, with the user's prefix.
        feature_converter: encodes the texts for the model's architecture.
    """

    format_prompt: Callable[[Record], Pair]
    scoring: Scoring
    target_length: int
    _: dataclasses.KW_ONLY
    official_splits: OfficialSplits = dataclasses.field(default_factory=OfficialSplits)
    label_words: Sequence[str] = ()
    format_training_pairs: Callable[[Record], Iterable[Pair]] | None = None
    translation: Translation | None = None
    token_classification: "SupervisedObjective | None" = None
    is_user_table: bool = False
    feature_converter: FeatureConverter = dataclasses.field(default_factory=FeatureConverter)

    def get_subject_texts(self, records: Sequence[Record]) -> list[str]:
        """Returns `Scoring.get_subject` of each record, or by default its input."""
        get_subject = self.scoring.get_subject
        return [
            get_subject(record) if get_subject else self.format_prompt(record).inputs
            for record in records
        ]

    def get_training_pairs(self, records: Sequence[Record]) -> list[Pair]:
        """Returns the training pairs of all `records`, in order."""
        if self.format_training_pairs is None:
            return [self.format_prompt(record) for record in records]
        return [pair for record in records for pair in self.format_training_pairs(record)]

    def get_target_texts(self, records: Sequence[Record]) -> list[str]:
        """Returns the target of each training pair of `records`."""
        return [pair.targets for pair in self.get_training_pairs(records)]

    def __call__(
        self, records: Sequence[Record], vocabulary: Vocabulary, lengths: Lengths, rng: Rng
    ) -> list[Example]:
        return self.feature_converter.encode_examples(self.get_training_pairs(records), vocabulary)


def is_labelled(record: Record) -> bool:
    """Returns whether `record` has a published label, answer or tag sequence."""
    answers = record.get("answers", record.get("tags"))
    if isinstance(answers, Mapping):  # XTREME hides an answer by leaving its text blank.
        return any(answers["text"])
    return record.get("label") != HIDDEN_LABEL and answers != []
