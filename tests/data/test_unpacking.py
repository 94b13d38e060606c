"""Decoding packed ids into the model's explicit fields."""

import dataclasses

import numpy as np

from t5jax import special_ids
from t5jax.data.examples import Batch
from t5jax.data.unpacking import unpack_batch
from t5jax.model import NO_ID
from tests import support

CONFIG = support.GOLDEN_CONFIGS["t5_1_1"]


def make_batch(inputs, targets):
    inputs, targets = np.array([inputs], np.int32), np.array([targets], np.int32)
    return Batch(inputs, np.ones_like(inputs), targets, np.ones_like(targets))


def test_tags_become_language_ids():
    batch = unpack_batch(
        CONFIG, make_batch([5, 6, special_ids.encode_index(0)], [special_ids.encode_index(2), 7, 1])
    )
    assert batch.inputs.ids_BL.tolist() == [[5, 6, 0]]
    assert batch.inputs.tag_languages_BL.tolist() == [[NO_ID, NO_ID, 0]]
    assert batch.targets.ids_BL.tolist() == [[0, 7, 1]]
    assert batch.targets.tag_languages_BL.tolist() == [[2, NO_ID, NO_ID]]
    assert batch.label_ids_BT is None and batch.prediction_positions_BT is None


def test_encoder_gets_prediction_positions_and_label_ids():
    packed = make_batch(
        [
            special_ids.set_prediction_flag(1),
            5,
            special_ids.set_prediction_flag(6),
            special_ids.encode_index(1),
        ],
        [special_ids.encode_index(0), 9],
    )
    batch = unpack_batch(dataclasses.replace(CONFIG, architecture="encoder"), packed)
    assert batch.inputs.ids_BL.tolist() == [[1, 5, 6, 0]]
    assert batch.prediction_positions_BT.tolist() == [[0, 2]]
    assert batch.label_ids_BT.tolist() == [[0, NO_ID]]
    assert batch.targets.ids_BL.tolist() == [[0, 9]]
    assert not batch.targets.is_tag_BL.any()
