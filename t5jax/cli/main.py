"""The entry point: dispatches to a command, and reports a user error as one message."""

import argparse
import contextlib
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

import tqdm

from t5jax import __version__
from t5jax.cli import (
    audit,
    bench,
    clean,
    embed,
    evaluate,
    export,
    gin_flags,
    host_flags,
    plan,
    predict,
    preview,
    report,
    score,
    tasks,
    train,
    vocab,
)
from t5jax.errors import Fault, UserError, classify_error, describe_error, get_exit_status

_COMMANDS = {
    "train": train,
    "preview": preview,
    "plan": plan,
    "bench": bench,
    "eval": evaluate,
    "predict": predict,
    "score": score,
    "embed": embed,
    "export": export,
    "clean": clean,
    "vocab": vocab,
    "report": report,
    "audit": audit,
    "tasks": tasks,
}
_MESSAGES_BY_FAULT = {
    Fault.TRANSIENT: "A device, disk or server is unavailable ({}). Run the same command again.",
    Fault.PERMANENT: "A device, disk or server rejected a request ({}).",
    Fault.MEMORY: "Out of memory ({}). Use a smaller model or batch, or a host with more memory.",
}
_T5X_USAGE_HINT = (
    "instead of T5X's eval and infer with their gin files, run: t5jax eval --checkpoint "
    "CHECKPOINT_PATH --module MIXTURE_OR_TASK_MODULE --task MIXTURE_OR_TASK_NAME --split test "
    "--output-dir OUTPUT_DIR"
)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parses `argv`, without the program name. The result's `run_command` runs the command."""
    parser = argparse.ArgumentParser(
        prog="t5jax", description="Pretrain, fine-tune and evaluate T5 and mT5."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run_command=module.run_command)
        module.add_arguments(command)
    has_gin_flag = any(argument.startswith("--gin") for argument in argv)
    if argv and (argv[0] == "infer" or (argv[0] == "eval" and has_gin_flag)):
        parser.error(_T5X_USAGE_HINT)
    return parser.parse_args(gin_flags.expand_gin_flags(argv))


def main(argv: Sequence[str]) -> int:
    """Runs the command in `argv` and returns its exit status."""
    args = parse_arguments(argv)
    log = logging.getLogger("t5jax")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [logging.StreamHandler()], False
    try:
        with host_flags.initialize_hosts(args):
            status = args.run_command(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as error:
        log.error("t5jax: error: %s", error)
        return get_exit_status(error)
    except Exception as error:
        fault = classify_error(error)
        if fault not in _MESSAGES_BY_FAULT:
            raise
        log.error("t5jax: error: %s", _MESSAGES_BY_FAULT[fault].format(describe_error(error)))
        return get_exit_status(error)
    return status


def run() -> NoReturn:
    """The console script: configures the process, runs `main` and exits."""
    # Outside the training loop no cleanup is needed, and Python's default handler would not run
    # until a compilation finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Each reader of a corpus keeps up to 32 files open.
    with contextlib.suppress(ValueError):  # macOS enforces a lower limit than it reports.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # tqdm's default lock is a semaphore, which Python would report as leaked at the exit below.
    tqdm.tqdm.set_lock(threading.RLock())
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    status = main(sys.argv[1:])
    # All output is written, so skip the interpreter's shutdown: a tf.data iterator over a Python
    # generator can make it hang.
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()
    host_flags.shut_down_hosts()
    os._exit(status)
