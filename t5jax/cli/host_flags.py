"""The flags for multi-host jobs. Their names are the same as in T5X."""

import argparse
import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator

from t5jax.cli.arguments import parse_positive_int
from t5jax.errors import TransientError, UserError, get_first_line

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("multi-host (run the same command on each host)").add_argument
    add("--coordinator_address", metavar="HOST:PORT", help="the address on which process 0 listens")
    add("--process_count", type=parse_positive_int, metavar="N", help="the number of processes")
    add("--process_index", type=int, metavar="I", help="the index of this process, from 0")
    multihost_help = "detect the three flags above from the TPU slice, Slurm or Open MPI"
    add("--multihost", "--multiprocess_gpu", action="store_true", help=multihost_help)
    add(
        "--join_timeout",
        type=parse_positive_int,
        default=300,
        metavar="SECONDS",
        help="how long to wait for the other hosts to connect (default: 300)",
    )
    stall_help = "exit with status 75 after this long without progress (default: 1800)"
    add("--stall_timeout", type=parse_positive_int, metavar="SECONDS", help=stall_help)


@contextlib.contextmanager
def initialize_hosts(args: argparse.Namespace) -> Iterator[None]:
    """Connects to the other hosts and initializes the devices, for the duration of the block.

    Only the primary host reports progress and results. If the connection to another host is lost,
    the process exits with `TransientError.exit_status`.

    Raises:
        UserError: if the multi-host flags are invalid, or the devices cannot be initialized.
    """
    if "multihost" not in args:  # A single-host command.
        yield
        return
    process_flags = args.coordinator_address, args.process_count, args.process_index
    _check_process_flags(*process_flags)
    from t5jax.parallel import distributed, platform, watchdog

    watchdog.stall_timeout_seconds = args.stall_timeout or watchdog.stall_timeout_seconds
    platform.configure_process()
    if "is_reproducible" in args:
        platform.disable_autotuning()
    is_distributed = args.process_count != 1 and (args.multihost or args.coordinator_address)
    with distributed.make_join_watchdog(args.join_timeout):
        if is_distributed:
            distributed.initialize(*process_flags, timeout_seconds=2 * args.join_timeout)
        platform.initialize_devices(can_retry=not is_distributed)
        # The hosts of a TPU slice discover each other even without `distributed.initialize`.
        if distributed.get_process_count() > 1 and not is_distributed:
            raise UserError("This TPU slice has multiple hosts. Add --multihost on each of them.")
    with contextlib.ExitStack() as stack:
        if not distributed.is_primary_host():
            logging.getLogger("t5jax").setLevel(logging.ERROR)
            # Each host reads its own shard of the data, so it logs its own data warnings.
            logging.getLogger("t5jax.data").setLevel(logging.WARNING)
            stack.enter_context(contextlib.redirect_stdout(None))
        try:
            yield
            distributed.barrier()
        except Exception as error:
            if not distributed.is_connection_lost(error):
                raise
            message = "t5jax: error: Lost the connection to another host (%s)."
            log.error(message, get_first_line(error))
            os._exit(TransientError.exit_status)


def shut_down_hosts() -> None:
    """Disconnects from the other hosts, if the command has imported the distributed runtime."""
    distributed = sys.modules.get("t5jax.parallel.distributed")  # Importing JAX would be slow.
    if distributed:
        distributed.shutdown()


def _check_process_flags(address: str | None, process_count: int | None, index: int | None) -> None:
    if (address, process_count, index) == (None, None, None):
        return
    if address is None or process_count is None or index is None:
        raise UserError(
            "--coordinator_address, --process_count and --process_index must be set together."
        )
    if not re.fullmatch(r".+:\d+", address):
        raise UserError(f"--coordinator_address is {address}. Add a port, as in {address}:8476.")
    if not 0 <= index < process_count:
        raise UserError(f"--process_index is {index}, but must be from 0 to {process_count - 1}.")
