"""The part of the training state that is stored as JSON."""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Mapping

from t5jax.data.examples import Json
from t5jax.training.global_batches import GlobalBatch
from t5jax.training.step import StepMetrics

# The key in a checkpoint for each field of `TrainProgress`. The keys never change.
_STORED_KEYS = {
    "step": "step",
    "logged_step": "logged_step",
    "data_position": "position",
    "counters": "totals",
    "window_totals": "recent",
    "last_step_metrics": "latest",
    "selection_context": "ranking",
    "best_step": "best_step",
    "best_score": "best_merit",
    "best_loss": "best_loss",
    "initial_loss": "initial_loss",
    "evaluations_since_best": "evaluations_since_best",
    "temporary_steps": "temporary_steps",
}


@dataclasses.dataclass
class TrainProgress:
    """Stored in each checkpoint, so that a resumed run logs the same as an uninterrupted one.

    Attributes:
        step: the number of completed updates.
        logged_step: the last step whose metrics were written.
        data_position: the position in the data after the last trained batch. During a multi-host
            run, each host holds only the position of its local readers.
        counters: the numbers of examples, tokens and truncated examples since step 0.
        window_totals: sums over the steps since `logged_step`.
        last_step_metrics: the learning rate and gradient norm of the last step.
        selection_context: the settings and the example digest on which selection scores depend.
        best_step: the step with the highest selection score so far.
        best_score: the selection score at `best_step`.
        best_loss: the validation loss at `best_step`.
        initial_loss: the validation loss of the initial checkpoint.
        evaluations_since_best: the number of consecutive evaluations without a higher score.
        temporary_steps: the steps of checkpoints that were saved outside the save period.
    """

    step: int = 0
    logged_step: int = 0
    data_position: Json = None
    counters: dict[str, int] = dataclasses.field(default_factory=dict)
    window_totals: dict[str, float] = dataclasses.field(default_factory=dict)
    last_step_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    selection_context: dict[str, Json] = dataclasses.field(default_factory=dict)
    best_step: int | None = None
    best_score: float | None = None
    best_loss: float | None = None
    initial_loss: float | None = None
    evaluations_since_best: int = 0
    temporary_steps: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def from_json(cls, stored: Mapping[str, Json]) -> "TrainProgress":
        """Inverts `to_json`. A key that an earlier version lacked gets its default."""
        fields = {field: stored[key] for field, key in _STORED_KEYS.items() if key in stored}
        return cls(**copy.deepcopy(fields))

    def to_json(self) -> dict[str, Json]:
        """Returns a copy of the fields, under their stored keys."""
        return {_STORED_KEYS[field]: value for field, value in dataclasses.asdict(self).items()}

    @property
    def example_count(self) -> int:
        """The number of examples that have been trained on since step 0."""
        return self.counters.get("examples", 0)

    def record_step(
        self, global_batch: GlobalBatch, step_metrics: StepMetrics, seconds: float
    ) -> None:
        """Adds one completed step, which trained on `global_batch` and took `seconds`."""
        self.step += 1
        self.data_position = global_batch.data_position
        # The keys of these dictionaries are stored in checkpoints, and must not change.
        counts = {
            "examples": global_batch.example_count,
            "tokens": global_batch.token_count,
            "cut_examples": global_batch.truncated_count,
        }
        step_totals = {
            "objective": float(step_metrics.loss_totals.objective),
            "cross_entropy": float(step_metrics.loss_totals.cross_entropy),
            "z_loss": float(step_metrics.loss_totals.z_loss),
            "correct": float(step_metrics.loss_totals.correct_count),
            "tokens": float(step_metrics.loss_totals.token_count),
        }
        self.counters = _add_by_key(self.counters, counts)
        self.window_totals = _add_by_key(
            self.window_totals,
            {**step_totals, "all_tokens": global_batch.token_count, "seconds": seconds},
        )
        self.last_step_metrics = {
            "learning_rate": float(step_metrics.learning_rate),
            "gradient_norm": float(step_metrics.gradient_norm),
        }

    def compute_metrics(self) -> dict[str, float]:
        """Returns the training metrics. Losses are means per target token since `logged_step`."""
        totals = self.window_totals
        return {
            "loss": totals["cross_entropy"] / totals["tokens"],
            "z_loss": totals["z_loss"] / totals["tokens"],
            "token_accuracy": totals["correct"] / totals["tokens"],
            **self.last_step_metrics,
            "tokens_per_second": totals["all_tokens"] / totals["seconds"],
            "seconds_per_step": totals["seconds"] / (self.step - self.logged_step),
            **self.counters,
        }

    def clear_best(self) -> None:
        """Resets the best step. Its checkpoint becomes permanent, since a user may rely on it."""
        self.temporary_steps = [step for step in self.temporary_steps if step != self.best_step]
        self.best_step = self.best_score = self.best_loss = None

    def record_evaluation(self, step: int, score: float | None, loss: float | None) -> None:
        """Updates the best step with the selection `score` of `step`, unless `score` is None.

        The lower `loss` breaks a tie, but does not reset `evaluations_since_best`.
        """
        if score is None:
            return
        best_score = -math.inf if self.best_score is None else self.best_score
        self.evaluations_since_best = 0 if score > best_score else self.evaluations_since_best + 1
        has_lower_loss = loss is not None and self.best_loss is not None and loss < self.best_loss
        if score > best_score or (score == best_score and has_lower_loss):
            self.best_step, self.best_score, self.best_loss = step, score, loss

    def mark_logged(self) -> None:
        """Starts a new logging window at the current step."""
        self.logged_step, self.window_totals = self.step, {}


def _add_by_key(totals: dict, increments: dict) -> dict:
    result = Counter(totals)
    result.update(increments)
    return dict(result)
