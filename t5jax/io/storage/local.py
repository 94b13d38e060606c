"""The primitives of `storage` for a local or network file system."""

import errno
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from t5jax.io.storage.patterns import EntryType, Listing

BUFFER_BYTES = 128 << 10
HAS_DIRECTORIES = True

_MISSING_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)

make_path = Path


def get_type(path: Path) -> EntryType | None:
    """Returns the type of the entry at `path`, following links, or None if there is none."""
    try:
        mode = path.stat().st_mode
    except OSError as error:
        if error.errno not in _MISSING_ERRNOS:
            raise
        return EntryType.DANGLING_LINK if path.is_symlink() else None
    if stat.S_ISDIR(mode):
        return EntryType.DIRECTORY
    return EntryType.FILE if stat.S_ISREG(mode) else EntryType.SPECIAL


def list_directory(directory: Path, prefix: str = "") -> dict[str, EntryType | None]:
    """Returns the entries whose names start with `prefix`; empty if `directory` does not exist.

    Each type is None, for unknown: only some callers need it, and it costs a system call.
    """
    try:
        return dict.fromkeys(name for name in os.listdir(directory) if name.startswith(prefix))
    except (FileNotFoundError, NotADirectoryError):
        return {}


def list_tree(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Listing]:
    """Lists `directory` and each non-hidden descendant directory, skipping symlink cycles."""
    if (real_path := directory.resolve()) in ancestors:
        return
    entries = {name: get_type(directory / name) for name in list_directory(directory)}
    yield directory, entries
    for name, entry_type in entries.items():
        if entry_type is EntryType.DIRECTORY and name[0] != "." and name != "lost+found":
            yield from list_tree(directory / name, (*ancestors, real_path))


def get_size(path: Path) -> int:
    """Returns the file's size in bytes."""
    return path.stat().st_size


def get_version(path: Path) -> object:
    """Returns the size, mtime and ctime.

    Archives and image builds can give different files one mtime, but they cannot set ctime.
    """
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def open_version(path: Path) -> tuple[io.FileIO, object]:
    """Returns an unbuffered file, and a value that changes when its content does."""
    status = path.stat()
    return path.open("rb", buffering=0), (status.st_size, status.st_mtime_ns)
