"""The softmax statistics of a chunk of logits, and each platform's chunk size.

Shape suffixes: N tokens, V vocabulary.
"""

import jax
import jax.numpy as jnp

_CPU_LOGIT_COUNT, _ACCELERATOR_LOGIT_COUNT = 1 << 23, 1 << 28
# With fewer tokens in a chunk, the passes over the output layer and its gradient slow the loss.
_MIN_TOKEN_COUNTS = {"cpu": 512, "gpu": 4096}


def get_chunk_token_count(vocab_size: int, shard_count: int, platform: str) -> int:
    """Returns the number of tokens per chunk, if each token's logits have `shard_count` shards."""
    logit_count = _CPU_LOGIT_COUNT if platform == "cpu" else _ACCELERATOR_LOGIT_COUNT
    return max(logit_count * shard_count // vocab_size, _MIN_TOKEN_COUNTS.get(platform, 256))


def reduce_logits(logits_NV: jax.Array, platform: str) -> tuple[jax.Array, jax.Array]:
    """Returns each row's maximum and its sum of `exp(logit - maximum)`; in one pass on a GPU."""
    if platform != "gpu":
        maxima_N = logits_NV.max(axis=-1)
        return maxima_N, jnp.exp(logits_NV - maxima_N[:, None]).sum(axis=-1)

    def merge_statistics(
        left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, ...]:
        (left_max, left_sum), (right_max, right_sum) = left, right
        ratio = jnp.exp(-jnp.abs(left_max - right_max))
        total = jax.lax.select(
            left_max >= right_max, left_sum + right_sum * ratio, right_sum + left_sum * ratio
        )
        return jnp.maximum(left_max, right_max), total

    identity = jnp.float32(-1e30), jnp.float32(0)
    return jax.lax.reduce((logits_NV, jnp.ones_like(logits_NV)), identity, merge_statistics, (1,))
