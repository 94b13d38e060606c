"""Padding sequences to the block size of a kernel."""

import jax
import jax.numpy as jnp


def pad_to_multiple(array: jax.Array, multiple: int, *axes: int, value: int = 0) -> jax.Array:
    """Pads the end of each of `axes` with `value`, up to a multiple of `multiple`."""
    widths = [(0, -size % multiple if axis in axes else 0) for axis, size in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=value)
