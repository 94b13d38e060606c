"""Converts packed ids (see `t5jax.special_ids`) to the model's explicit batch fields.

This is the only on-device decoder of that format. It runs inside the jitted functions, so a batch
is packed and transferred as four arrays for every architecture.
"""

import jax
import jax.numpy as jnp

from t5jax import special_ids
from t5jax.data.examples import Batch
from t5jax.model import NO_ID, ModelBatch, ModelConfig, Tokens


def unpack_batch(config: ModelConfig, batch: Batch) -> ModelBatch:
    """Returns the fields of `batch` that a model of `config` reads."""
    inputs = unpack_tokens(batch.inputs, batch.input_segments)
    targets = unpack_tokens(batch.targets, batch.target_segments)
    if config.can_generate:
        return ModelBatch(inputs, targets)
    return ModelBatch(
        inputs,
        Tokens.from_ids(targets.ids_BL, targets.segments_BL),
        prediction_positions_BT=_find_prediction_positions(batch.inputs, batch.targets.shape[1]),
        label_ids_BT=unpack_indices(batch.targets),
    )


def unpack_tokens(ids_BL: jax.Array, segments_BL: jax.Array) -> Tokens:
    """Separates the language tags in `ids_BL` from the vocabulary ids."""
    return Tokens(
        jnp.maximum(special_ids.clear_prediction_flag(ids_BL), 0),
        segments_BL,
        unpack_indices(ids_BL),
    )


def unpack_indices(ids: jax.Array) -> jax.Array:
    """Returns the language id of each tag, or the label id of each label; elsewhere `NO_ID`."""
    return jnp.where(special_ids.is_encoded_index(ids), special_ids.decode_index(ids), NO_ID)


def _find_prediction_positions(inputs_BS: jax.Array, count: int) -> jax.Array:
    """Returns `[B, count]`: the flagged positions in order, and then arbitrary ones."""
    order_BS = jnp.argsort(~special_ids.has_prediction_flag(inputs_BS), stable=True)
    return jnp.pad(order_BS, ((0, 0), (0, count)))[:, :count]
