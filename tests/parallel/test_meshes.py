"""Every mesh shape, on eight virtual devices, against a single device."""

import json
import types

import pytest

from t5jax.parallel.mesh import arrange_devices
from tests import support
from tests.support import start_t5jax, wait_for_exit

EIGHT_DEVICES = {"JAX_NUM_CPU_DEVICES": "8"}
SIZES = {"Model__num_heads": 4, "Model__num_decoder_layers": 2, "BATCH_SIZE": 16}
MESH_FLAGS = {
    "8 data x 1 fsdp x 1 tensor": ["--gin_file=gin/meshes/data_parallel.gin"],
    "1 data x 8 fsdp x 1 tensor": ["--gin_file=gin/meshes/fully_sharded.gin"],
    "2 data x 1 fsdp x 4 tensor": ["--gin_file=gin/meshes/tensor_parallel.gin"],
    "1 data x 2 fsdp x 4 tensor": ["--gin_file=gin/meshes/sharded_tensor_parallel.gin"],
    "2 data x 2 fsdp x 2 tensor": support.make_gin_flags(
        Hardware__fsdp=2, Hardware__tensor=2, Hardware__scan=True, MICROBATCH_SIZE=8
    ),
}


def assert_same_losses(run, expected_run):
    for actual, expected in zip(
        support.read_metrics_without_timings(run),
        support.read_metrics_without_timings(expected_run),
        strict=True,
    ):
        assert actual == pytest.approx(expected, rel=1e-4)
    support.assert_close(
        support.load_model_and_params(run)[1], support.load_model_and_params(expected_run)[1], 2e-5
    )


@pytest.mark.parametrize(
    "meshes", [list(MESH_FLAGS)[-1:], pytest.param(list(MESH_FLAGS)[:-1], marks=pytest.mark.slow)]
)
def test_run_resumed_across_meshes_matches_single_device(
    run_cli, make_tiny_flags, tmp_path, meshes
):
    settings = {**SIZES, "PRECISION": "float32", "EVAL_PERIOD": 2, "Run__show_examples": 3}
    single_device_flags = make_tiny_flags(**settings, MODEL_DIR=tmp_path / "one")
    for stage, mesh in enumerate(meshes, 1):
        steps_flag = f"--gin.TRAIN_STEPS={2 * stage}"
        stdout, stderr = wait_for_exit(
            start_t5jax(
                "train",
                *make_tiny_flags(**settings),
                *MESH_FLAGS[mesh],
                steps_flag,
                env=EIGHT_DEVICES,
            )
        )
        assert f"mesh {mesh}" in stderr
        assert "order of the data" not in stderr
        assert stdout == run_cli("train", *single_device_flags, steps_flag).out
        assert stdout.count("Prediction:") == 3
    steps_flag = f"--gin.TRAIN_STEPS={2 * len(meshes) + 2}"
    assert "is now on 1 x cpu" in run_cli("train", *make_tiny_flags(**settings), steps_flag).err
    run_cli("train", *single_device_flags, steps_flag)
    assert_same_losses(tmp_path / "run", tmp_path / "one")


@pytest.mark.slow
def test_sharded_decoding_scoring_and_embedding_match_single_device(pretrained_run):
    code = """
import json, sys, jax, t5jax
from tests import support
texts = [f"{text} <extra_id_0>" for text in support.generate_documents(37, seed=1)]
mesh = {"tensor": 2, "fsdp": 2} if jax.device_count() > 1 else {}
t5 = t5jax.load(sys.argv[1], **mesh)
kernel = jax.tree.leaves(t5._predictor.params["encoder/layers_0/mlp/wi/kernel"])[0]
beams = t5.answers(texts, beam_size=2, max_length=16, batch_size=8)
samples = t5.answers(texts * 4, temperature=3.0, seed=0, max_length=150, batch_size=16)
int8 = t5jax.load(sys.argv[1], precision="int8", **mesh)
print(json.dumps({
    "shard_fraction": kernel.addressable_shards[0].data.size / kernel.size,
    "texts": [best.text for best, in beams + samples] + [t5.generate(texts[0], max_length=16)],
    "scores": [best.score for best, in beams] + t5.score("the bay", texts[:3])
        + t5.embed("the bay").tolist(),
    "int8": int8.score("the bay", texts[0]),
}))
"""
    single, sharded = (
        json.loads(support.run_python(code, pretrained_run, env=env)) for env in ({}, EIGHT_DEVICES)
    )
    assert (single["shard_fraction"], sharded["shard_fraction"]) == (1, 0.25)
    assert sharded["texts"] == single["texts"]
    assert sharded["scores"] == pytest.approx(single["scores"], abs=1e-3)
    assert sharded["int8"] == pytest.approx(single["int8"], rel=0.01)


def test_only_the_data_axis_crosses_slices():
    devices = [
        types.SimpleNamespace(
            platform="tpu",
            device_kind="TPU v5",
            id=index,
            process_index=index // 4,
            slice_index=index % 2,
            coords=(index // 2 % 2, index // 4 % 2, index // 8),
            core_on_chip=0,
        )
        for index in range(16)
    ]
    arranged = arrange_devices(devices, fsdp=2, tensor=2)
    assert arranged.shape == (4, 2, 2)
    assert sorted(device.id for device in arranged.flat) == list(range(16))
    assert [{device.slice_index for device in replica.flat} for replica in arranged] == [
        {0},
        {0},
        {1},
        {1},
    ]


@pytest.mark.slow
def test_sharded_gpu_step_with_fused_kernel_matches_single_device():
    code = """
import jax
from t5jax.parallel.mesh import make_mesh
from tests import support
from tests.steps import make_batch, make_trainer, run_training_steps
gpu_settings = {"platform": "gpu", "fuse_projections": True, "attention": "tokamax"}
# The kernel's reference implementation replaces it, inside the same shard_map.
from t5jax.model.ops.kernels import tokamax
attend = tokamax.attend
tokamax.attend = lambda *arguments, platform: attend(*arguments, "cpu")
one_device = make_trainer(mesh=make_mesh(devices=jax.devices()[:1]), dropout_rate=0.1)
expected = run_training_steps(one_device, make_batch())
sharded = make_trainer(4, make_mesh(2, 2), dropout_rate=0.1, **gpu_settings)
actual = run_training_steps(sharded, make_batch())
support.assert_close(actual, expected, 2e-5)
"""
    pytest.importorskip("tokamax", reason="it comes with `make install EXTRAS=cuda`")
    support.run_python(code, env=EIGHT_DEVICES)
