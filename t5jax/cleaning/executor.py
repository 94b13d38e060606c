"""Starts the executor: Dask on the local cores, or the user's Dask cluster."""

import concurrent.futures
import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import dask
import dask.system
import distributed

from t5jax.errors import TransientError, UserError, get_first_line

log = logging.getLogger(__name__)

_MIN_BYTES_PER_WORKER = 4 << 20  # Less input is processed faster than a worker starts.
_LOCAL_SETTINGS = {
    # Dask always listens for HTTP. Without routes it serves nothing there.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.p2p.comm.buffer": "32 MiB",
    "distributed.p2p.storage.buffer": "32 MiB",
    # At Dask's default of 64 kB, malloc would release after each page the memory for the next.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 16 << 20,
}


@contextlib.contextmanager
def start_executor(
    scheduler: str | None, worker_count: int | None, input_bytes: int, work_directory: Path
) -> Iterator[concurrent.futures.Executor]:
    """Yields an executor for plain tasks. Inside the block, Dask graphs use the same workers.

    Args:
        scheduler: the address of a Dask scheduler; None runs locally.
        worker_count: the number of local workers; None derives it from `input_bytes`.
        work_directory: holds Dask's temporary files, and must be visible to every worker.

    Raises:
        UserError: if the cluster is unreachable or misconfigured, or a worker dies repeatedly.
        TransientError: if the connection to Dask is lost.
    """
    useful_worker_count = math.ceil(input_bytes / _MIN_BYTES_PER_WORKER)
    with contextlib.ExitStack() as stack:
        enter_context = stack.enter_context
        enter_context(dask.config.set(temporary_directory=str(work_directory)))
        if scheduler:
            client = enter_context(_connect_client(scheduler))
            _check_workers(client, work_directory)
        elif worker_count or useful_worker_count > 1:
            enter_context(dask.config.set(_LOCAL_SETTINGS))
            worker_count = worker_count or min(useful_worker_count, dask.system.CPU_COUNT)
            cluster = enter_context(_create_local_cluster(worker_count))
            client = enter_context(distributed.Client(cluster))
        else:
            enter_context(dask.config.set(scheduler="synchronous"))
            yield enter_context(concurrent.futures.ThreadPoolExecutor(1))
            return
        log.info("Workers: %d.", len(client.nthreads()))
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise UserError(
                "A worker died repeatedly, most likely because it ran out of memory. "
                "Use fewer workers."
            ) from error
        except concurrent.futures.CancelledError as error:
            raise TransientError(
                f"Lost the connection to Dask ({get_first_line(error)})."
            ) from error


def _create_local_cluster(worker_count: int) -> distributed.LocalCluster:
    return distributed.LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        # Temporary TLS keys prevent the machine's other users from submitting tasks.
        security=True,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )


def _connect_client(address: str) -> distributed.Client:
    try:
        return distributed.Client(address)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot connect to a Dask scheduler at {address} ({get_first_line(error)}). Give the "
            "address that `dask scheduler` prints, or omit --scheduler to run on this machine."
        ) from error


def _check_workers(client: distributed.Client, work_directory: Path) -> None:
    if not client.nthreads():
        log.info("Waiting for a worker to join the cluster.")
        client.wait_for_workers(1)

    def is_ready() -> bool:  # A nested function is pickled by value, so it runs without t5jax too.
        import t5jax.cleaning.worker  # noqa: F401

        return work_directory.is_dir()

    for worker, result in client.run(is_ready, on_error="return").items():
        if isinstance(result, Exception):
            raise UserError(
                f"Install t5jax[clean] for the worker {worker}: {get_first_line(result)}."
            )
        if not result:
            raise UserError(
                f"The worker {worker} cannot see {work_directory}. Put --output on a file system "
                "that all workers share, at the same path."
            )
