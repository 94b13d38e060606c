"""Checksums of arrays, computed on device."""

from typing import Any

import jax
import jax.numpy as jnp


@jax.jit
def compute_checksums(arrays: Any) -> Any:
    """Returns a pytree with a uint32 checksum for each array in the pytree `arrays`.

    A checksum is the sum of the array's words, each multiplied by an odd number derived from its
    flat index. It is independent of the mesh, and any single bit flip changes it.
    """

    def compute_checksum(array: jax.Array) -> jax.Array:
        flat_indices = jnp.uint32(0)
        # Built axis by axis, so that the indices are sharded like the array.
        for axis, size in enumerate(array.shape):
            flat_indices *= size
            flat_indices += jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
        return (array.view(f"uint{8 * array.itemsize}") * (flat_indices << 1 | 1)).sum()

    return jax.tree.map(compute_checksum, arrays)
