"""List the tasks and mixtures."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--module",
        action="append",
        default=[],
        help="also list the tasks that this module registers",
    )


def run_command(args: argparse.Namespace) -> None:
    from t5jax import tasks
    from t5jax.data.config import DataConfig
    from t5jax.data.objectives.span_corruption import SpanCorruption
    from t5jax.io.text_table import format_table

    config, objective = DataConfig(module=tuple(args.module)), SpanCorruption()
    rows = tasks.get_descriptions()
    rows |= dict.fromkeys(tasks.import_modules(config, objective)[0], "registered by your module")
    print(*format_table(rows.items(), ["left", "left"]), sep="\n")
