"""The compact format in which examples are packed and transferred: fields encoded in token ids.

- A *language tag* is a negative id that encodes a language index. It ends an input, instead of EOS.
  It begins a target, where it replaces the start token and is never predicted.
- An encoder-only model predicts its targets, in order, at the input positions whose ids have the
  *prediction flag*.
- A target of an encoder-only model may be a *label*: a negative id that encodes a class index.

`data.unpacking` decodes this format into explicit fields; the model and the loss see only those.
The functions accept integers, NumPy arrays and JAX arrays.
"""

from typing import Any

_PREDICTION_FLAG = 1 << 30


def encode_index[T: Any](index: T) -> T:
    """Returns the negative id for the language or class at `index`."""
    return ~index


def decode_index[T: Any](ids: T) -> T:
    """Returns the language or class indices that `ids` encode. Inverts `encode_index`."""
    return ~ids


def is_encoded_index(ids: Any) -> Any:
    """Returns whether each id is a language tag or a label."""
    return ids < 0


def set_prediction_flag[T: Any](ids: T, where: Any = True) -> T:
    """Returns `ids` with the prediction flag set at the positions in the mask `where`."""
    return ids + _PREDICTION_FLAG * where


def has_prediction_flag(ids: Any) -> Any:
    """Returns whether each id has the prediction flag."""
    return ids >= _PREDICTION_FLAG


def clear_prediction_flag[T: Any](ids: T) -> T:
    """Returns `ids` without the prediction flag."""
    return ids - _PREDICTION_FLAG * has_prediction_flag(ids)
