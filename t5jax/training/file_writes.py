"""File writes in a run directory, and the error that reports their failure."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from t5jax.checkpoints.native import NonFiniteError
from t5jax.errors import Fault, classify_error, describe_error, get_exit_status, retry_transient
from t5jax.io import atomic_write, storage


class WriteError(OSError):
    """A failure to write `path`. `exit_status` is the process exit status for `cause`."""

    def __init__(self, path: Path, cause: Exception):
        self.exit_status = get_exit_status(cause)
        if classify_error(cause) is Fault.TRANSIENT:
            advice = " The same command resumes."
        else:
            advice = "" if storage.is_remote(path) else " Is the disk full?"
        super().__init__(
            f"{path} could not be saved; earlier checkpoints are intact.{advice} "
            f"({describe_error(cause)})"
        )


@contextlib.contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Converts any exception except `NonFiniteError` to a `WriteError` that names `path`."""
    try:
        yield
    except (NonFiniteError, WriteError):
        raise
    except Exception as error:  # Orbax raises ValueError on a full disk; gcsfs has other types.
        raise WriteError(path, error) from error


def write_file(path: Path, content: bytes) -> None:
    """Writes `content` atomically, retrying transient errors. Raises `WriteError` on failure."""

    def write_content() -> None:
        with atomic_write.write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)

    with wrap_write_errors(path):
        retry_transient(write_content)
