"""Speculative decoding, with draft tokens that are copied from the input.

A summary or an extracted answer repeats spans of its input. A step then feeds the model the tokens
that are likely to follow as well, and keeps those that the search would have selected anyway.

Shape suffixes: B rows, S input positions, L steps, T tokens of a step.
"""

import jax
import jax.numpy as jnp

DRAFT_LENGTH = 3
_MAX_NGRAM_LENGTH = 4


def propose_drafts(inputs_BS: jax.Array, outputs_BL: jax.Array, lengths_B: jax.Array) -> jax.Array:
    """Returns `[B, DRAFT_LENGTH]`: the input tokens after the longest match of the output's end.

    `lengths_B` is the number of tokens that each row of `outputs_BL` has so far.
    """
    is_match_BS, match_lengths_BS = jnp.ones(inputs_BS.shape, bool), jnp.zeros_like(inputs_BS)
    for distance in range(_MAX_NGRAM_LENGTH):
        indices_B1 = lengths_B[:, None] - 1 - distance
        ids_B1 = jnp.take_along_axis(outputs_BL, indices_B1, axis=1, mode="clip")
        is_match_BS &= (jnp.roll(inputs_BS, distance, axis=1) == ids_B1) & (indices_B1 >= 0)
        match_lengths_BS += is_match_BS
    indices_BT = match_lengths_BS.argmax(axis=1, keepdims=True) + 1 + jnp.arange(DRAFT_LENGTH)
    return jnp.take_along_axis(inputs_BS, indices_BT, axis=1, mode="clip")
