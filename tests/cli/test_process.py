"""The command as a real process: signals, the terminal, and isolation from the network."""

import os
import pty
import random
import signal
import time

import pytest

from t5jax.checkpoints.discovery import list_committed_checkpoints
from tests import support
from tests.support import (
    assert_checkpoints_identical,
    read_last_logged_step,
    read_metrics_without_timings,
    start_t5jax,
    wait_for_exit,
    wait_until,
)

LONG_RUN_SETTINGS = {"TRAIN_STEPS": 600, "SAVE_PERIOD": 50, "EVAL_PERIOD": 40, "LOG_PERIOD": 7}


@pytest.mark.slow
def test_resume_after_sigkill_is_bitwise_identical(run_cli, make_tiny_flags, tmp_path):
    kill_count = 20
    uninterrupted, run = tmp_path / "uninterrupted", tmp_path / "run"
    settings = {**LONG_RUN_SETTINGS, "TRAIN_STEPS": 150 * (kill_count + 1)}
    run_cli("train", *make_tiny_flags(**settings, MODEL_DIR=uninterrupted))
    assert "DROPOUT_RATE = 0.1" in (uninterrupted / "config.gin").read_text()
    assert "Data.pack = True" in (uninterrupted / "config.gin").read_text()
    rng, interrupted_save_count = random.Random(kill_count), 0
    for kill_index in range(kill_count):
        process = start_t5jax("train", *make_tiny_flags(**settings))
        target_step = 150 * kill_index + rng.randint(1, 90)
        if kill_index % 4 == 3:
            time.sleep(rng.uniform(0.5, 4))  # While it starts, restores or compiles.
        else:
            wait_until(
                lambda target_step=target_step: read_last_logged_step(run) >= target_step, process
            )
        if kill_index % 2 == 0:
            wait_until(lambda: any(run.glob("*.orbax-checkpoint-tmp*")), process)
        process.kill()
        wait_for_exit(process, -signal.SIGKILL)
        interrupted_save_count += any(run.glob("*.orbax-checkpoint-tmp*"))
    wait_for_exit(start_t5jax("train", *make_tiny_flags(**settings)))
    assert interrupted_save_count
    assert_checkpoints_identical(run, uninterrupted)
    assert read_metrics_without_timings(run) == read_metrics_without_timings(uninterrupted)
    assert not list(run.glob("*tmp*"))


def test_sigint_and_sigterm_save_and_exit(run_cli, make_tiny_flags, tmp_path):
    uninterrupted, run = tmp_path / "uninterrupted", tmp_path / "run"
    settings = {**LONG_RUN_SETTINGS, "TRAIN_STEPS": 1000, "SAVE_PERIOD": 5000}
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        target_step = read_last_logged_step(run) + 20
        process = start_t5jax("train", *make_tiny_flags(**settings))
        wait_until(
            lambda target_step=target_step: read_last_logged_step(run) >= target_step, process
        )
        process.send_signal(signal_number)
        _, stderr = wait_for_exit(process, 128 + signal_number, timeout_seconds=20)
        assert "The same command resumes" in stderr
        assert max(list_committed_checkpoints(run)) >= target_step
    run_cli("train", *make_tiny_flags(**settings))
    run_cli("train", *make_tiny_flags(**settings, MODEL_DIR=uninterrupted))
    assert_checkpoints_identical(run, uninterrupted)
    assert read_metrics_without_timings(run) == read_metrics_without_timings(uninterrupted)


def test_sigint_during_startup_exits_without_traceback(make_tiny_flags):
    process = start_t5jax("train", *make_tiny_flags())
    assert process.stderr.readline().startswith("Model:")
    process.send_signal(signal.SIGINT)
    wait_for_exit(process, -signal.SIGINT, timeout_seconds=5)


def test_process_exits_after_grace_period():
    code = """
import os, signal, time
from t5jax.training import preemption
preemption._GRACE_PERIOD_SECONDS[signal.SIGINT] = 0.2
if (child := os.fork()) == 0:
    with preemption.PreemptionHandler().handle_signals():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(60)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert support.run_python(code).strip() == "130"


def test_terminal_shows_progress_bar(make_tiny_flags):
    controller_fd, terminal_fd = pty.openpty()
    os.system(f"stty -F {os.ttyname(terminal_fd)} cols 100 rows 24")
    wait_for_exit(start_t5jax("train", *make_tiny_flags(), stderr=terminal_fd))
    screen = os.read(controller_fd, 1 << 16).decode()
    assert "100%|" in screen
    assert "| 6/6, loss " in screen
    assert "tokens/s, 00:00 left" in screen
    assert "Step 2/6" not in screen


def test_local_files_need_neither_tensorflow_nor_the_network(make_tiny_flags, corpus, tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "seqio", "tensorflow_datasets"]))
def forbid_network(event, args):
    assert event not in ("socket.connect", "socket.getaddrinfo"), args
sys.addaudithook(forbid_network)
from t5jax.cli.main import main
assert "jax" not in sys.modules
print([main([command, *sys.argv[1:]]) for command in ("preview", "train")], main(["tasks"]))
sys.stderr = sys.stdout
main(["preview", "--gin.MIXTURE_OR_TASK_NAME=c4_span_corruption", sys.argv[-1]])
"""
    flags = make_tiny_flags()
    flags.sort(key=lambda flag: "VOCABULARY_PATH" in flag)
    *_, statuses, message = support.run_python(code, *flags).splitlines()
    assert statuses == "[0, 0] 0"
    assert "need TensorFlow, which cannot be imported" in message
