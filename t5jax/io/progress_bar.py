"""Progress reports for long reads of the data."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import tqdm

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10


@contextlib.contextmanager
def report_progress(
    description: str, unit: str, total: int | None = None
) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to the count. Nothing is shown for a short read.

    A terminal gets a progress bar, and any other standard error a periodic log line.
    """
    count, last_log_time = 0, time.monotonic()

    def add_progress(increment: int) -> None:
        nonlocal count, last_log_time
        count += increment
        bar.update(increment)
        if bar.disable and time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            log.info("%s: %s %s so far.", description, f"{count:,}", unit)

    with tqdm.tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        disable=None,
        leave=False,
        delay=1,
    ) as bar:
        yield add_progress
