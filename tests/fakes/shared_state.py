"""What the fakes share: a directory with the state of a fake cloud or cluster."""

import fcntl
import json
import os
import sys
import time
from pathlib import Path

STATE_DIRECTORY = Path(os.environ["FAKE_STATE_DIRECTORY"])


def read_state(name, default=None):
    try:
        return json.loads((STATE_DIRECTORY / name).read_text())
    except FileNotFoundError:
        return default


def write_state(name, value):
    temporary_path = STATE_DIRECTORY / f"{name}.{os.getpid()}"
    temporary_path.write_text(json.dumps(value))
    temporary_path.replace(STATE_DIRECTORY / name)


def append_record(name, value):
    with open(STATE_DIRECTORY / f"{name}.jsonl", "a") as file:
        file.write(json.dumps(value) + "\n")


def get_home(index):
    directory = STATE_DIRECTORY / "homes" / str(index)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def wait_until(condition):
    """Also returns at the test's teardown, and raises if the test process has died."""
    while not condition() and not read_state("finish"):
        os.kill(read_state("test_pid"), 0)
        time.sleep(0.01)


def parse_flags(arguments, known_flags):
    """Pops `--name=value` and `--name` from the front of `arguments`, and rejects unknown names.

    In `known_flags`, the name of a flag that takes a value ends in `=`.
    """
    flags = {}
    while arguments and arguments[0].startswith("-"):
        name, equals, value = arguments.pop(0).removeprefix("--").partition("=")
        if name + equals not in known_flags.split():
            sys.exit(f"unrecognized option: {name}{equals}")
        flags[name] = value
    return flags


def pop_fault(verb):
    with open(STATE_DIRECTORY / "faults.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if faults := read_state(f"faults for {verb}"):
            write_state(f"faults for {verb}", faults[1:])
            return faults[0]
    return None


def handle_call(verb, flags, action, error_message):
    """Records a call and runs `action`, unless the test has injected a fault for `verb`.

    "error" fails before the action, "lost reply" fails after it, "hang" lasts until the caller's
    timeout, and "pause" delays the action until the test resumes it.
    """
    timeout = int(os.environ.pop("FAKE_TIMEOUT", 0))
    append_record("calls", {"verb": verb, "timeout": timeout, **flags})
    fault = pop_fault(verb)
    if fault == "hang":
        wait_until(lambda: timeout)
        sys.exit(124)
    if fault == "pause":
        write_state(f"paused {verb}", True)
        wait_until(lambda: not read_state(f"paused {verb}"))
    if fault == "lost reply":
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if fault != "error":
        action()
    if fault in ("error", "lost reply"):
        sys.exit(error_message)
