"""What both fake TPU APIs share. Worker I has the address 127.0.0.(I + 1)."""

import contextlib
import os
import signal
import subprocess
import sys

from shared_state import STATE_DIRECTORY, get_home, read_state


def get_address(index):
    return f"127.0.0.{index + 1}"


def print_values(flags, resource):
    """Prints `--format=value(...)`: fields between tabs, of which an unset one is empty."""
    keys = flags["format"].removeprefix("value(").removesuffix(")").split(",")
    print("\t".join(str(resource[key] or "") for key in keys))


def delete_disks():
    subprocess.run(["rm", "-rf", STATE_DIRECTORY / "homes"], check=True)


def require_reachable(index):
    if index in read_state("unreachable workers", []):
        print("ssh: connect to host: Connection timed out", file=sys.stderr)
        sys.exit(255)


def copy_files(paths, indices):
    for index in indices:
        require_reachable(index)
        subprocess.run(["cp", *paths, get_home(index)], check=True)


def start_shell(command, index):
    """As over ssh, a shell parses `command`, and does not inherit the caller's environment."""
    environment = {
        "HOME": str(get_home(index)),
        "PATH": f"{STATE_DIRECTORY / 'image'}:{os.environ['PATH']}",
        **{name: value for name, value in os.environ.items() if name.startswith("FAKE_")},
        "FAKE_ADDRESS": get_address(index),
    }
    return subprocess.Popen(
        ["bash", "-c", command],
        cwd=get_home(index),
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


def run_over_ssh(command, indices):
    unreachable = read_state("unreachable workers", [])
    shells = [start_shell(command, index) for index in indices if index not in unreachable]
    for signal_number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(255))
    try:
        statuses = [shell.wait() for shell in shells]
    finally:
        for shell in shells:  # Processes in the connection's session end with it.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    for index in indices:
        require_reachable(index)
    if any(statuses):
        sys.exit(max(statuses))
