"""The `checkpoint_<step>` directories of a run and its `best` link, but not their contents."""

import logging
import re
from pathlib import Path

from t5jax.checkpoints.discovery import (
    BEST_LINK_NAME,
    COMMIT_FILE,
    list_committed_checkpoints,
    list_step_directories,
)
from t5jax.checkpoints.native import TEMPORARY_SUFFIX
from t5jax.errors import retry_transient
from t5jax.io import storage
from t5jax.parallel import distributed
from t5jax.training.file_writes import wrap_write_errors
from t5jax.training.progress import TrainProgress
from t5jax.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

_CHECKPOINT_NAME_PATTERN = re.compile(rf"checkpoint_\d+({re.escape(TEMPORARY_SUFFIX)}.*)?")


class CheckpointDirectories:
    """Lists, links and deletes checkpoints. Every host calls each method, and only host 0 writes.

    Args:
        run_directory: must be locked during any method that writes.
        keep_count: the number of latest checkpoints that `prune_checkpoints` keeps; None for all.
    """

    def __init__(self, run_directory: RunDirectory, keep_count: int | None):
        self.run_directory = run_directory
        self._root = run_directory.path
        self._keep_count = keep_count
        self._linked_step: int | None = None

    def get_path(self, step: int) -> Path:
        """Returns the directory of the checkpoint of `step`, which need not exist."""
        return self._root / f"checkpoint_{step}"

    def list_steps(self) -> list[int]:
        """Collective. Returns the steps of the committed checkpoints, in ascending order."""
        # All hosts use the listing of host 0, since listings can lag on a network file system.
        return distributed.gather_values(list(list_committed_checkpoints(self._root)))[0]

    def link_best(self, step: int | None) -> None:
        """Points `best` at `step`, or removes the link if `step` is None or has no checkpoint."""
        if not distributed.is_primary_host():
            return
        target = None if step is None else self.get_path(step)
        if target and not storage.exists(target):
            step = target = None
        if target and step == self._linked_step:
            return
        link_path = self._root / BEST_LINK_NAME
        if storage.is_directory(link_path) and not storage.is_symlink(link_path):
            # Copying the run has dereferenced the symlink.
            self._rename_with_suffix(link_path, "copy")
        self.run_directory.check_lock()
        with wrap_write_errors(link_path):
            if target:
                retry_transient(lambda: storage.create_link(link_path, target.name))
            else:
                retry_transient(lambda: link_path.unlink(missing_ok=True))
        self._linked_step = step

    def prune_checkpoints(self, progress: TrainProgress) -> None:
        """Deletes `progress.temporary_steps`, and all checkpoints but the latest `keep_count`.

        It always keeps `progress.best_step`, and the latest two, so that a restore can fall back.
        """
        if not distributed.is_primary_host():
            return
        paths = list_step_directories(self._root)
        steps = list(paths)
        old_steps = steps[: -self._keep_count] if self._keep_count else []
        expired_steps = {*progress.temporary_steps, *old_steps} - {progress.best_step}
        for step in expired_steps.intersection(steps[:-2]):
            self._remove_directory(paths[step])

    def remove_uncommitted(self) -> None:
        """Collective. Deletes the partial directories of an interrupted save or deletion."""
        with distributed.synchronize_errors():
            if not distributed.is_primary_host():
                return
            committed = list_committed_checkpoints(self._root).values()
            for path in storage.list_children(self._root):
                if (
                    _CHECKPOINT_NAME_PATTERN.fullmatch(path.name)
                    and path not in committed
                    and path.is_dir()
                ):
                    log.info("Removing %s, whose saving or deletion was interrupted.", path)
                    self._remove_directory(path)

    def mark_corrupt(self, steps: list[int]) -> None:
        """Collective. Renames each of `steps` to `checkpoint_<step>.damaged`, which is kept."""
        with distributed.synchronize_errors():
            if distributed.is_primary_host():
                for step in steps:
                    self._rename_with_suffix(self.get_path(step), "damaged")

    def _remove_directory(self, path: Path) -> None:
        self.run_directory.check_lock()
        if not (storage.is_remote(path) or TEMPORARY_SUFFIX in path.name):
            target = path.with_name(f"{path.name}{TEMPORARY_SUFFIX}-deleting")
            storage.rename_directory(path, target, commit_filename=COMMIT_FILE)
            path = target
        storage.remove_directory(path, commit_filename=COMMIT_FILE)

    def _rename_with_suffix(self, path: Path, suffix: str) -> None:
        name = f"{path.name}.{suffix}"
        existing_count = sum(
            other.name.startswith(name) for other in storage.list_children(self._root)
        )
        self.run_directory.check_lock()
        storage.rename_directory(
            path, self._root / f"{name}{existing_count or ''}", commit_filename=COMMIT_FILE
        )
