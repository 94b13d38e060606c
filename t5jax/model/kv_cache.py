"""The paged key-value cache of autoregressive decoding, and the arguments of a decode step.

All rows share one pool of pages for each layer. A row has input pages, with one entry for each
input token, and output pages, to which each position appends one entry for each of its N beams.

Shape suffixes: P pages, E entries of a page; for the others, see `t5jax.model`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from t5jax.model.config import ComputeConfig, ModelConfig
from t5jax.model.inputs import Tokens
from t5jax.model.ops.paged_attention import NO_PAGE, CacheEntries, PageView, write_entries

KVCache = tuple[CacheEntries, ...]
"""Each decoder layer's keys and values."""


def create_cache(
    config: ModelConfig, compute: ComputeConfig, page_count: int, page_size: int
) -> KVCache:
    """Returns pools of zeros. `page_count` is the total of all shards."""

    def allocate_pool(outer_size: int, inner_size: int) -> jax.Array:
        zeros = jnp.zeros((page_count, outer_size, config.num_heads, inner_size), compute.precision)
        return compute.constrain_sharding(zeros, None, "heads")

    return tuple(
        CacheEntries(allocate_pool(config.d_kv, page_size), allocate_pool(page_size, config.d_kv))
        for _ in range(config.get_layer_count("decoder"))
    )


def write_cache(
    cache: KVCache, entries: KVCache, indices_BT: jax.Array, compute: ComputeConfig
) -> KVCache:
    """Applies `write_entries` to each layer."""
    layers = zip(cache, entries, strict=True)
    return tuple(write_entries(pool, new, indices_BT, compute) for pool, new in layers)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DecodeBatch:
    """The rows that are decoded together: their inputs and their page tables.

    Attributes:
        inputs: `[B, P * E]`, with one input at the start of each row.
        language_ids_B: the language to generate, or `NO_ID`. A decoder-only model takes it from
            the tags in `inputs` instead.
        input_pages_BP: the ids of each row's input pages, and then `NO_PAGE`.
        output_pages_BP: the same for its output pages.
        max_page_counts: upper bounds on the numbers of input and output pages in one shard.
    """

    inputs: Tokens
    language_ids_B: jax.Array
    input_pages_BP: jax.Array
    output_pages_BP: jax.Array
    max_page_counts: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def page_size(self) -> int:
        """The number of entries in a page."""
        return self.inputs.ids_BL.shape[1] // self.input_pages_BP.shape[1]

    @property
    def output_capacity(self) -> int:
        """The number of entries that a row of `output_pages_BP` can address."""
        return self.output_pages_BP.shape[1] * self.page_size


class StepTokens(NamedTuple):
    """The tokens that one decode step feeds to each row.

    They are one token for each of N beams, or, with one beam, T consecutive tokens.

    Attributes:
        ids_BT: the token ids. At position 0 the model supplies the first one.
        positions_B: the position of each row's first token.
        ancestors_BNL: the beam that each beam descends from at each earlier position. Reordering
            beams changes only this, and never copies keys or values.
        is_active_B: false for a row that reads and writes nothing.
    """

    ids_BT: jax.Array
    positions_B: jax.Array
    ancestors_BNL: jax.Array
    is_active_B: jax.Array

    @property
    def entry_indices_BT(self) -> jax.Array:
        """Each token's index among its row's output entries."""
        beam_size, token_count = self.ancestors_BNL.shape[1], self.ids_BT.shape[1]
        return self.positions_B[:, None] * beam_size + jnp.arange(token_count)

    @property
    def positions_BT(self) -> jax.Array:
        """Each token's position in its output."""
        return self.entry_indices_BT // self.ancestors_BNL.shape[1]

    def get_output_view(self, batch: DecodeBatch) -> PageView:
        """Returns the output pages, in which a token attends to itself and to its history."""
        beam_size = self.ancestors_BNL.shape[1]
        indices_S = jnp.arange(batch.output_capacity)
        offsets_BTS = indices_S // beam_size - self.positions_BT[:, :, None]
        is_ancestor_BNS = self.ancestors_BNL.repeat(beam_size, axis=-1) == indices_S % beam_size
        is_own_BTS = indices_S == self.entry_indices_BT[:, :, None]
        mask_BTS = is_own_BTS | (is_ancestor_BNS & (offsets_BTS < 0))
        return PageView(batch.output_pages_BP, self.mask_inactive(mask_BTS), offsets_BTS)

    def mask_inactive(self, mask_BTS: jax.Array) -> jax.Array:
        """Returns `mask_BTS`, broadcast to all T tokens, and false in the inactive rows."""
        return mask_BTS & jnp.broadcast_to(self.is_active_B[:, None], self.ids_BT.shape)[:, :, None]

    def get_write_indices(self, batch: DecodeBatch) -> jax.Array:
        """Returns `[B, T]`: each token's entry in the pool, or a negative index for none."""
        columns_BT, offsets_BT = jnp.divmod(self.entry_indices_BT, batch.page_size)
        pages_BT = jnp.take_along_axis(
            batch.output_pages_BP, columns_BT, axis=1, mode="fill", fill_value=NO_PAGE
        )
        pages_BT = jnp.where(self.is_active_B[:, None], pages_BT, NO_PAGE)
        return pages_BT * batch.page_size + offsets_BT
