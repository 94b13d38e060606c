"""The Transformer block: one layer of the encoder or the decoder.

Shape suffixes: see `t5jax.model`.
"""

from typing import NamedTuple

import flax.linen as nn
import jax

from t5jax.model.attention import Attention, Mask
from t5jax.model.config import ComputeConfig, ModelConfig, Role
from t5jax.model.layers import Adapter, Dropout, FeedForward, RMSNorm
from t5jax.model.ops.dot_product_attention import Bias
from t5jax.model.ops.paged_attention import CacheEntries


class BlockContext(NamedTuple):
    """The arguments that all blocks of a stack share.

    Attributes:
        mask: the self-attention mask.
        encoded_BSD: the encoder's output; None if there is none, or if its keys and values are
            cached.
        cross_mask: the cross-attention mask; None for no cross-attention.
        write_indices_BT: in a decode step, each token's entry in the cache.
        seeds_B2: each row's dropout seed, or None for no dropout.
    """

    mask: Mask
    encoded_BSD: jax.Array | None = None
    cross_mask: Mask | None = None
    write_indices_BT: jax.Array | None = None
    seeds_B2: jax.Array | None = None


class Block(nn.Module):
    """Pre-norm residual sublayers: self-attention, cross-attention, feed-forward and adapter."""

    config: ModelConfig
    compute: ComputeConfig
    role: Role

    @nn.compact
    def __call__(
        self,
        x_BTD: jax.Array,
        bias: Bias,
        context: BlockContext,
        cache: CacheEntries | None,
    ) -> tuple[jax.Array, CacheEntries]:
        """Returns the output `[B, T, D]`, and the updated `cache`.

        Without a `cache`, it returns the keys and values of the last attention sublayer.
        """
        config, compute, seeds_B2 = self.config, self.compute, context.seeds_B2

        def apply_norm(x: jax.Array, sublayer: str) -> jax.Array:
            return RMSNorm(config, compute, name=f"pre_{sublayer}_layer_norm")(x)

        def apply_dropout(x: jax.Array, sublayer: str) -> jax.Array:
            return Dropout(compute, name=f"post_{sublayer}_dropout")(x, seeds_B2)

        name = "attention" if self.role == "encoder" else "self_attention"
        attention = Attention(config, compute, name=name)
        normalized = apply_norm(x_BTD, name)
        attended, entries = attention(
            normalized, normalized, context.mask, bias, seeds_B2, cache, context.write_indices_BT
        )
        x_BTD += apply_dropout(attended, name)

        if context.cross_mask is not None:
            attention = Attention(config, compute, name="encoder_decoder_attention")
            normalized = apply_norm(x_BTD, "cross_attention")
            attended, entries = attention(
                normalized, context.encoded_BSD, context.cross_mask, None, seeds_B2, entries
            )
            x_BTD += apply_dropout(attended, "cross_attention")

        feed_forward = FeedForward(config, compute, name="mlp")
        x_BTD += apply_dropout(feed_forward(apply_norm(x_BTD, "mlp"), seeds_B2), "mlp")
        if config.adapter_width:
            adapter = Adapter(config, compute, name="adapter")
            x_BTD += apply_dropout(adapter(apply_norm(x_BTD, "adapter")), "adapter")
        return compute.constrain_sharding(x_BTD), entries
