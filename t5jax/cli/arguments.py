"""Argument types that several commands share."""

import argparse
from pathlib import Path
from typing import Any


def parse_positive_int(text: str) -> int:
    """Parses an integer greater than 0. Raises `ArgumentTypeError` for any other text."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_local_path(text: str) -> Path:
    """Parses a local path. Raises `ArgumentTypeError` for a URL."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URL; give a local path, and copy the files")
    return Path(text)


def format_flag(name: str) -> str:
    """Returns the flag for an argparse destination: `--beam-size` for `beam_size`."""
    return f"--{name.replace('_', '-')}"


class StoreOnce(argparse.Action):
    """Rejects a repeated flag, whose last value argparse would silently keep."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option_string} may be given only once")
        setattr(namespace, self.dest, values)
