"""tokamax's fused attention, for the GPUs that `hopper` does not support.

Shape suffixes: see `t5jax.model`.
"""

import jax
import tokamax
from absl import flags, logging

from t5jax.model.masks import SegmentMask
from t5jax.model.ops.kernels.padding import pad_to_multiple

_BLOCK_SIZE = 128

flags.FLAGS.mark_as_parsed()  # Otherwise tokamax parses our command line for its own flags.
# tokamax logs a long warning for every shape that it has no tuned block sizes for.
logging.get_absl_logger().addFilter(lambda record: "tokamax" not in record.pathname)


def attend(
    queries_BTHK: jax.Array,
    keys_BSHK: jax.Array,
    values_BSHK: jax.Array,
    mask: SegmentMask,
    bias_BHTS: jax.Array | None,
    platform: str,
) -> jax.Array:
    """Returns the output `[B, T, H, K]`. Without a GPU it runs tokamax's XLA implementation."""
    is_visible_BTS = pad_to_multiple(mask.to_dense(), _BLOCK_SIZE, 1, 2)
    # A fully masked query would have no finite softmax, so it attends to the first key.
    is_visible_BTS = is_visible_BTS.at[:, :, 0].max(~is_visible_BTS.any(axis=2))
    if bias_BHTS is not None:
        bias_BHTS = pad_to_multiple(bias_BHTS.astype(queries_BTHK.dtype), _BLOCK_SIZE, 2, 3)
    attended_BTHK = tokamax.dot_product_attention(
        *(pad_to_multiple(x, _BLOCK_SIZE, 1) for x in (queries_BTHK, keys_BSHK, values_BSHK)),
        bias=bias_BHTS,
        mask=is_visible_BTS[:, None],
        scale=1.0,
        implementation="mosaic" if platform == "gpu" else "xla",
    )
    return attended_BTHK[:, : queries_BTHK.shape[1]]
