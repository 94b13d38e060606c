"""Two independent ways to read the arrays of one item of a checkpoint.

Both take the item's directory and the shapes, with shardings, by their stored names.
"""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from t5jax.checkpoints.base import Shapes
from t5jax.errors import STATUS_PREFIX
from t5jax.io import storage
from t5jax.model.parameter_layout import Arrays

_DATABASE_PREFIX = "ocdbt.process_"


def read_with_orbax(directory: Path, shapes: Shapes) -> Arrays:
    """The fast reader. It needs Orbax's metadata and the merged index of all processes."""
    # Each host reads independently, so that none blocks on a host that has found corruption.
    process_index = ocp.multihost.process_index()
    options = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    restore_args = ocp.checkpoint_utils.construct_restore_args(shapes)
    args = ocp.args.PyTreeRestore(shapes, restore_args=restore_args, partial_restore=True)
    return handler.restore(epath.Path(directory), args=args)


@contextlib.contextmanager
def _add_missing_status_code() -> Iterator[None]:
    """TensorStore leaves the code INVALID_ARGUMENT, which its decoders use, out of its messages."""
    try:
        yield
    except ValueError as error:
        if STATUS_PREFIX.match(str(error)):
            raise
        raise ValueError(f"INVALID_ARGUMENT: {error}") from error


@_add_missing_status_code()
def read_process_databases(directory: Path, shapes: Shapes) -> Arrays:
    """The fallback reader, which needs only the database of each saving process.

    All its errors have status codes. Version 0.3.0 saved no merged index if the path had a glob
    character.
    """
    databases = [
        tensorstore.KvStore.open({"driver": "ocdbt", "base": storage.make_kvstore_spec(path)})
        for path in storage.list_children(directory)
        if path.name.startswith(_DATABASE_PREFIX)
    ]
    arrays: Arrays = {}
    for name, shape in shapes.items():
        locations = [database.result() / f"{name}/" for database in databases]
        parts = _open_parts(locations, name)
        read_shard = functools.partial(_combine_parts, parts)
        arrays[name] = jax.make_array_from_callback(shape.shape, shape.sharding, read_shard)
    return arrays


def check_index(directory: Path, names: Sequence[str]) -> None:
    """Raises `FileNotFoundError` unless the merged index of `directory` lists all of `names`."""
    spec = {"driver": "ocdbt", "base": storage.make_kvstore_spec(directory)}
    keys = set(tensorstore.KvStore.open(spec).result().list().result())
    for name in names:
        if f"{name}/.zarray".encode() not in keys:
            raise FileNotFoundError(f"{name} is missing from the index of {directory.name}")


def _open_parts(
    locations: Sequence[tensorstore.KvStore], name: str
) -> list[tensorstore.TensorStore]:
    """Opens the array in each process's database. Only one needs to have its Zarr metadata."""
    results = (location.read(".zarray").result() for location in locations)
    metadata = next((result.value for result in results if result.value), None)
    if not metadata:
        raise FileNotFoundError(f"no process has stored {name}")
    spec = {"driver": "zarr", "metadata": json.loads(metadata)}
    return [
        tensorstore.open(spec, kvstore=location, open=True, assume_metadata=True).result()
        for location in locations
    ]


def _combine_parts(
    parts: Sequence[tensorstore.TensorStore], index: tuple[slice, ...] | None
) -> np.ndarray:
    """Each chunk is in one part, and reads as zeros in the others."""
    shards = [np.asarray(part[index or ...].read().result()) for part in parts]
    words = (shard.view(f"uint{8 * shard.itemsize}") for shard in shards)
    return np.asarray(functools.reduce(np.bitwise_or, words)).view(shards[0].dtype)
