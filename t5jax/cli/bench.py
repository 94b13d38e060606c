"""Benchmark a run's train step on the current devices, with random weights and no data."""

import argparse
import json
import logging

from t5jax.cli import gin_flags, host_flags
from t5jax.cli.arguments import parse_positive_int

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    gin_flags.add_arguments(parser)
    host_flags.add_arguments(parser)
    parser.add_argument(
        "--steps",
        type=parse_positive_int,
        default=5,
        help="the number of steps to time (default: 5)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run_command(args: argparse.Namespace) -> None:
    from t5jax.planning.bench import benchmark_train_step
    from t5jax.setup.execution import make_trainer
    from t5jax.setup.workload import estimate_workload, resolve_without_data

    config = gin_flags.load_config(args)
    workload = estimate_workload(config)
    trainer = make_trainer(resolve_without_data(config, workload))
    log.info(trainer.describe_hardware())
    log.info(
        "Timing %d steps of %s rows of %d + %d tokens.",
        args.steps,
        workload.batch_size,
        *workload.lengths,
    )
    result = benchmark_train_step(trainer, workload, args.steps)
    print(json.dumps(result._asdict()) if args.json else "\n".join(result.format_lines()))
