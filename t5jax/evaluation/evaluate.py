"""Evaluation of a model or a prediction file on a task, or on each task of a mixture."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from t5jax import __version__
from t5jax.data.examples import Lengths
from t5jax.data.mixtures import preparation
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.sources.base import MissingSplitError
from t5jax.data.task.evaluator_factory import LabelledRecords, SeqioExamples
from t5jax.errors import UserError
from t5jax.evaluation import overlap, published
from t5jax.evaluation.base import EvaluationResult, Evaluator
from t5jax.evaluation.evaluators import SupervisedEvaluator, create_evaluator
from t5jax.evaluation.prediction_files import match_predictions
from t5jax.evaluation.result_writer import ResultWriter, compute_digest
from t5jax.evaluation.results import MixtureResults, TaskResult
from t5jax.inference.config import Decoding
from t5jax.inference.predictor import Predictor
from t5jax.parallel import distributed

log = logging.getLogger(__name__)


def get_default_split(mixture: Mixture) -> str:
    """Returns the default split that all benchmark tasks share, or else `validation`."""
    benchmark_names = [name for group in mixture.benchmark_groups for name in group]
    tasks = (task for task in mixture.tasks if task.name in benchmark_names or not benchmark_names)
    splits = {task.official_splits.default_split for task in tasks}
    return splits.pop() if len(splits) == 1 else "validation"


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The evaluation of one model on one split.

    Attributes:
        predictor: runs the model.
        split: the split to evaluate.
        decoding_overrides: `Decoding` fields that override the model's and the task's defaults.
        limit: the maximum number of examples per task.
        training_language: in a multilingual benchmark, the language with which each language's
            vocabulary overlap is computed.
        writer: stores the results, and provides cached ones.
    """

    predictor: Predictor
    split: str
    decoding_overrides: Mapping[str, Any]
    limit: int | None = None
    training_language: str | None = None
    writer: ResultWriter | None = None

    def evaluate_mixtures(self, mixtures: Sequence[Mixture]) -> list[MixtureResults]:
        """Returns the results of each mixture.

        All data is read before the model runs, so that data errors are reported immediately.

        Raises:
            UserError: if a mixture has nothing to evaluate, or the output directory holds
                conflicting results.
        """
        mixtures = [
            preparation.adapt_to_model(mixture, self.predictor.feature_converter)
            for mixture in mixtures
        ]
        evaluators_by_mixture = [self._create_evaluators(mixture) for mixture in mixtures]
        model_digest = self.predictor.digest if self.writer else ""
        with distributed.synchronize_errors():
            if self.writer and distributed.is_primary_host():
                all_evaluators: dict[str, Evaluator] = {}
                for evaluators, _ in evaluators_by_mixture:
                    all_evaluators |= evaluators
                task_digests = {
                    name: self._compute_task_digest(evaluator)
                    for name, evaluator in all_evaluators.items()
                }
                self.writer.begin_evaluation(model_digest, self.split, all_evaluators, task_digests)
        return [
            self._evaluate_mixture(mixture, evaluators, missing_splits)
            for mixture, (evaluators, missing_splits) in zip(
                mixtures, evaluators_by_mixture, strict=True
            )
        ]

    def _create_evaluators(self, mixture: Mixture) -> tuple[dict[str, Evaluator], dict[str, str]]:
        """Returns the evaluators by task name, and an error message for each missing split."""
        predictor = self.predictor
        evaluators, missing_splits = {}, {}
        lengths = Lengths(
            predictor.max_input_length, predictor.get_decoding(self.decoding_overrides).max_length
        )
        is_single_task = len(mixture.tasks) == 1
        include_unscored = is_single_task and self.writer is not None
        for task in mixture.tasks:
            if not task.is_evaluated:
                continue
            try:
                evaluator = create_evaluator(
                    task, self.split, predictor.vocabulary, lengths, self.limit, include_unscored
                )
                if evaluator:
                    evaluators[task.name] = evaluator
            except MissingSplitError as error:
                if is_single_task:
                    raise
                if not error.is_by_design:
                    missing_splits[task.name] = str(error)
        if not evaluators:
            reason = next(iter(missing_splits.values()), "It has no metrics, or no such split.")
            subject = f"the {self.split} split of {mixture.name}"
            raise UserError(f"There is nothing to evaluate in {subject}. {reason}")
        if missing_splits:
            log.info(
                "Evaluating %s without %s, whose split is missing.",
                mixture.name,
                ", ".join(missing_splits),
            )
        return evaluators, missing_splits

    def _get_decoding(self, evaluator: Evaluator) -> Decoding:
        max_length = evaluator.get_max_length(self.predictor.usage.target_length)
        return self.predictor.get_decoding(self.decoding_overrides, max_length)

    def _get_settings(self, evaluator: Evaluator) -> dict[str, Any]:
        return dataclasses.asdict(self._get_decoding(evaluator)) | {
            "max_input_length": self.predictor.max_input_length,
            "precision": self.predictor.precision,
        }

    def _compute_task_digest(self, evaluator: Evaluator) -> str:
        settings = self._get_settings(evaluator) | {"batch_size": None}
        return compute_digest(
            evaluator.cache_key,
            settings,
            self.predictor.prefix,
            self.training_language,
            __version__,
        )

    def _evaluate_mixture(
        self, mixture: Mixture, evaluators: dict[str, Evaluator], missing_splits: dict[str, str]
    ) -> MixtureResults:
        predictor, writer = self.predictor, self.writer
        if all(task.language for task in mixture.tasks):
            predictor.needs_language = False  # A language unknown to the model is left untagged.
        training_ids = overlap.collect_training_token_ids(
            mixture, self.training_language, predictor.vocabulary
        )
        task_results: dict[str, TaskResult] = {}
        model_size = published.get_nearest_model_size(predictor.model.config)
        results = MixtureResults(
            mixture, self.split, predictor.source, model_size, task_results, missing_splits
        )
        for name, evaluator in evaluators.items():
            cached = writer.read_cached_result(name) if writer and evaluator.is_cacheable else None
            if distributed.gather_values(cached is not None)[0]:
                log.info("Using the cached result of %s.", name)
                # Only the primary host has the cached result, and only it reports results.
                evaluation, notes = cached or (EvaluationResult({}, None, []), [])
            else:
                log.info("Evaluating %s examples of %s.", f"{evaluator.example_count:,}", name)
                with predictor.show_progress_bar(evaluator.example_count):
                    evaluation = evaluator.run_evaluation(predictor, self._get_decoding(evaluator))
                if training_ids and (texts := evaluator.get_subject_texts()):
                    evaluation_ids = overlap.collect_token_ids(texts, predictor.vocabulary)
                    evaluation.metrics["overlap"] = overlap.compute_overlap(
                        training_ids, evaluation_ids
                    )
                notes = [
                    *predictor.pop_warnings(),
                    *_describe_evaluation(evaluator, evaluation, self.split, self.limit),
                ]
            task_results[name] = _create_task_result(
                evaluator, evaluation, self.split, notes, self._get_settings(evaluator), self.limit
            )
            if writer and distributed.is_primary_host():
                writer.write_task_result(results, name)
        return results


class _PredictionFileEvaluatorFactory:
    """The `EvaluatorFactory` for a prediction file. SeqIO tasks are not supported."""

    def __init__(self, split: str):
        self._split = split

    def from_records(self, task: LabelledRecords) -> SupervisedEvaluator:
        return SupervisedEvaluator.from_task(task, self._split, None)

    def from_seqio(self, task: SeqioExamples) -> None:
        return None


def evaluate_prediction_file(
    path: Path,
    mixtures: Sequence[Mixture],
    split: str,
    limit: int | None,
    writer: ResultWriter | None,
) -> MixtureResults:
    """Scores existing predictions, without a model.

    Args:
        path: a file with one prediction per line, as text or as a JSON object with `prediction`.
        mixtures: must contain exactly one task.
        split: the split that the predictions are for.
        limit: the maximum number of examples.
        writer: stores the results, if not None.

    Raises:
        UserError: if there is not exactly one built-in task, or the predictions do not match its
            examples.
    """
    mixture = mixtures[0]
    task, *other_tasks = (task for mixture in mixtures for task in mixture.tasks)
    evaluator = (
        None if other_tasks else task.create_evaluator(_PredictionFileEvaluatorFactory(split))
    )
    if evaluator is None:
        raise UserError(
            f"--predictions requires a single built-in task, but {mixture.name} is not one."
        )
    evaluator, predictions = match_predictions(path, task, evaluator, limit)
    evaluation = evaluator.score_predictions(predictions)
    notes = list(_describe_evaluation(evaluator, evaluation, split, limit))
    result = _create_task_result(evaluator, evaluation, split, notes, decoding=None, limit=limit)
    results = MixtureResults(
        mixture, split, str(path), published.get_nearest_model_size(None), {task.name: result}, {}
    )
    if writer:
        task_digests = {task.name: compute_digest(evaluator.cache_key, predictions)}
        writer.begin_evaluation("answers in files", split, {task.name: evaluator}, task_digests)
        writer.write_task_result(results, task.name)
    return results


def _get_official_size(evaluator: Evaluator, split: str) -> int | None:
    return evaluator.official_splits.sizes.get(split)


def _is_limited(evaluator: Evaluator, split: str, limit: int | None) -> bool:
    """Whether `limit` may have excluded examples of the split."""
    return evaluator.example_count == limit and limit != _get_official_size(evaluator, split)


def _create_task_result(
    evaluator: Evaluator,
    evaluation: EvaluationResult,
    split: str,
    notes: list[str],
    decoding: dict[str, Any] | None,
    limit: int | None,
) -> TaskResult:
    has_official_size = _get_official_size(evaluator, split) == evaluator.example_count
    return TaskResult(
        evaluator,
        evaluation,
        has_official_size,
        notes,
        decoding,
        _is_limited(evaluator, split, limit),
    )


def _describe_evaluation(
    evaluator: Evaluator, evaluation: EvaluationResult, split: str, limit: int | None
) -> Iterator[str]:
    official_size = _get_official_size(evaluator, split)
    if _is_limited(evaluator, split, limit):
        yield f"only the first {limit:,} examples: the scores are not comparable."
    elif official_size and official_size != evaluator.example_count:
        yield (
            f"{evaluator.example_count:,} examples, not the official {official_size:,}: "
            "the scores are not comparable."
        )
    yield from evaluator.describe_result(evaluation)
