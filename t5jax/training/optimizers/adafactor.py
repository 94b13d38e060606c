"""Adafactor, as T5 uses it: factored second moments, update clipping and no momentum.

It equals Optax's `scale_by_factored_rms` followed by `clip_by_block_rms(1)`, and has the same
state. But the RMS of a factored update is computed from the squared gradient and the two factors,
so that the update is never materialized. Shape suffixes: R rows and C columns of a weight.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from t5jax.model import Params
from t5jax.training.optimizers.definition import OptimizerDefinition

_EPSILON = 1e-30


def _build_transform(
    decay_rate: float, min_dim_size_to_factor: int
) -> optax.GradientTransformation:
    def update_state(
        gradients: Any, state: Any, _: Any = None
    ) -> tuple[Params, optax.FactoredState]:
        decay = 1 - (state.count + 1).astype(jnp.float32) ** -decay_rate
        updates, v_row, v_col, v = {}, dict(state.v_row), dict(state.v_col), dict(state.v)
        for name, gradient in gradients.items():
            if gradient.ndim < 2 or min(gradient.shape) < min_dim_size_to_factor:
                updates[name], v[name] = _update_unfactored(decay, gradient, v[name])
            else:
                updates[name], v_row[name], v_col[name] = _update_factored(
                    decay, gradient, v_row[name], v_col[name]
                )
        return updates, optax.FactoredState(optax.safe_increment(state.count), v_row, v_col, v)

    reference = optax.scale_by_factored_rms(min_dim_size_to_factor=min_dim_size_to_factor)
    return optax.GradientTransformation(reference.init, update_state)


def _update_moment(decay: jax.Array, moment: jax.Array, mean_squares: jax.Array) -> jax.Array:
    return decay * moment + (1 - decay) * (mean_squares + _EPSILON)


def _get_clipping_factor(mean_square: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(jnp.maximum(mean_square, 1))


def _update_unfactored(
    decay: jax.Array, gradient: jax.Array, v: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the clipped update and the next second moment."""
    v = _update_moment(decay, v, jnp.square(gradient))
    update = gradient * jax.lax.rsqrt(v)
    return update * _get_clipping_factor(jnp.square(update).mean()), v


def _update_factored(
    decay: jax.Array, gradient_RC: jax.Array, v_row: jax.Array, v_col: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the clipped update and the next moments.

    As in Optax, `v_row` lies along the shorter axis; in a square matrix, along the first.
    """
    row_count, column_count = gradient_RC.shape
    order = 1 if row_count <= column_count else -1
    squares_RC = jnp.square(gradient_RC)
    row_means, column_means = (squares_RC.mean(axis=1), squares_RC.mean(axis=0))[::order]
    v_row = _update_moment(decay, v_row, row_means)
    v_col = _update_moment(decay, v_col, column_means)
    precisions_R, precisions_C = (v_row.mean() / v_row, 1 / v_col)[::order]
    total = _sum_weighted(squares_RC, precisions_R, precisions_C)
    factors_R = jnp.sqrt(precisions_R) * _get_clipping_factor(total / gradient_RC.size)
    return gradient_RC * factors_R[:, None] * jnp.sqrt(precisions_C), v_row, v_col


def _sum_weighted(x_RC: jax.Array, weights_R: jax.Array, weights_C: jax.Array) -> jax.Array:
    """Returns `weights_R @ x_RC @ weights_C`."""
    # A CPU is slow to reduce a product with a broadcast. An accelerator fuses it with `x_RC`.
    return jax.lax.platform_dependent(
        x_RC,
        weights_R,
        weights_C,
        cpu=lambda x, rows, columns: (x @ columns * rows).sum(),
        default=lambda x, rows, columns: (x * columns * rows[:, None]).sum(),
    )


DEFINITION = OptimizerDefinition(_build_transform)
