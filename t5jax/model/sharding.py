"""The mesh shapes over which a model can be sharded."""

from typing import Literal

from t5jax.errors import UserError
from t5jax.model.config import ModelConfig
from t5jax.parallel.device_info import DeviceInfo
from t5jax.parallel.mesh import MeshShape


def list_divisors(number: int) -> list[int]:
    """Returns the divisors of `number` in ascending order."""
    return [n for n in range(1, number + 1) if number % n == 0]


def list_valid_meshes(
    config: ModelConfig,
    device_info: DeviceInfo,
    fsdp: int | Literal["all"] | None,
    tensor: int | None,
) -> list[MeshShape]:
    """Returns all mesh shapes whose axes divide the model's dimensions and a slice's devices.

    Args:
        config: the model.
        device_info: the devices.
        fsdp: the required size of the `fsdp` axis; `all` for the largest valid one, None for any.
        tensor: the required size of the `tensor` axis; None for any.

    Raises:
        UserError: if no valid mesh has the required sizes.
    """
    slice_size = device_info.device_count // device_info.slice_count
    devices_text = "1 device" if slice_size == 1 else f"{slice_size} devices"
    if device_info.slice_count > 1:
        devices_text += " of a slice"
    tensor_sizes = [
        size
        for size in list_divisors(slice_size)
        if config.num_heads % size == 0 and config.d_ff % size == 0
    ]
    if tensor and tensor not in tensor_sizes:
        raise UserError(
            f"A tensor axis of {tensor} must divide the {devices_text}, the {config.num_heads} "
            f"heads and d_ff={config.d_ff}. Try {_format_alternatives(tensor_sizes)}."
        )

    def list_fsdp_sizes(tensor_size: int) -> list[int]:
        divisors = list_divisors(slice_size // tensor_size)
        return [size for size in divisors if config.d_model % size == 0]

    meshes: list[MeshShape] = []
    for tensor_size in [tensor] if tensor else tensor_sizes:
        fsdp_sizes = list_fsdp_sizes(tensor_size)
        if fsdp == "all":
            fsdp_sizes = fsdp_sizes[-1:]
        elif fsdp is not None:
            fsdp_sizes = [size for size in fsdp_sizes if size == fsdp]
        for fsdp_size in fsdp_sizes:
            data_size = device_info.device_count // (fsdp_size * tensor_size)
            meshes.append(MeshShape(data_size, fsdp_size, tensor_size))
    if not meshes:
        alternatives = _format_alternatives(list_fsdp_sizes(tensor or 1))
        raise UserError(
            f"An fsdp axis of {fsdp} must divide d_model={config.d_model} and, multiplied by the "
            f"tensor axis, the {devices_text}. Try {alternatives}."
        )
    return meshes


def _format_alternatives(sizes: list[int]) -> str:
    return " or ".join(map(str, sizes))
