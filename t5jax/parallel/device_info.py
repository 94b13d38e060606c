"""Describes a job's devices, for choosing settings and estimating run time."""

import contextlib
import dataclasses
import functools
import os
import re
import sys
import timeit
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from t5jax.errors import UserError
from t5jax.parallel.chips import CHIPS, Chip, find_chip, parse_chip

GPU_MEMORY_FRACTION = 0.9
"""The fraction of a GPU's memory that JAX is configured to allocate."""

_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    """The devices of a job. Checkpoints store its `str`, which is compared on resume.

    Attributes:
        device_count: the number of devices on all hosts.
        memory_bytes: the memory that one device can use.
        chip: the specification of a device, or None if it is unknown.
        compute_capability: (major, minor) for an NVIDIA GPU, and None for any other device.
    """

    platform: str
    device_kind: str
    device_count: int
    devices_per_host: int
    memory_bytes: int
    slice_count: int = 1
    has_fast_bfloat16: bool = True
    chip: Chip | None = None
    compute_capability: tuple[int, int] | None = None

    @classmethod
    def detect(cls) -> "DeviceInfo":
        """Returns the description of the current devices."""
        device, devices_per_host = jax.local_devices()[0], jax.local_device_count()
        if stats := device.memory_stats():
            memory_bytes = stats["bytes_limit"]
        else:  # Virtual CPU devices share the host's memory.
            memory_bytes = get_host_memory_bytes() // devices_per_host
        compute_capability = _get_compute_capability(device)
        return cls(
            device.platform,
            device.device_kind,
            jax.device_count(),
            devices_per_host,
            memory_bytes,
            count_slices(jax.devices()),
            _has_fast_bfloat16(device.platform, compute_capability),
            find_chip(device.device_kind, getattr(device, "core_count", None)),
            compute_capability,
        )

    @classmethod
    def from_name(cls, name: str) -> "DeviceInfo":
        """Parses a name such as `v5p-64`, `h100-8`, `h100` (one GPU) or `4xv5e-256` (four slices).

        A specification can replace the chip's name, as in `gpu:24gb:125tflops-8`.

        Raises:
            UserError: if `name` is invalid.
        """
        normalized_name = name.lower().replace("v5litepod", "v5e").replace("v7x", "tpu7x")
        match = re.fullmatch(r"(?:([1-9]\d*)x)?([^-]+)(?:-([1-9]\d*))?", normalized_name)
        if not match or not (chip := parse_chip(match[2])):
            raise UserError(
                f"{name} is not a known hardware name. Use one of {', '.join(CHIPS)} and a "
                "size, as in v5p-64 or h100-8; 4xv5e-256 is four slices. For any other device, "
                "give its memory and peak FLOP/s, as in gpu:24gb:125tflops-8."
            )
        multiplier = int(match[1] or 1)
        device_count, remainder = divmod(int(match[3] or chip.name_units), chip.name_units)
        if remainder:
            raise UserError(f"A {match[2]} slice is named by its core count, which must be even.")
        is_tpu = chip.platform == "tpu"
        return cls(
            chip.platform,
            match[2],
            multiplier * device_count,
            min(chip.devices_per_host, device_count if is_tpu else multiplier * device_count),
            int(chip.memory_bytes * (1 if is_tpu else GPU_MEMORY_FRACTION)),
            slice_count=multiplier if is_tpu else 1,
            has_fast_bfloat16=_has_fast_bfloat16(chip.platform, chip.compute_capability),
            chip=chip,
            compute_capability=chip.compute_capability,
        )

    @property
    def tpu_generation(self) -> str | None:
        """`v4`, `v5e`, `v5p`, `v6e` or `7x`; None for any other device."""
        return self.chip.tpu_generation if self.chip else None

    def __str__(self) -> str:
        return f"{self.device_count} x {self.device_kind}"


def count_cpu_cores() -> int:
    """Returns the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def get_host_memory_bytes() -> int:
    """Returns the physical memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError, ValueError):  # The file contains "max" if unlimited.
        limits.append(int(_CGROUP_MEMORY_LIMIT.read_text()))
    return min(limits)


def count_slices(devices: Sequence[jax.Device]) -> int:
    """Returns the number of TPU slices. GPUs count as one, as their inter-host links are fast."""
    return len(
        {getattr(device, "slice_index", 0) if device.platform == "tpu" else 0 for device in devices}
    )


def get_peak_flops(device_info: DeviceInfo, precision: str) -> float:
    """Returns the peak FLOP/s of all devices: the vendor's figure, or else a measured one.

    Args:
        precision: float32, bfloat16 or float8. An unknown device uses its bfloat16 peak for float8.
    """
    if device_info.chip:
        return device_info.device_count * getattr(device_info.chip, f"{precision}_flops")
    # The virtual CPU devices of a host share its cores.
    sharing_count = device_info.devices_per_host if device_info.platform == "cpu" else 1
    dtype = "bfloat16" if precision == "float8" else precision
    return device_info.device_count / sharing_count * _measure_peak_flops(dtype)


@functools.cache
def _measure_peak_flops(precision: str) -> float:
    """Returns the highest measured FLOP/s of a square matmul on one device."""
    rates = []
    for size in (512, 1024, 2048) if jax.default_backend() == "cpu" else (8192,):
        matrix = jax.random.normal(jax.random.key(0), (size, size), precision)
        matmul_precision = "highest" if precision == "float32" else None
        seconds = timeit.repeat(
            lambda m=matrix, p=matmul_precision: jnp.dot(m, m, precision=p).block_until_ready(),  # type: ignore[misc]
            number=1,
            repeat=12,
        )
        rates.append(2 * size**3 / min(seconds))
    return max(rates)


def _get_compute_capability(device: jax.Device) -> tuple[int, int] | None:
    # An AMD GPU has this attribute too, with a value such as gfx942.
    match = re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return (int(match[1]), int(match[2])) if match else None


def _has_fast_bfloat16(platform: str, compute_capability: tuple[int, int] | None) -> bool:
    if platform == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()
    return compute_capability is None or compute_capability >= (8, 0)
