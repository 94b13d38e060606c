"""Asynchronous checkpoint saving.

docs/checkpoints.md says why this uses Orbax's `AsyncCheckpointer` and not `CheckpointManager`.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from t5jax.checkpoints import native
from t5jax.checkpoints.discovery import list_step_directories
from t5jax.checkpoints.metadata import TrainingMetadata
from t5jax.errors import describe_error
from t5jax.model import ModelConfig
from t5jax.parallel import distributed
from t5jax.parallel.watchdog import Watchdog
from t5jax.training.checkpoint_directories import CheckpointDirectories
from t5jax.training.file_writes import WriteError, wrap_write_errors
from t5jax.training.log_files import LogFiles
from t5jax.training.progress import TrainProgress
from t5jax.training.step import TrainState
from t5jax.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class CheckpointSaver(contextlib.AbstractContextManager):
    """Saves one checkpoint at a time, then links `best` and prunes. All methods are collective.

    Exiting the context waits for the pending save.

    Args:
        checkpoints: the directories to save to.
        log_files: synced before each commit, so that they include every saved step.
        model_config: stored in each checkpoint.
        vocabulary: stored in each checkpoint.
        build_metadata: returns the metadata to store for a `TrainProgress`. It may be collective.
        restored_step: the step that the run resumes from, which is not saved again; else 0.
    """

    def __init__(
        self,
        checkpoints: CheckpointDirectories,
        log_files: LogFiles,
        model_config: ModelConfig,
        vocabulary: Vocabulary,
        build_metadata: Callable[[TrainProgress], TrainingMetadata],
        restored_step: int,
    ):
        self._checkpoints = checkpoints
        self._log_files = log_files
        self._build_metadata = build_metadata
        self._saved_step = restored_step
        self._writer = native.CheckpointWriter(model_config, vocabulary, self._prepare_commit)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending_save: Future[None] | None = None

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # A failed save must not mask the exception that is already propagating.
        with contextlib.suppress(OSError) if error_type else contextlib.nullcontext():
            self.wait_until_finished()

    def save(self, state: TrainState, progress: TrainProgress, is_temporary: bool) -> None:
        """Starts a save. Returns once `state` is in host memory, so that it may be donated.

        Args:
            state: the result of `Trainer.unstack_state`.
            progress: the progress at `state.step`. Its `temporary_steps` are updated in place.
            is_temporary: whether to prune the checkpoint as soon as there are two later ones.

        Raises:
            WriteError: this save cannot start, or the previous one has failed.
        """
        self.wait_until_finished()
        if progress.step == self._saved_step:  # It may have been saved before it was evaluated.
            self._checkpoints.link_best(progress.best_step)
            return
        existing_steps = list_step_directories(self._checkpoints.run_directory.path)
        progress.temporary_steps = [
            step for step in progress.temporary_steps if step in existing_steps
        ]
        if is_temporary:
            progress.temporary_steps.append(progress.step)
        metadata = self._build_metadata(progress)
        items = {"weights": state.params, "optimizer": state.optimizer_state}
        if state.scaling:
            items["scaling"] = state.scaling
        path = self._checkpoints.get_path(progress.step)
        self._checkpoints.run_directory.check_lock()
        try:
            finish_write = self._writer.start_save(path, progress.step, items, metadata)
        except (OSError, ValueError) as error:
            if distributed.is_connection_lost(error):
                raise
            raise WriteError(path, error) from error
        self._pending_save = self._executor.submit(
            self._finish_save, path, finish_write, dataclasses.replace(progress)
        )

    def wait_until_finished(self) -> None:
        """Blocks until the pending save, if any, has ended. Raises its error if it has failed."""
        if self._pending_save:
            pending_save, self._pending_save = self._pending_save, None
            with Watchdog.pause_all():
                pending_save.result()

    def check_for_errors(self) -> None:
        """Raises the error of a save that has failed. It does not block."""
        if self._pending_save and self._pending_save.done():
            self.wait_until_finished()

    def _prepare_commit(self) -> None:
        self._log_files.sync()
        self._checkpoints.run_directory.check_lock()

    def _finish_save(
        self, path: Path, finish_write: Callable[[], None], progress: TrainProgress
    ) -> None:
        with wrap_write_errors(path):
            finish_write()
        self._saved_step = progress.step
        log.info("Saved %s", path)
        self._checkpoints.link_best(progress.best_step)
        try:
            self._checkpoints.prune_checkpoints(progress)
        except Exception as error:  # The exceptions of gcsfs have no common base class.
            message = f"{path} is saved, but an older checkpoint cannot be removed"
            # Not a UserError: the loop handles one with a save, which needs all hosts.
            raise OSError(f"{message} ({describe_error(error)}).") from error
