"""The train step as XLA's GPU compiler builds it without a GPU, and the compiler options."""

import dataclasses
import importlib.util
import json
import math
import os
import re

import jax
import pytest

from t5jax.parallel import compiler_options, distributed
from t5jax.parallel.compiler_options import get_compiler_options, select_compiler_options
from t5jax.parallel.device_info import DeviceInfo
from tests import support
from tests.steps import CONFIG, make_batch, make_trainer

SIZES = {
    "Model__num_encoder_layers": 1,
    "Model__num_decoder_layers": 1,
    "Model__num_heads": 4,
    "Model__vocab_size": 4096,
    "BATCH_SIZE": 32,
    "TASK_FEATURE_LENGTHS": {"inputs": 384, "targets": 114},
}
FILES = ["--gin_file=gin/runs/pretrain.gin", "--gin_file=gin/sizes/t5_1_1/small.gin"]


@pytest.fixture
def compile_plan(tmp_path):
    """Runs `t5jax plan --compile` as a process. Returns its JSON output and the HLO program."""
    if not importlib.util.find_spec("jax_plugins"):
        pytest.skip("XLA's GPU compiler comes with `make install EXTRAS=cuda`")

    def compile_for_hardware(hardware, **settings):
        path = tmp_path / "step.hlo"
        flags = [*FILES, *support.make_gin_flags(**SIZES | settings), f"--hardware={hardware}"]
        command = "plan", *flags, "--json", "--compile", f"--hlo-output={path}"
        output, _ = support.wait_for_exit(
            support.start_t5jax(*command, env={"JAX_PLATFORMS": ""}), timeout_seconds=900
        )
        return json.loads(output), path.read_text()

    return compile_for_hardware


def count_pallas_calls(program):
    return program.count('custom_call_target="mosaic_gpu')


def list_all_reduces(computation):
    """The type and the element count of each array that an all-reduce returns."""
    results = re.findall(r"= (.*?) all-reduce(?:-done)?\(", computation)
    arrays = re.findall(r"(\w+)\[([\d,]*)\]", " ".join(results))
    return [(dtype, math.prod(map(int, filter(None, shape.split(","))))) for dtype, shape in arrays]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
def test_one_h100_uses_fused_attention_and_materializes_no_scores(compile_plan, precision):
    estimate, program = compile_plan("h100", PRECISION=precision, DROPOUT_RATE=0.1)
    assert estimate["attention"] == "hopper"
    assert 0.5 < estimate["bytes_per_device"] / estimate["compiled_bytes_per_device"] < 2
    for direction in ("forward", "backward"):
        assert len(re.findall(f'"mosaic_gpu.*attention_{direction}', program)) == 3
    assert not re.search(r"\[32,4,(384|114|128),(384|114|128)\]", program)
    assert " scatter(" not in program
    float8_matmul_count = program.count('custom_call_target="__cublas$lt$matmul$f8"')
    assert float8_matmul_count >= 36 if precision == "float8" else not float8_matmul_count


@pytest.mark.slow
def test_eight_h100s_all_reduce_gradients_once_per_step_in_float32(compile_plan):
    estimate, program = compile_plan("h100-8", MICROBATCH_SIZE=8)
    assert estimate["mesh"]["data"] == 8
    assert count_pallas_calls(program) >= 6
    subcomputations, entry = program.split("\nENTRY ")
    assert '"known_trip_count":{"n":"4"}' in entry, "the loop over micro-batches"
    assert not re.search(" (all-reduce|all-gather|all-to-all|collective-permute)", subcomputations)
    reduced = [(dtype, size) for dtype, size in list_all_reduces(entry) if size > 1]
    assert {dtype for dtype, _ in reduced} == {"f32"}
    assert sum(size for _, size in reduced) == pytest.approx(estimate["parameters"], abs=16)


@pytest.mark.slow
def test_fused_attention_compiles_on_a_three_axis_mesh_with_scan(compile_plan):
    settings = {"Hardware__fsdp": 2, "Hardware__tensor": 2, "Hardware__scan": True}
    _, program = compile_plan("h100-8", MICROBATCH_SIZE=16, **settings)
    assert re.search(r"bf16\[1,4,384,3,2,64\].*attention_backward", program), "4 rows and 2 heads"


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["a100", "b200"])
def test_other_gpus_use_tokamax_attention(compile_plan, hardware):
    estimate, program = compile_plan(hardware)
    assert estimate["attention"] == "tokamax"
    assert count_pallas_calls(program) >= 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--compile"], "needs an NVIDIA GPU by name"),
        (["--compile", "--hardware=v5e-8"], "needs an NVIDIA GPU by name"),
        (["--compile", "--hardware=gpu:24gb:125tflops"], "needs an NVIDIA GPU by name"),
        (["--hardware=h100", "--hlo-output=step.hlo"], "needs --compile"),
        (["--compile", "--hardware=h100", f"--hlo-output={__file__}"], "--overwrite"),
    ],
)
def test_invalid_compile_flags_are_rejected(get_cli_error, flags, message):
    assert message in get_cli_error("plan", *FILES, *flags)


@pytest.mark.usefixtures("compile_plan")
@pytest.mark.parametrize(("hardware", "kernel"), [("a100", "hopper"), ("h100", "fused")])
def test_kernel_that_cannot_be_compiled_is_rejected(get_cli_error, hardware, kernel):
    flags = "--compile", f"--hardware={hardware}", f"--gin.Hardware.attention={kernel}"
    assert f"cannot build Hardware.attention = '{kernel}'" in get_cli_error("plan", *FILES, *flags)


def test_splash_attention_lowers_for_a_tpu():
    config = dataclasses.replace(CONFIG, d_kv=64)
    compute = {"precision": "bfloat16", "attention": "splash", "fuse_projections": True}
    trainer = make_trainer(config=config, platform="tpu", **compute)
    export = jax.export.export(trainer.train_step, platforms=["tpu"])
    assert (
        export(trainer.state_shapes, make_batch(), 0, 1).mlir_module().count("@tpu_custom_call")
        == 2
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_xla_accepts_every_gpu_option(deterministic):
    device_info = DeviceInfo.from_name("h100-8")
    options = select_compiler_options(device_info, deterministic)
    jax.jit(abs).lower(1).compile(options)
    assert options.get("xla_gpu_exclude_nondeterministic_ops", False) == deterministic


def test_tpu_options_depend_on_generation():
    def get_fusion_option(hardware, suffix=""):
        options = select_compiler_options(DeviceInfo.from_name(hardware), deterministic=True)
        return options.get(f"xla_tpu_enable_async_collective_fusion{suffix}")

    assert get_fusion_option("v6e-8", "_fuse_all_reduce")
    assert get_fusion_option("v5e-8", "_fuse_all_gather")
    assert get_fusion_option("v5p-16") is False
    assert get_fusion_option("tpu7x-8") is None
    assert get_fusion_option("v6e") is None


def test_rejected_option_is_logged_and_omitted(monkeypatch):
    warnings = []
    monkeypatch.setattr(
        compiler_options.log, "warning", lambda *arguments: warnings.append(arguments[1])
    )
    device_info = DeviceInfo.from_name("v6e-8")  # The CPU's compiler has no TPU options.
    accepted = dict(get_compiler_options.__wrapped__(device_info, True))
    assert warnings
    assert {*warnings} == select_compiler_options(device_info, True).keys() - accepted.keys()


def test_multi_process_jobs_disable_sharded_autotuning(monkeypatch):
    flags_at_start = []
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=4")

    def record_flags(*_, **__):
        flags_at_start.append(os.environ["XLA_FLAGS"])

    monkeypatch.setattr(jax.distributed, "initialize", record_flags)
    distributed.initialize("127.0.0.1:1", 2, 0, timeout_seconds=1)
    assert flags_at_start == ["--xla_gpu_autotune_level=4 --xla_gpu_shard_autotuning=false"]
