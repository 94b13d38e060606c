"""Specifications of accelerators: a table of known models, and a syntax for any other."""

import dataclasses
import re

_KIB, _MIB, _GIB = 1 << 10, 1 << 20, 1 << 30
_TERA = 1e12
_MIG_MEMORY_PARTITIONS = 8
_NUMBER_PATTERN = r"\d+(?:\.\d+)?"

# The opt-in limit of shared memory per thread block, by compute capability.
_SHARED_MEMORY_PER_BLOCK = {
    (8, 0): 163 * _KIB,
    (8, 6): 99 * _KIB,
    (8, 9): 99 * _KIB,
    (9, 0): 227 * _KIB,
    (10, 0): 227 * _KIB,
    (12, 0): 99 * _KIB,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
    """The specification of one JAX device. Sizes are in bytes, and rates are per second.

    The `*_flops` fields are the peak rates of dense matmuls with float32 accumulation. Without
    float8 units, `float8_flops` equals `bfloat16_flops`.
    """

    platform: str
    device_kind: str  # As the driver reports it.
    alias_pattern: str | None = None  # Matches the other device kinds that have these peaks.
    memory_bytes: int
    bfloat16_flops: float
    float32_flops: float
    float8_flops: float
    devices_per_host: int
    name_units: int = 1  # Per device, in a slice name: v4 and v5p names count cores.
    memory_bandwidth: int | None = None
    tpu_generation: str | None = None
    # NVIDIA only.
    compute_capability: tuple[int, int] | None = None
    core_count: int | None = None  # Streaming multiprocessors.
    shared_memory_per_block: int | None = None
    l2_cache_size: int | None = None


def _define_tpu(
    generation: str,
    device_kind: str,
    memory_gib: int,
    bandwidth_gb: int,
    bfloat16: float,
    *,
    float8: float | None = None,
    alias_pattern: str | None = None,
    per_host: int = 4,
    units: int = 1,
) -> Chip:
    """`bfloat16` and `float8` are in TFLOP/s. A float32 matmul takes six bfloat16 passes."""
    return Chip(
        platform="tpu",
        device_kind=device_kind,
        alias_pattern=alias_pattern,
        memory_bytes=memory_gib * _GIB,
        bfloat16_flops=bfloat16 * _TERA,
        float32_flops=bfloat16 * _TERA / 6,
        float8_flops=(float8 or bfloat16) * _TERA,
        devices_per_host=per_host,
        name_units=units,
        memory_bandwidth=bandwidth_gb * 10**9,
        tpu_generation=generation,
    )


def _define_gpu(
    model: str,
    compute_capability: tuple[int, int],
    core_count: int,
    memory_gb: float,
    bandwidth_gb: int,
    l2_cache_mib: float,
    float32: float,
    bfloat16: float,
    float8: float | None,
    *,
    alias_pattern: str | None = None,
    per_host: int = 8,
) -> Chip:
    """The peaks are in TFLOP/s. `memory_gb` is the total that CUDA reports, in decimal GB."""
    return Chip(
        platform="gpu",
        device_kind=f"NVIDIA {model}",
        alias_pattern=alias_pattern and f"NVIDIA {alias_pattern}",
        memory_bytes=round(memory_gb * 10**9),
        bfloat16_flops=bfloat16 * _TERA,
        float32_flops=float32 * _TERA,
        float8_flops=(float8 or bfloat16) * _TERA,
        devices_per_host=per_host,
        memory_bandwidth=bandwidth_gb * 10**9,
        compute_capability=compute_capability,
        core_count=core_count,
        shared_memory_per_block=_SHARED_MEMORY_PER_BLOCK[compute_capability],
        l2_cache_size=round(l2_cache_mib * _MIB),
    )


# fmt: off
CHIPS = {
    # Generation, device kind, GiB, GB/s, bfloat16 TFLOP/s.
    "v4":    _define_tpu("v4",  "TPU v4",      32, 1230, 275, units=2),
    "v5e":   _define_tpu("v5e", "TPU v5 lite", 16,  820, 197, alias_pattern="TPU v5e"),
    "v5p":   _define_tpu("v5p", "TPU v5",      95, 2765, 459, alias_pattern="TPU v5p", units=2),
    "v6e":   _define_tpu("v6e", "TPU v6 lite", 32, 1640, 918, alias_pattern="TPU v6e"),
    # A TPU7x chip is two devices, so these are half of the chip's figures.
    "tpu7x": _define_tpu("7x",  "TPU7x",       96, 3690, 1153.5, float8=2307, per_host=8),

    # Model, compute capability, SMs, GB, GB/s, L2 MiB, and TFLOP/s in float32, bfloat16, float8.
    "a100_40gb":  _define_gpu("A100-SXM4-40GB",  (8, 0), 108,  42.3, 1555,  40,  19.5,  312, None,
                              alias_pattern="A100-PCIE-40GB"),
    "a100":       _define_gpu("A100-SXM4-80GB",  (8, 0), 108,  85.1, 2039,  40,  19.5,  312, None,
                              alias_pattern="A100( 80GB PCIe|-PCIE-80GB)"),
    "l4":         _define_gpu("L4",              (8, 9),  58,  23.6,  300,  48,  30.3,  121,  242),
    "l40s":       _define_gpu("L40S",            (8, 9), 142,  47.8,  864,  96,  91.6,  362,  733),
    "h100":       _define_gpu("H100 80GB HBM3",  (9, 0), 132,  84.9, 3352,  50,  67,    989, 1979,
                              alias_pattern="H100( SXM5?( 80GB)?)?"),
    "h100_pcie":  _define_gpu("H100 PCIe",       (9, 0), 114,  84.9, 2039,  50,  51,    756, 1513),
    "h100_nvl":   _define_gpu("H100 NVL",        (9, 0), 132,  99.5, 3900,  50,  60,    835, 1670),
    "h200":       _define_gpu("H200",            (9, 0), 132, 150.0, 4800,  50,  67,    989, 1979,
                              alias_pattern="H200 141GB HBM3e"),
    "h200_nvl":   _define_gpu("H200 NVL",        (9, 0), 132, 150.0, 4800,  50,  60,    835, 1670),
    "gh200":      _define_gpu("GH200 480GB",     (9, 0), 132, 102.0, 4000,  50,  67,    989, 1979,
                              alias_pattern="GH200 .*", per_host=4),
    "b200":       _define_gpu("B200",           (10, 0), 148, 191.5, 7672, 126.5, 75,  2250, 4500),
    "gb200":      _define_gpu("GB200",          (10, 0), 152, 197.9, 7928, 129.25, 80, 2500, 5000,
                              per_host=4),
    "rtx_a6000":  _define_gpu("RTX A6000",        (8, 6),  84, 51.0,  768,  6,  38.7, 154.8, None),
    "rtx_3090":   _define_gpu("GeForce RTX 3090", (8, 6),  82, 25.3,  936,  6,  35.6,  71,   None),
    "rtx_4090":   _define_gpu("GeForce RTX 4090", (8, 9), 128, 25.3, 1008, 72,  82.6, 165.2, 330.3),
    "rtx_5090":   _define_gpu("GeForce RTX 5090", (12, 0), 170, 33.7, 1792, 96, 104.8, 209.5, 419),
    "rtx_6000_ada": _define_gpu("RTX 6000 Ada Generation",
                                (8, 9),  142,  51.0,  960,  96, 91.1, 364,    728),
    "rtx_pro_6000": _define_gpu("RTX PRO 6000 Blackwell Workstation Edition",
                                (12, 0), 188, 102.0, 1792, 128, 126,  503.8, 1007.6,
                                alias_pattern="RTX PRO 6000 Blackwell"),
}
# fmt: on


def find_chip(device_kind: str, core_count: int | None = None) -> Chip | None:
    """Returns the specification for `device_kind`, or None if it is not in `CHIPS`.

    A MIG instance gets the fraction of its GPU's peaks that its `core_count` SMs provide.
    """
    model, is_mig, profile = device_kind.partition(" MIG ")
    for chip in CHIPS.values():
        is_alias = chip.alias_pattern and re.fullmatch(chip.alias_pattern, model)
        if model == chip.device_kind or is_alias:
            return _scale_to_mig(chip, profile, core_count) if is_mig else chip
    return None


def _scale_to_mig(chip: Chip, profile: str, core_count: int | None) -> Chip | None:
    """`profile` is a MIG profile, such as `3g.40gb`."""
    memory_gib = re.search(r"(\d+)gb", profile)
    if not (memory_gib and core_count):
        return None
    assert chip.core_count
    assert chip.memory_bandwidth
    assert chip.l2_cache_size
    compute_fraction = core_count / chip.core_count
    partition_count = round(_MIG_MEMORY_PARTITIONS * int(memory_gib[1]) * _GIB / chip.memory_bytes)
    memory_fraction = partition_count / _MIG_MEMORY_PARTITIONS
    return dataclasses.replace(
        chip,
        device_kind=f"{chip.device_kind} MIG {profile}",
        alias_pattern=None,
        core_count=core_count,
        bfloat16_flops=chip.bfloat16_flops * compute_fraction,
        float32_flops=chip.float32_flops * compute_fraction,
        float8_flops=chip.float8_flops * compute_fraction,
        memory_bytes=round(chip.memory_bytes * memory_fraction),
        memory_bandwidth=round(chip.memory_bandwidth * memory_fraction),
        l2_cache_size=round(chip.l2_cache_size * memory_fraction),
    )


def parse_chip(text: str) -> Chip | None:
    """Parses a key of `CHIPS`, or a description such as `gpu:24gb:125tflops` or `...:sm86`.

    A description's single peak applies to every precision. Returns None if `text` is neither.
    """
    if text in CHIPS:
        return CHIPS[text]
    pattern = (
        rf"(gpu|tpu):({_NUMBER_PATTERN})(gb|gib):({_NUMBER_PATTERN})tflops(?::sm([1-9]\d?)(\d))?"
    )
    if not (match := re.fullmatch(pattern, text)):
        return None
    platform, size, unit, teraflops, major, minor = match.groups()
    memory, peak = round(float(size) * (_GIB if unit == "gib" else 10**9)), float(teraflops) * _TERA
    if not memory or not peak or (major and platform == "tpu"):
        return None
    return Chip(
        platform=platform,
        device_kind=text,
        memory_bytes=memory,
        bfloat16_flops=peak,
        float32_flops=peak,
        float8_flops=peak,
        devices_per_host=8 if platform == "gpu" else 4,
        compute_capability=(int(major), int(minor)) if major else None,
    )
