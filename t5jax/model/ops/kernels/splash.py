"""JAX's splash attention for TPUs. It takes segment ids but no bias, so it is for cross-attention.

Shape suffixes: see `t5jax.model`.
"""

import math

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from t5jax.model.masks import SegmentMask
from t5jax.model.ops.kernels.padding import pad_to_multiple

_LANE_COUNT = 128
_MAX_BLOCK_SIZE = 512


def attend(
    queries_BTHK: jax.Array,
    keys_BSHK: jax.Array,
    values_BSHK: jax.Array,
    mask: SegmentMask,
    bias_BHTS: None,
    platform: str,
) -> jax.Array:
    """Returns the output `[B, T, H, K]`. Without a TPU it runs in Pallas's interpreter."""
    assert bias_BHTS is None and mask.last_key_indices_BT is None
    queries_BHTK, keys_BHSK, values_BHSK = (
        pad_to_multiple(x, _LANE_COUNT, 1).swapaxes(1, 2)
        for x in (queries_BTHK, keys_BSHK, values_BSHK)
    )
    segment_ids = splash.SegmentIds(
        *(pad_to_multiple(x.astype("int32"), _LANE_COUNT, 1) for x in mask[:2])
    )
    lengths = queries_BHTK.shape[2], keys_BHSK.shape[2]
    query_block, key_block = (math.gcd(length, _MAX_BLOCK_SIZE) for length in lengths)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.FullMask(lengths)] * queries_BHTK.shape[1]),
        block_sizes=splash.BlockSizes(
            block_q=query_block,
            block_kv=key_block,
            block_q_dkv=query_block,
            block_kv_dkv=key_block,
            use_fused_bwd_kernel=True,
        ),
        interpret=platform != "tpu",
    )
    attended_BHTK = jax.vmap(kernel)(queries_BHTK, keys_BHSK, values_BHSK, segment_ids)
    return attended_BHTK.swapaxes(1, 2)[:, : queries_BTHK.shape[1]]
