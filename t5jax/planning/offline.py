"""Compiles a run's train step ahead of time for NVIDIA GPUs, with no GPU present."""

import importlib.util
from collections.abc import Sequence

import jax
from jax.experimental import topologies

from t5jax.errors import UserError
from t5jax.model.ops.kernels import KERNELS, REFERENCE_KERNEL, list_candidates
from t5jax.parallel.device_info import DeviceInfo
from t5jax.planning.cost import Workload
from t5jax.training.step import Trainer

# XLA's description of a GPU, as a text protocol buffer. The constants hold for all supported GPUs,
# or only affect XLA's cost model.
_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "{chip.device_kind}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
  core_count: {chip.core_count}
  fpus_per_core: {fpus_per_core}
  clock_rate_ghz: {clock_rate_ghz}
  device_memory_size: {chip.memory_bytes}
  memory_bandwidth: {chip.memory_bandwidth}
  l2_cache_size: {chip.l2_cache_size}
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {chip.shared_memory_per_block}
  shared_memory_per_core: {shared_memory_per_core}
  reserved_shared_memory_per_block: 1024
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  max_blocks_per_multiprocessor: 32
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  driver_version: "13.0.0"
  runtime_version: "13.2.0"
  dnn_version: "9.29.0"
}}
"""


def create_devices(device_info: DeviceInfo) -> Sequence[jax.Device]:
    """Returns compile-only devices for `device_info`.

    Raises:
        UserError: if it is not a named NVIDIA GPU, or the `cuda` extra is not installed.
    """
    chip = device_info.chip
    if not (chip and chip.compute_capability and chip.core_count and chip.shared_memory_per_block):
        raise UserError("--compile needs an NVIDIA GPU by name, as in --hardware h100-8.")
    if not importlib.util.find_spec("jax_plugins"):
        raise UserError("--compile needs XLA's GPU compiler. Run `make install EXTRAS=cuda`.")
    major, minor = chip.compute_capability
    fpus_per_core = 64 if (major, minor) == (8, 0) else 128
    target_config = _TARGET_CONFIG.format(
        chip=chip,
        major=major,
        minor=minor,
        extension="feature_extension: ACCELERATED_FEATURES" if major >= 9 else "",
        fpus_per_core=fpus_per_core,
        clock_rate_ghz=chip.float32_flops / (2e9 * fpus_per_core * chip.core_count),
        shared_memory_per_core=chip.shared_memory_per_block + 1024,
    )
    host_count = device_info.device_count // device_info.devices_per_host
    topology = f"1x{host_count}x{device_info.devices_per_host}"
    return topologies.get_topology_desc(
        device_info.device_kind, "cuda", target_config=target_config, topology=topology
    ).devices


def compile_step(
    trainer: Trainer, workload: Workload, device_info: DeviceInfo
) -> jax.stages.Compiled:
    """Returns the step that `train` would compile on `device_info`. Nothing is allocated or run.

    Args:
        trainer: its mesh must consist of `create_devices(device_info)`.

    Raises:
        UserError: if the attention kernel of `trainer` cannot be compiled without a GPU.
    """
    kernel, supported_kernels = trainer.model.compute.attention, [REFERENCE_KERNEL]
    if trainer.precision != "float32":  # cuDNN needs a GPU even to be traced.
        candidates = list_candidates(device_info, workload.model.d_kv)
        supported_kernels += [
            name for group in candidates for name in group if KERNELS[name].is_pallas
        ]
    if kernel not in supported_kernels:
        raise UserError(
            f"--compile cannot build Hardware.attention = {kernel!r} for this model on "
            f"{device_info.device_kind}. Unset it, or set it to {' or '.join(supported_kernels)}."
        )
    # Pallas and tokamax read the compute capability of the default device.
    with jax.default_device(trainer.mesh.devices.flat[0]):
        return trainer.compile_train_step(workload.batch_size, workload.lengths)


def count_compiled_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns one device's peak memory in a step: its arguments and its temporary buffers."""
    analysis = compiled.memory_analysis()
    assert analysis is not None
    return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
