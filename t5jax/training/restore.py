"""Finding and restoring the latest valid checkpoint of a run."""

import logging

from t5jax.checkpoints.discovery import list_committed_checkpoints
from t5jax.checkpoints.native import CorruptCheckpointError, NativeCheckpoint
from t5jax.io import storage
from t5jax.parallel import distributed
from t5jax.training.checkpoint_directories import CheckpointDirectories
from t5jax.training.run_directory import check_model_dir
from t5jax.training.step import Trainer, TrainState

log = logging.getLogger(__name__)


def find_latest_checkpoint(model_dir: str) -> NativeCheckpoint | None:
    """Returns the latest checkpoint with a valid manifest, or None if new. Reads no arrays.

    Raises:
        UserError: `model_dir` cannot be a run directory, or every manifest in it is corrupt.
    """
    check_model_dir(model_dir)
    paths = list_committed_checkpoints(storage.parse_path(model_dir))
    for step in reversed(paths):
        try:
            return NativeCheckpoint(paths[step])
        except CorruptCheckpointError:
            if step == min(paths):
                raise
    return None


def restore_latest_checkpoint(
    checkpoints: CheckpointDirectories, trainer: Trainer
) -> tuple[TrainState, NativeCheckpoint] | None:
    """Collective. Restores the latest valid checkpoint, and marks later ones as corrupt.

    Returns:
        The state on the mesh of `trainer` and the checkpoint that it is from; None for a new run.

    Raises:
        CorruptCheckpointError: every checkpoint is corrupt.
    """
    steps, shapes = checkpoints.list_steps(), trainer.checkpoint_shapes
    for step in reversed(steps):
        try:
            with distributed.synchronize_errors(CorruptCheckpointError):
                checkpoint = NativeCheckpoint(checkpoints.get_path(step))
            params = checkpoint.read_weights(shapes.params)
            optimizer_state = checkpoint.read_optimizer_state(shapes.optimizer_state)
            scaling = checkpoint.read_scaling(shapes.scaling)
        except CorruptCheckpointError as error:
            if step == steps[0]:
                raise
            log.warning("%s Falling back to the checkpoint before it.", error)
            continue
        checkpoints.mark_corrupt([other for other in steps if other > step])
        return trainer.create_state(params, optimizer_state, step, scaling), checkpoint
    return None
