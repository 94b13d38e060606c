"""Estimate a run's mesh, memory and time on any hardware, without data or weights."""

import argparse
import dataclasses
import json

from t5jax.cli import gin_flags
from t5jax.cli.arguments import parse_local_path
from t5jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    gin_flags.add_arguments(parser)
    add = parser.add_argument
    add("--hardware", help="such as v5p-64, 4xv5e-256 or h100-8 (default: the current devices)")
    add(
        "--utilisation",
        type=float,
        default=0.4,
        help="the assumed fraction of peak FLOP/s (default: 0.4)",
    )
    add(
        "--compile",
        action="store_true",
        help="compile the train step for an NVIDIA --hardware; needs no GPU",
    )
    add(
        "--hlo-output",
        type=parse_local_path,
        metavar="FILE",
        help="the file to which --compile writes the HLO program",
    )
    add("--overwrite", action="store_true", help="replace the --hlo-output file if it exists")
    add("--json", action="store_true", help="print the estimate as JSON")


def run_command(args: argparse.Namespace) -> None:
    from t5jax.io import atomic_write
    from t5jax.parallel import platform
    from t5jax.parallel.device_info import DeviceInfo
    from t5jax.planning import offline
    from t5jax.planning.plan import RunEstimate
    from t5jax.setup.execution import make_trainer
    from t5jax.setup.workload import estimate_workload, resolve_without_data

    if not 0 < args.utilisation <= 1:
        raise UserError("--utilisation must be a fraction between 0 and 1, such as 0.4.")
    if args.compile and not args.hardware:
        raise UserError("--compile needs an NVIDIA GPU by name, as in --hardware h100-8.")
    if args.hlo_output:
        if not args.compile:
            raise UserError("--hlo-output needs --compile.")
        atomic_write.check_output_file(args.hlo_output, args.overwrite)
    if args.hardware:
        platform.use_only_cpu()
    config = gin_flags.load_config(args)
    device_info = DeviceInfo.from_name(args.hardware) if args.hardware else DeviceInfo.detect()
    workload = estimate_workload(config)
    estimate = RunEstimate(
        workload, config.hardware, device_info, config.run.explicit_steps, args.utilisation
    )
    if args.compile:
        resolved = resolve_without_data(config, workload, device_info)
        trainer = make_trainer(resolved, device_info, offline.create_devices(device_info))
        compiled = offline.compile_step(trainer, workload, device_info)
        estimate = dataclasses.replace(
            estimate, compiled_bytes=offline.count_compiled_bytes(compiled)
        )
        if args.hlo_output:
            with atomic_write.write_atomically(args.hlo_output) as temporary_path:
                temporary_path.write_text(compiled.as_text() or "")
    print(json.dumps(estimate.to_json()) if args.json else "\n".join(estimate.format_lines()))
