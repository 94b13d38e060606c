"""Multi-host execution. Every host runs the same code and makes the same decisions.

A function marked "collective" must be called by all hosts, in the same order, on the main thread.
With a single host it does no communication.
"""

import contextlib
import functools
import json
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from t5jax.errors import Fault, TransientError, UserError, classify_error, get_exit_status
from t5jax.parallel import platform, watchdog
from t5jax.parallel.local_devices import select_local_device_ids
from t5jax.parallel.mesh import get_mesh_shape, make_batch_sharding

_HEARTBEAT_SECONDS = 60
_SHUTDOWN_TIMEOUT_SECONDS = 10
# A failed collective has the status UNKNOWN or INTERNAL, and only its text names the library.
_COLLECTIVE_FAILURE_PATTERN = re.compile(r"[A-Z_]+: [^/]*\b(Gloo|NCCL)\b")


def make_join_watchdog(timeout_seconds: int) -> watchdog.Watchdog:
    """Returns a watchdog for connecting, where JAX would hang or abort without a message."""
    return watchdog.Watchdog(
        timeout_seconds,
        "The other hosts did not join within {seconds:g} seconds. Start the same command on every "
        "host, and check that they can reach each other.",
    )


def initialize(
    address: str | None, process_count: int | None, process_index: int | None, timeout_seconds: int
) -> None:
    """Connects to the other hosts.

    Args:
        address: the coordinator's `HOST:PORT`. If None, JAX detects it, `process_count` and
            `process_index` from the TPU slice, Slurm or MPI.

    Raises:
        UserError: if the cluster cannot be detected.
    """
    jax.config.update("jax_enable_preemption_service", False)  # It would handle SIGTERM itself.
    # Sharded autotuning waits for every process to compile the program. Only the first writes the
    # compilation cache, so on a restart it alone may skip compiling, and the others would hang.
    platform.add_xla_flag("xla_gpu_shard_autotuning", "false")
    is_local = address is not None and address.startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            address,
            process_count,
            process_index,
            local_device_ids=select_local_device_ids(),
            cluster_detection_method="deactivate" if address else None,
            coordinator_bind_address=address if is_local else None,
            initialization_timeout=timeout_seconds,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "mpi4py" not in str(error):  # Open MPI 5 needs it.
            raise
        raise UserError(
            f"The other hosts cannot be found ({error}) Give --coordinator_address, "
            "--process_count and --process_index."
        ) from error


def is_connection_lost(error: Exception) -> bool:
    """Returns whether `error` is a collective that failed because another host has exited."""
    if get_process_count() == 1 or not isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        return False
    is_unavailable = isinstance(error, RuntimeError) and classify_error(error) is Fault.TRANSIENT
    return is_unavailable or _COLLECTIVE_FAILURE_PATTERN.match(str(error)) is not None


def shutdown() -> None:
    """Disconnects from the other hosts, which abort if a host exits without doing so.

    It gives up after a timeout, because the other hosts may never reach the shutdown barrier.
    """
    thread = threading.Thread(target=jax.distributed.shutdown, daemon=True)
    thread.start()
    thread.join(_SHUTDOWN_TIMEOUT_SECONDS)


def get_process_count() -> int:
    """Returns the number of processes in the job."""
    return jax.process_count()


def is_primary_host() -> bool:
    """Returns whether this is process 0, which writes the files that have a single writer."""
    return jax.process_index() == 0


def gather_values(value: Any) -> list[Any]:
    """Collective. Returns every host's JSON-serializable `value`, ordered by process index."""
    if get_process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    with watchdog.make_stall_watchdog():
        max_size = int(multihost_utils.process_allgather(np.int32(len(data))).max())
        padded_size = 1 << max_size.bit_length()
        rows = multihost_utils.process_allgather(np.frombuffer(data.ljust(padded_size), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def barrier() -> None:
    """Collective. Returns once every host has called it."""
    gather_values(None)


@contextlib.contextmanager
def synchronize_errors(*error_types: type[UserError]) -> Iterator[None]:
    """Collective. If the block fails on any host, every host raises an error of the same type.

    Args:
        error_types: the subclasses of `UserError` that the caller distinguishes. If hosts fail
            with different types, the order of precedence is `UserError`, `TransientError`, and
            then these from last to first.
    """
    error_types = (*error_types, TransientError, UserError)
    local_error: Exception | None = None
    try:
        yield
    except (UserError, OSError) as error:
        local_error = error
        if isinstance(error, OSError) and get_exit_status(error) == TransientError.exit_status:
            local_error = TransientError(str(error))
    local_type_index = next(
        (index for index, cls in enumerate(error_types) if isinstance(local_error, cls)),
        len(error_types) - 1,
    )
    host_failures = gather_values((local_type_index, str(local_error)) if local_error else None)
    failures = [(*failure, host) for host, failure in enumerate(host_failures) if failure]
    if not failures:
        return
    type_index, message, host = max(failures)
    if local_error and local_type_index == type_index:
        raise local_error
    raise error_types[type_index](f"On host {host}: {message}")


def sum_across_hosts(numbers: Sequence[int]) -> jax.Array | np.ndarray:
    """Collective. Returns the elementwise sum over hosts. Only reading the result blocks."""
    if get_process_count() == 1:
        return np.array(numbers)
    sharding, sum_rows = _make_sum_function()
    local_values = np.zeros((jax.local_device_count(), len(numbers)), np.int32)
    local_values[0] = numbers
    return sum_rows(jax.make_array_from_process_local_data(sharding, local_values))


@functools.cache
def _make_sum_function() -> tuple[NamedSharding, Any]:
    mesh = Mesh(jax.devices(), "devices")
    sum_rows = jax.jit(lambda rows: rows.sum(axis=0), out_shardings=NamedSharding(mesh, jax.P()))
    return NamedSharding(mesh, jax.P("devices")), sum_rows


class HostShardInfo(NamedTuple):
    """The shard of the global batch that this host supplies.

    Attributes:
        shard_index: which of the `shard_count` equal shards it is.
        is_leader: whether this is the first of the tensor-parallel hosts that have this shard.
    """

    shard_index: int
    shard_count: int
    is_leader: bool


def get_host_shard_info(mesh: Mesh) -> HostShardInfo:
    """Returns this host's shard of a batch on `mesh`. Raises `UserError` if shards are unequal."""
    mesh_shape = get_mesh_shape(mesh)
    indices_by_host: dict[int, set[int]] = {}  # The indices are along the data-parallel axes.
    for index, devices in enumerate(mesh.devices.reshape(mesh_shape.data_parallel_size, -1)):
        for device in devices:
            indices_by_host.setdefault(device.process_index, set()).add(index)
    shards = sorted({tuple(sorted(indices)) for indices in indices_by_host.values()})
    local_indices = indices_by_host[jax.process_index()]
    if any(len(shard) * len(shards) != mesh_shape.data_parallel_size for shard in shards):
        raise UserError(
            f"The mesh {mesh_shape} gives the hosts unequal shards of the batch. Give each host "
            "the same number of devices, and make Hardware.tensor a divisor or a multiple of it."
        )
    leader = min(host for host, indices in indices_by_host.items() if indices == local_indices)
    shard_index = shards.index(tuple(sorted(local_indices)))
    return HostShardInfo(shard_index, len(shards), leader == jax.process_index())


def make_global_batch(mesh: Mesh, arrays: Any, batch_size: int) -> Any:
    """Returns `arrays` as global arrays with `batch_size` rows, sharded over `mesh`.

    Args:
        arrays: a tree of NumPy arrays with either this host's shard of the rows, or all of them.
    """

    def make_global_array(array: np.ndarray) -> jax.Array:
        shape = (batch_size, *array.shape[1:])
        return jax.make_array_from_process_local_data(make_batch_sharding(mesh), array, shape)

    return jax.tree.map(make_global_array, arrays)
