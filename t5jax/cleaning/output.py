"""Creates the output directory atomically."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from t5jax.errors import UserError
from t5jax.io import atomic_write, storage


@contextlib.contextmanager
def create_work_directory(output_directory: Path) -> Iterator[Path]:
    """Yields a hidden sibling directory, from which one rename can create `output_directory`.

    The files that a killed run left behind are removed.

    Raises:
        UserError: if `output_directory` is not empty, cannot be replaced, or is locked by another
            run.
    """
    if output_directory.exists() and (
        not output_directory.is_dir() or storage.list_children(output_directory)
    ):
        raise UserError(
            f"{output_directory} exists, and is not an empty directory. Choose another name."
        )
    if os.path.ismount(output_directory) or output_directory == Path.cwd():
        raise UserError(f"{output_directory} cannot be replaced. Name a new directory inside it.")
    atomic_write.check_writable(output_directory.parent)
    root = output_directory.with_name(f".{output_directory.name}.partial")
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(root / "lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(
            f"Another run is building {output_directory}. Choose another name."
        ) from error
    with lock:
        for stale_directory in root.glob("run-*"):
            shutil.rmtree(stale_directory)
        # The name is unique, because a cluster's workers may still be writing for a killed run.
        work_directory = root / f"run-{uuid.uuid4().hex}"
        work_directory.mkdir()
        try:
            yield work_directory
        finally:
            shutil.rmtree(root, ignore_errors=True)
