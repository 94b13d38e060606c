"""The XLA options for the train step, by device type."""

import functools
import logging

import jax

from t5jax.errors import get_first_line
from t5jax.parallel.device_info import DeviceInfo

log = logging.getLogger(__name__)

CompilerOptions = dict[str, str | int]

# cuBLAS is faster than XLA's Triton matmuls at T5's sizes, and is required for float8.
_GPU: CompilerOptions = {"xla_gpu_enable_triton_gemm": False}
_DETERMINISTIC_GPU: CompilerOptions = {
    # This also makes XLA take each operation's first kernel instead of timing them all, so every
    # process compiles the same program, and there are no autotuning results to lose.
    "xla_gpu_exclude_nondeterministic_ops": True,
    # Results that other programs have left in this cache would take precedence.
    "xla_gpu_per_fusion_autotune_cache_dir": "",
}
_AUTOTUNED_GPU: CompilerOptions = {"xla_gpu_autotune_level": 4}
_MULTI_GPU: CompilerOptions = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    **{
        f"xla_gpu_pipeline_{collective}": "COLLECTIVE_PIPELINING_MODE_ON"
        for collective in ("all_gather", "reduce_scatter", "all_reduce")
    },
}

_TPU_ASYNCHRONOUS: CompilerOptions = {
    "xla_enable_async_all_gather": True,
    "xla_enable_async_all_reduce": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
_TPU_FUSED: CompilerOptions = _TPU_ASYNCHRONOUS | {
    f"xla_tpu_enable_async_collective_fusion{suffix}": True
    for suffix in ("", "_fuse_all_gather", "_fuse_all_reduce", "_multiple_steps")
}
_MULTI_TPU: dict[str | None, CompilerOptions] = {
    "v4": _TPU_ASYNCHRONOUS,
    "v5e": _TPU_FUSED,
    # v5p does not support collective fusion.
    "v5p": _TPU_ASYNCHRONOUS | {"xla_tpu_enable_async_collective_fusion": False},
    "v6e": _TPU_FUSED,
    # TPU7x runs collectives on its SparseCores by default, which excludes fusing them.
    "7x": {},
}
_MULTI_SLICE: CompilerOptions = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}


def select_compiler_options(device_info: DeviceInfo, deterministic: bool) -> CompilerOptions:
    """Returns the options for `device_info`, whether or not this version of XLA accepts them."""
    options: CompilerOptions = {}
    if device_info.platform == "gpu":
        options |= _GPU
        options |= _DETERMINISTIC_GPU if deterministic else _AUTOTUNED_GPU
        if device_info.device_count > 1:
            options |= _MULTI_GPU
    elif device_info.platform == "tpu" and device_info.device_count > 1:
        options |= _MULTI_TPU.get(device_info.tpu_generation, {})
        if device_info.slice_count > 1:
            options |= _MULTI_SLICE
    return options


@functools.cache
def get_compiler_options(
    device_info: DeviceInfo, deterministic: bool
) -> tuple[tuple[str, str | int], ...]:
    """Logs and returns the options for `device_info`, without speed options that XLA rejects."""
    options = tuple(
        (name, value)
        for name, value in select_compiler_options(device_info, deterministic).items()
        if name in _DETERMINISTIC_GPU or _is_accepted(name, value)
    )
    if options:
        log.info("XLA options: %s.", ", ".join(f"{name}={value}" for name, value in options))
    return options


def _is_accepted(name: str, value: str | int) -> bool:
    try:
        jax.jit(lambda x: x + 1).lower(0).compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        log.warning("XLA rejects %s=%s, so it is omitted: %s", name, value, get_first_line(error))
        return False
    return True
