"""Runs the attention kernel of a `ComputeConfig` on each device's shard of rows and heads.

Shape suffixes: see `t5jax.model`.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from t5jax.model.config import ComputeConfig
from t5jax.model.masks import SegmentMask
from t5jax.model.position_bias import TiledBias
from t5jax.parallel.mesh import get_partition_spec, run_per_device


def attend_with_dense_bias(
    queries_BTHK: jax.Array,
    keys_BSHK: jax.Array,
    values_BSHK: jax.Array,
    mask: SegmentMask,
    bias_BHTS: jax.Array | None,
    compute: ComputeConfig,
) -> jax.Array:
    """Returns the attention output `[B, T, H, K]`. The bias's B may be 1."""
    spec = _get_spec(compute, queries_BTHK, None, "heads")
    bias_spec = None if bias_BHTS is None else _get_spec(compute, bias_BHTS, "heads")
    in_specs = spec, spec, spec, _get_spec(compute, queries_BTHK), bias_spec
    attend = functools.partial(compute.kernel.load_function(), platform=compute.platform)
    return run_per_device(attend, compute.mesh, in_specs, spec)(
        queries_BTHK, keys_BSHK, values_BSHK, _broadcast_rows(mask), bias_BHTS
    )


def attend_with_tiled_bias(
    projections: Sequence[jax.Array],
    mask: SegmentMask,
    bias: TiledBias | None,
    compute: ComputeConfig,
) -> jax.Array:
    """Returns the attention output `[B, T, H, K]`.

    `projections` has the queries, keys and values, in that order along N of `[B, L, N, H, K]`
    arrays. The kernel reads them in place, so the result of a fused projection is never copied.
    """
    spec = _get_spec(compute, projections[0], None, None, "heads")
    row_axes, _, _, head_axes = spec
    in_specs = spec, PartitionSpec(row_axes), PartitionSpec(head_axes)
    out_spec = PartitionSpec(row_axes, None, head_axes)
    attend = run_per_device(compute.kernel.load_function(), compute.mesh, in_specs, out_spec)
    return attend(projections, _broadcast_rows(mask), bias)


def _get_spec(compute: ComputeConfig, array: jax.Array, *axes: str | None) -> PartitionSpec:
    """Returns the partition spec of `array`, whose logical axes are the batch and then `axes`."""
    return get_partition_spec(compute.mesh, (compute.row_axis, *axes), array.shape)


def _broadcast_rows(mask: SegmentMask) -> SegmentMask:
    if mask.last_key_indices_BT is None:
        return mask
    return mask._replace(
        last_key_indices_BT=jnp.broadcast_to(mask.last_key_indices_BT, mask.query_segments_BT.shape)
    )
