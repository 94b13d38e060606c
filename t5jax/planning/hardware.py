"""Chooses the mesh, precision, micro-batch size and rematerialisation for given devices."""

import dataclasses
import typing
from typing import Literal

from t5jax.errors import UserError
from t5jax.model import AttentionKernel, Remat
from t5jax.model.ops.kernels import REFERENCE_KERNEL, list_candidates
from t5jax.model.sharding import list_divisors, list_valid_meshes
from t5jax.parallel.device_info import DeviceInfo
from t5jax.parallel.mesh import MeshShape
from t5jax.planning.cost import Workload
from t5jax.settings import PositiveInt, settings
from t5jax.training.execution_plan import ExecutionPlan, TrainingPrecision

USABLE_MEMORY_FRACTION = 0.8
"""Leaves headroom, because the memory estimate may be a quarter too low."""

# With fewer tokens per device in a micro-batch, matmuls do not reach full speed.
_MIN_CPU_TOKENS = 1024
_MIN_ACCELERATOR_TOKENS = 2048
# On a CPU, a micro-batch with more activations than this, and than gradients to accumulate, is no
# faster, and only uses more memory.
_MAX_CPU_ACTIVATION_BYTES = 512 << 20
_MAX_STATE_FRACTION = 0.3
_MAX_UNROLLED_LAYERS = 24
# Copying to and from a scan's stacked buffers takes an eighth of a GPU's step, so unrolling is
# worth a minute of compilation. Not with `fsdp`: XLA then gathers many layers' weights at once.
_MAX_UNROLLED_GPU_LAYERS = 48


@settings
class Hardware:
    """How the train step executes. A setting that is None is chosen automatically.

    None of these settings changes the result of training, apart from rounding.

    Attributes:
        precision: with `float8`, the blocks' weight matmuls are in float8 and the rest bfloat16.
        microbatch_size: the rows per gradient accumulation step, over all devices. One update is
            made for the whole batch.
        fsdp: the number of devices, each with its own rows, over which the parameters and the
            optimizer state are sharded. `all` is every device of a slice.
        tensor: the number of devices over which each row's computation is sharded.
        scan: whether to compile one layer of each stack, and loop over it.
        attention: the attention kernel; by default the fastest that passes a check on the device.
        deterministic: whether a GPU gives bitwise identical results in every process.
    """

    precision: TrainingPrecision | None = None
    microbatch_size: PositiveInt | None = None
    remat: Remat | None = None
    fsdp: PositiveInt | Literal["all"] | None = None
    tensor: PositiveInt | None = None
    scan: bool | None = None
    attention: AttentionKernel | None = None
    deterministic: bool = True

    def choose_execution_plan(self, workload: Workload, device_info: DeviceInfo) -> ExecutionPlan:
        """Returns the heuristically fastest plan that fits in memory, or else the smallest plan.

        Raises:
            UserError: if the settings do not divide the model or the batch over the devices.
        """
        precision = self.precision or ("bfloat16" if device_info.has_fast_bfloat16 else "float32")
        plans = [
            self._plan_for_mesh(mesh, precision, workload, device_info)
            for mesh in self._list_meshes(workload, device_info)
        ]
        memory = {plan: workload.estimate_memory(plan, device_info.platform) for plan in plans}
        fitting_plans = [plan for plan in plans if fits_in_memory(workload, plan, device_info)]
        if not fitting_plans:
            return min(plans, key=lambda plan: memory[plan].total)
        # FSDP costs communication, and tensor parallelism costs more: use only as much of each as
        # leaves most of the memory for activations.
        fitting_plans = [
            plan for plan in fitting_plans if plan.mesh.tensor == fitting_plans[0].mesh.tensor
        ]
        max_state_bytes = _MAX_STATE_FRACTION * device_info.memory_bytes
        plans_within_budget = (
            plan
            for plan in fitting_plans
            if memory[plan].state + memory[plan].gradients <= max_state_bytes
        )
        return next(plans_within_budget, fitting_plans[-1])

    def resolve(self, workload: Workload, device_info: DeviceInfo) -> "ResolvedHardware":
        """Resolves every unset field. An unset `attention` becomes the predicted fastest kernel."""
        mesh, precision, remat, microbatch_size, attention = self.choose_execution_plan(
            workload, device_info
        )
        model = workload.model
        layer_count = model.get_layer_count("encoder") + model.get_layer_count("decoder")
        prefers_unrolling = device_info.platform == "gpu" and mesh.fsdp == 1
        max_layer_count = _MAX_UNROLLED_GPU_LAYERS if prefers_unrolling else _MAX_UNROLLED_LAYERS
        return ResolvedHardware(
            precision=precision,
            microbatch_size=microbatch_size,
            remat=remat,
            fsdp=mesh.fsdp,
            tensor=mesh.tensor,
            scan=layer_count > max_layer_count if self.scan is None else self.scan,
            attention=attention,
            deterministic=self.deterministic,
        )

    def _list_meshes(self, workload: Workload, device_info: DeviceInfo) -> list[MeshShape]:
        """Returns the meshes that the batch is divisible over, the least sharded first."""
        meshes = list_valid_meshes(workload.model, device_info, self.fsdp, self.tensor)
        batch_size = workload.batch_size
        device_count = next(
            (mesh.data_parallel_size for mesh in meshes if mesh.data_parallel_size <= batch_size),
            meshes[0].data_parallel_size,
        )
        if batch_size % device_count:
            rounded_down = batch_size // device_count * device_count
            nearest = " or ".join(
                str(size) for size in (rounded_down, rounded_down + device_count) if size
            )
            raise UserError(
                f"BATCH_SIZE {batch_size} is not divisible over {device_count} devices. "
                f"Try {nearest}."
            )
        valid_sizes = _list_microbatch_sizes(batch_size, device_count)
        if self.microbatch_size and self.microbatch_size not in valid_sizes:
            raise UserError(
                f"MICROBATCH_SIZE {self.microbatch_size} must divide BATCH_SIZE {batch_size} and "
                f"be divisible over {device_count} device(s). Try one of "
                f"{', '.join(map(str, valid_sizes))}."
            )
        return [
            mesh
            for mesh in meshes
            if (self.microbatch_size or batch_size) % mesh.data_parallel_size == 0
        ]

    def _plan_for_mesh(
        self,
        mesh: MeshShape,
        precision: TrainingPrecision,
        workload: Workload,
        device_info: DeviceInfo,
    ) -> ExecutionPlan:
        """Returns the plan for `mesh`.

        It has the least rematerialisation with which an efficient micro-batch size fits, and then
        the largest micro-batch size that fits.
        """
        is_cpu = device_info.platform == "cpu"
        sizes = _list_microbatch_sizes(workload.batch_size, mesh.data_parallel_size)
        sizes = [self.microbatch_size] if self.microbatch_size else sizes
        min_tokens = mesh.data_parallel_size * (
            _MIN_CPU_TOKENS if is_cpu else _MIN_ACCELERATOR_TOKENS
        )
        min_size = next(
            (size for size in sizes if size * sum(workload.lengths) >= min_tokens), sizes[-1]
        )
        gradient_bytes = 4 * workload.tuning.count_trainable_parameters(workload.model)
        max_cpu_bytes = max(_MAX_CPU_ACTIVATION_BYTES, gradient_bytes)

        def is_acceptable(plan: ExecutionPlan) -> bool:
            activations = workload.estimate_memory(plan, device_info.platform).activations
            is_wasteful = plan.microbatch_size > min_size and activations > max_cpu_bytes
            return fits_in_memory(workload, plan, device_info) and not (is_cpu and is_wasteful)

        attention = self.attention or _predict_attention(workload, precision, device_info)
        remats = [self.remat] if self.remat else typing.get_args(Remat)
        trials = (ExecutionPlan(mesh, precision, remat, min_size, attention) for remat in remats)
        remat = next((trial.remat for trial in trials if is_acceptable(trial)), remats[-1])
        plans = [ExecutionPlan(mesh, precision, remat, size, attention) for size in sizes]
        return next(filter(is_acceptable, reversed(plans)), plans[0])


@settings
class ResolvedHardware(Hardware):
    """A `Hardware` in which every field is set."""

    # `field()` removes the inherited default.
    precision: TrainingPrecision = dataclasses.field()
    microbatch_size: PositiveInt = dataclasses.field()
    remat: Remat = dataclasses.field()
    fsdp: PositiveInt = dataclasses.field()
    tensor: PositiveInt = dataclasses.field()
    scan: bool = dataclasses.field()
    attention: AttentionKernel = dataclasses.field()


def _predict_attention(
    workload: Workload, precision: TrainingPrecision, device_info: DeviceInfo
) -> AttentionKernel:
    """Returns the kernel that is expected to be fastest, without running any."""
    groups = list_candidates(device_info, workload.model.d_kv) if precision != "float32" else []
    return groups[0][0] if groups else REFERENCE_KERNEL


def fits_in_memory(workload: Workload, plan: ExecutionPlan, device_info: DeviceInfo) -> bool:
    """Returns whether `plan` is estimated to fit on each device, during a step and a save."""
    memory = workload.estimate_memory(plan, device_info.platform)
    checkpointing_bytes = 2 * memory.state  # A save unstacks scanned layers into copies.
    usable_bytes = USABLE_MEMORY_FRACTION * device_info.memory_bytes
    return max(memory.total, checkpointing_bytes) <= usable_bytes


def _list_microbatch_sizes(batch_size: int, device_count: int) -> list[int]:
    """Returns the divisors of `batch_size` that are multiples of `device_count`, ascending."""
    return [device_count * n for n in list_divisors(batch_size // device_count)]
