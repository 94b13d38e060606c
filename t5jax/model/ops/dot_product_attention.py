"""Dot-product attention: the XLA reference, query chunking, and dispatch to fused kernels.

Shape suffixes: see `t5jax.model`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from t5jax.model.config import ComputeConfig
from t5jax.model.masks import MASK_VALUE, SegmentMask
from t5jax.model.ops.kernels import dispatch
from t5jax.model.ops.matmul import compute_einsum, constrain_row_major
from t5jax.model.position_bias import OffsetBias, TiledBias
from t5jax.model.remat import ATTENTION_RESIDUAL_NAME

_MAX_UNCHUNKED_KEY_COUNT = 1024
QUERY_CHUNK_SIZE = 256


class KeyValue(NamedTuple):
    """Keys and values, each in the layout in which its matmul is fastest."""

    keys_BHKS: jax.Array
    values_BHSK: jax.Array


Bias = OffsetBias | TiledBias | jax.Array | None
"""A position bias. A dense one is an array `[B, H, T, S]`, where B may be 1."""


def needs_query_chunking(query_count: int, key_count: int) -> bool:
    """Returns whether queries are processed in chunks, so that memory is not quadratic."""
    return key_count > _MAX_UNCHUNKED_KEY_COUNT and query_count > QUERY_CHUNK_SIZE


def prepare_bias(offset_bias: OffsetBias, compute: ComputeConfig) -> Bias:
    """Converts a full sequence's bias, once for all layers, for `compute_sequence_attention`."""
    length = offset_bias.bias_HO.shape[1] // 2
    if compute.kernel.has_tiled_bias and compute.kernel.supports_bias:
        return offset_bias.split_into_tiles()
    if needs_query_chunking(length, length):
        return offset_bias
    return offset_bias.slice_query_rows(0, length)


def split_projections(projections: Sequence[jax.Array]) -> tuple[jax.Array, KeyValue]:
    """Splits `[B, L, N, H, K]` arrays along N into queries `[B, H, T, K]`, keys and values."""
    queries_BHTK, keys_BHSK, values_BHSK = (
        part.swapaxes(1, 2) for array in projections for part in jnp.unstack(array, axis=2)
    )
    return queries_BHTK, KeyValue(keys_BHSK.swapaxes(2, 3), values_BHSK)


def compute_sequence_attention(
    projections: Sequence[jax.Array], mask: SegmentMask, bias: Bias, compute: ComputeConfig
) -> jax.Array:
    """Returns the attention output `[B, T, H, K]` of full sequences, by the kernel of `compute`.

    `projections` has the queries, keys and values, in that order along N of `[B, L, N, H, K]`
    arrays. `bias` comes from `prepare_bias`, or is dense.
    """
    if isinstance(bias, TiledBias) or (bias is None and compute.kernel.has_tiled_bias):
        return dispatch.attend_with_tiled_bias(projections, mask, bias, compute)
    attend = (
        _attend_in_chunks
        if needs_query_chunking(mask.query_segments_BT.shape[1], mask.key_segments_BS.shape[1])
        else _attend_chunk
    )
    attended_BHTK = attend(*split_projections(projections), mask, bias, compute)
    return checkpoint_name(attended_BHTK, ATTENTION_RESIDUAL_NAME).swapaxes(1, 2)


def _attend_chunk(
    queries_BHTK: jax.Array,
    key_value: KeyValue,
    mask: SegmentMask,
    bias: Bias,
    compute: ComputeConfig,
) -> jax.Array:
    """Returns the output `[B, H, T, K]` of one chunk of queries, which may be all of them."""
    assert not isinstance(bias, OffsetBias | TiledBias)
    if compute.kernel.has_tiled_bias or not compute.kernel.replaces_reference(
        has_bias=bias is not None
    ):
        return compute_reference_attention(queries_BHTK, key_value, mask.to_dense(), bias, compute)
    keys_BSHK, values_BSHK = (
        key_value.keys_BHKS.transpose(0, 3, 1, 2),
        key_value.values_BHSK.swapaxes(1, 2),
    )
    arrays = queries_BHTK.swapaxes(1, 2), keys_BSHK, values_BSHK
    return dispatch.attend_with_dense_bias(*arrays, mask, bias, compute).swapaxes(1, 2)


def compute_reference_attention(
    queries_BHTK: jax.Array,
    key_value: KeyValue,
    mask_BTS: jax.Array,
    bias: Bias,
    compute: ComputeConfig,
) -> jax.Array:
    """Returns the attention output `[B, H, T, K]` in plain XLA: the reference for every kernel.

    T5 does not divide the scores by `sqrt(K)`.
    """
    queries_BHTK, keys_BHKS, values_BHSK = (
        constrain_row_major(x, compute) for x in (queries_BHTK, *key_value)
    )
    scores = compute_einsum("bhtk,bhks->bhts", queries_BHTK, keys_BHKS, "float32")
    assert not isinstance(bias, OffsetBias | TiledBias)
    if bias is not None:
        scores += bias
    # The mask is additive, not a select, so that a CPU fuses the matmul and the softmax.
    weights = _softmax(compute.precision, scores + jnp.where(mask_BTS, 0, MASK_VALUE)[:, None])
    return constrain_row_major(compute_einsum("bhts,bhsk->bhtk", weights, values_BHSK), compute)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(dtype: str, scores_BHTS: jax.Array) -> jax.Array:
    """Computes the softmax in float32, and casts it to `dtype`.

    The only residual is the output, which the next matmul saves anyway. JAX's own gradient would
    also save a float32 array of that size.
    """
    return checkpoint_name(jax.nn.softmax(scores_BHTS).astype(dtype), ATTENTION_RESIDUAL_NAME)


def _softmax_forward(dtype: str, scores_BHTS: jax.Array) -> tuple[jax.Array, jax.Array]:
    weights = _softmax.fun(dtype, scores_BHTS)
    return weights, weights


def _softmax_backward(_: str, weights: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    weights, cotangent = weights.astype(jnp.float32), cotangent.astype(jnp.float32)
    return (weights * (cotangent - (weights * cotangent).sum(axis=-1, keepdims=True)),)


_softmax.defvjp(_softmax_forward, _softmax_backward)


def _attend_in_chunks(
    queries_BHTK: jax.Array,
    key_value: KeyValue,
    mask: SegmentMask,
    bias: Bias,
    compute: ComputeConfig,
) -> jax.Array:
    """Processes `QUERY_CHUNK_SIZE` queries at a time. The backward pass recomputes the scores."""
    row_count, head_count, length, head_size = queries_BHTK.shape
    chunk_size = QUERY_CHUNK_SIZE

    def split_into_chunks(x: jax.Array, axis: int = 1) -> jax.Array:
        padding = [(0, 0)] * x.ndim
        padding[axis] = (0, -length % chunk_size)
        x = jnp.pad(x, padding)
        return jnp.moveaxis(
            x.reshape(*x.shape[:axis], -1, chunk_size, *x.shape[axis + 1 :]), axis, 0
        )

    @jax.checkpoint
    def attend_one_chunk(chunk: tuple[jax.Array, ...]) -> jax.Array:
        start, queries, segments, last_key_indices, chunk_bias = chunk
        chunk_mask = SegmentMask(segments, mask.key_segments_BS, last_key_indices)
        if isinstance(bias, OffsetBias):
            chunk_bias = bias.slice_query_rows(start, chunk_size)
        return _attend_chunk(queries, key_value, chunk_mask, chunk_bias, compute)

    mask_chunks = jax.tree.map(
        split_into_chunks, (mask.query_segments_BT, mask.last_key_indices_BT)
    )
    bias_chunks = split_into_chunks(bias, 2) if isinstance(bias, jax.Array) else None
    starts = jnp.arange(0, length, chunk_size)
    attended = jax.lax.map(
        attend_one_chunk, (starts, split_into_chunks(queries_BHTK, 2), *mask_chunks, bias_chunks)
    )
    return jnp.moveaxis(attended, 0, 2).reshape(row_count, head_count, -1, head_size)[:, :, :length]
