"""Selecting the best checkpoint again when the validation data or the checkpoints change."""

import logging

from t5jax.checkpoints.native import CorruptCheckpointError, NativeCheckpoint
from t5jax.parallel import distributed
from t5jax.training.checkpoint_directories import CheckpointDirectories
from t5jax.training.progress import TrainProgress
from t5jax.training.step import Trainer
from t5jax.training.validation import Validator

log = logging.getLogger(__name__)


def update_best_step(
    progress: TrainProgress,
    checkpoints: CheckpointDirectories,
    validator: Validator,
    trainer: Trainer,
) -> None:
    """Collective. Evaluates all checkpoints again if `progress.best_step` may be out of date.

    That is so if `validator.selection_context` has changed, or the best checkpoint was deleted.
    `progress` is updated in place.
    """
    previous_context = progress.selection_context
    progress.selection_context = validator.selection_context
    saved_steps = checkpoints.list_steps()
    # A version 1 run stores fewer keys. Its scores are recomputed, but it keeps its
    # `evaluations_since_best`.
    has_changed = any(
        previous_context.get(key, value) != value
        for key, value in progress.selection_context.items()
    )
    if has_changed:
        progress.initial_loss, progress.evaluations_since_best = None, 0
    if has_changed or previous_context.keys() != progress.selection_context.keys():
        reason = "The validation examples or the selection settings have changed"
    elif progress.best_step is not None and progress.best_step not in saved_steps:
        reason = f"The best checkpoint, of step {progress.best_step:,}, is missing"
    else:
        return

    progress.clear_best()
    if not validator.selects_best_checkpoint:
        return
    log.info("%s, so the %d saved checkpoint(s) are evaluated again.", reason, len(saved_steps))
    evaluations_since_best = progress.evaluations_since_best
    for step in saved_steps:
        try:
            with distributed.synchronize_errors(CorruptCheckpointError):
                checkpoint = NativeCheckpoint(checkpoints.get_path(step))
            weights = checkpoint.read_weights(trainer.checkpoint_shapes.params)
        except CorruptCheckpointError as error:
            log.warning("%s It is excluded from the selection.", error)
            continue
        metrics = validator.compute_metrics(trainer.stack_weights(weights))
        progress.record_evaluation(
            step, validator.get_selection_score(metrics), metrics.get("eval/loss")
        )
    progress.evaluations_since_best = evaluations_since_best
