"""Worker threads for CPU inference, where one batch per core is faster than a shared batch."""

import itertools
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from t5jax.model import Network
from t5jax.parallel.device_info import count_cpu_cores

# Each thread reads all weights at every step. Further cores parallelize the matmuls instead.
_MAX_THREAD_COUNT = 4


def get_thread_count(model: Network, work_item_count: int) -> int:
    """Returns the number of threads for `work_item_count` items; 1 except on one CPU device."""
    mesh = model.compute.mesh
    if model.compute.platform != "cpu" or (mesh is not None and mesh.size > 1):
        return 1
    return max(1, min(count_cpu_cores(), _MAX_THREAD_COUNT, work_item_count))


def merge_iterators[T](iterators: Sequence[Iterator[T]]) -> Iterator[T]:
    """Consumes each of `iterators` on its own thread, and yields the items as they arrive.

    An exception in any thread is re-raised here, and stops the other threads.
    """
    if len(iterators) == 1:
        yield from iterators[0]
        return
    results: queue.SimpleQueue[T | Future[None]] = queue.SimpleQueue()
    cancelled = threading.Event()

    def consume_iterator(iterator: Iterator[T]) -> None:
        for item in itertools.takewhile(lambda _: not cancelled.is_set(), iterator):
            results.put(item)

    with ThreadPoolExecutor(len(iterators), thread_name_prefix="inference-worker") as executor:
        for iterator in iterators:
            executor.submit(consume_iterator, iterator).add_done_callback(results.put)
        try:
            for _ in iterators:
                while not isinstance(item := results.get(), Future):
                    yield item
                item.result()
        finally:
            cancelled.set()
