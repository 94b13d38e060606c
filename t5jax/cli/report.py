"""Plot and compare runs on one self-contained HTML page."""

import argparse

from t5jax.cli.arguments import parse_local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run directory, or a parent of run directories")
    add(
        "--output",
        required=True,
        type=parse_local_path,
        metavar="FILE",
        help="the HTML file to write",
    )
    add("--title", help="the title of the page")
    add("--overwrite", action="store_true", help="replace the output file if it exists")


def run_command(args: argparse.Namespace) -> None:
    from t5jax.reports.comparison import write_report

    runs = write_report(args.runs, args.output, args.title, args.overwrite)
    noun = "runs" if len(runs) > 1 else "run"
    print(f"Wrote {len(runs)} {noun} to {args.output}. Open it in a browser.")
