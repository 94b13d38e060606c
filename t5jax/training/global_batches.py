"""Assembling global batches, and synchronizing counts, errors and signals across hosts."""

import collections
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from t5jax.data.examples import Batch, Json
from t5jax.data.packing import PackedBatch
from t5jax.errors import Fault, UserError, classify_error, wrap_error
from t5jax.parallel import distributed
from t5jax.training.preemption import PreemptionHandler


class GlobalBatch(NamedTuple):
    """The input of one train step. The counts are totals over all hosts.

    Attributes:
        batch: global arrays, sharded by row.
        data_position: this host's position in the data after the batch.
        example_count: the number of examples in the batch.
        token_count: the number of tokens, without padding.
        truncated_count: the number of examples that were truncated.
        elapsed_seconds: the time since the previous batch, measured by host 0.
    """

    batch: Batch
    data_position: Json
    example_count: int
    token_count: int
    truncated_count: int
    elapsed_seconds: float


def iterate_global_batches(
    read_local_batch: Callable[[], PackedBatch],
    mesh: Mesh,
    batch_size: int,
    preemption_handler: PreemptionHandler,
) -> Iterator[GlobalBatch]:
    """Collective. Yields global batches of `batch_size` rows, sharded over `mesh`.

    A signal or a read error on any host is raised on all hosts, before the same step. With several
    hosts, the all-reduce of their statuses runs one batch ahead, so that no device waits for it.

    Args:
        read_local_batch: returns this host's rows of the next batch.
        mesh: the mesh of the train step.
        batch_size: the number of rows on all hosts together.
        preemption_handler: provides this host's signal flags.

    Raises:
        TrainingInterrupted: a host has received SIGINT or SIGTERM.
        UserError: a host cannot read or parse its data.
    """
    is_shard_leader = distributed.get_host_shard_info(mesh).is_leader
    lookahead_count = 1 if distributed.get_process_count() > 1 else 0
    previous_time = time.monotonic()
    # Each entry is a local batch or its read error, and the sum of all hosts' statuses.
    pending: collections.deque[tuple[PackedBatch | UserError, Any]] = collections.deque()
    while True:
        while len(pending) <= lookahead_count:
            if pending and isinstance(pending[-1][0], UserError):
                local: PackedBatch | UserError = pending[-1][0]  # A failed reader is not reused.
            else:
                local = _read_or_return_error(read_local_batch)
            now = time.monotonic()
            elapsed_ms = round(1000 * (now - previous_time)) if distributed.is_primary_host() else 0
            previous_time = now
            counts = (0, 0, 0)
            if isinstance(local, PackedBatch) and is_shard_leader:
                counts = (local.example_count, local.token_count, local.truncated_count)
            has_failed = isinstance(local, UserError)
            status = (*counts, elapsed_ms, has_failed, *preemption_handler.get_signal_flags())
            pending.append((local, distributed.sum_across_hosts(status)))
        local, status_sum = pending.popleft()
        example_count, token_count, truncated_count, elapsed_ms, failure_count, *signal_counts = (
            np.asarray(status_sum).tolist()
        )
        preemption_handler.raise_if_signaled(signal_counts)
        if failure_count:
            with distributed.synchronize_errors():
                if isinstance(local, UserError):
                    raise local
        assert isinstance(local, PackedBatch)
        batch = distributed.make_global_batch(mesh, local.batch, batch_size)
        yield GlobalBatch(
            batch, local.position, example_count, token_count, truncated_count, elapsed_ms / 1000
        )


def _read_or_return_error(read_local_batch: Callable[[], PackedBatch]) -> PackedBatch | UserError:
    try:
        return read_local_batch()
    except UserError as error:
        return error
    except Exception as error:
        if not (isinstance(error, OSError) or classify_error(error) is Fault.TRANSIENT):
            raise
        return wrap_error(error, "The training data cannot be read")
