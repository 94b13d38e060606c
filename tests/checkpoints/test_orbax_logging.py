"""The filter of the tracebacks that abandoned reads print after a failed restore."""

import sys
from types import SimpleNamespace

from t5jax.checkpoints import orbax_logging


def make_error(message, cause):
    error = Exception(message)
    error.__cause__ = cause
    return error


def test_only_abandoned_reads_are_suppressed(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: reported.append(event.exc_value))
    orbax_logging.suppress_tracebacks.__wrapped__()
    message = "Encountered error while reading array index: (). See full TensorStore details"
    suppressed = [RuntimeError("Event loop is closed"), make_error(message, GeneratorExit())]
    others = [make_error(message, OSError()), make_error("unrelated", GeneratorExit()), None]
    for error in suppressed + others:
        sys.unraisablehook(SimpleNamespace(exc_value=error))
    assert reported == others
