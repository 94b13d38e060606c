"""The command line."""

import argparse
import asyncio
import importlib
import subprocess
import sys
import time
from pathlib import Path

PARTS = ("checks", "decoding", "text", "step")
_DEFAULT_PEERS = Path(__file__).parents[2] / ".venv-peers"
_FIND_PEER_MODULES = """
from importlib.util import find_spec
print(*(name for name in ("torch", "transformers") if not find_spec(name)))
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description="Checks and times t5jax on one GPU, against Transformers. Run nothing else. "
        "--gin.NAME=VALUE applies to every training run and step of t5jax.",
    )
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--output-directory", type=Path, default=Path("runs/gpu_benchmark"))
    add("--only", default="", metavar="REGEX", help="only the cases whose titles match")
    add("--list", action="store_true", help="print the titles of the selected cases, and exit")
    add("--peers", type=Path, help="the peers' environment (default: .venv-peers, else this one)")
    add("--no-peers", action="store_true", help="do not run Transformers")
    add("--no-compile", action="store_true", help="run Transformers without torch.compile")
    add("--text", help="documents (default: T5JAX_TEST_DATA's, else Python's documentation)")
    add("--vocabulary", help="a SentencePiece model for --text (default: train one)")
    add("--timeout", type=float, default=570, help="seconds for the whole run (default: 570)")
    add("--compile-timeout", type=float, help="seconds to compile (default: 60%% of --timeout)")
    add("--tiny", action="store_true", help="tiny sizes on the CPU, to test the benchmark itself")
    arguments, unparsed = parser.parse_known_args()
    if unknown := [flag for flag in unparsed if not flag.startswith("--gin.")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}; choose from {', '.join(PARTS)}")
    arguments.parts = arguments.parts or PARTS
    arguments.bindings = [flag.removeprefix("--gin.") for flag in unparsed]
    arguments.compile_timeout = arguments.compile_timeout or 0.6 * arguments.timeout
    peer_python = (arguments.peers or _DEFAULT_PEERS).absolute() / "bin" / "python"
    if arguments.peers and not peer_python.exists() and not arguments.no_peers:
        parser.error(f"--peers: {peer_python} does not exist")
    arguments.peer_python = peer_python if peer_python.exists() else Path(sys.executable)
    return arguments


def check_modules(arguments: argparse.Namespace) -> None:
    """Exits with one message, where each worker would otherwise fail with a traceback."""
    required = ["gin.config_parser", "t5jax.setup.training_run", "t5jax.training.loop"]
    if "checks" in arguments.parts:
        required.append("pytest")
    try:
        for name in required:
            importlib.import_module(name)
    except ModuleNotFoundError as error:
        sys.exit(f"The module {error.name} is missing. Install it, or add it to PYTHONPATH.")
    if not arguments.no_peers and {"step", "decoding"} & set(arguments.parts):
        command = [arguments.peer_python, "-c", _FIND_PEER_MODULES]
        if missing := subprocess.check_output(command, text=True).split():
            sys.exit(
                f"{arguments.peer_python} has no {' or '.join(missing)}. Run `make peers`, or pass "
                "--peers or --no-peers."
            )


def main() -> int:
    start_time, arguments = time.monotonic(), parse_arguments()
    check_modules(arguments)

    import jax

    jax.config.update("jax_platforms", "cpu")  # Only the subprocesses use the GPU.

    from benchmarks.gpu.runner import run_benchmark
    from t5jax.errors import UserError

    try:
        return asyncio.run(run_benchmark(arguments, start_time))
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
