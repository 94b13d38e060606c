"""Adapters, LoRA, gradual unfreezing, and warm starts from another architecture."""

import dataclasses
import functools
import json

import jax
import numpy as np
import optax
import pytest

import t5jax
from t5jax.checkpoints import open_checkpoint
from t5jax.model import Model, parameter_layout, variants
from t5jax.model.position_bias import PositionBias
from t5jax.training.optimizers import Optimizer
from t5jax.training.tuning import Tuning, UnfreezingSchedule
from t5jax.training.warm_start import load_initial_weights
from tests import steps, support


def get_bytes(array):
    return np.asarray(array).tobytes()


@pytest.fixture
def tune(run_cli, pretrained_run, tmp_path):
    """Fine-tunes the tiny model to output the first word, and returns the run directory."""
    pairs = ({"input": text, "target": text.split()[0]} for text in support.generate_documents(64))
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))

    def run_finetuning(method, **settings):
        defaults = {
            "INITIAL_CHECKPOINT_PATH": pretrained_run,
            "TRAIN_FILES": tmp_path / "pairs.jsonl",
        }
        defaults |= {"MODEL_DIR": tmp_path / method, "TRAIN_STEPS": 30, "BATCH_SIZE": 4}
        defaults |= {"TASK_FEATURE_LENGTHS": {"inputs": 32, "targets": 12}, "LEARNING_RATE": 0.01}
        files = ["--gin_file=gin/runs/finetune.gin", f"--gin_file=gin/methods/{method}.gin"]
        run_cli("train", *files, *support.make_gin_flags(**defaults | settings))
        return tmp_path / method

    return run_finetuning


@pytest.mark.parametrize("method", ["lora", pytest.param("adapters", marks=pytest.mark.slow)])
def test_frozen_weights_are_bitwise_unchanged_and_have_no_optimizer_state(
    tune, method, pretrained_run, run_cli, get_cli_error, tmp_path
):
    tune(method, TRAIN_STEPS=10)
    run_directory = tune(method)
    _, initial_params = support.load_model_and_params(pretrained_run)
    model, tuned_params = support.load_model_and_params(run_directory)
    changed = {
        name
        for name in initial_params
        if get_bytes(initial_params[name]) != get_bytes(tuned_params[name])
    }
    assert changed == {
        name for name in initial_params if name.endswith("scale") and method == "adapters"
    }
    added = tuned_params.keys() - initial_params.keys()
    assert all(np.any(tuned_params[name]) for name in added)
    manifest = json.loads((run_directory / "checkpoint_30/manifest/metadata").read_text())
    state = {name.partition("/")[2] for name in manifest["content"]["arrays"]["optimizer"]}
    assert state - {""} == changed | added
    losses = [line["loss"] for line in support.read_metrics(run_directory)]
    assert losses[-1] < 0.9 * losses[0]

    export_arguments = "export", "--checkpoint", run_directory, "--output", tmp_path / "exported"
    if method == "adapters":
        assert "has adapters" in get_cli_error(*export_arguments)
        return
    run_cli(*export_arguments)
    base_model, merged = support.load_model_and_params(tmp_path / "exported")
    assert merged.keys() == initial_params.keys()
    ids = np.arange(20, 30), np.arange(40, 45)
    expected = support.compute_reference_logits(model, tuned_params, *ids)
    np.testing.assert_allclose(
        support.compute_reference_logits(base_model, merged, *ids), expected, atol=1e-4
    )
    scores = [
        t5jax.load(name).score("the bay", "the") for name in (run_directory, tmp_path / "exported")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_initialized_adapters_and_lora_preserve_logits(pretrained_run):
    base_model, weights = support.load_model_and_params(pretrained_run)
    model = Model(dataclasses.replace(base_model.config, adapter_width=4, lora_rank=2))

    def initialize_params():
        return jax.jit(model.init)(jax.random.key(0))

    params = load_initial_weights(
        open_checkpoint(str(pretrained_run)), model.config, model.shapes, initialize_params
    )
    ids = np.arange(20, 30), np.arange(40, 45)
    expected = support.compute_reference_logits(base_model, weights, *ids)
    np.testing.assert_allclose(
        support.compute_reference_logits(model, params, *ids), expected, atol=1e-5
    )


@pytest.mark.parametrize("kind", ["adafactor", "muon"])
def test_lora_supports_scanned_layers(kind):
    trainer = steps.make_trainer(config=dataclasses.replace(steps.CONFIG, lora_rank=2), scan=True)
    changes = {"tuning": Tuning(trains="added"), "optimizer": Optimizer(kind=kind)}
    trainer = dataclasses.replace(trainer, **changes)
    state, _ = trainer.train_step.eval_shape(trainer.state_shapes, steps.make_batch(), 0, 1)
    assert state.optimizer_state.keys() == trainer.state_shapes.optimizer_state.keys()


def test_frozen_kernels_get_no_gradient():
    config = dataclasses.replace(steps.CONFIG, d_ff=4096, lora_rank=2)
    shape = f"{config.d_model}x{config.d_ff}x"

    def count_kernel_shaped_matmuls(trains):
        trainer = dataclasses.replace(
            steps.make_trainer(config=config), tuning=Tuning(trains=trains)
        )
        text = trainer.train_step.lower(trainer.state_shapes, steps.make_batch(), 0, 1).as_text()
        results = [line.rpartition("->")[2] for line in text.splitlines() if "dot_general" in line]
        return sum(shape in result for result in results)

    assert count_kernel_shaped_matmuls("all") > 0
    assert count_kernel_shaped_matmuls("added") == 0


@pytest.mark.parametrize("scan", [pytest.param(False, marks=pytest.mark.slow), True])
def test_layers_are_unfrozen_from_the_top_down(scan):
    config = dataclasses.replace(steps.CONFIG, num_encoder_layers=3, num_decoder_layers=3)
    trainer = steps.make_trainer(config=config, scan=scan)
    unfreezing = Tuning(trains="gradually").plan_unfreezing(config, total_steps=6)
    trainer = dataclasses.replace(trainer, unfreezing=unfreezing)
    state, batch = trainer.create_state(trainer.initialize_params(0)), steps.make_batch()

    def take_snapshot():
        _, params, optimizer_state, _ = trainer.unstack_state(state)
        moments = {name: array for name, array in optimizer_state.items() if array.size > 1}
        return {name: get_bytes(array) for name, array in (params | moments).items()}

    initial_arrays = take_snapshot()
    for lowest_trainable_layer in (2, 2, 1, 1, 0, 0):
        state, _ = trainer.train_step(state, batch, 0, 6)
        for name, current in take_snapshot().items():
            layer = 0 if "relpos_bias" in name else parameter_layout.get_layer_index(name)
            assert (current != initial_arrays[name]) == (
                layer is None or layer >= lowest_trainable_layer
            ), name


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("kind", ["adamw", "adafactor"])
def test_unfrozen_layer_matches_newly_initialized_optimizer(kind, is_stacked):
    optimizer, unfreezing = Optimizer(kind=kind), UnfreezingSchedule(encoder=(500, 0), decoder=())
    names = ["token_embedder/embedding", *(f"encoder/layers_{n}/mlp/wi/kernel" for n in (0, 1))]
    convert_layout = parameter_layout.stack_layers if is_stacked else dict
    params = convert_layout(dict.fromkeys(names, np.ones((2, 3), np.float32)))
    state = optimizer.init(params) | {"count": np.int32(500)}
    reference = optax.scale_by_adam()
    if kind == "adafactor":
        reference = optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0))
    weight, rng = np.ones((2, 3), np.float32), np.random.default_rng(0)
    reference_state = reference.init(weight)
    update = jax.jit(optimizer.update, static_argnums=3)
    for gradient in rng.normal(size=(4, 2, 3)).astype(np.float32):
        gradients = convert_layout(dict.fromkeys(names, gradient))
        updates, state = update(gradients, state, params, unfreezing.get_start_steps)
        expected, reference_state = reference.update(gradient, reference_state, weight)
        np.testing.assert_allclose(
            parameter_layout.unstack_layers(updates)[names[1]], expected, rtol=1e-4
        )
    assert state["count"] == 504


def test_changed_duration_reschedules_only_frozen_layers():
    config = dataclasses.replace(steps.CONFIG, num_encoder_layers=4)
    plan_unfreezing = functools.partial(Tuning(trains="gradually").plan_unfreezing, config)
    first = plan_unfreezing(100)
    assert first.encoder == (75, 50, 25, 0)
    assert plan_unfreezing(100, first, completed_steps=50) == first
    assert plan_unfreezing(400, first, completed_steps=30).encoder == (300, 200, 25, 0)
    assert plan_unfreezing(44, first, completed_steps=30).encoder == (33, 30, 25, 0)


def test_warm_start_from_encoder_initializes_only_cross_attention(pretrained_run):
    encoder = Model(dataclasses.replace(steps.CONFIG, architecture="encoder"))
    weights = jax.jit(encoder.init)(jax.random.key(1))
    checkpoint = open_checkpoint(str(pretrained_run))
    checkpoint.config = encoder.config
    checkpoint.read_weights = lambda names: {name: weights[name] for name in names}
    model = steps.make_trainer().model

    def initialize_params():
        return {name: np.zeros(struct.shape) for name, struct in model.shapes.items()}

    params = load_initial_weights(checkpoint, model.config, model.shapes, initialize_params)
    assert params.keys() == model.shapes.keys()
    initialized = {name.split("/")[2] for name, weight in params.items() if not np.any(weight)}
    assert initialized == {"encoder_decoder_attention", "pre_cross_attention_layer_norm"}
    key = "layers_0/{}/key/kernel"
    assert get_bytes(params[f"decoder/{key.format('self_attention')}"]) == get_bytes(
        weights[f"encoder/{key.format('attention')}"]
    )
    assert get_bytes(params[variants.LOGITS_KERNEL]) == get_bytes(weights[variants.LOGITS_KERNEL])
    causal, bidirectional = (
        PositionBias(model.config, is_causal)
        .apply({"params": {"rel_embedding": params[f"{stack}/relpos_bias/rel_embedding"]}}, 16)
        .slice_query_rows(0, 16)
        for stack, is_causal in (("decoder", True), ("encoder", False))
    )
    np.testing.assert_array_equal(np.tril(causal), np.tril(bidirectional))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Tuning__trains": "added"}, "nothing to train"),
        ({"Loss__on_inputs": True}, "requires a language_model"),
        ({"OBJECTIVE": "lm"}, "no inputs for an encoder"),
        ({"OBJECTIVE": "mlm"}, "gin/architectures/encoder.gin"),
        ({"OBJECTIVE": "back_translation"}, "data by language"),
        ({"Model__architecture": "encoder"}, "need a decoder"),
        (
            {"Model__architecture": "shared", "Model__num_decoder_layers": 2},
            "equal numbers of layers",
        ),
        ({"Model__head": "word"}, "requires Model.architecture"),
    ],
)
def test_incompatible_settings_are_rejected(get_cli_error, make_tiny_flags, settings, message):
    assert message in get_cli_error("train", *make_tiny_flags(**settings))


def test_warm_start_rejects_another_decoder_architecture(
    get_cli_error, make_tiny_flags, pretrained_run
):
    flags = make_tiny_flags(INITIAL_CHECKPOINT_PATH=pretrained_run, Model__architecture="prefix_lm")
    assert "defines its own architecture" in get_cli_error("train", *flags)


@pytest.mark.slow
def test_multiple_checkpoints_form_an_ensemble(run_cli, tune, pretrained_run, tmp_path):
    checkpoint_flags = [
        f"--checkpoint={run_directory}" for run_directory in (pretrained_run, tune("all"))
    ]

    def predict_score(*flags):
        output = run_cli("predict", *flags, "--json", "--max-length=4", "the bay").out
        return json.loads(output)["score"]

    assert predict_score(checkpoint_flags[0], checkpoint_flags[0]) == pytest.approx(
        predict_score(checkpoint_flags[0]), abs=1e-4
    )
    assert predict_score(*checkpoint_flags) not in (
        predict_score(checkpoint_flags[0]),
        predict_score(checkpoint_flags[1]),
    )
    assert (
        " + "
        in run_cli(
            "eval", *checkpoint_flags, "--files", tmp_path / "pairs.jsonl", "--max-length=4"
        ).out
    )
