"""Transient errors are retried, then exit with status 75; they are not reported as corruption."""

import errno
import fcntl
import gzip
import io
import json
import os
import shutil
import threading
import warnings
from pathlib import Path

import jax
import jax.extend.backend
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental.compilation_cache import compilation_cache

from t5jax import errors
from t5jax.checkpoints import array_readers, native
from t5jax.checkpoints.discovery import list_committed_checkpoints
from t5jax.errors import Fault, TransientError, UserError, classify_error
from t5jax.io import files, storage
from t5jax.io.storage import local
from t5jax.parallel import platform, watchdog
from t5jax.training import lock, preemption
from tests import support

OLD_CHECKPOINT = support.FIXTURES / "format_1" / "checkpoint_4"


@pytest.fixture(autouse=True)
def retry_without_delay(monkeypatch):
    monkeypatch.setattr(errors, "_RETRY_DELAYS_SECONDS", (0, 0))


def make_os_error(error_number, filename=None):
    return OSError(error_number, os.strerror(error_number), filename)


def wrap_like_orbax(cause):
    error = Exception("Encountered error while reading array index: (slice(None),).")
    error.__cause__ = cause
    return error


def inject_fault(monkeypatch, owner, name, error, count=float("inf")):
    """Makes the first `count` calls of `owner.name` raise `error`. Returns the list of calls."""
    original, calls = getattr(owner, name), []

    def fail_or_call(*args, **kwargs):
        calls.append(args)
        if len(calls) <= count:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, fail_or_call)
    return calls


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (make_os_error(errno.ESTALE), Fault.TRANSIENT),
        (make_os_error(errno.EIO, "/data/Permission denied"), Fault.TRANSIENT),
        (make_os_error(errno.EACCES, "/data/UNAVAILABLE"), Fault.PERMANENT),
        (make_os_error(errno.ENOSPC), Fault.PERMANENT),
        (make_os_error(errno.ENOENT, "/data/Stale file handle"), Fault.DATA),
        (MemoryError(), Fault.MEMORY),
        (ValueError("DATA_LOSS: Error reading /runs/ABORTED: /d/1"), Fault.DATA),
        (ValueError(f"UNKNOWN: Failed to read [os_error_code='{errno.EIO}']"), Fault.TRANSIENT),
        (ValueError(f"OUT_OF_RANGE: Too large [os_error_code='{errno.EFBIG}']"), Fault.PERMANENT),
        (jax.errors.JaxRuntimeError("UNAVAILABLE: Socket closed"), Fault.TRANSIENT),
        (ValueError("the column UNAVAILABLE: is empty"), Fault.UNKNOWN),
        (KeyError("UNAVAILABLE: "), Fault.UNKNOWN),
    ],
)
def test_errors_are_classified_by_code_and_cause_not_by_path(error, expected):
    assert classify_error(error) is expected
    assert classify_error(wrap_like_orbax(error)) is expected


@pytest.mark.parametrize(
    "cause", [make_os_error(errno.EIO), ValueError("UNAVAILABLE: Service Unavailable")]
)
def test_transient_restore_error_is_retried(monkeypatch, cause):
    monkeypatch.delattr(array_readers, "_combine_parts")  # The other reader must not be needed.
    handler = ocp.PyTreeCheckpointHandler
    calls = inject_fault(monkeypatch, handler, "restore", wrap_like_orbax(cause), count=1)
    assert support.load_model_and_params(OLD_CHECKPOINT)[1]
    assert len(calls) == 2


def test_persistent_restore_errors_exit_75_and_rename_nothing(
    run_cli, make_tiny_flags, tmp_path, monkeypatch
):
    run_cli("train", *make_tiny_flags(SAVE_PERIOD=4))
    for cause in (make_os_error(errno.EIO), MemoryError(), RuntimeError("unknown")):
        with monkeypatch.context() as patch:
            inject_fault(patch, ocp.PyTreeCheckpointHandler, "restore", wrap_like_orbax(cause))
            inject_fault(patch, array_readers, "_combine_parts", cause)
            stderr = run_cli("train", *make_tiny_flags(SAVE_PERIOD=4, TRAIN_STEPS=8), status=75).err
        assert "checkpoint_6 could not be loaded" in stderr
        assert list(list_committed_checkpoints(tmp_path / "run")) == [4, 6]


def test_hanging_restore_times_out(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(native, "_BASE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(array_readers, "read_with_orbax", lambda *args: release.wait())
    with pytest.raises(TransientError, match="timed out"):
        support.load_model_and_params(OLD_CHECKPOINT)
    release.set()


def test_save_timeout_grows_with_state_size():
    state = {"weights": {"kernel": jax.ShapeDtypeStruct((11_000, 1_000_000), np.float32)}}
    seconds_at_10_megabytes_a_second = 4400
    assert native.get_timeout_seconds(state) > seconds_at_10_megabytes_a_second


def test_corruption_in_transit_is_recovered(monkeypatch):
    expected, read = support.load_model_and_params(OLD_CHECKPOINT)[1], array_readers.read_with_orbax
    monkeypatch.setattr(
        array_readers, "read_with_orbax", lambda *args: {n: a + 1 for n, a in read(*args).items()}
    )
    support.assert_close(support.load_model_and_params(OLD_CHECKPOINT)[1], expected, 0)


@pytest.mark.parametrize("corruption", ["delete", "truncate", "zero"])
@pytest.mark.parametrize("pattern", ["manifest/metadata", "weights/*_0/d/*", "weights/**/*.ocdbt"])
def test_corruption_in_storage_is_detected(tmp_path, pattern, corruption):
    checkpoint = shutil.copytree(OLD_CHECKPOINT, tmp_path / "checkpoint_4")
    for path in checkpoint.glob(pattern):
        content = path.read_bytes()
        tail = bytes(len(content) - 20) if corruption == "zero" else b""
        path.write_bytes(content[:20] + tail)
        if corruption == "delete":
            path.unlink()
    with pytest.raises(native.CorruptCheckpointError):
        support.load_model_and_params(checkpoint)


def make_handles_stale(monkeypatch, path, read_count):
    """Each handle of `path` fails after `read_count` reads."""
    open_version = local.open_version

    class StaleFile(io.FileIO):
        remaining_reads = read_count

        def readinto(self, buffer):
            self.remaining_reads -= 1
            if self.remaining_reads < 0:
                self.seek(7, io.SEEK_CUR)  # A failed read may have moved the offset.
                raise make_os_error(errno.ESTALE)
            return super().readinto(buffer)

    def open_stale(opened_path):
        file, version = open_version(opened_path)
        if opened_path != path:
            return file, version
        file.close()
        return StaleFile(path), version

    monkeypatch.setattr(local, "open_version", open_stale)
    monkeypatch.setattr(local, "BUFFER_BYTES", 512)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_stale_handle_is_reopened_at_same_offset(tmp_path, monkeypatch, name):
    expected = [f"{text}\n" for text in support.generate_documents(5000)]
    content = "".join(expected).encode()
    path = tmp_path / name
    path.write_bytes(gzip.compress(content) if "gz" in name else content)
    make_handles_stale(monkeypatch, path, read_count=1)
    assert list(files.iterate_lines(path)) == expected


def test_replaced_file_is_not_reopened(tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_text("old\n" * 1000)
    make_handles_stale(monkeypatch, path, read_count=1)
    lines = files.iterate_lines(path)
    next(lines)
    path.write_text("newer\n" * 1000)
    with pytest.raises(TransientError, match="has changed since it was opened"):
        list(lines)


def test_unreadable_corpus_exits_75(run_cli, make_tiny_flags, corpus, monkeypatch):
    make_handles_stale(monkeypatch, corpus, read_count=0)
    assert f"{corpus} cannot be read" in run_cli("train", *make_tiny_flags(), status=75).err


def test_transient_listing_error_drops_no_shard(tmp_path, monkeypatch):
    expected = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path in expected:
        path.touch()
    for owner, name in ((os, "listdir"), (Path, "stat")):
        with monkeypatch.context() as patch:
            inject_fault(patch, owner, name, make_os_error(errno.ESTALE), count=1)
            assert storage.glob_files_in(tmp_path, "*.txt") == expected


def test_pruning_error_is_retried_then_exits_75(run_cli, make_tiny_flags, tmp_path, monkeypatch):
    flags = make_tiny_flags(SAVE_PERIOD=2, KEEP_CHECKPOINTS=2)
    with monkeypatch.context() as patch:
        inject_fault(patch, shutil, "rmtree", make_os_error(errno.ESTALE))
        assert "checkpoint_6 is saved, but an older" in run_cli("train", *flags, status=75).err
    inject_fault(monkeypatch, shutil, "rmtree", make_os_error(errno.EBUSY), count=1)
    run_cli("train", *flags, "--gin.TRAIN_STEPS=8")
    names = sorted(path.name for path in (tmp_path / "run").glob("checkpoint_*"))
    assert names == ["checkpoint_6", "checkpoint_8"]


def test_busy_device_is_retried_then_exits_75(run_cli, make_tiny_flags, monkeypatch):
    error = RuntimeError("Unable to initialize backend 'tpu'")
    error.__context__ = jax.errors.JaxRuntimeError("UNKNOWN: Device or resource busy")
    monkeypatch.setattr(jax.extend.backend, "clear_backends", lambda: None)
    calls = inject_fault(monkeypatch, jax, "devices", error, count=4)
    assert "The devices cannot be opened" in run_cli("train", *make_tiny_flags(), status=75).err
    platform.initialize_devices(can_retry=True)
    assert len(calls) == 5


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_lease_excludes_live_run_and_expires_without_flock(tmp_path, monkeypatch, error_number):
    inject_fault(monkeypatch, fcntl, "flock", make_os_error(error_number))
    monkeypatch.setattr(lock, "_RENEWAL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_LEASE_TIMEOUT_SECONDS", 0.2)
    (tmp_path / ".lease").write_text("a node that has crashed")
    with lock.DirectoryLock(tmp_path).acquire():
        assert f"process {os.getpid()}" in (tmp_path / ".lease").read_text()
        monkeypatch.setattr(lock, "_LEASE_TIMEOUT_SECONDS", 60)
        with pytest.raises(lock.DirectoryInUseError), lock.DirectoryLock(tmp_path).acquire():
            pass
    assert not (tmp_path / ".lease").exists()


def test_stalled_loop_exits_75(monkeypatch):
    statuses, exited = [], threading.Event()

    def record_exit(status):
        statuses.append(status)
        exited.set()
        threading.Event().wait()

    monkeypatch.setattr(os, "_exit", record_exit)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "stall_timeout_seconds", 0.02)
    handler = preemption.PreemptionHandler()
    with watchdog.Watchdog.pause_all(), handler.handle_signals():
        assert not exited.wait(0.3)
    handler = preemption.PreemptionHandler()
    with handler.handle_signals():
        handler.check_for_signal()
        assert exited.wait(60)
    assert statuses == [75]


def test_truncated_compilation_cache_entry_is_replaced(tmp_path):
    def compile_program():
        jax.jit(lambda x: x * 3 + 1).lower(np.float32(1)).compile()

    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    previous = {name: getattr(jax.config, name) for name in settings}

    def apply_settings(values):
        compilation_cache.reset_cache()
        for name, value in values.items():
            jax.config.update(name, value)

    apply_settings(settings)
    try:
        compile_program()
        (entry,) = tmp_path.glob("*-cache")
        entry.write_bytes(entry.read_bytes()[:50])
        with warnings.catch_warnings(action="error"):
            compile_program()
        assert entry.stat().st_size > 50
    finally:
        apply_settings(previous)


@pytest.mark.parametrize("document_count", [0, 20_000])
def test_gzip_bomb_is_rejected_before_parsing(tmp_path, document_count):
    prefix = "".join(
        json.dumps(text) + "\n" for text in support.generate_documents(document_count)
    ).encode()
    member = gzip.compress(b"a\n" * (1 << 20))
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress(prefix, 1) + member * 500)
    with files.open_bytes(path) as file:
        assert file.read(len(prefix)) == prefix
    with (
        pytest.raises(UserError, match="compression ratio exceeds"),
        files.open_bytes(path) as file,
    ):
        file.read(len(prefix) + (10 << 20))


def test_repetitive_gzip_is_read_completely(tmp_path):
    expected = b"a\n" * (5 << 20) + np.random.default_rng(0).bytes(300_000)
    path = tmp_path / "a.gz"
    path.write_bytes(gzip.compress(expected, 1))
    with files.open_bytes(path) as file:
        assert b"".join(iter(lambda: file.read(1 << 20), b"")) == expected
