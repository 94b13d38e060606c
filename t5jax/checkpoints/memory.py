"""Reporting a model that does not fit in memory as one error message."""

import contextlib
import math
import mmap
from collections.abc import Iterator, Sequence

import jax

from t5jax.checkpoints.base import Checkpoint
from t5jax.errors import Fault, UserError, classify_error
from t5jax.model import Model
from t5jax.parallel.device_info import DeviceInfo

_ADVICE = "Free some memory, or use a machine with more memory or more devices."


def check_memory(name: str, models: Sequence[Model]) -> None:
    """Raises `UserError` if the weights of `models` exceed device memory, before an OOM kill."""
    required, available = _count_device_bytes(models), DeviceInfo.detect().memory_bytes
    if required > available:
        raise UserError(
            f"There is not enough memory to load {name}: its weights need {required / 1e9:.2f} GB "
            f"on each device, which has {available / 1e9:.2f} GB. {_ADVICE}"
        )


@contextlib.contextmanager
def report_out_of_memory(name: str, models: Sequence[Model] = ()) -> Iterator[None]:
    """Turns a failed allocation on the host or on a device into a `UserError`."""
    try:
        yield
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        size = f", whose weights need {_count_device_bytes(models) / 1e9:.2f} GB" if models else ""
        raise UserError(f"There is not enough memory to load {name}{size}. {_ADVICE}") from error


def check_allocation(checkpoint: Checkpoint, model: Model) -> None:
    """Raises `OSError` if the process cannot allocate what reading the weights onto a CPU takes.

    TensorStore and XLA abort the process when an allocation fails, as it does under `ulimit -v`.
    """
    if DeviceInfo.detect().platform == "cpu":
        size = checkpoint.read_copy_count * _count_device_bytes([model])
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, jax.errors.JaxRuntimeError):  # Its status code is only in its text.
        return str(error).startswith("RESOURCE_EXHAUSTED")
    return classify_error(error) is Fault.MEMORY


def _count_device_bytes(models: Sequence[Model]) -> int:
    """Returns the size of the float32 weight shards on one device."""
    element_count = 0
    for model in models:
        for weight in model.shapes.values():
            shape = weight.sharding.shard_shape(weight.shape) if weight.sharding else weight.shape
            element_count += math.prod(shape)
    return 4 * element_count
