"""Evaluation on the validation split during training."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from t5jax import special_ids
from t5jax.data.examples import Example, Json
from t5jax.inference.config import Decoding
from t5jax.inference.predictor import Predictor
from t5jax.metrics.direction import get_metric_sign
from t5jax.model import Params
from t5jax.parallel import distributed
from t5jax.training.loss import LossTotals
from t5jax.training.run import TrainingRun
from t5jax.training.validation_data import ValidationData, check_best_metric

log = logging.getLogger(__name__)

# Called between units of work. It may raise to interrupt the evaluation.
InterruptCheck = Callable[[], None]


class Validator:
    """Computes the validation metrics of `run`.

    The constructor reads the validation data, so that an error in it is raised before training.
    """

    def __init__(self, run: TrainingRun):
        self._run, self._trainer = run, run.trainer
        data = ValidationData(run.pipeline, run.config)
        self.data = data
        data.check_settings()
        for name, packed in data.loss_rows.items():
            if packed.truncated_count:
                log.warning(
                    "%d validation examples of %s are truncated.", packed.truncated_count, name
                )
        mixture = run.pipeline.mixture
        absent_names = {name for group in mixture.benchmark_groups for name in group}
        absent_names -= {task.name for task in data.tasks}
        expected_tasks = [
            task for task in mixture.tasks if task.is_evaluated and task.has_builtin_metrics
        ]
        missing_names = [task.name for task in expected_tasks if task.name in absent_names]
        if missing_names and data.evaluators:
            log.warning("eval/score excludes %s: no %s data.", ", ".join(missing_names), data.split)
        if data.run_config.eval_steps and not (data.loss_rows or data.evaluators):
            log.info("There is no validation data; set VALIDATION_FILES to provide some.")

    @property
    def selects_best_checkpoint(self) -> bool:
        """Whether a setting requests a best checkpoint, and there is data to select it by."""
        run_config, data = self.data.run_config, self.data
        is_requested = run_config.keep_best or run_config.patience or run_config.best_metric
        return bool(is_requested and (data.loss_rows or data.evaluators))

    @functools.cached_property
    def selection_context(self) -> dict[str, Json]:
        """The values that must be equal for two selection scores to be comparable."""
        return {
            **self._run.selection_settings,
            "examples": self.data.compute_digest(),
            "ranks_checkpoints": self.selects_best_checkpoint,
        }

    def compute_losses(
        self, params: Params, check_interrupt: InterruptCheck = lambda: None
    ) -> dict[str, float]:
        """Collective. Returns the `eval/` metrics of `params` that need no decoding."""
        data, mesh = self.data, self._trainer.mesh
        totals_by_task: dict[str, list[LossTotals]] = {name: [] for name in data.loss_rows}
        for name, task_totals in totals_by_task.items():
            for rows in data.make_batches(name):
                check_interrupt()
                batch = distributed.make_global_batch(mesh, rows, len(rows.inputs))
                task_totals.append(jax.device_get(self._trainer.eval_step(params, batch)))
        if not totals_by_task:
            return {}
        metrics = _compute_mean_metrics(list(itertools.chain(*totals_by_task.values())))
        if data.is_mixture:
            metrics |= {
                f"{name}/loss": _compute_mean_metrics(task_totals)["loss"]
                for name, task_totals in totals_by_task.items()
            }
        return {f"eval/{name}": value for name, value in metrics.items()}

    def compute_metrics(
        self, params: Params, check_interrupt: InterruptCheck = lambda: None
    ) -> dict[str, float]:
        """Collective. Returns all `eval/` metrics; those of a mixture are under `eval/<task>/`."""
        metrics = self.compute_losses(params, check_interrupt)
        scores: dict[str, float] = {}
        predictor = (
            self._create_predictor(params, check_interrupt) if self.data.evaluators else None
        )
        for name, evaluator in self.data.evaluators.items():
            assert predictor is not None
            decoding = self._run.decoding
            max_length = min(self._run.metadata.usage.max_target_length, evaluator.target_length)
            result = evaluator.run_evaluation(
                predictor, dataclasses.replace(decoding, max_length=max_length)
            )
            prefix = f"eval/{name}/" if self.data.is_mixture else "eval/"
            metrics |= {prefix + metric: value for metric, value in result.metrics.items()}
            if result.score is not None:
                scores[name] = result.score
            for warning in predictor.pop_warnings():
                log.warning("%s: %s", name, warning)
        if (average := self._run.pipeline.mixture.average_scores(scores)) is not None:
            metrics["eval/score"] = average
        return metrics

    def get_selection_score(self, metrics: dict[str, float]) -> float | None:
        """Returns the selection metric, signed so that higher is better; None without selection."""
        if not (self.selects_best_checkpoint and metrics):
            return None
        name = self.data.run_config.best_metric or ("score" if "eval/score" in metrics else "loss")
        name = name.removeprefix("eval/")
        check_best_metric(name, [key.removeprefix("eval/") for key in metrics])
        _log_selection_metric(name)
        return metrics[f"eval/{name}"] * get_metric_sign(name)

    def predict_examples(self, params: Params, count: int) -> Iterator[tuple[str, str, str]]:
        """Yields the input, prediction and target text of up to `count` validation examples."""
        batches = [packed.batch for packed in self.data.loss_rows.values()]
        rows = [(batch, row) for batch in batches for row in range(len(batch.inputs))]
        first_examples = (
            Example(
                batch.inputs[row][batch.input_segments[row] == 1],
                batch.targets[row][batch.target_segments[row] == 1],
            )
            for batch, row in rows
        )
        # An input that is only a language tag is a placeholder for a back-translation.
        usable_examples = (
            example
            for example in first_examples
            if len(example.targets) and not special_ids.is_encoded_index(example.inputs[:1]).any()
        )
        selected_examples = list(itertools.islice(usable_examples, count))
        if not selected_examples:
            return
        pipeline = self._run.pipeline
        converter, vocabulary = pipeline.feature_converter, pipeline.vocabulary
        decoding = Decoding(max_length=pipeline.lengths.targets)
        predictor = self._create_predictor(params)
        for language, group in itertools.groupby(selected_examples, self._get_target_language):
            predictor.feature_converter = converter.with_languages(language)
            examples = list(group)
            predictions = predictor.predict([example.inputs for example in examples], decoding)
            for (inputs, targets), (prediction,) in zip(examples, predictions, strict=True):
                target_text = converter.decode_targets(targets, vocabulary)
                yield converter.format_ids(inputs, vocabulary), prediction.text, target_text

    def _get_target_language(self, example: Example) -> str | None:
        model_config, first_id = self._trainer.model.config, example.targets[0]
        is_tag = model_config.can_generate and special_ids.is_encoded_index(first_id)
        return model_config.languages[special_ids.decode_index(first_id)] if is_tag else None

    def _create_predictor(
        self, params: Params, check_interrupt: InterruptCheck = lambda: None
    ) -> Predictor:
        model, pipeline = self._trainer.model.disable_fusion(), self._run.pipeline
        weights = model.prepare_inference_params(self._trainer.unstack_weights(params))
        predictor = Predictor(model, weights, pipeline.vocabulary, pipeline.feature_converter)
        predictor.max_input_length = max(predictor.max_input_length, pipeline.lengths.inputs)
        predictor.on_prediction = check_interrupt
        return predictor


@functools.cache
def _log_selection_metric(name: str) -> None:
    log.info(
        "The best checkpoint is selected by the %s %s.",
        "highest" if get_metric_sign(name) > 0 else "lowest",
        name,
    )


def _compute_mean_metrics(batch_totals: list[LossTotals]) -> dict[str, float]:
    total = LossTotals(*np.sum(np.array(batch_totals, np.float64), axis=0))
    loss = float(total.cross_entropy / total.token_count)
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "token_accuracy": float(total.correct_count / total.token_count),
    }
