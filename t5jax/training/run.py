"""The inputs of the training loop, which `t5jax.setup` creates."""

import dataclasses

from t5jax.checkpoints.base import Checkpoint
from t5jax.checkpoints.metadata import TrainingMetadata
from t5jax.data.examples import Json
from t5jax.data.pipeline import DataPipeline
from t5jax.inference.config import Decoding
from t5jax.training.run_config import ResolvedRun
from t5jax.training.step import Trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingRun:
    """A run in which every default is resolved, and for which nothing has been written yet.

    Attributes:
        config: the duration, and the periods of logging, evaluating and saving.
        decoding: how predictions are generated for the validation metrics.
        initial_checkpoint: the checkpoint from which a new run takes its weights.
        is_resumed: whether `model_dir` holds a checkpoint to continue from.
        start_position: the data position at which a new run begins.
        metadata: what each checkpoint records, apart from its `progress`.
        selection_settings: the serialized settings on which validation scores depend.
        gin_text: the content of config.gin.
    """

    model_dir: str
    config: ResolvedRun
    decoding: Decoding
    trainer: Trainer
    pipeline: DataPipeline
    initial_checkpoint: Checkpoint | None
    is_resumed: bool
    start_position: Json
    metadata: TrainingMetadata
    selection_settings: dict[str, Json]
    gin_text: str

    @property
    def total_steps(self) -> int:
        """The step at which the run ends, unless it stops early."""
        return self.config.steps
