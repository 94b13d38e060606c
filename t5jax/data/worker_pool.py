"""Moves the objectives of a run to worker processes once they take much of its time.

The examples of a block are a pure function of the block, so they do not depend on where it runs.
"""

import collections
import contextlib
import functools
import io
import logging
import math
import pickle
import threading
import time
import types
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from t5jax.data.examples import Example
from t5jax.data.shuffle.block_examples import Block, Objective
from t5jax.data.worker_process import WorkerProcess
from t5jax.vocabulary import Vocabulary

log = logging.getLogger(__name__)

MAX_WORKER_COUNT = 16  # More would wait for the parent, which reads, parses and packs.
_BLOCKS_PER_WORKER = 2
_MEASUREMENT_SECONDS = 1.0
_MIN_BUSY_FRACTION = 0.25
_BUILTIN_PACKAGES = ("t5jax", "numpy", "builtins")

type _Result = tuple[Block, list[Example]]


class WorkerPool:
    """Computes the blocks of all tasks and readers of a run: at first inline, and then in workers.

    The workers start when the objectives have taken `_MIN_BUSY_FRACTION` of the wall-clock time,
    so a run with slow steps does not allocate their memory. They end when the pool is deleted.
    """

    def __init__(self) -> None:
        self.worker_count = 0
        self._executor: ThreadPoolExecutor | None = None  # One thread for each worker.
        self._thread_state = threading.local()
        self._has_failed = False
        self._measurement_start, self._busy_seconds = time.perf_counter(), 0.0

    def start_workers(self, core_count: int | None = None) -> None:
        """Uses one worker per core from now on; none on one core. The default is all cores."""
        from t5jax.parallel.device_info import count_cpu_cores  # It imports JAX.

        core_count = core_count or count_cpu_cores()
        if core_count > 1 and not self._executor:
            self.worker_count = min(core_count, MAX_WORKER_COUNT)
            self._executor = ThreadPoolExecutor(self.worker_count, "input-worker")

    def map_blocks(
        self,
        blocks: Iterator[Block],
        objective: Objective,
        vocabulary: Vocabulary,
        lookahead_fraction: float,
    ) -> Generator[_Result, None, None]:
        """Yields each of `blocks` with its examples, in order.

        An exception from `blocks` or `objective` is raised at the index of its block.

        Args:
            lookahead_fraction: the caller's fraction of the blocks that are computed ahead.
        """
        can_use_workers = _is_builtin(objective)
        while not (self._executor and can_use_workers):
            if (block := next(blocks, None)) is None:
                return
            start = time.perf_counter()
            examples = block.make_examples(objective, vocabulary)
            self._record_busy_time(time.perf_counter() - start)
            yield block, examples
        depth = math.ceil(_BLOCKS_PER_WORKER * self.worker_count * lookahead_fraction)
        run_block = functools.partial(self._run_block, objective=objective, vocabulary=vocabulary)
        futures: collections.deque[Future[_Result]] = collections.deque()
        try:
            for future in _submit_all(self._executor, run_block, blocks):
                futures.append(future)
                if len(futures) > depth:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            for future in futures:
                future.cancel()

    def _record_busy_time(self, seconds: float) -> None:
        self._busy_seconds += seconds
        if self._busy_seconds >= _MEASUREMENT_SECONDS:
            now = time.perf_counter()
            if self._busy_seconds >= _MIN_BUSY_FRACTION * (now - self._measurement_start):
                self.start_workers()
            self._measurement_start, self._busy_seconds = now, 0.0

    def _run_block(self, block: Block, objective: Objective, vocabulary: Vocabulary) -> _Result:
        """Runs `block` in this thread's worker or, once any worker has failed, on this thread."""
        examples = None
        try:
            if not self._has_failed:
                if not hasattr(self._thread_state, "worker"):
                    self._thread_state.worker = WorkerProcess()
                examples = self._thread_state.worker.make_examples(block, objective, vocabulary)
        except Exception as error:  # The worker ended, or a record cannot be pickled.
            has_warned, self._has_failed = self._has_failed, True
            if not has_warned:
                log.warning(
                    "An input worker process failed (%r). The input pipeline continues in the "
                    "main process, with the same batches.",
                    error,
                )
        return block, block.make_examples(objective, vocabulary) if examples is None else examples


def _submit_all[T, R](
    executor: ThreadPoolExecutor, function: Callable[[T], R], items: Iterator[T]
) -> Iterator[Future[R]]:
    """Yields a future for each of `items`, and a failed future if iterating over them raises."""
    try:
        for item in items:
            yield executor.submit(function, item)
    except Exception as error:
        failed_future: Future[R] = Future()
        failed_future.set_exception(error)
        yield failed_future


def _is_builtin(objective: Objective) -> bool:
    """Returns whether `objective` has no user code, which might load a model in every worker."""

    class BuiltinPickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            is_code = isinstance(value, type | types.FunctionType)
            if is_code and value.__module__.partition(".")[0] not in _BUILTIN_PACKAGES:
                raise pickle.PicklingError
            return NotImplemented

    with contextlib.suppress(Exception):  # A user's `__reduce__` can raise anything.
        BuiltinPickler(io.BytesIO()).dump(objective)
        return True
    return False
