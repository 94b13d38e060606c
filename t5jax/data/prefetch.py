"""Prefetches the items of a generator on a background thread."""

import collections
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_items[T](items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """Yields `items`, computed up to `depth` ahead. An exception is raised at its item's index."""
    executor = ThreadPoolExecutor(1, thread_name_prefix="input")
    futures: collections.deque[Future[T | None]] = collections.deque()
    try:
        while True:
            while len(futures) <= depth:
                futures.append(executor.submit(next, items, None))
            if (item := futures.popleft().result()) is None:
                return
            yield item
    finally:
        for future in futures:
            future.cancel()
        executor.submit(items.close)
        executor.shutdown(wait=False)
