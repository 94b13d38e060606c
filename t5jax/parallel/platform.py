"""Process-wide JAX, XLA and allocator settings, and device initialization."""

import contextlib
import functools
import gc
import importlib.util
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.extend.backend
from jax._src import compilation_cache

from t5jax.errors import TransientError, UserError, get_first_line, retry_transient
from t5jax.parallel import allocator
from t5jax.parallel.device_info import GPU_MEMORY_FRACTION

_COMPILATION_CACHE_BYTES = 4 << 30
_GC_THRESHOLD = 200_000  # A block of examples has nearly this many objects, and no cycles.


def get_cache_directory() -> Path:
    """Returns the directory for compiled programs and the results of kernel checks."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "t5jax"


def use_only_cpu() -> None:
    """Stops JAX from opening accelerators, which a job may be using. Call it before JAX starts."""
    jax.config.update("jax_platforms", "cpu")


def add_xla_flag(name: str, value: str) -> None:
    """Adds a flag to `XLA_FLAGS`, unless the user has set it. Call it before JAX starts."""
    flags = os.environ.get("XLA_FLAGS", "")
    if f"--{name}" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{name}={value}".strip()


def disable_autotuning() -> None:
    """Makes GPU programs identical in every process. Call it before JAX starts.

    This also covers the decoding programs of evaluation, whose metrics select the best step.
    """
    add_xla_flag("xla_gpu_autotune_level", "0")
    add_xla_flag("xla_gpu_enable_triton_gemm", "false")  # Those kernels are slow unless tuned.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def initialize_devices(can_retry: bool) -> None:
    """Initializes JAX's backends.

    Args:
        can_retry: whether to retry a transient failure. It must be False on multiple hosts, which
            exchange their device lists only once.

    Raises:
        TransientError: if a backend fails, as when the previous job still holds a device.
        UserError: if `JAX_PLATFORMS` is invalid.
    """

    def initialize_backends() -> None:
        try:
            jax.devices()
        except RuntimeError as error:
            # Otherwise the next call would return the backends before the failed one: the CPU.
            jax.extend.backend.clear_backends()
            message = f"The devices cannot be opened: {get_first_line(error)}"
            # A backend failure has a status code. Any other error is an invalid JAX_PLATFORMS.
            if not isinstance(error.__context__, jax.errors.JaxRuntimeError):
                raise UserError(message) from error
            raise TransientError(f"{message} Is another process using them?") from error

    if can_retry:
        retry_transient(initialize_backends)
    else:
        initialize_backends()


def _evict_unreadable_entries(read_entry: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `read_entry` to delete a corrupt cache entry, which JAX would warn of on every run."""

    def read_or_evict(cache_key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read_entry(cache_key, *args, **kwargs)
        except Exception:  # Each decompressor and each backend has its own errors.
            with contextlib.suppress(OSError):
                Path(jax.config.jax_compilation_cache_dir, f"{cache_key}-cache").unlink()
                return None, None
            raise

    return read_or_evict


@functools.cache
def configure_process() -> None:
    """Tunes the garbage collector, compilation cache and allocator. Call it before JAX starts."""
    gc.set_threshold(_GC_THRESHOLD)
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory()))
        jax.config.update("jax_compilation_cache_max_size", _COMPILATION_CACHE_BYTES)
    compilation_cache.get_executable_and_time = _evict_unreadable_entries(
        compilation_cache.get_executable_and_time
    )
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # With asynchronous dispatch, the CPU backend serializes the computations of several threads.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX rejects having both variables set.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
    # Asking JAX for its devices would start its threads, and each would keep its own malloc arena.
    has_plugin = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if (jax.config.jax_platforms == "cpu" or not has_plugin) and platform.libc_ver()[0] == "glibc":
        allocator.tune_heap()
