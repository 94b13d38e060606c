"""AdamW with updates scaled by each parameter's RMS, so that Adafactor's learning rates apply."""

from t5jax.training.optimizers import adamw
from t5jax.training.optimizers.definition import OptimizerDefinition

DEFINITION = OptimizerDefinition(adamw.DEFINITION.build_transform)
