"""Gradient accumulation: running a batch as a sequence of micro-batches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from t5jax.model import ComputeConfig
from t5jax.parallel.mesh import constrain_to_axes

Results = tuple[Any, Any]


def accumulate_microbatches(
    function: Callable[[Any], Results], batch: Any, microbatch_count: int, compute: ComputeConfig
) -> Results:
    """Applies `function` to each micro-batch of `batch`, and reduces the results.

    Args:
        function: maps a micro-batch to a pair of pytrees, `(addends, maxima)`.
        batch: a pytree of arrays whose leading dimension is the batch size.
        microbatch_count: the number of micro-batches, which must divide the batch size.
        compute: provides the mesh, and the axis over which rows are sharded.

    Returns:
        The sum of the addends, accumulated in float32, and the elementwise maximum of the maxima,
        which must not be negative.
    """
    if microbatch_count == 1:
        return function(batch)

    def split_rows(x: jax.Array) -> jax.Array:
        # A micro-batch is a strided selection of rows, so each device already holds its shard.
        microbatches = x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1)
        return constrain_to_axes(microbatches, compute.mesh, None, compute.row_axis)

    microbatches = jax.tree.map(split_rows, batch)
    jitted_function = jax.jit(function)  # Traced once, for both `eval_shape` and `scan`.

    def add_microbatch(carry: Results, microbatch: Any) -> tuple[Results, None]:
        totals, maxima = carry
        addends, microbatch_maxima = jitted_function(microbatch)
        maxima = jax.tree.map(jnp.maximum, maxima, microbatch_maxima)
        return (optax.tree.add(totals, addends), maxima), None

    shapes = jitted_function.eval_shape(jax.tree.map(lambda x: x[0], microbatches))
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, jnp.float32), shapes)
    return jax.lax.scan(add_microbatch, zeros, microbatches)[0]
