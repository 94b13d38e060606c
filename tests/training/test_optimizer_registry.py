"""Each optimizer's registry entry, and the names and size of its state."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

from t5jax.training.optimizers import Optimizer
from t5jax.training.optimizers.definition import OptimizerDefinition
from t5jax.training.optimizers.registry import OPTIMIZERS

KERNEL, EMBEDDING = "encoder/layers_0/mlp/wi/kernel", "token_embedder/embedding"
SHAPES = {name: jax.ShapeDtypeStruct((128, 256), jnp.float32) for name in (KERNEL, EMBEDDING)}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_declared_settings_are_optimizer_fields(kind):
    field_names = {field.name for field in dataclasses.fields(Optimizer)}
    assert set(Optimizer(kind=kind).definition.setting_names) <= field_names


@pytest.mark.parametrize(
    ("kind", "value_count"),
    [("adafactor", 2 * (128 + 256 + 1) + 1), ("adamw", 4 * 128 * 256 + 1)],
)
def test_state_bytes_count_every_array(kind, value_count):
    assert Optimizer(kind=kind).count_state_bytes(SHAPES) == 4 * value_count


def test_stored_state_names_are_stable():
    state = jax.eval_shape(Optimizer(kind="muon", weight_decay=0.1).init, SHAPES)
    assert set(state) == {
        *("adam/count", f"adam/mu/{EMBEDDING}", f"adam/nu/{EMBEDDING}"),
        *("muon/count", f"muon/mu/{KERNEL}", "muon/ns_coeffs"),
    }


def test_colliding_state_names_are_rejected(monkeypatch):
    definition = OptimizerDefinition(lambda: optax.chain(optax.trace(0.9), optax.trace(0.5)))
    monkeypatch.setitem(OPTIMIZERS, "adamw", definition)
    with pytest.raises(ValueError, match="named_chain"):
        Optimizer(kind="adamw").count_state_bytes(SHAPES)
