"""The flags that configure a run. Their names are the same as in T5X."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It imports JAX.
    from t5jax.config.schema import ExperimentConfig


def expand_gin_flags(argv: Sequence[str]) -> list[str]:
    """Returns `argv` with each `--gin.NAME=VALUE` rewritten as `--gin_bindings=NAME=VALUE`."""
    return [
        f"--gin_bindings={arg.removeprefix('--gin.')}" if arg.startswith("--gin.") else arg
        for arg in argv
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_repeatable(flag: str, metavar: str, help_text: str) -> None:
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=help_text)

    add_repeatable(
        "--gin_file", "FILE", "a gin file; may be repeated, and later files override earlier ones"
    )
    add_repeatable(
        "--gin_bindings", "NAME=VALUE", "overrides the gin files; also written --gin.NAME=VALUE"
    )
    add_repeatable("--gin_search_paths", "A,B", "additional directories to search for gin files")
    add_repeatable("--seqio_additional_cache_dirs", "A,B", "directories with SeqIO's task caches")
    parser.add_argument("--tfds_data_dir", metavar="DIR", help="the TFDS data directory")
    for ignored in ("--alsologtostderr", "--logtostderr"):
        parser.add_argument(ignored, action="store_true", help=argparse.SUPPRESS)


def load_config(args: argparse.Namespace) -> "ExperimentConfig":
    """Parses the gin flags in `args`. Raises `UserError` if a setting is invalid."""
    from t5jax.config import parsing

    return parsing.load_config(
        args.gin_file,
        args.gin_bindings,
        _split_comma_lists(args.gin_search_paths),
        tfds_data_dir=args.tfds_data_dir,
        cache_dirs=_split_comma_lists(args.seqio_additional_cache_dirs),
    )


def _split_comma_lists(lists: Sequence[str]) -> list[str]:
    return [item for items in lists for item in items.split(",") if item]
