"""CNN/Daily Mail summarisation (Hermann et al., 2015; See et al., 2017), not anonymised."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.objectives.supervised import OfficialSplits, Pair, Scoring, SupervisedObjective
from t5jax.data.task import SupervisedTask
from t5jax.io import files, json_files
from t5jax.io.json_files import check_text
from t5jax.metrics import bleu_rouge
from t5jax.tasks.official import OfficialDataset

ALIASES = {"cnn_dailymail_v002": "cnn_dailymail"}

_FIELDS = ("article", "highlights")
_SENTENCE_ENDS = tuple(".!?'\"`)’”")
_RULES = "ROUGE F-measures of the rouge-score package, without stemming, averaged over examples."


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask]:
    """Yields the cased and the uncased summarisation task."""
    patterns = {
        split: [
            f"{split}.jsonl",
            f"{short_name}.jsonl",
            f"all_{short_name}.txt",
            f"url_lists/all_{short_name}.txt",
        ]
        for split, short_name in (("train", "train"), ("validation", "val"), ("test", "test"))
    }
    dataset = OfficialDataset(
        "cnn_dailymail", patterns, _read_records, "cnn_dailymail:3.*.*", is_large=True
    )
    source = dataset.create_source(config)
    yield SupervisedTask(
        "cnn_dailymail", source, _create_objective(str), "CNN/Daily Mail summaries", "en"
    )
    description = "the same in lower case, as the first T5 saw it"
    yield SupervisedTask(
        "cnn_dailymail_uncased", source, _create_objective(str.lower), description, "en"
    )


def _create_objective(convert_case: Callable[[str], str]) -> SupervisedObjective:
    def compute_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
        return bleu_rouge.compute_rouge(
            [_format_summary(record) for record in records], predictions
        )

    return SupervisedObjective(
        lambda record: Pair(
            f"summarize: {convert_case(record['article'])}", convert_case(_format_summary(record))
        ),
        Scoring(compute_metrics, _RULES, primary_metrics=["rouge2"]),
        target_length=512,
        official_splits=OfficialSplits({"validation": 13368, "test": 11490}),
    )


def _format_summary(record: Record) -> str:
    """Ends each highlight with ` .`, at which ROUGE splits. The vocabulary has no newline."""
    highlights = filter(None, map(str.strip, record["highlights"].split("\n")))
    return " ".join(f"{highlight.removesuffix('.').rstrip()} ." for highlight in highlights)


def _read_records(path: Path) -> Iterator[Record]:
    if files.get_format_suffix(path) == ".jsonl":
        return json_files.read_json_lines(
            path, lambda row: [{field: check_text(row[field]) for field in _FIELDS}]
        )
    return _read_stories(path)


def _read_stories(url_list_path: Path) -> Iterator[Record]:
    """Reads the stories of a URL list. Each story's filename is the SHA-1 of its URL."""
    root = (
        url_list_path.parent.parent
        if url_list_path.parent.name == "url_lists"
        else url_list_path.parent
    )
    for line_number, url in enumerate(files.iterate_lines(url_list_path), 1):
        if url.strip():
            name = f"{hashlib.sha1(url.strip().encode()).hexdigest()}.story"
            candidates = (root / paper / "stories" / name for paper in ("cnn", "dailymail"))
            path = next((candidate for candidate in candidates if candidate.exists()), None)
            if path is None:
                raise files.make_line_error(
                    url_list_path, line_number, f"its story {name} is not under cnn/ or dailymail/"
                )
            article, *highlights = "".join(files.iterate_lines(path)).split("@highlight")
            yield {
                "article": _join_sentences(article),
                "highlights": "\n".join(map(_join_sentences, highlights)),
            }


def _join_sentences(lines: str) -> str:
    stripped_lines = filter(None, map(str.strip, lines.split("\n")))
    return " ".join(
        line if line.endswith(_SENTENCE_ENDS) else f"{line}." for line in stripped_lines
    )
