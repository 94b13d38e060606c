"""Reductions of one decode step's logits, in as few passes over the vocabulary as possible.

Shape suffixes: T tokens of all rows, V vocabulary.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

_BLOCK_SIZE = 128


@dataclasses.dataclass(frozen=True)
class Logits:
    """One step's logits. Ids from `usable_id_count` on, and `banned_ids`, are never selected.

    The vocabulary is the first axis, as a CPU's fastest matmul writes it.
    """

    values_VT: jax.Array
    usable_id_count: int
    banned_ids: tuple[int, ...] = ()

    @property
    def masked_TV(self) -> jax.Array:
        """The logits, with minus infinity for the ids that cannot be selected."""
        ids = jnp.arange(len(self.values_VT))
        is_banned_V = jnp.isin(ids, jnp.array(self.banned_ids, jnp.int32))
        return jnp.where((ids < self.usable_id_count) & ~is_banned_V, self.values_VT.T, -jnp.inf)

    @property
    def log_z_T(self) -> jax.Array:
        """The log partition function over all ids, including those that cannot be selected."""
        maxima_T = self._block_maxima.max(axis=0)
        return maxima_T + jnp.log(jnp.exp(self.values_VT - maxima_T).sum(axis=0))

    def gather_values(self, ids_T: jax.Array) -> jax.Array:
        """Returns each token's logit of its id in `ids_T`."""
        return self.values_VT[ids_T, jnp.arange(len(ids_T))]

    def select_top_k(self, k: int) -> tuple[jax.Array, jax.Array]:
        """Returns the `k` largest usable logits and their ids, both `[T, k]`.

        Only the `k` blocks with the largest maxima can contain them, so only those are searched.
        """
        full_block_count = self.usable_id_count // _BLOCK_SIZE
        if full_block_count < 4 * k or self.banned_ids:
            return jax.lax.top_k(self.masked_TV, k)
        is_full = jnp.arange(len(self._block_maxima)) < full_block_count
        top_blocks = jax.lax.top_k(jnp.where(is_full, self._block_maxima.T, -jnp.inf), k)[1]
        if self.usable_id_count % _BLOCK_SIZE:
            # The partial block is always searched, since its maximum may be that of an unusable id.
            top_blocks = jnp.pad(top_blocks, ((0, 0), (0, 1)), constant_values=full_block_count)
        ids = top_blocks[..., None] * _BLOCK_SIZE + jnp.arange(_BLOCK_SIZE)
        ids = ids.reshape(len(ids), -1)
        candidates = self.values_VT[ids, jnp.arange(len(ids))[:, None]]
        candidates = jnp.where(ids < self.usable_id_count, candidates, -jnp.inf)
        logits, indices = jax.lax.top_k(candidates, k)
        return logits, jnp.take_along_axis(ids, indices, axis=-1)

    @functools.cached_property
    def _block_maxima(self) -> jax.Array:
        padding = (0, -len(self.values_VT) % _BLOCK_SIZE), (0, 0)
        padded = jnp.pad(self.values_VT, padding, constant_values=-jnp.inf)
        return padded.reshape(-1, _BLOCK_SIZE, padded.shape[1]).max(axis=1)
