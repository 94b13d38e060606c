"""Lets Transformers 5.17 use SDPA's fused GPU kernels, as 5.27 does. Results are unchanged."""

from transformers.models.t5 import modeling_t5


def make_position_bias_contiguous():
    """With a last stride other than 1, SDPA falls back to unfused attention in float32."""
    compute_bias = modeling_t5.T5Attention.compute_bias

    def compute_contiguous_bias(self, *arguments, **keywords):
        return compute_bias(self, *arguments, **keywords).contiguous()

    modeling_t5.T5Attention.compute_bias = compute_contiguous_bias


def disable_padding_masks(attention):
    """For training on full rows. A mask would broadcast the bias to `[B, H, T, S]`."""

    def create_no_mask(*arguments, **keywords):
        return None

    modeling_t5.create_bidirectional_mask = create_no_mask
    if attention == "sdpa":  # Without a mask, it applies a causal one of `[1, 1, T, T]`.
        modeling_t5.create_causal_mask = create_no_mask
