"""The inputs of the model and the loss. Shape suffixes: see `t5jax.model`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

NO_ID = -1
"""The language id or label id of a position that has none."""


class Tokens(NamedTuple):
    """Packed rows of one feature. Each position holds a token of the vocabulary or a language tag.

    A tag ends an input, instead of EOS. It begins a target, where it replaces the start token and
    is never predicted.

    Attributes:
        ids_BL: vocabulary ids; 0 at tags and labels.
        segments_BL: segment ids, which number the examples of a row from 1; 0 on padding.
        tag_languages_BL: at a tag, the index in `ModelConfig.languages`; elsewhere `NO_ID`.
    """

    ids_BL: jax.Array
    segments_BL: jax.Array
    tag_languages_BL: jax.Array

    @classmethod
    def from_ids(cls, ids_BL: jax.Array, segments_BL: jax.Array) -> "Tokens":
        """Returns `Tokens` without language tags."""
        return cls(ids_BL, segments_BL, jnp.full(ids_BL.shape, NO_ID))

    @property
    def is_tag_BL(self) -> jax.Array:
        """Whether each position holds a language tag."""
        return self.tag_languages_BL != NO_ID


class ModelBatch(NamedTuple):
    """One batch, for any architecture. The last two fields are only for an encoder-only model.

    Attributes:
        inputs: `[B, S]`.
        targets: `[B, T]`.
        prediction_positions_BT: the input position at which each target is predicted.
        label_ids_BT: the class of each target that is a label; elsewhere `NO_ID`.
    """

    inputs: Tokens
    targets: Tokens
    prediction_positions_BT: jax.Array | None = None
    label_ids_BT: jax.Array | None = None

    @property
    def row_count(self) -> int:
        """The batch size B."""
        return len(self.inputs.ids_BL)
