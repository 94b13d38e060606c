"""Chunked attention and each fused kernel, against the reference implementation."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from t5jax.data.unpacking import unpack_batch
from t5jax.model import ComputeConfig, Model
from t5jax.model.ops import dot_product_attention
from t5jax.model.position_bias import TILE_SIZE, PositionBias
from t5jax.planning import kernel_check
from t5jax.planning.kernel_check import Site
from t5jax.training.loss import Loss, compute_loss_totals
from tests import support
from tests.steps import CONFIG, make_batch, make_trainer, measure_temporary_bytes

WIDE_HEAD_CONFIG = dataclasses.replace(CONFIG, d_kv=64, num_heads=1)


def compute_loss_and_gradients(config=CONFIG, **compute):
    model = Model(config, ComputeConfig(dropout_rate=0.1, **compute))
    batch = unpack_batch(config, make_batch())
    seeds = np.arange(16, dtype=np.uint32).reshape(8, 2)

    def compute_loss(params):
        return compute_loss_totals(model, Loss(), 16, params, batch, seeds).objective / 50

    params = jax.jit(Model(config).init)(jax.random.key(0))
    value, gradients = jax.jit(jax.value_and_grad(compute_loss))(params)
    return {"loss": value, **gradients}


@pytest.fixture(scope="module")
def reference():
    return compute_loss_and_gradients()


def test_chunked_attention_matches_reference_in_values_and_gradients(reference, monkeypatch):
    monkeypatch.setattr(dot_product_attention, "_MAX_UNCHUNKED_KEY_COUNT", 8)
    monkeypatch.setattr(dot_product_attention, "QUERY_CHUNK_SIZE", 7)
    calls, original = [], dot_product_attention._attend_in_chunks

    def record_call(*arguments):
        calls.append(None)
        return original(*arguments)

    monkeypatch.setattr(dot_product_attention, "_attend_in_chunks", record_call)
    retraced_config = dataclasses.replace(CONFIG, norm_epsilon=CONFIG.norm_epsilon * (1 + 1e-9))
    support.assert_close(compute_loss_and_gradients(retraced_config), reference, 1e-5)
    assert len(calls) >= 3


@pytest.mark.parametrize("kernel", ["plain", "fused", "tokamax", "splash"])
def test_library_kernels_with_fused_projections_match_reference(reference, kernel):
    if kernel == "tokamax":
        pytest.importorskip("tokamax", reason="it comes with `make install EXTRAS=cuda`")
    actual = compute_loss_and_gradients(attention=kernel, fuse_projections=True)
    support.assert_close(actual, reference, 1e-5)


def test_library_kernels_process_long_inputs_in_chunks(reference, monkeypatch):
    monkeypatch.setattr(dot_product_attention, "_MAX_UNCHUNKED_KEY_COUNT", 8)
    monkeypatch.setattr(dot_product_attention, "QUERY_CHUNK_SIZE", 7)
    query_counts, original = [], dot_product_attention.dispatch.attend_with_dense_bias

    def record_call(queries, *arguments):
        query_counts.append(queries.shape[1])
        return original(queries, *arguments)

    monkeypatch.setattr(dot_product_attention.dispatch, "attend_with_dense_bias", record_call)
    retraced_config = dataclasses.replace(CONFIG, norm_epsilon=CONFIG.norm_epsilon * (1 + 2e-9))
    support.assert_close(
        compute_loss_and_gradients(retraced_config, attention="fused"), reference, 1e-5
    )
    assert set(query_counts) == {7}


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("length", "max_distance"), [(1, 128), (70, 128), (400, 128), (400, 300)])
def test_bias_tiles_equal_the_dense_bias(length, max_distance, is_causal):
    config = dataclasses.replace(CONFIG, max_distance=max_distance)
    table = np.random.default_rng(0).standard_normal((config.num_heads, 32))
    bias = PositionBias(config, is_causal).apply({"params": {"rel_embedding": table}}, length)
    tiled = jax.device_get(bias.split_into_tiles())
    before, after = (
        np.broadcast_to(constant[:, None, None], (4, TILE_SIZE, TILE_SIZE))
        for constant in tiled.constants_H2.T
    )
    diagonals = [before, *tiled.tiles_HGTT.swapaxes(0, 1), after]

    def get_tile(diagonal):
        return diagonals[np.clip(diagonal - tiled.first_diagonal + 1, 0, len(diagonals) - 1)]

    tiles = range(-(-length // TILE_SIZE))
    dense = np.block([[get_tile(key - query) for key in tiles] for query in tiles])
    np.testing.assert_array_equal(dense[:, :length, :length], bias.slice_query_rows(0, length)[0])


@pytest.fixture
def interpreter():
    """Runs GPU kernels on the CPU. Memory starts as NaN, and a data race is an error."""
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize(
    ("site", "has_prefix"),
    [
        pytest.param(Site(1, 2, 1, 250, 250), False, id="encoder"),
        pytest.param(Site(1, 2, 1, 114, 114, is_causal=True), False, id="decoder"),
        pytest.param(Site(1, 2, 1, 130, 130, is_causal=True), True, id="prefix"),
        pytest.param(Site(1, 2, 2, 50, 200, is_cross=True), False, id="cross"),
    ],
)
def test_hopper_kernel_matches_reference_in_values_and_gradients(site, has_prefix):
    projections, table, mask, cotangent = kernel_check.generate_arguments(WIDE_HEAD_CONFIG, site)
    if has_prefix:
        mask = mask._replace(last_key_indices_BT=np.maximum(mask.last_key_indices_BT, 80))

    def differentiate_with(**compute):
        differentiate = jax.jit(kernel_check.differentiate_site, static_argnums=(0, 1, 2))
        dtype = compute.get("precision", "float32")
        arguments = [x.astype(dtype) for x in projections], table, mask, cotangent.astype(dtype)
        return differentiate(WIDE_HEAD_CONFIG, ComputeConfig(**compute), site, *arguments)

    actual = differentiate_with(attention="hopper", precision="bfloat16")
    assert kernel_check.compute_relative_error(actual, differentiate_with()) < 0.01


@pytest.mark.slow
@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("architecture", ["encoder_decoder", "prefix_lm"])
def test_model_with_hopper_kernel_matches_reference_with_dropout(architecture):
    config = dataclasses.replace(WIDE_HEAD_CONFIG, architecture=architecture)
    expected = compute_loss_and_gradients(config)
    actual = compute_loss_and_gradients(
        config, attention="hopper", fuse_projections=True, precision="bfloat16"
    )
    arrays = [[results[name] for name in expected] for results in (actual, expected)]
    assert kernel_check.compute_relative_error(*arrays) < 0.05


def test_memory_is_linear_in_the_sequence_length():
    short_bytes, long_bytes = (
        measure_temporary_bytes(make_trainer(1), 1, (length, length // 4))
        for length in (2048, 8192)
    )
    assert long_bytes < 4.4 * short_bytes
    assert long_bytes < CONFIG.num_heads * 8192**2 * 4 / 4, "a quarter of one array of scores"
