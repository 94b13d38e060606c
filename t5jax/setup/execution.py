"""Stage 4: the execution plan of the train step, and the trainer."""

import dataclasses
import logging
from collections.abc import Sequence

import jax

from t5jax.config.schema import ResolvedConfig
from t5jax.model import ComputeConfig, Model
from t5jax.parallel.compiler_options import get_compiler_options
from t5jax.parallel.device_info import DeviceInfo
from t5jax.parallel.mesh import make_mesh
from t5jax.planning.cost import Workload
from t5jax.planning.hardware import Hardware, ResolvedHardware, fits_in_memory
from t5jax.planning.kernel_check import choose_attention
from t5jax.training.execution_plan import get_activation_precision
from t5jax.training.step import Trainer

log = logging.getLogger(__name__)


def plan_execution(hardware: Hardware, workload: Workload) -> ResolvedHardware:
    """Collective. Resolves the unset fields of `hardware` for the current devices.

    Unlike `Hardware.resolve`, it checks and times the attention kernels on those devices.
    """
    device_info = DeviceInfo.detect()
    plan = hardware.choose_execution_plan(workload, device_info)
    attention = choose_attention(workload, plan, device_info, hardware.attention)
    # The kernel determines the memory of attention, and therefore the micro-batch size.
    hardware = dataclasses.replace(hardware, attention=attention)
    plan = hardware.choose_execution_plan(workload, device_info)
    if not fits_in_memory(workload, plan, device_info):
        log.warning(
            "This run may not fit in memory. Run `t5jax plan` with these flags for details."
        )
    return hardware.resolve(workload, device_info)


def make_trainer(
    config: ResolvedConfig,
    device_info: DeviceInfo | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Trainer:
    """Returns the trainer of a new run. It compiles and allocates nothing.

    Args:
        device_info: the hardware to compile for. Defaults to the current hardware.
        devices: the devices of the mesh. Defaults to all current devices.
    """
    device_info, hardware = device_info or DeviceInfo.detect(), config.hardware
    compute = ComputeConfig(
        precision=get_activation_precision(hardware.precision),
        dropout_rate=config.run.dropout_rate,
        remat=hardware.remat,
        attention=hardware.attention,
        fuse_projections=device_info.platform != "cpu",
        mesh=make_mesh(hardware.fsdp, hardware.tensor, devices),
        platform=device_info.platform,
    )
    uses_back_translation = config.pretraining.needs_back_translation
    return Trainer(
        Model(config.model, compute),
        config.loss,
        config.optimizer,
        config.schedule,
        hardware.microbatch_size,
        hardware.scan,
        config.tuning,
        batch_transform=config.back_translation if uses_back_translation else None,
        use_float8=hardware.precision == "float8",
        compiler_options=get_compiler_options(device_info, hardware.deterministic),
        unfreezing=config.tuning.plan_unfreezing(config.model, config.run.steps),
    )
