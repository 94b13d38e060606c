"""Estimates the mesh, memory and time of a run, for `t5jax plan`."""

import dataclasses
from collections.abc import Iterator

from t5jax.data.examples import Lengths
from t5jax.errors import UserError
from t5jax.model import Model
from t5jax.parallel.device_info import DeviceInfo, get_peak_flops
from t5jax.planning.cost import MemoryEstimate, Workload
from t5jax.planning.hardware import USABLE_MEMORY_FRACTION, Hardware, fits_in_memory
from t5jax.training.execution_plan import ExecutionPlan, get_activation_precision
from t5jax.training.optimizers import Optimizer

_MAX_DEVICE_COUNT = 8192


@dataclasses.dataclass(frozen=True)
class RunEstimate:
    """The estimated cost of a run on given devices.

    Attributes:
        steps: the number of training steps, if it is known.
        utilisation: the fraction of peak FLOP/s that the run is assumed to reach.
        compiled_bytes: the compiler's figure for one device's memory, if the step was compiled.
    """

    workload: Workload
    hardware: Hardware
    device_info: DeviceInfo
    steps: int | None
    utilisation: float
    compiled_bytes: int | None = None

    @property
    def execution_plan(self) -> ExecutionPlan:
        return self.hardware.choose_execution_plan(self.workload, self.device_info)

    @property
    def memory(self) -> MemoryEstimate:
        return self.workload.estimate_memory(self.execution_plan, self.device_info.platform)

    @property
    def fits(self) -> bool:
        if self.compiled_bytes is not None:
            return self.compiled_bytes <= self.device_info.memory_bytes
        return fits_in_memory(self.workload, self.execution_plan, self.device_info)

    @property
    def peak_flops(self) -> float:
        return get_peak_flops(
            self.device_info, get_activation_precision(self.execution_plan.precision)
        )

    @property
    def seconds_per_step(self) -> float:
        return self.workload.flops / (self.peak_flops * self.utilisation)

    def to_json(self) -> dict[str, object]:
        """Returns the estimate as the object that `--json` prints."""
        plan, seconds = self.execution_plan, self.seconds_per_step
        return {
            "parameters": Model(self.workload.model).parameter_count,
            "flops_per_step": self.workload.flops,
            "devices": self.device_info.device_count,
            **plan._asdict(),
            "mesh": plan.mesh._asdict(),
            "bytes_per_device": round(self.memory.total),
            "compiled_bytes_per_device": self.compiled_bytes,
            "fits": self.fits,
            "changes": [] if self.fits else list(self._suggest_changes()),
            "utilisation": self.utilisation,
            "peak_flops": self.peak_flops,
            "seconds_per_step": seconds,
            "seconds": self.steps and self.steps * seconds,
        }

    def format_lines(self) -> Iterator[str]:
        """Yields the lines of the text report."""
        workload, device_info = self.workload, self.device_info
        parameter_count = Model(workload.model).parameter_count
        yield f"Model     {parameter_count:,} parameters, {workload.optimizer.kind}"
        yield (
            f"Step      {workload.batch_size:,} rows of {workload.lengths.inputs} + "
            f"{workload.lengths.targets} tokens, {workload.flops / 1e12:,.3f} TFLOP"
        )
        yield f"Hardware  {device_info}, {format_gigabytes(device_info.memory_bytes)} each"
        yield f"Layout    {self.execution_plan}"

        memory = self.memory
        breakdown = ", ".join(
            f"{name} {format_gigabytes(size)}" for name, size in memory._asdict().items()
        )
        yield f"Memory    {format_gigabytes(memory.total)} per device, estimated: {breakdown}"
        if self.compiled_bytes is not None:
            yield f"Compiled  {format_gigabytes(self.compiled_bytes)} per device, from the compiler"
        if self.fits:
            yield "Fits      yes"
        else:
            usable_fraction = 1 if self.compiled_bytes else USABLE_MEMORY_FRACTION
            limit = format_gigabytes(device_info.memory_bytes * usable_fraction)
            yield f"Fits      no: the limit is {limit}"
            yield from (f"          {change}" for change in self._suggest_changes())

        seconds = self.seconds_per_step
        durations = f"{_format_duration(seconds)} per step"
        if self.steps:
            durations += f", {_format_duration(self.steps * seconds)} for {self.steps:,} steps"
        yield (
            f"Time      {durations}, at {self.utilisation:.0%} of the peak of "
            f"{self.peak_flops / 1e12:,.2f} TFLOP/s"
        )

    def _suggest_changes(self) -> Iterator[str]:
        """Yields alternative changes, each of which is enough to make the run fit."""
        plan = self.execution_plan
        if self.compiled_bytes and plan.microbatch_size > plan.mesh.data_parallel_size:
            yield f"Set a MICROBATCH_SIZE below {plan.microbatch_size}, and compile again."
            return
        automatic = dataclasses.replace(self, hardware=Hardware(), compiled_bytes=None)
        if automatic._can_run():
            yield f"It fits with the Hardware settings unset: {automatic.execution_plan}."
            return

        with_adafactor = dataclasses.replace(self.workload, optimizer=Optimizer())
        if dataclasses.replace(automatic, workload=with_adafactor)._can_run():
            yield "It fits with gin/optimizers/adafactor.gin, which keeps almost no state."
        halved_lengths = Lengths(*(max(1, length // 2) for length in self.workload.lengths))
        with_halved_lengths = dataclasses.replace(self.workload, lengths=halved_lengths)
        if dataclasses.replace(automatic, workload=with_halved_lengths)._can_run():
            yield f"It fits with TASK_FEATURE_LENGTHS = {halved_lengths._asdict()}."
        device_info = self.device_info
        while device_info.device_count < _MAX_DEVICE_COUNT:
            device_info = dataclasses.replace(
                device_info, device_count=2 * device_info.device_count
            )
            if dataclasses.replace(automatic, device_info=device_info)._can_run():
                yield f"It fits on {device_info}."
                return
        yield "More devices of this kind do not help. Use devices with more memory."

    def _can_run(self) -> bool:
        try:
            return self.fits
        except UserError:  # The batch size is not divisible over the devices.
            return False


def format_gigabytes(size: float) -> str:
    """Formats `size`, in bytes, as decimal gigabytes."""
    return f"{size / 1e9:,.1f} GB"


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.3g} s"
