"""AdamW, without parameter scaling."""

import optax

from t5jax.training.optimizers.definition import OptimizerDefinition


def _build_transform(beta1: float, beta2: float, epsilon: float) -> optax.GradientTransformation:
    return optax.scale_by_adam(beta1, beta2, epsilon)


DEFINITION = OptimizerDefinition(
    _build_transform, has_relative_steps=False, learning_rate=3e-4, finetuning_learning_rate=3e-4
)
