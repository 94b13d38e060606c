"""`t5jax plan` and `t5jax bench`, and the estimates for the largest models against XLA's."""

import dataclasses
import json
import math

import numpy as np
import pytest

from t5jax.config.parsing import load_config
from t5jax.data.examples import Batch, Lengths
from t5jax.parallel.device_info import DeviceInfo
from t5jax.planning.cost import Workload
from t5jax.setup.workload import estimate_workload
from t5jax.training.optimizers import Optimizer
from tests import support
from tests.steps import make_trainer

XXL = "--gin_file=gin/recipes/c4/t5_1_1_xxl.gin"
MT5_XXL = (
    "gin/runs/pretrain.gin",
    "gin/sizes/mt5/xxl.gin",
    "BATCH_SIZE=1024",
    "TASK_FEATURE_LENGTHS={'inputs': 1024}",
)


@pytest.fixture
def run_plan(run_cli):
    return lambda *flags: json.loads(run_cli("plan", "--json", *flags).out)


@pytest.mark.parametrize(
    ("name", "device_count", "slice_count"),
    [
        ("v5p-64", 32, 1),
        ("v4-8", 4, 1),
        ("v5litepod-16", 16, 1),
        ("4xv6e-256", 1024, 4),
        ("H100", 1, 1),
    ],
)
def test_vendor_hardware_names_are_parsed(name, device_count, slice_count):
    device_info = DeviceInfo.from_name(name)
    assert (device_info.device_count, device_info.slice_count) == (device_count, slice_count)


def test_flops_estimate_matches_compiler():
    config = support.GOLDEN_CONFIGS["t5_1_1"]
    config = dataclasses.replace(config, d_model=512, d_ff=1024, d_kv=128)
    workload = Workload(config, Optimizer(), Lengths(256, 64), 8)
    trainer = make_trainer(config=config)
    batch = Batch(*(np.ones((8, width), "int32") for width in workload.lengths.batch_widths))
    lowered = trainer.train_step.lower(trainer.state_shapes, batch, 0, 1)
    compiled_flops = lowered.cost_analysis()["flops"]
    assert workload.flops == pytest.approx(compiled_flops, rel=0.03)


def test_time_estimate_uses_published_peak_flops(run_plan):
    result = run_plan(XXL, "--hardware=v5p-128", "--utilisation=0.5")
    assert result["parameters"] == 11_135_332_352
    assert result["seconds"] == pytest.approx(1e6 * result["flops_per_step"] / (64 * 459e12 * 0.5))


@pytest.mark.parametrize(
    ("flags", "mesh"),
    [
        (["--gin_file=gin/recipes/c4/t5_base.gin", "--hardware=v4-64"], (32, 1, 1)),
        ([XXL, "--hardware=v5p-128"], (8, 8, 1)),
        ([XXL, "--hardware=4xv5p-32", "--gin_file=gin/meshes/fully_sharded.gin"], (4, 16, 1)),
        ([XXL, "--hardware=h100-16", "--gin.BATCH_SIZE=4"], (4, 1, 4)),
    ],
)
def test_model_is_sharded_only_as_much_as_needed(run_plan, flags, mesh):
    result = run_plan(*flags)
    assert result["fits"]
    assert tuple(result["mesh"].values()) == mesh


@pytest.mark.parametrize(("size", "microbatch_size"), [("t5_1_1/small", 2), ("mt5/small", 4)])
def test_cpu_microbatch_size_grows_with_gradient_size(size, microbatch_size):
    config = load_config(["gin/runs/pretrain.gin", f"gin/sizes/{size}.gin"], [])
    device_info = DeviceInfo("cpu", "cpu", 1, 1, 32 << 30, has_fast_bfloat16=False)
    plan = config.hardware.choose_execution_plan(estimate_workload(config), device_info)
    assert plan.microbatch_size == microbatch_size


def test_out_of_memory_suggestions_make_the_run_fit(run_cli, run_plan):
    adamw = XXL, "--gin_file=gin/optimizers/adamw.gin"
    output = run_cli("plan", *adamw, "--hardware=v5e-16").out
    assert "Fits      no" in output
    assert "It fits with gin/optimizers/adafactor.gin" in output
    assert "It fits on 32 x v5e" in output
    assert run_plan(XXL, "--hardware=v5e-16")["fits"]
    assert run_plan(*adamw, "--hardware=v5e-32")["fits"]
    unsharded = "--gin.Hardware.fsdp=1", "--gin.Hardware.tensor=1"
    (suggestion,) = run_plan(XXL, "--hardware=v5e-16", *unsharded)["changes"]
    assert "Hardware settings unset" in suggestion


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hardware=v7-8"], "Use one of v4, v5e"),
        (["--hardware=v4-7"], "must be even"),
        (["--hardware=h100-8", "--gin.BATCH_SIZE=20"], "over 8 devices. Try 16 or 24."),
        (["--hardware=h100", "--gin.BATCH_SIZE=6", "--gin.MICROBATCH_SIZE=4"], "one of 1, 2, 3, 6"),
        (["--hardware=h100-8", "--gin.Hardware.tensor=3"], "Try 1 or 2 or 4 or 8"),
        (["--hardware=2xv4-8", "--gin.Hardware.fsdp=8"], "4 devices of a slice"),
        (["--gin.MIXTURE_OR_TASK_NAME=squad"], "TASK_FEATURE_LENGTHS"),
        (["--utilisation=40"], "between 0 and 1"),
    ],
)
def test_invalid_flags_are_rejected(get_cli_error, flags, message):
    assert message in get_cli_error("plan", XXL, *flags)


def test_estimated_workload_matches_training_run(pretrained_run, make_tiny_flags):
    bindings = support.get_gin_bindings(make_tiny_flags())
    workload = estimate_workload(load_config(["gin/sizes/t5/tiny.gin"], bindings))
    assert workload.model == support.load_model_and_params(pretrained_run)[0].config
    assert estimate_workload(load_config(MT5_XXL[:2], MT5_XXL[2:])).lengths == (1024, 229)


def test_bench_and_plan_need_no_tensorflow_no_data_and_no_network(vocabulary_file):
    code = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "seqio", "huggingface_hub"]))
from t5jax.cli.main import main
assert main(["plan", "--gin_file=gin/sizes/mt5/small.gin", "--hardware=a100"]) == 0
assert main(["bench", "--json", *sys.argv[1:]]) == 0
"""
    *plan_lines, bench_line = support.run_python(
        code, *support.make_tiny_flags(VOCABULARY_PATH=vocabulary_file)
    ).splitlines()
    assert "300,176,768 parameters" in plan_lines[0]
    speed = json.loads(bench_line)
    assert speed["tokens_per_second"] / speed["rows_per_second"] == pytest.approx(32 + 8)
    assert 0 < speed["utilisation"] < 1
    assert 1e8 < speed["peak_bytes"] < 1e10


def compile_for_virtual_devices(*arguments):
    code = "import sys; from tests.compile_large import main; main(*sys.argv[1:])"
    return json.loads(support.run_python(code, *arguments))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "batch_size", "target_length", "vocab_size"),
    [
        (
            ("v4-128", "gin/recipes/c4/t5_11b.gin", "gin/meshes/sharded_tensor_parallel.gin"),
            2048,
            114,
            32128,
        ),
        (("v5p-128", "gin/recipes/c4/t5_1_1_xxl.gin"), 2048, 114, 32128),
        (("v5e-256", *MT5_XXL), 1024, 229, 250112),
    ],
)
def test_largest_models_compile_sharded_and_match_memory_estimate(
    arguments, batch_size, target_length, vocab_size
):
    result = compile_for_virtual_devices(*arguments)
    assert sum(result["estimated_bytes"].values()) == pytest.approx(
        result["compiled_bytes"], rel=0.25
    )
    assert result["allocated_bytes"] < 1e6
    assert result["aliased_fraction"] > 0.99
    assert result["max_replicated_size"] < 2e6, "only norms and Adafactor's row and column means"
    matrices = [shape for shape in result["weights"].values() if math.prod(shape) > 2e6]
    is_materialized = [shape in result["shapes"] for shape in matrices if len(shape) == 3]
    assert len(is_materialized) >= 16
    assert not any(is_materialized), "no device materializes a full stacked weight matrix"
    if "4 tensor" in result["execution_plan"]:
        largest = max(shape[-2:] for shape in matrices if len(shape) == 3)
        assert largest not in result["shapes"], "nor the largest matrix of one layer"
    logit_shapes = [
        shape
        for shape in result["shapes"]
        if vocab_size in shape and shape not in matrices and shape[::-1] not in matrices
    ]
    assert (
        max(map(math.prod, logit_shapes), default=0) <= batch_size * target_length * vocab_size / 64
    )
