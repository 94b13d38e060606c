"""The table of accelerators against JAX's own, detection of devices, and `--hardware` values."""

import json
import re
from types import SimpleNamespace

import jax
import pytest
from jax._src import gpu_info, tpu_info

from t5jax.errors import UserError
from t5jax.parallel import device_info
from t5jax.parallel.chips import CHIPS, find_chip
from t5jax.parallel.device_info import GPU_MEMORY_FRACTION, DeviceInfo, get_peak_flops
from tests.support import ROOT

TPU_NAMES = [name for name, chip in CHIPS.items() if chip.platform == "tpu"]
GPU_NAMES = [name for name, chip in CHIPS.items() if chip.platform == "gpu"]


@pytest.fixture
def detect_devices(monkeypatch):
    """Returns `DeviceInfo.detect()` for a host with two mock devices."""

    def detect(device_kind, platform="gpu", **attributes):
        device = SimpleNamespace(
            platform=platform,
            device_kind=device_kind,
            memory_stats=lambda: {"bytes_limit": 10**10},
            **attributes,
        )
        for name in ("devices", "local_devices"):
            monkeypatch.setattr(jax, name, lambda: [device, device])
        for name in ("device_count", "local_device_count"):
            monkeypatch.setattr(jax, name, lambda: 2)
        return DeviceInfo.detect()

    return detect


@pytest.mark.parametrize("name", TPU_NAMES)
def test_tpu_specifications_match_jax(name):
    chip = CHIPS[name]
    version = tpu_info.chip_version_from_device_kind(chip.device_kind)
    core_count = 2 if version.supports_megacore else 1
    per_core = tpu_info.get_tpu_info_for_chip(version, core_count)
    assert chip.tpu_generation == version.value
    assert chip.name_units == core_count
    assert chip.memory_bytes == pytest.approx(core_count * per_core.hbm_capacity_bytes, rel=0.01)
    assert chip.bfloat16_flops == pytest.approx(core_count * per_core.bf16_ops_per_second, rel=0.01)
    float8 = per_core.fp8_ops_per_second or per_core.bf16_ops_per_second
    assert chip.float8_flops == pytest.approx(core_count * float8, rel=0.01)


@pytest.mark.parametrize(
    "device_kind",
    [
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA H200 141GB HBM3e",
        "NVIDIA B200",
        "NVIDIA GB200",
        "NVIDIA RTX A6000",
        "NVIDIA RTX PRO 6000 Blackwell",
    ],
)
def test_gpu_specifications_match_xla(device_kind):
    chip, expected = find_chip(device_kind), gpu_info._specs_by_device_kind()[device_kind]
    assert chip.core_count == expected.core_count
    assert chip.shared_memory_per_block == expected.smem_capacity_bytes
    assert chip.compute_capability == divmod(expected.compute_capability, 10)


@pytest.mark.parametrize("name", GPU_NAMES)
def test_gpu_peaks_are_consistent_with_the_architecture(name):
    """Catches a sparse peak, or a value in the wrong column."""
    chip = CHIPS[name]
    float32_units = 64 if chip.compute_capability == (8, 0) else 128
    assert 1.3e9 < chip.float32_flops / (2 * float32_units * chip.core_count) < 2.7e9, "clock rate"
    if "GeForce" in chip.device_kind:
        expected_ratio = 2
    else:
        expected_ratio = {(8, 0): 16, (9, 0): 15, (10, 0): 31}.get(chip.compute_capability, 4)
    assert chip.bfloat16_flops / chip.float32_flops == pytest.approx(expected_ratio, rel=0.1)
    has_float8 = chip.compute_capability >= (8, 9)
    assert chip.float8_flops / chip.bfloat16_flops == pytest.approx(
        2 if has_float8 else 1, rel=0.02
    )


@pytest.mark.parametrize(
    ("device_kind", "expected_name"),
    [
        *((chip.device_kind, name) for name, chip in CHIPS.items()),
        ("TPU v5p", "v5p"),
        ("TPU v6e", "v6e"),
        ("NVIDIA A100-PCIE-40GB", "a100_40gb"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA GH200 120GB", "gh200"),
        ("TPU v4 lite", None),
        ("NVIDIA L40", None),
        ("NVIDIA L40S-8Q", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("cpu", None),
    ],
)
def test_device_kind_matches_only_its_own_model(device_kind, expected_name):
    assert find_chip(device_kind) is CHIPS.get(expected_name)


@pytest.mark.parametrize(
    ("profile", "core_count", "memory_fraction"),
    [("1g.10gb", 16, 1 / 8), ("3g.40gb", 60, 1 / 2), ("1c.3g.40gb", 16, 1 / 2)],
)
def test_mig_instance_has_fraction_of_peak_flops(
    detect_devices, profile, core_count, memory_fraction
):
    device_kind = f"NVIDIA H100 80GB HBM3 MIG {profile}"
    info = detect_devices(device_kind, compute_capability="9.0", core_count=core_count)
    for precision in ("float32", "bfloat16", "float8"):
        full_peak = get_peak_flops(DeviceInfo.from_name("h100-2"), precision)
        assert get_peak_flops(info, precision) == pytest.approx(full_peak * core_count / 132)
    assert info.chip.memory_bandwidth == CHIPS["h100"].memory_bandwidth * memory_fraction
    assert detect_devices(device_kind).chip is None, "without core_count, the peak is measured"


@pytest.mark.parametrize(
    ("device_kind", "reported", "expected", "fast_bfloat16"),
    [
        ("NVIDIA B200", "10.0", (10, 0), True),
        ("NVIDIA A10G", "8.6", (8, 6), True),
        ("Tesla T4", "7.5", (7, 5), False),
        ("AMD Instinct MI300X", "gfx942", None, True),
    ],
)
def test_compute_capability_comes_from_the_device(
    detect_devices, device_kind, reported, expected, fast_bfloat16
):
    info = detect_devices(device_kind, compute_capability=reported)
    assert (info.compute_capability, info.has_fast_bfloat16) == (expected, fast_bfloat16)
    assert info.tpu_generation is None


def test_detected_tpu_has_generation(detect_devices):
    info = detect_devices("TPU v5 lite", platform="tpu")
    assert (info.tpu_generation, info.compute_capability) == ("v5e", None)


def test_unknown_device_uses_bfloat16_peak_for_float8(detect_devices, monkeypatch):
    monkeypatch.setattr(device_info, "_measure_peak_flops", {"bfloat16": 5e12}.__getitem__)
    assert get_peak_flops(detect_devices("NVIDIA A10G"), "float8") == 2 * 5e12


@pytest.mark.parametrize("name", ["tpu7x-16", "v7x-16"])
def test_tpu7x_chip_is_two_devices(name):
    info = DeviceInfo.from_name(name)
    assert (info.device_count, info.devices_per_host, info.tpu_generation) == (16, 8, "7x")
    assert get_peak_flops(info, "bfloat16") == 8 * 2307e12


def test_custom_specification_sets_memory_peak_and_compute_capability():
    gpus = DeviceInfo.from_name("gpu:16GB:65.5tflops:sm75-16")
    assert (gpus.device_count, gpus.memory_bytes) == (16, int(16e9 * GPU_MEMORY_FRACTION))
    assert (gpus.compute_capability, gpus.has_fast_bfloat16) == ((7, 5), False)
    assert get_peak_flops(gpus, "float32") == 16 * 65.5e12
    assert DeviceInfo.from_name("gpu:288gb:2500tflops:sm103").compute_capability == (10, 3)
    tpus = DeviceInfo.from_name("2xtpu:16gib:70tflops-8")
    assert (tpus.platform, tpus.device_count, tpus.slice_count, tpus.memory_bytes) == (
        "tpu",
        16,
        2,
        16 << 30,
    )


def test_custom_specification_gives_same_plan_as_chip_name(run_cli):
    flags = "plan", "--json", "--gin_file=gin/recipes/c4/t5_11b.gin"
    named = run_cli(*flags, "--hardware=h100-16").out
    described = run_cli(*flags, "--hardware=gpu:84.9gb:989tflops:sm90-16").out
    assert json.loads(described) == json.loads(named)


@pytest.mark.parametrize(
    "name",
    ["gpu:24gb", "gpu:0gb:1tflops", "gpu:1gb:0tflops", "tpu:1gb:1tflops:sm80", "h100-0", "-8"],
)
def test_invalid_name_is_rejected_with_example(name):
    with pytest.raises(UserError, match="as in gpu:24gb:125tflops-8"):
        DeviceInfo.from_name(name)


def test_docs_list_every_chip():
    planning = (ROOT / "docs" / "scaling.md").read_text().partition("\n## Planning")[2]
    assert set(CHIPS) <= set(re.findall(r"`(\w+)`", planning))
