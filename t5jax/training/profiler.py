"""A JAX trace of a few training steps, for TensorBoard's profile plugin or Perfetto."""

import contextlib
import logging
import tempfile
from pathlib import Path

import jax

from t5jax.io import atomic_write
from t5jax.training.file_writes import wrap_write_errors

log = logging.getLogger(__name__)

_WARMUP_STEPS = 3


class StepProfiler(contextlib.ExitStack):
    """Traces `step_count` steps of this process, after it has warmed up. Closing ends the trace.

    Args:
        run_directory: receives the trace, under `plugins/profile`.
        step_count: the number of steps to trace; 0 disables the profiler.
        first_step: the first step that this process runs.
        last_step: the last step of the run. The warm-up is shortened to fit the trace.
    """

    def __init__(self, run_directory: Path, step_count: int, first_step: int, last_step: int):
        super().__init__()
        self._run_directory = run_directory
        start_step = max(first_step, min(first_step + _WARMUP_STEPS, last_step - step_count + 1))
        self._steps = range(start_step, start_step + step_count)

    def is_boundary(self, step: int) -> bool:
        """Whether the trace begins or ends before `step`, when the devices should be idle."""
        return bool(self._steps) and step in (self._steps.start, self._steps.stop)

    def begin_step(self, step: int) -> None:
        """Starts or ends the trace if `step` is a boundary."""
        if not self.is_boundary(step):
            return
        self.close()
        if step in self._steps:
            # JAX writes only to local directories, and the run directory may be remote.
            temporary_directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self.callback(self._copy_trace, temporary_directory)
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing the input pipeline's calls would stall it.
            self.enter_context(jax.profiler.trace(temporary_directory, profiler_options=options))

    def _copy_trace(self, temporary_directory: Path) -> None:
        for source in filter(Path.is_file, temporary_directory.rglob("*")):
            target = self._run_directory / source.relative_to(temporary_directory)
            with wrap_write_errors(target), atomic_write.write_atomically(target) as temporary_path:
                temporary_path.write_bytes(source.read_bytes())
        log.info("Wrote a trace to %s.", self._run_directory / "plugins" / "profile")
