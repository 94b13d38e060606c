"""The cache of a batch with fixed pages, for decoding inside a jitted function, without the host.

Shape suffixes: see `t5jax.model.kv_cache`.
"""

import math

import jax
import jax.numpy as jnp

from t5jax.model import NO_ID, DecodeBatch, KVCache, Model, Params, Tokens
from t5jax.model.kv_cache import write_cache
from t5jax.parallel.mesh import make_sharding

_PAGE_SIZE = 16


def prefill_static_batch(
    model: Model, params: Params, inputs: Tokens, language_ids_B: jax.Array, max_length: int
) -> tuple[KVCache, DecodeBatch]:
    """Returns a cache of `inputs`, one in each row, with pages for `max_length` greedy steps."""
    compute, (row_count, input_length) = model.compute, inputs.ids_BL.shape
    input_page_count = math.ceil((input_length + model.input_padding) / _PAGE_SIZE)
    output_page_count = math.ceil(max_length / _PAGE_SIZE)
    padding = (0, 0), (0, input_page_count * _PAGE_SIZE - input_length)
    inputs = Tokens(
        jnp.pad(inputs.ids_BL, padding),
        jnp.pad(inputs.segments_BL, padding),
        jnp.pad(inputs.tag_languages_BL, padding, constant_values=NO_ID),
    )
    shard_row_count = row_count
    if compute.mesh is not None:
        sharding = make_sharding(compute.mesh, [compute.row_axis], [row_count])
        (shard_row_count,) = sharding.shard_shape((row_count,))
    page_count = input_page_count + output_page_count
    first_pages_B1 = jnp.arange(row_count)[:, None] % shard_row_count * page_count
    batch = DecodeBatch(
        inputs,
        language_ids_B,
        first_pages_B1 + jnp.arange(input_page_count),
        first_pages_B1 + jnp.arange(input_page_count, page_count),
        max_page_counts=(shard_row_count * input_page_count, shard_row_count * output_page_count),
    )
    indices_BS = first_pages_B1 * _PAGE_SIZE + jnp.arange(input_page_count * _PAGE_SIZE)
    cache = model.init_cache(row_count * page_count, _PAGE_SIZE)
    entries = model.compute_input_entries(params, inputs)
    return write_cache(cache, entries, indices_BS, compute), batch
