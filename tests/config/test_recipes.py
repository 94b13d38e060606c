"""Every recipe produces a batch and traces a step, and each step variant runs on a mesh."""

import dataclasses
import functools
import json
import os
import subprocess
import sys

import jax
import pytest

from t5jax.training.schedules import Schedule
from tests import recipes, support

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data_directory(test_data_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    recipes.write_data(directory, test_data_root)
    return directory


@functools.cache
def get_training_run(recipe, data_directory):
    return recipes.create_recipe_run(recipe, data_directory)


@functools.cache
def trace_train_step(trainer, shapes):
    return trainer.train_step.eval_shape(trainer.state_shapes, shapes, 0, 2)


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_recipe_produces_batch_and_traces_step(recipe, data_directory):
    packed = next(get_training_run(recipe, data_directory).pipeline.iterate_batches())
    trainer = get_training_run(recipe, data_directory).trainer
    assert packed.example_count >= 4
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), packed.batch)
    assert trainer.schedule.compute_learning_rate(1, 2) > 0
    state, _ = trace_train_step(dataclasses.replace(trainer, schedule=Schedule()), shapes)
    assert state.params.keys() == trainer.model.shapes.keys()


def get_step_variant(trainer):
    model = trainer.model.config
    return (
        model.architecture,
        model.head,
        bool(model.adapter_width),
        bool(model.lora_rank),
        bool(model.languages) + model.language_embeddings + model.restart_positions,
        trainer.tuning,
        trainer.batch_transform is not None,
    )


def test_each_step_variant_trains_evaluates_and_predicts_on_mesh(data_directory):
    recipe_by_variant = {
        get_step_variant(get_training_run(recipe, data_directory).trainer): recipe
        for recipe in reversed(recipes.RECIPES)
    }
    assert len(recipe_by_variant) > 12
    command = [sys.executable, "-m", "tests.recipes", data_directory, *recipe_by_variant.values()]
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Compilation dominates.
    process = subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=support.ROOT
    )
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    assert list(results) == list(recipe_by_variant.values())
    for recipe, (mesh_loss, single_device_loss, prediction_count) in results.items():
        assert mesh_loss == pytest.approx(single_device_loss, rel=1e-4), recipe
        assert prediction_count == 1, recipe
