"""The registry of attention kernels, by the names that `Hardware.attention` takes.

| Name | Kernel | Devices |
|---|---|---|
| `plain` | XLA's own operations: the reference | all |
| `hopper` | t5jax's, in Pallas | GPUs of compute capability 9 |
| `tokamax` | tokamax's, in Pallas | GPUs of compute capability 8 and later |
| `fused`, `fused_cross` | cuDNN's, for all attention or for cross-attention | the same |
| `splash` | JAX's, for cross-attention, since it takes no bias | TPUs |

A kernel's module is imported only when it is used, since its library may be absent, so what it
requires is declared here. Its output for a padding query is finite but otherwise unspecified.
"""

import dataclasses
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax

from t5jax.parallel.device_info import DeviceInfo


class ScoreBytes(NamedTuple):
    """Device memory for each attention score.

    Attributes:
        saved: bytes kept for the backward pass; None for one value in the activations' precision.
        temporary: bytes while the score's layer is computed.
    """

    saved: int | None = None
    temporary: int = 10


@dataclasses.dataclass(frozen=True)
class KernelDefinition:
    """The registry entry for one value of `Hardware.attention`.

    Attributes:
        module: the module in this package that implements the kernel; None for the reference. It
            defines `attend(queries_BTHK, keys_BSHK, values_BSHK, mask, bias_BHTS, platform)`,
            which returns `[B, T, H, K]` and does not scale the scores.
        is_candidate: whether the kernel is tried, for the devices and `d_kv`, when
            `Hardware.attention` is not set. By default it is used only on request.
        supports_bias: if false, the kernel is used only for cross-attention, and the reference for
            self-attention.
        has_tiled_bias: whether its function is `attend(projections, mask, tiled_bias)` instead,
            and handles any length without query chunking.
        score_bytes: its memory use, for planning. The default is the reference's.
        is_pallas: whether it is written in Pallas, and so can be compiled without the device.
        fallback_for: the name of another kernel. Where that is a candidate, this one is tried
            only if no preferred kernel is both correct and fast.
    """

    module: str | None
    is_candidate: Callable[[DeviceInfo, int], bool] = lambda device_info, head_size: False
    supports_bias: bool = True
    has_tiled_bias: bool = False
    score_bytes: ScoreBytes = dataclasses.field(default_factory=ScoreBytes)
    is_pallas: bool = False
    fallback_for: str | None = None

    def replaces_reference(self, has_bias: bool) -> bool:
        """Returns whether it replaces the reference in attention with or without a bias."""
        return self.module is not None and (self.supports_bias or not has_bias)

    def load_function(self) -> Callable[..., jax.Array]:
        """Imports `module` and returns its `attend`."""
        return importlib.import_module(f"{__name__}.{self.module}").attend


def _is_tpu(device_info: DeviceInfo, head_size: int) -> bool:
    return device_info.platform == "tpu"


def _is_ampere_or_later(device_info: DeviceInfo, head_size: int) -> bool:
    return (device_info.compute_capability or (0, 0)) >= (8, 0)


def _fits_hopper_tiles(device_info: DeviceInfo, head_size: int) -> bool:
    major, _ = device_info.compute_capability or (0, 0)
    return major == 9 and head_size in (64, 128)


REFERENCE_KERNEL = "plain"

KERNELS = {
    REFERENCE_KERNEL: KernelDefinition(None),
    "hopper": KernelDefinition(
        "hopper",
        _fits_hopper_tiles,
        has_tiled_bias=True,
        score_bytes=ScoreBytes(0, 0),
        is_pallas=True,
    ),
    "tokamax": KernelDefinition(
        "tokamax", _is_ampere_or_later, score_bytes=ScoreBytes(0, 2), is_pallas=True
    ),
    "fused": KernelDefinition("cudnn", _is_ampere_or_later, fallback_for="hopper"),
    "fused_cross": KernelDefinition(
        "cudnn", _is_ampere_or_later, supports_bias=False, fallback_for="hopper"
    ),
    "splash": KernelDefinition("splash", _is_tpu, supports_bias=False, is_pallas=True),
}

if TYPE_CHECKING:
    AttentionKernel = str
else:
    AttentionKernel = Literal[*KERNELS]


def list_candidates(device_info: DeviceInfo, head_size: int) -> list[list[AttentionKernel]]:
    """Returns groups of kernels to try in bfloat16. Later groups are fallbacks."""
    names = [
        name for name, kernel in KERNELS.items() if kernel.is_candidate(device_info, head_size)
    ]
    fallbacks = [name for name in names if KERNELS[name].fallback_for in names]
    preferred = [name for name in names if name not in fallbacks]
    return [group for group in (preferred, fallbacks) if group]
