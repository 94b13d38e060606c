"""Optimizers and schedules, against worked examples."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from t5jax.model import parameter_layout
from t5jax.training.optimizers import Optimizer
from t5jax.training.schedules import Schedule
from tests import support

BLOCK_KERNEL = "encoder/layers_0/mlp/wi/kernel"


def apply_updates(optimizer, learning_rate, weights, *gradients, name=BLOCK_KERNEL):
    params = {name: jnp.array(weights)}
    state = optimizer.init(params)
    for gradient in gradients:
        directions, state = jax.jit(optimizer.update)({name: jnp.array(gradient)}, state, params)
        params = optax.tree.add_scale(params, -learning_rate, directions)
    return params[name]


def test_adafactor_matches_worked_example():
    actual = apply_updates(Optimizer(), 0.01, [1.0, -2, 2], [0.1, -0.2, 0.4], [0.3, 0.1, -0.1])
    np.testing.assert_allclose(actual, [0.960923, -1.994048, 1.988992], atol=1e-6)


@pytest.mark.parametrize("gradient_scale", [0, 1e-12, 1, 1e6])
def test_adafactor_matches_optax_in_directions_and_state(gradient_scale):
    optimizer = Optimizer(decay_rate=0.7, min_dim_size_to_factor=4)
    reference = optax.chain(
        optax.scale_by_factored_rms(decay_rate=0.7, min_dim_size_to_factor=4),
        optax.clip_by_block_rms(1.0),
        optax.scale_by_param_block_rms(1e-3),
    )
    rng = np.random.default_rng(0)
    shapes = {"tall": (9, 4), "wide": (4, 9), "square": (5, 5), "narrow": (3, 9), "vector": (6,)}
    params = {name: jnp.array(rng.normal(size=shape)) for name, shape in shapes.items()}
    params["zero"] = jnp.zeros((6, 4))
    state, expected_state = optimizer.init(params), reference.init(params)
    update, reference_update = jax.jit(optimizer.update), jax.jit(reference.update)
    for step_scale in (1, 10, 0.1):  # The second update is clipped, and the third is not.
        gradients = {
            name: rng.normal(0, gradient_scale * step_scale, weight.shape).astype(np.float32)
            for name, weight in params.items()
        }
        gradients["tall"][0] = gradients["tall"][:, 1] = 0  # An unused id, and a dead unit.
        directions, state = update(gradients, state, params)
        expected, expected_state = reference_update(gradients, expected_state, params)
        for name in params:
            np.testing.assert_allclose(directions[name], expected[name], rtol=1e-5)
            for field in ("v_row", "v_col", "v"):
                expected_moment = getattr(expected_state[0], field)[name]
                np.testing.assert_allclose(state[f"{field}/{name}"], expected_moment, rtol=1e-5)


def test_first_adamw_update_is_learning_rate_plus_weight_decay():
    actual = apply_updates(Optimizer(kind="adamw", weight_decay=0.5), 0.1, [1.0, -2], [3.0, -0.01])
    np.testing.assert_allclose(actual, [1 - 0.1 - 0.05, -2 + 0.1 + 0.1], atol=1e-5)


@pytest.mark.parametrize("kind", ["scaled_adamw", "muon"])
def test_first_embedding_update_is_scaled_by_parameter_rms(kind):
    name = "token_embedder/embedding"
    actual = apply_updates(Optimizer(kind=kind), 0.1, [[1.0, -7]], [[3.0, -0.01]], name=name)
    np.testing.assert_allclose(actual, [[1 - 0.5, -7 + 0.5]], atol=1e-5)


def test_muon_update_is_orthogonalized():
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(8, 32)), full_matrices=False)
    gradient = left * np.geomspace(1, 30, 8) @ right
    weights = np.full((8, 32), 3.0)
    update = weights - apply_updates(Optimizer(kind="muon"), 0.1, weights, gradient)
    # Five Newton-Schulz steps leave singular values between about 0.7 and 1.2.
    expected_scale = 0.1 * 3 * 0.2 * math.sqrt(32)
    np.testing.assert_allclose(
        left.T @ update @ right.T / expected_scale, np.eye(8) * 0.95, atol=0.3
    )


@pytest.mark.parametrize("kind", ["adafactor", "adamw", "muon"])
def test_stacked_layers_match_unstacked_updates(kind):
    optimizer = Optimizer(
        kind=kind, min_dim_size_to_factor=4, weight_decay=0.1, clip_gradient_norm=1.0
    )
    rng = np.random.default_rng(0)
    shapes = {"token_embedder/embedding": (9, 4)}
    for layer in ("encoder/layers_0", "encoder/layers_1", "decoder/layers_0"):
        shapes |= {f"{layer}/mlp/wi/kernel": (4, 6), f"{layer}/pre_mlp_layer_norm/scale": (4,)}
    params, first, second = (
        {name: rng.normal(0, n + 1, shape) for n, (name, shape) in enumerate(shapes.items())}
        for _ in range(3)
    )

    @jax.jit
    def update_twice(params, first, second):
        _, state = optimizer.update(first, optimizer.init(params), params)
        directions, state = optimizer.update(second, state, params)
        return directions | state

    stacked = update_twice(*map(parameter_layout.stack_layers, (params, first, second)))
    unstacked = update_twice(params, first, second)
    assert len(stacked) < len(unstacked)
    support.assert_close(parameter_layout.unstack_layers(stacked), unstacked, 1e-4)


LINEAR_WARMUP = {"learning_rate": 1, "warmup": "linear", "warmup_steps": 10}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (Schedule(), {0: 0.01, 10_000: 0.01, 40_000: 0.005, 2**19: 0.001381, 10**6: 0.001}),
        (Schedule(decay="constant", learning_rate=0.001), {0: 0.001, 10**6: 0.001}),
        (Schedule(decay="linear", **LINEAR_WARMUP), {0: 0.1, 9: 1, 35: 0.75, 110: 0}),
        (
            Schedule(decay="cosine", final_fraction=0.2, **LINEAR_WARMUP),
            {4: 0.5, 35: 0.6 + 0.4 * math.cos(math.pi / 4), 60: 0.6, 110: 0.2},
        ),
        (
            Schedule(decay="constant", cooldown=0.2, **LINEAR_WARMUP),
            {4: 0.5, 88: 1, 99: 0.5, 110: 0},
        ),
    ],
)
def test_schedule_returns_expected_learning_rates(schedule, rates):
    assert {
        step: float(schedule.compute_learning_rate(step, 110)) for step in rates
    } == pytest.approx(rates, abs=1e-6)
