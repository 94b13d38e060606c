"""Fused attention for Hopper GPUs: turns masks and the position bias into tiles for the kernels.

Library kernels treat the bias as an arbitrary `[H, T, S]` array, and write `[B, H, T, S]` score
gradients for it. T5's bias depends only on the offset and is constant beyond `max_distance`, so
here both are a few tiles around the diagonal, and memory is linear in the length.

Shape suffixes: L resident and M streamed positions, I tiles, G tile diagonals (see
`hopper_pallas`); for the others, see `t5jax.model`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from t5jax.model.masks import SegmentMask
from t5jax.model.ops.kernels import hopper_pallas
from t5jax.model.ops.kernels.hopper_pallas import Visibility
from t5jax.model.ops.kernels.padding import pad_to_multiple
from t5jax.model.position_bias import TILE_SIZE, TiledBias
from t5jax.model.remat import ATTENTION_RESIDUAL_NAME


def attend(
    projections: Sequence[jax.Array], mask: SegmentMask, bias: TiledBias | None
) -> jax.Array:
    """Returns the attention output `[B, T, H, K]`; see `dispatch.attend_with_tiled_bias`."""
    query_length = projections[0].shape[1]
    projections = tuple(pad_to_multiple(array, TILE_SIZE, 1) for array in projections)
    is_visible_BTS = mask.to_dense() & (mask.query_segments_BT > 0)[:, :, None]
    is_visible_BTS = pad_to_multiple(is_visible_BTS, TILE_SIZE, 1, 2)
    visibilities = (
        _compute_visibility(is_visible_BTS),
        _compute_visibility(is_visible_BTS.swapaxes(1, 2)),
    )
    return _attend(projections, bias, visibilities)[:, :query_length]


def _compute_visibility(is_visible_BLM: jax.Array) -> Visibility:
    """Converts a dense mask, which XLA never materializes, to ranges: segments are contiguous."""
    row_count, _, streamed_length = is_visible_BLM.shape
    positions_M = jnp.arange(streamed_length, dtype=jnp.int32)
    starts_BL = jnp.where(is_visible_BLM, positions_M, streamed_length).min(axis=2)
    stops_BL = jnp.where(is_visible_BLM, positions_M + 1, 0).max(axis=2)

    starts_BIT, stops_BIT = (x.reshape(row_count, -1, TILE_SIZE) for x in (starts_BL, stops_BL))
    first_BI = starts_BIT.min(axis=2) // TILE_SIZE
    tile_ranges = (
        first_BI,
        jnp.maximum(first_BI, -(-stops_BIT.max(axis=2) // TILE_SIZE)),
        -(-starts_BIT.max(axis=2) // TILE_SIZE),
        stops_BIT.min(axis=2) // TILE_SIZE,
    )
    return Visibility(jnp.stack([starts_BL, stops_BL], axis=1), jnp.stack(tile_ranges, axis=2))


@jax.custom_vjp
def _attend(*arguments: Any) -> jax.Array:
    return _forward(*arguments)[0]


def _forward(
    projections: tuple[jax.Array, ...],
    bias: TiledBias | None,
    visibilities: tuple[Visibility, Visibility],
) -> tuple[jax.Array, Any]:
    # Float16 has three more mantissa bits than bfloat16, and a bias fits its range.
    if bias is not None:
        bias = dataclasses.replace(bias, tiles_HGTT=bias.tiles_HGTT.astype(jnp.float16))
    results = hopper_pallas.run_forward(projections, visibilities[0], bias)
    output_BTHK, log_partitions_BHT = (
        checkpoint_name(array, ATTENTION_RESIDUAL_NAME) for array in results
    )
    return output_BTHK, (projections, bias, visibilities, output_BTHK, log_partitions_BHT)


def _backward(residuals: Any, cotangent_BTHK: jax.Array) -> tuple[Any, ...]:
    projections, bias, visibilities, output_BTHK, log_partitions_BHT = residuals
    offsets_BTH = -(output_BTHK.astype(jnp.float32) * cotangent_BTHK).sum(axis=-1)
    statistics = (log_partitions_BHT, offsets_BTH.swapaxes(1, 2))
    statistics_BHI2T = jnp.stack(
        [x.reshape(*x.shape[:2], -1, TILE_SIZE) for x in statistics], axis=3
    )
    gradients, score_gradients = hopper_pallas.run_backward(
        projections, cotangent_BTHK, statistics_BHI2T, visibilities, bias
    )
    if score_gradients is None:
        return gradients, None, None
    near_BHIGTT, far_BH2T = score_gradients
    _, _, tile_count, diagonal_count, _, _ = near_BHIGTT.shape
    key_tiles_IG = (
        jnp.arange(tile_count)[:, None] + bias.first_diagonal + jnp.arange(diagonal_count)
    )
    first_BI1, end_BI1 = (visibilities[0].tile_ranges_BI4[:, :, index, None] for index in range(2))
    is_visited_BIG = (key_tiles_IG >= first_BI1) & (key_tiles_IG < end_BI1)
    near_BHIGTT = jnp.where(is_visited_BIG[:, None, :, :, None, None], near_BHIGTT, 0)
    d_tiles_HGTT = near_BHIGTT.sum(axis=(0, 2), dtype=jnp.float32)
    return gradients, TiledBias(d_tiles_HGTT, far_BH2T.sum(axis=(0, 3)), bias.first_diagonal), None


_attend.defvjp(_forward, _backward)
