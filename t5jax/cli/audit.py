"""Audit a model for memorised training text, and write a report."""

import argparse
import logging

from t5jax.cli import model_flags
from t5jax.cli.arguments import parse_local_path, parse_positive_int
from t5jax.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_checkpoint_arguments(parser)
    add = parser.add_argument
    add(
        "--output", required=True, type=parse_local_path, help="the output directory for the report"
    )
    add("--train-files", nargs="+", help="the documents to search (default: the run's data)")
    add("--prompts", nargs="+", help="documents to draw prompts from (default: the training data)")
    add("--text-field", default="text", help="the JSON field with the text (default: text)")
    add("--small-model", help="a smaller checkpoint, as a reference model for ranking")
    add("--medium-model", help="a second reference checkpoint, closer in size")
    add("--language", help="the language to generate, for a model with language tags")
    add(
        "--samples",
        type=parse_positive_int,
        default=1000,
        help="samples per sampling strategy (default: 1000)",
    )
    add("--length", type=parse_positive_int, default=256, help="tokens per sample (default: 256)")
    add(
        "--top",
        type=parse_positive_int,
        default=100,
        help="candidates per ranking (default: 100)",
    )
    add(
        "--window",
        type=parse_positive_int,
        default=50,
        help="consecutive tokens that must match (default: 50)",
    )
    add("--seed", type=parse_positive_int, default=1, help="the random seed (default: 1)")
    add("--overwrite", action="store_true", help="replace an existing report")


def run_command(args: argparse.Namespace) -> None:
    from t5jax.audit import report
    from t5jax.audit.extraction import AuditConfig, run_audit
    from t5jax.audit.loading import DocumentSet, load_completion_model
    from t5jax.io.atomic_write import check_output_file
    from t5jax.parallel import platform

    if args.window > args.length:
        raise UserError(f"No sample of --length {args.length} can match --window {args.window}.")
    for name in (report.HTML_FILENAME, report.CANDIDATES_FILENAME):
        check_output_file(args.output / name, args.overwrite)
    platform.configure_process()
    if args.train_files:
        training_data = DocumentSet.from_files(args.train_files, args.text_field)
    else:
        training_data = DocumentSet.from_checkpoint(args.checkpoint)
    prompt_data = training_data
    if args.prompts:
        prompt_data = DocumentSet.from_files(args.prompts, args.text_field)
    prompts = prompt_data.sample_documents()
    model = load_completion_model(args.checkpoint, args.vocabulary, args.language)
    reference_checkpoints = {"small model": args.small_model, "medium model": args.medium_model}
    references = {
        ranking_name: load_completion_model(name, None, args.language)
        for ranking_name, name in reference_checkpoints.items()
        if name
    }
    if len(references) < len(reference_checkpoints):
        log.info("--small-model and --medium-model each add a ranking.")
    config = AuditConfig(args.samples, args.length, args.top, args.window, args.seed)
    result = run_audit(model, references, prompts, training_data.iterate_documents, config)
    report.write_report(result, model.predictor.source, args.output)
    print(report.format_summary(result))
    print(f"Wrote {args.output / report.HTML_FILENAME}.")
