"""The precision and the mesh with which a checkpoint is loaded for inference."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from t5jax.model import ComputeConfig, Model, ModelConfig, Precision
from t5jax.model.sharding import list_valid_meshes
from t5jax.parallel.device_info import DeviceInfo
from t5jax.parallel.mesh import MeshShape, make_mesh
from t5jax.settings import PositiveInt, settings

InferencePrecision = Literal["float32", "bfloat16", "int8"]


@settings
class InferenceConfig:
    """The precision and mesh of inference.

    Attributes:
        precision: with `int8`, weight matmuls are integer, and the rest is bfloat16, or float32
            on a CPU.
        fsdp: the size of the mesh's `fsdp` axis; None to choose it automatically.
        tensor: the size of the mesh's `tensor` axis; None to choose it automatically.
    """

    precision: InferencePrecision = "float32"
    fsdp: PositiveInt | None = None
    tensor: PositiveInt | None = None

    def build_model(self, config: ModelConfig) -> Model:
        """Returns the model for `config`, in this precision and on the chosen mesh."""
        return self.build_models([config])[0]

    def build_models(self, configs: Sequence[ModelConfig]) -> tuple[Model, ...]:
        """Returns a model for each of `configs`, on one mesh whose memory holds them all."""
        device_info = DeviceInfo.detect()
        largest = max(configs, key=lambda config: Model(config).parameter_count)
        per_model_info = dataclasses.replace(
            device_info, memory_bytes=device_info.memory_bytes // len(configs)
        )
        _, fsdp, tensor = self._choose_mesh_shape(largest, per_model_info)
        activation_precision: Precision = "float32" if device_info.platform == "cpu" else "bfloat16"
        precision = activation_precision if self.precision == "int8" else self.precision
        compute = ComputeConfig(precision=precision, mesh=make_mesh(fsdp, tensor))
        return tuple(Model(config, compute) for config in configs)

    def _choose_mesh_shape(self, config: ModelConfig, device_info: DeviceInfo) -> MeshShape:
        """Maximizes the replicas, and avoids `fsdp`, which all-gathers every weight per token."""
        meshes = list_valid_meshes(config, device_info, self.fsdp, self.tensor)
        weight_bytes = 4 * Model(config).parameter_count  # Weights are loaded in float32.
        fitting = [
            mesh_shape
            for mesh_shape in meshes
            if weight_bytes / (mesh_shape.fsdp * mesh_shape.tensor) < 0.7 * device_info.memory_bytes
        ]
        if not fitting:
            return min(meshes, key=lambda mesh: (mesh.data, mesh.fsdp))
        return min(fitting, key=lambda mesh: (mesh.fsdp, mesh.tensor))
