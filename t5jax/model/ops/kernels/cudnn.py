"""cuDNN's fused attention, through JAX. Shape suffixes: see `t5jax.model`."""

import jax

from t5jax.model.masks import SegmentMask


def attend(
    queries_BTHK: jax.Array,
    keys_BSHK: jax.Array,
    values_BSHK: jax.Array,
    mask: SegmentMask,
    bias_BHTS: jax.Array | None,
    platform: str,
) -> jax.Array:
    """Returns the output `[B, T, H, K]`. Without a GPU it runs JAX's XLA implementation."""
    return jax.nn.dot_product_attention(
        queries_BTHK,
        keys_BSHK,
        values_BSHK,
        # With a float32 bias, cuDNN's gradients are NaN.
        bias=None if bias_BHTS is None else bias_BHTS.astype(queries_BTHK.dtype),
        mask=mask.to_dense()[:, None],
        scale=1.0,
        implementation="cudnn" if platform == "gpu" else "xla",
    )
