"""Packing the examples of inference into rows."""

import dataclasses

import jax
import numpy as np
import pytest

from t5jax import special_ids
from t5jax.inference import batching, scoring
from t5jax.model import ComputeConfig, Model
from tests import support

CONFIG = dataclasses.replace(support.GOLDEN_CONFIGS["t5_1_1"], d_model=512)
MODEL = Model(CONFIG, ComputeConfig(platform="cpu"))


def plan_batches(*lengths):
    return list(batching.plan_batches(np.stack(lengths, axis=1), MODEL))


def count_positions(batches):
    return sum(batch.row_count * batch.row_lengths_F.sum() for batch in batches)


@pytest.mark.parametrize("seed", range(12))
def test_every_example_is_packed_once_and_intact(seed):
    random = np.random.default_rng(seed)
    shape = 1 + seed % 2, random.choice([1, 3, 40, 700])
    lengths = random.lognormal(random.uniform(0, 5), 1, shape).astype(int)
    sequences = [[random.integers(1, 99, length) for length in feature] for feature in lengths]
    batches = plan_batches(*lengths)
    assert sorted(np.concatenate([batch.indices_N for batch in batches])) == list(range(shape[1]))
    for batch in batches:
        for feature, all_ids in enumerate(sequences):
            expected = [all_ids[index] for index in batch.indices_N]
            tokens, segments = batch.pack_feature(feature, expected)
            for ids, row, segment in zip(expected, batch.rows_N, batch.segments_N, strict=True):
                np.testing.assert_array_equal(tokens[row][segments[row] == segment], ids)


@pytest.mark.parametrize(("low", "high"), [(5, 90), (71, 72), (260, 261), (130, 513)])
def test_rows_are_mostly_full_and_have_one_shape(low, high):
    lengths = np.random.default_rng(0).integers(low, high, 2000)
    batches = plan_batches(lengths)
    assert lengths.sum() > 0.8 * count_positions(batches)
    assert len({(batch.row_count, *batch.row_lengths_F) for batch in batches}) == 1


@pytest.mark.parametrize("feature", [0, 1])
def test_one_long_example_does_not_lengthen_the_other_rows(feature):
    lengths = np.random.default_rng(0).integers(5, 60, (2, 3000))
    lengths[feature, 7] = 2000
    batches = plan_batches(*lengths)
    assert 7 in batches[0].indices_N
    assert np.mean([batch.row_lengths_F.max() > 512 for batch in batches]) < 0.05
    assert lengths.sum() > 0.8 * count_positions(batches)


@pytest.mark.parametrize("count", [8, 100])
def test_examples_are_spread_evenly_over_the_shards(monkeypatch, count):
    monkeypatch.setattr(batching, "get_shard_count", lambda _: 8)
    (batch,) = plan_batches(np.full(count, 12))
    assert np.ptp(np.bincount(batch.rows_N * 8 // batch.row_count, minlength=8)) <= 1


def test_an_input_without_flagged_positions_does_not_shift_its_neighbours():
    model = Model(dataclasses.replace(support.GOLDEN_CONFIGS["t5_1_1"], architecture="encoder"))
    params = jax.jit(model.init)(jax.random.key(0))
    inputs = {
        index: special_ids.set_prediction_flag(np.array(ids, np.int32), np.array(ids) == 9)
        for index, ids in enumerate([[5] * 9, [3, 4, 9, 1], [9, 7, 1]])
    }

    results = list(scoring.iterate_argmax(model, params, inputs, 256))
    assert sorted((index, len(ids)) for index, ids, _ in results) == [(0, 0), (1, 1), (2, 1)]
    for index, ids, scores in results:
        ((_, *expected),) = scoring.iterate_argmax(model, params, {index: inputs[index]}, 256)
        np.testing.assert_allclose([ids, scores], expected, atol=1e-4)
