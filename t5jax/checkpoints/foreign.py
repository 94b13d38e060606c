"""The base class of checkpoints written by other libraries."""

import abc
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from t5jax.checkpoints.base import Checkpoint, Shapes
from t5jax.checkpoints.memory import report_out_of_memory
from t5jax.errors import UserError
from t5jax.model.parameter_layout import Arrays
from t5jax.parallel.mesh import make_single_device_sharding


class ForeignCheckpoint(Checkpoint):
    """A checkpoint whose tensors are validated by name and read one at a time."""

    read_copy_count = 1

    @abc.abstractmethod
    def read_weight(self, name: str) -> np.ndarray:
        """Returns the weight with the t5jax parameter name `name`, in t5jax's layout."""

    def read_weights(self, shapes: Shapes) -> Arrays:
        with report_out_of_memory(self.name):
            return {
                name: put_on_devices(self.read_weight(name), shape)
                for name, shape in shapes.items()
            }

    def check_tensors(
        self, expected: Mapping[str, Sequence[int]], actual: Mapping[str, Sequence[int]]
    ) -> None:
        """Raises `UserError` unless both map the same tensor names to the same shapes."""
        if unexpected := actual.keys() - expected.keys():
            raise UserError(
                f"{self.name} contains the unexpected tensor {min(unexpected)}; expected only T5 "
                "parameters."
            )
        for name, shape in expected.items():
            if name not in actual:
                raise UserError(f"{self.name} lacks the tensor {name}.")
            if list(actual[name]) != list(shape):
                raise UserError(
                    f"In {self.name}, {name} has the shape {list(actual[name])}, but the rest of "
                    f"the checkpoint implies {list(shape)}."
                )


def put_on_devices(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Copies `array` to devices with the dtype and sharding of `like`.

    It blocks until the copy is complete, so that host copies do not accumulate.
    """
    # `device_put` would have every host send the whole array to every other, to compare them.
    return jax.make_array_from_callback(
        like.shape,
        like.sharding or make_single_device_sharding(),
        lambda shard_index: np.array(array[shard_index], like.dtype, order="C"),
    ).block_until_ready()
