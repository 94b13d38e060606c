"""Optimizers, from optax. `registry` lists them, and `Optimizer` configures and applies one."""

from t5jax.training.optimizers.optimizer import Optimizer

__all__ = ["Optimizer"]
