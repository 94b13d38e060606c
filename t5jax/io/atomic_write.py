"""Atomic writes of output files, and checks of output paths before any work starts."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from t5jax.errors import UserError
from t5jax.io import storage

_MAX_NAME_LENGTH = 48  # In characters, of up to 4 bytes each; a file name can have 255 bytes.
# JSON allows these in a string, but `str.splitlines` and some editors end a line at them.
_LINE_SEPARATORS = "\x85\u2028\u2029"


def check_writable(directory: Path) -> None:
    """Raises `UserError` if `directory` cannot be created or written to."""
    existing_ancestor = next(
        filter(Path.exists, (directory.absolute(), *directory.absolute().parents))
    )
    try:
        tempfile.TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        raise UserError(f"Nothing can be written to {directory}: {error.strerror}.") from error


def check_output_file(path: Path, overwrite: bool) -> None:
    """Raises `UserError` if `path` is not writable, or is a non-empty file without `overwrite`.

    A special file, such as /dev/stdout, has no content to lose and is always accepted.
    """
    if path.is_dir():
        raise UserError(f"{path} is a directory. Specify a file.")
    if path.is_file() and path.stat().st_size and not overwrite:
        raise UserError(f"{path} exists. Choose another name, or add --overwrite.")
    if not is_special_file(path):
        check_writable(path.resolve().parent)


def is_special_file(path: Path) -> bool:
    """Whether `path` is a device or a pipe, which must be written in place."""
    return path.exists() and not path.is_file()


def get_scratch_path(path: Path, purpose: str) -> Path:
    """Returns a hidden sibling of `path`, ending in `purpose`, that collides with no user file.

    The name is deterministic, so a run reuses or replaces the file left by a killed run.
    """
    digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]
    return path.with_name(f".{path.name[:_MAX_NAME_LENGTH]}.{digest}.t5jax-{purpose}")


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` for `open`: it creates a file of mode 0600, and follows no symbolic link."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def copy_permissions(source: Path, target: Path) -> None:
    """Copies the mode and ACL, and the group and owner where the process is allowed to."""
    status = source.stat()
    with contextlib.suppress(OSError):
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    shutil.copystat(source, target)
    os.utime(target)  # `copystat` has also copied the old modification time.


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` on success, with the permissions of `path`.

    For an object store or a special file, it yields `path` itself.
    """
    if storage.is_remote(path) or is_special_file(path):  # An object store's writes are atomic.
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_scratch_path(path, "partial")
    temporary_path.unlink(missing_ok=True)
    try:
        if path.exists():  # Keep the new content private until the permissions are copied.
            os.close(open_private(temporary_path, os.O_CREAT | os.O_EXCL))
        yield temporary_path
        if path.exists():
            copy_permissions(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def encode_json(value: Any) -> str:
    """Returns `value` as JSON that every reader parses as one line, and that is valid UTF-8."""
    text = json.dumps(value, ensure_ascii=False)
    for separator in _LINE_SEPARATORS:
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    # A lone surrogate, which JSON input can hold, has no UTF-8 form; this gives its JSON escape.
    return text.encode(errors="backslashreplace").decode()
