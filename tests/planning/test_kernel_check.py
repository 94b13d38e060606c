"""A fused kernel is used for training only after it matches plain attention on the device."""

import dataclasses
import logging
import threading

import jax
import jax.numpy as jnp
import pytest

from t5jax.data.examples import Lengths
from t5jax.errors import TransientError
from t5jax.model.ops.kernels import cudnn
from t5jax.parallel.device_info import DeviceInfo
from t5jax.parallel.mesh import MeshShape
from t5jax.planning import kernel_check
from t5jax.planning.cost import Workload
from t5jax.planning.kernel_check import KernelCheckResult, Site, check_kernel, choose_attention
from t5jax.training.execution_plan import ExecutionPlan
from t5jax.training.optimizers import Optimizer
from tests.steps import CONFIG

WORKLOAD = Workload(dataclasses.replace(CONFIG, d_kv=64), Optimizer(), Lengths(512, 114), 8)
EXECUTION_PLAN = ExecutionPlan(MeshShape(1, 1, 1), "bfloat16", "none", 8)
SITES = [Site(1, 2, 2, 24, 24, is_causal=True)]
FAILED = KernelCheckResult("it is wrong")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def stub_check_results(monkeypatch):
    """Stubs `check_kernel` with fixed results, and returns the list of checked kernels."""

    def replace_check(**results):
        checked_kernels = []

        def get_fixed_result(kernel, *_):
            checked_kernels.append(kernel)
            return results[kernel]

        monkeypatch.setattr(kernel_check, "check_kernel", get_fixed_result)
        return checked_kernels

    return replace_check


def test_correct_kernel_passes():
    assert check_kernel("fused", CONFIG, SITES, DeviceInfo.detect()).failure is None


def test_kernel_that_cannot_run_fails():
    assert (
        "cannot run" in check_kernel("hopper", WORKLOAD.model, SITES, DeviceInfo.detect()).failure
    )


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(
            lambda values, mask, bias: (values, mask._replace(last_key_indices_BT=None), bias),
            id="not causal",
        ),
        pytest.param(
            lambda values, mask, bias: (
                values,
                mask._replace(key_segments_BS=mask.key_segments_BS * 0 + 1),
                bias,
            ),
            id="unpacked",
        ),
        pytest.param(
            lambda values, mask, bias: (values, mask, jax.lax.stop_gradient(bias)),
            id="no bias gradient",
        ),
        pytest.param(
            lambda values, mask, bias: (values.at[0, 0, 0, 0].set(jnp.nan), mask, bias), id="NaN"
        ),
    ],
)
def test_incorrect_kernel_fails(monkeypatch, corrupt):
    original_attend = cudnn.attend

    def corrupt_attend(queries, keys, *arguments, platform):
        return original_attend(queries, keys, *corrupt(*arguments), platform)

    monkeypatch.setattr(cudnn, "attend", corrupt_attend)
    assert "relative error" in check_kernel("fused", CONFIG, SITES, DeviceInfo.detect()).failure


@pytest.mark.parametrize(
    ("hardware", "results", "expected"),
    [
        (
            "h100",
            {"hopper": KernelCheckResult(None, 0.3), "tokamax": KernelCheckResult(None, 0.6)},
            "hopper",
        ),
        (
            "h100",
            {
                "hopper": FAILED,
                "tokamax": FAILED,
                "fused": KernelCheckResult(None, 0.6),
                "fused_cross": FAILED,
            },
            "fused",
        ),
        (
            "a100",
            {
                "tokamax": FAILED,
                "fused": KernelCheckResult(None, 0.9),
                "fused_cross": KernelCheckResult(None, 0.8),
            },
            "fused_cross",
        ),
        ("v5e", {"splash": KernelCheckResult(None, 1.5)}, "plain"),
        ("v5e", {"splash": FAILED}, "plain"),
    ],
)
def test_fastest_correct_kernel_is_chosen(stub_check_results, hardware, results, expected):
    checked_kernels = stub_check_results(**results)
    assert (
        choose_attention(WORKLOAD, EXECUTION_PLAN, DeviceInfo.from_name(hardware), None) == expected
    )
    assert checked_kernels == list(results)


def test_requested_kernel_is_kept_if_slow_and_replaced_if_incorrect(
    stub_check_results, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("t5jax"), "propagate", True)
    stub_check_results(
        fused=KernelCheckResult(None, 3.0), tokamax=FAILED, hopper=KernelCheckResult(None, 0.3)
    )
    assert (
        choose_attention(WORKLOAD, EXECUTION_PLAN, DeviceInfo.from_name("h100"), "fused") == "fused"
    )
    assert (
        choose_attention(WORKLOAD, EXECUTION_PLAN, DeviceInfo.from_name("h100"), "tokamax")
        == "hopper"
    )
    assert "tokamax is not used: it is wrong" in caplog.text


def test_only_passing_results_are_cached_per_device(stub_check_results):
    checked_kernels = stub_check_results(
        hopper=KernelCheckResult(None, 0.3), tokamax=KernelCheckResult(None, 0.6), splash=FAILED
    )
    for hardware in ("h100", "h100", "h200", "v5e", "v5e"):
        choose_attention(WORKLOAD, EXECUTION_PLAN, DeviceInfo.from_name(hardware), None)
    assert checked_kernels == ["hopper", "tokamax"] * 2 + ["splash"] * 2


def test_hanging_kernel_raises_transient_error_and_is_then_skipped(monkeypatch):
    released, original_attend = threading.Event(), cudnn.attend

    def attend_after_release(*arguments, platform):
        jax.debug.callback(lambda: released.wait(60) and None)
        return original_attend(*arguments, platform)

    monkeypatch.setattr(cudnn, "attend", attend_after_release)
    monkeypatch.setattr(kernel_check, "_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(kernel_check, "list_sites", lambda *_: SITES)
    try:
        with pytest.raises(TransientError, match="no result after"):
            choose_attention(WORKLOAD, EXECUTION_PLAN, DeviceInfo.detect(), "fused")
    finally:
        released.set()
    assert choose_attention(WORKLOAD, EXECUTION_PLAN, DeviceInfo.detect(), "fused") == "plain"


def test_float32_uses_plain_attention(stub_check_results):
    stub_check_results()
    plan = EXECUTION_PLAN._replace(precision="float32")
    assert choose_attention(WORKLOAD, plan, DeviceInfo.from_name("h100"), None) == "plain"
