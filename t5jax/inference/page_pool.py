"""The key-value cache on the devices, with the host's record of its free pages.

Shape suffixes: B rows, P pages, G shards.
"""

import jax
import jax.numpy as jnp
import numpy as np

from t5jax.data.examples import IntArray
from t5jax.inference.batching import get_shard_count, round_up_to_power_of_two
from t5jax.model import NO_PAGE, KVCache, Network
from t5jax.model.kv_cache import write_cache


class PagePool:
    """Allocates pages, and grows the cache when none is free. Each shard has its own page ids.

    Attributes:
        cache: the keys and values. A program that updates them must replace this attribute.
        page_size: the number of entries in a page.
    """

    def __init__(self, model: Network, page_count: int, page_size: int) -> None:
        """`page_count` is the initial number of pages in each shard."""
        self._model = model
        self._is_free_GP = np.ones((get_shard_count(model), page_count), bool)
        self.cache = _create_cache(model, self._is_free_GP.size, page_size)
        self.page_size = page_size

    @property
    def page_count(self) -> int:
        """The number of pages in each shard, free or not."""
        return self._is_free_GP.shape[1]

    def allocate_pages(self, pages_BP: IntArray, shards_B: IntArray, lengths_B: IntArray) -> None:
        """Extends the page tables `pages_BP` in place, to hold at least `lengths_B` entries."""
        starts_P = np.arange(pages_BP.shape[1]) * self.page_size
        rows, columns = np.nonzero((starts_P < lengths_B[:, None]) & (pages_BP == NO_PAGE))
        counts_G = np.bincount(shards_B[rows], minlength=len(self._is_free_GP))
        if (deficit := (counts_G - self._is_free_GP.sum(axis=1)).max()) > 0:
            self._grow(round_up_to_power_of_two(self.page_count + deficit) - self.page_count)
        for shard, is_free_P in enumerate(self._is_free_GP):
            pages, is_in_shard = (
                np.flatnonzero(is_free_P)[: counts_G[shard]],
                shards_B[rows] == shard,
            )
            pages_BP[rows[is_in_shard], columns[is_in_shard]] = pages
            is_free_P[pages] = False

    def free_pages(self, pages_BP: IntArray, shards_B: IntArray) -> None:
        """Frees the pages in the tables `pages_BP`. Masks hide their stale entries."""
        rows, columns = np.nonzero(pages_BP != NO_PAGE)
        self._is_free_GP[shards_B[rows], pages_BP[rows, columns]] = True

    def write_entries(self, entries: KVCache, indices_BT: IntArray) -> None:
        """Writes each token's `entries` at its index in its shard, unless that is negative."""
        self.cache = _write_cache(self.cache, entries, indices_BT, self._model.compute)

    def _grow(self, added_count: int) -> None:
        self._is_free_GP = np.pad(self._is_free_GP, ((0, 0), (0, added_count)), constant_values=1)
        # One layer at a time, so that the cache is never held twice.
        layers, self.cache = list(self.cache), ()
        while layers:
            self.cache += (_append_pages(self._model, added_count, layers.pop(0)),)


@jax.jit(static_argnums=(0, 1, 2))
def _create_cache(model: Network, page_count: int, page_size: int) -> KVCache:
    return model.init_cache(page_count, page_size)


_write_cache = jax.jit(write_cache, static_argnums=3, donate_argnums=0)


@jax.jit(static_argnums=(0, 1))
def _append_pages[T](model: Network, added_count: int, layer: T) -> T:
    def pad_shards(pool: jax.Array) -> jax.Array:
        shards = pool.reshape(get_shard_count(model), -1, *pool.shape[1:])
        shards = jnp.pad(shards, ((0, 0), (0, added_count), (0, 0), (0, 0), (0, 0)))
        return model.compute.constrain_sharding(shards.reshape(-1, *pool.shape[1:]), None, "heads")

    return jax.tree.map(pad_shards, layer)
