"""Orbax raises a failure once, but also logs a traceback for each affected array."""

import functools
import logging
import sys
from typing import Any


@functools.cache
def suppress_tracebacks() -> None:
    """Filters out Orbax's per-array tracebacks, and no other log records."""
    logging.getLogger("absl").addFilter(
        lambda record: not (record.exc_info and "orbax" in record.pathname)
    )
    logging.getLogger("asyncio").addFilter(lambda record: "/orbax/" not in record.getMessage())
    original_hook = sys.unraisablehook

    def report_unraisable(unraisable: Any) -> None:
        # The first failure abandons the other reads. Each ends after Orbax's event loop has closed,
        # or is closed by the garbage collector, which Orbax reports as another failed read.
        error = unraisable.exc_value
        cause = getattr(error, "__cause__", None)
        is_closed_read = isinstance(cause, GeneratorExit) and "TensorStore" in str(error)
        if str(error) != "Event loop is closed" and not is_closed_read:
            original_hook(unraisable)

    sys.unraisablehook = report_unraisable
