"""Attention masks. Shape suffixes: see `t5jax.model`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

MASK_VALUE = -1e10
"""The score of a masked key. It is finite, so that a row of padding gives no NaN."""


class SegmentMask(NamedTuple):
    """An implicit mask, in which a query attends to the keys that have its segment id.

    Attributes:
        query_segments_BT: the queries' segment ids. Padding is segment 0, and attends to padding.
        key_segments_BS: the keys' segment ids.
        last_key_indices_BT: the index of the last key that each query attends to, or None for no
            limit. Its B may be 1.
    """

    query_segments_BT: jax.Array
    key_segments_BS: jax.Array
    last_key_indices_BT: jax.Array | None = None

    def to_dense(self) -> jax.Array:
        """Returns the boolean mask `[B, T, S]`, true where a query attends to a key."""
        mask_BTS = self.query_segments_BT[:, :, None] == self.key_segments_BS[:, None, :]
        if self.last_key_indices_BT is None:
            return mask_BTS
        key_indices_S = jnp.arange(self.key_segments_BS.shape[1])
        return mask_BTS & (key_indices_S <= self.last_key_indices_BT[:, :, None])
