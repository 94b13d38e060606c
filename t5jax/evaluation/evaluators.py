"""Creation of evaluators, and the evaluator for built-in supervised tasks."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from t5jax.data.examples import Lengths, Record
from t5jax.data.objectives.supervised import (
    OfficialSplits,
    Pair,
    Scorer,
    Scoring,
    SupervisedObjective,
    is_labelled,
)
from t5jax.data.sources import base
from t5jax.data.task import NoExamplesError, Task
from t5jax.data.task.evaluator_factory import LabelledRecords, SeqioExamples
from t5jax.evaluation.base import EvaluationResult, Evaluator
from t5jax.evaluation.sampling import sample_indices
from t5jax.inference.config import Decoding
from t5jax.inference.predictor import Predictor
from t5jax.vocabulary import Vocabulary

ID_FIELDS = ("id", "idx")
"""The fields that identify a record of an official dataset."""


def create_evaluator(
    task: Task,
    split: str,
    vocabulary: Vocabulary,
    lengths: Lengths,
    limit: int | None,
    include_unscored: bool = False,
    sample: bool = False,
) -> Evaluator | None:
    """Creates the evaluator for one split of a task.

    Args:
        task: the task to evaluate.
        split: the split to read.
        vocabulary: the model's vocabulary, which a SeqIO task's must equal.
        lengths: the input and target lengths for a SeqIO task.
        limit: the maximum number of examples.
        include_unscored: whether a SeqIO task without metrics gets an evaluator.
        sample: whether `limit` selects a fixed sample of the split, not its first examples.

    Returns:
        The evaluator; or None for a pretraining task, and for an excluded SeqIO task.

    Raises:
        MissingSplitError: if the task's data lacks `split`.
        NoExamplesError: if the split is empty.
    """
    factory = _EvaluatorFactory(split, vocabulary, lengths, limit, include_unscored, sample)
    return task.create_evaluator(factory)


@dataclasses.dataclass(frozen=True)
class _EvaluatorFactory:
    """The `EvaluatorFactory` of `create_evaluator`, whose arguments it holds."""

    split: str
    vocabulary: Vocabulary
    lengths: Lengths
    limit: int | None
    include_unscored: bool
    sample: bool

    def from_records(self, task: LabelledRecords) -> Evaluator:
        return SupervisedEvaluator.from_task(task, self.split, self.limit, self.sample)

    def from_seqio(self, task: SeqioExamples) -> Evaluator | None:
        from t5jax.evaluation.seqio_evaluator import SeqioEvaluator  # Imports TensorFlow.

        if not (self.include_unscored or task.task.metric_fns):
            return None
        return SeqioEvaluator.from_task(
            task, self.split, self.vocabulary, self.lengths, self.limit, self.sample
        )


@dataclasses.dataclass(frozen=True)
class SupervisedEvaluator:
    """The `Evaluator` of a `SupervisedTask`.

    Attributes:
        supervised: the task's objective, with its scoring fitted to the split.
        records: the records to evaluate.
        pairs: the input and target text of each record.
        skipped_rows: the indices of the rows of the user's table that have no record.
    """

    supervised: SupervisedObjective
    records: Sequence[Record]
    pairs: Sequence[Pair]
    skipped_rows: Sequence[int] = ()

    is_cacheable = True

    @classmethod
    def from_task(
        cls, task: LabelledRecords, split: str, limit: int | None, sample: bool = False
    ) -> "SupervisedEvaluator":
        """Reads the records of `split`. See `create_evaluator` for the arguments."""
        read_records = functools.partial(base.iterate_records, task.source, split)
        records = list(itertools.islice(read_records(), limit))
        if not records:
            raise NoExamplesError(task.name, split)
        if sample and len(records) == limit and not _is_scored_in_groups(records[0]):
            indices = set(sample_indices(sum(1 for _ in read_records()), limit))
            records = [record for index, record in enumerate(read_records()) if index in indices]
        scoring = task.objective.scoring.fit_to_split(read_records())
        objective = dataclasses.replace(task.objective, scoring=scoring)
        pairs = [objective.format_prompt(record) for record in records]
        return cls(objective, records, pairs, task.source.get_skipped_rows(split))

    def select_examples(self, indices: Sequence[int]) -> "SupervisedEvaluator":
        """Returns an evaluator for the examples at `indices`, in that order."""
        return dataclasses.replace(
            self, records=[self.records[i] for i in indices], pairs=[self.pairs[i] for i in indices]
        )

    @property
    def scoring(self) -> Scoring:
        return self.supervised.scoring

    @property
    def primary_metrics(self) -> Sequence[str]:
        return self.scoring.primary_metrics

    @property
    def official_splits(self) -> OfficialSplits:
        return self.supervised.official_splits

    @property
    def example_count(self) -> int:
        return len(self.records)

    @property
    def scoring_rules(self) -> str:
        return self.scoring.description

    @property
    def target_length(self) -> int:
        return self.supervised.target_length

    @property
    def cache_key(self) -> Any:
        converter = dataclasses.asdict(self.supervised.feature_converter)
        return self.pairs, self.records, converter, self.scoring_rules

    def get_max_length(self, trained_target_length: int) -> int:
        """For the user's own pairs, the limit is at least the fine-tuning target length."""
        if self.supervised.is_user_table:
            return max(self.target_length, trained_target_length)
        return self.target_length

    def get_subject_texts(self) -> list[str]:
        return self.supervised.get_subject_texts(self.records)

    def describe_result(self, result: EvaluationResult) -> Iterator[str]:
        label_words = self.supervised.label_words
        predictions = [row["prediction"] for row in result.predictions]
        invalid_count = sum(prediction not in label_words for prediction in predictions)
        if label_words and invalid_count:
            valid_labels = ", ".join(label_words)
            yield f"{invalid_count:,} answers are none of {valid_labels}, and so are wrong."
        yield from self.scoring.describe_scores(self.records, predictions)
        if self.scoring.supports_unlabelled and not self.has_labels:
            yield (
                "The gold answers are blank, as XTREME leaves them, so there is no score. "
                "The data set's own files, and TFDS, have them."
            )

    def format_submission(self, predictions: Sequence[str]) -> Iterable[str]:
        submission = self.official_splits.submission
        return submission.format_lines(self.records, predictions) if submission else ()

    def get_metric_names(self) -> list[str]:
        """Scores one example, with its target as the prediction."""
        index = next((i for i, record in enumerate(self.records) if is_labelled(record)), 0)
        targets = [self.pairs[index].targets]
        evaluator = self.select_examples([index])
        result = evaluator._create_result(self.scoring.compute_metrics, targets, targets)
        return list(result.metrics)

    def run_evaluation(self, predictor: Predictor, decoding: Decoding) -> EvaluationResult:
        predictor = dataclasses.replace(
            predictor, feature_converter=self.supervised.feature_converter
        )
        inputs = predictor.encode([pair.inputs for pair in self.pairs])
        outputs = [best for best, *_ in predictor.predict(inputs, decoding)]
        texts = [output.text for output in outputs]
        postprocessed = list(map(self.scoring.postprocess, self.records, texts))
        result = self._create_result(self.scoring.compute_metrics, texts, postprocessed)
        for row, output, ids in zip(result.predictions, outputs, inputs, strict=True):
            row |= {"output": output.text, "score": output.score}
            row |= predictor.count_lost_tokens(ids)
        return result

    def score_predictions(self, predictions: Sequence[str]) -> EvaluationResult:
        """Scores one external prediction per example, given in the dataset's own format."""
        scorer = self.scoring.compute_postprocessed_metrics or self.scoring.compute_metrics
        return self._create_result(scorer, predictions, predictions)

    @property
    def has_labels(self) -> bool:
        return any(map(is_labelled, self.records))

    def _create_result(
        self, scorer: Scorer, predictions: Sequence[str], postprocessed: Sequence[str]
    ) -> EvaluationResult:
        is_scored = self.has_labels or self.scoring.supports_unlabelled
        metrics = scorer(self.records, predictions) if is_scored else {}
        primary_names = self.scoring.primary_metrics or metrics
        primary_values = [value for name, value in metrics.items() if name in primary_names]
        rows = [
            {"input": pair.inputs, "target": pair.targets, "prediction": prediction}
            | {key: record[key] for key in ID_FIELDS if key in record}
            for record, pair, prediction in zip(
                self.records, self.pairs, postprocessed, strict=True
            )
        ]
        return EvaluationResult(metrics, fmean(primary_values) if primary_values else None, rows)


def _is_scored_in_groups(record: Record) -> bool:
    """True for MultiRC, whose exact match needs all consecutive records of a question."""
    index = record.get("idx")
    return isinstance(index, Mapping) and "answer" in index
