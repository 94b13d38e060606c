"""The device mesh, and the sharding of arrays on it. A single device is a mesh of size one.

The `data` axis indexes replicas of the model. Each replica is sharded over `fsdp`, whose devices
process different rows and all-gather each weight as needed, and over `tensor`, whose devices
process the same rows and each compute a shard of the heads, feed-forward width and vocabulary.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t5jax.parallel.device_info import count_slices

Axes = Sequence[str | None]

# The mesh axes over which each logical axis is sharded.
_MESH_AXES: dict[str | None, tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "replicas": ("data",),
    "replica_rows": ("fsdp",),
    "embed": ("fsdp",),
    **dict.fromkeys(("heads", "mlp", "vocab"), ("tensor",)),
}


class MeshShape(NamedTuple):
    """The size of each mesh axis."""

    data: int
    fsdp: int
    tensor: int

    @property
    def data_parallel_size(self) -> int:
        """The number of devices over which the rows of a batch are sharded."""
        return self.data * self.fsdp

    def __str__(self) -> str:
        return " x ".join(f"{size} {axis}" for axis, size in self._asdict().items())


def make_mesh(fsdp: int = 1, tensor: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Returns a mesh of `devices`, by default all. The `data` axis takes the remaining factor."""
    return Mesh(arrange_devices(devices or jax.devices(), fsdp, tensor), MeshShape._fields)


def arrange_devices(devices: Sequence[jax.Device], fsdp: int, tensor: int) -> np.ndarray:
    """Returns a `[data, fsdp, tensor]` array of `devices`.

    `tensor` gets the fastest links, and only `data` crosses the slow links between slices.
    """
    slice_count = count_slices(devices)
    shape = MeshShape(len(devices) // (slice_count * fsdp * tensor), fsdp, tensor)
    if slice_count > 1:
        return mesh_utils.create_hybrid_device_mesh(
            shape, (slice_count, 1, 1), devices, allow_split_physical_axes=True
        )
    return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)


def get_mesh_shape(mesh: Mesh | None) -> MeshShape:
    """Returns the axis sizes of `mesh`, or those of a single device if it is None."""
    return MeshShape(**mesh.shape) if mesh else MeshShape(1, 1, 1)


def make_sharding(mesh: Mesh, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
    """Returns the sharding of an array of `shape` with the logical `axes`.

    A dimension that is not divisible by its mesh axes is replicated.
    """

    def get_mesh_axes(axis: str | None, size: int) -> tuple[str, ...] | None:
        names = tuple(name for name in _MESH_AXES.get(axis, ()) if mesh.shape[name] > 1)
        shard_count = math.prod(mesh.shape[name] for name in names)
        return names if names and size % shard_count == 0 else None

    return NamedSharding(mesh, PartitionSpec(*map(get_mesh_axes, axes, shape)))


def get_partition_spec(mesh: Mesh | None, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
    """Returns the spec of `make_sharding`; without a mesh, one that shards nothing."""
    return make_sharding(mesh, axes, shape).spec if mesh else PartitionSpec(*[None] * len(axes))


def make_single_device_sharding() -> NamedSharding:
    """Returns a sharding on the first local device, for an array that is not on a mesh."""
    return make_sharding(make_mesh(devices=jax.local_devices()[:1]))


def make_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of a batch: its rows over the `data` and `fsdp` axes."""
    return NamedSharding(mesh, PartitionSpec(_MESH_AXES["rows"]))


def constrain_to_axes(x: jax.Array, mesh: Mesh | None, *axes: str | None) -> jax.Array:
    """Constrains `x` to the sharding of the logical `axes`. Any later dimensions are replicated."""
    if mesh is None or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, make_sharding(mesh, axes, x.shape))


def run_per_device[T](
    function: Callable[..., T], mesh: Mesh | None, in_specs: Any, out_spec: Any
) -> Callable[..., T]:
    """Wraps `function` to run on each device's shards, for a kernel that XLA cannot partition."""
    if mesh is None or mesh.size == 1:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False
    )


def run_per_replica(function: Callable[[Any], Any], rows: Any, mesh: Mesh) -> Any:
    """Applies `function` to each model replica's shard of `rows`, and stacks the results.

    Nothing crosses the `data` axis. Inside, rows have the logical axis `replica_rows`. It uses
    `vmap` because XLA's partitioner aborts on gathers in a `shard_map` over only some axes.
    """

    def split_rows(x: jax.Array) -> jax.Array:
        shards = x.reshape(mesh.shape["data"], -1, *x.shape[1:])
        return constrain_to_axes(shards, mesh, "replicas", "replica_rows")

    return jax.vmap(function, spmd_axis_name="data")(jax.tree.map(split_rows, rows))
