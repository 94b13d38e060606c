"""Span corruption on English Wikipedia, alone or with books, as in the T5 paper's data study."""

import functools
from collections.abc import Iterator
from pathlib import Path

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.objectives.base import UnsupervisedObjective
from t5jax.data.sources import splits
from t5jax.data.sources.base import Source
from t5jax.data.sources.leakage import is_holdout_text
from t5jax.data.sources.text_corpus import Corpus
from t5jax.data.sources.tfds_source import TfdsSource
from t5jax.data.sources.views import SourceView, SplitSpec
from t5jax.data.task import PretrainingTask
from t5jax.errors import UserError
from t5jax.io import storage

ALIASES = {"wikipedia_20190301.en_v003_unsupervised": "wikipedia_span_corruption"}

_TFDS_NAME = "wikipedia/20190301.en:1.*.*"
_LOCAL_FILES_HINT = (
    "Set DATA_DIR to a directory that holds {0}/ or {0}*.jsonl, with one document per line, as "
    "text or as JSON."
)


def create_tasks(config: DataConfig, objective: UnsupervisedObjective) -> Iterator[PretrainingTask]:
    """Yields the pretraining tasks on Wikipedia, on Wikipedia and books, and on salient spans."""

    def create_corpus(*parts: str) -> Corpus:
        return Corpus(
            lambda: ([path for part in parts for path in _find_files(config.data_dir, part)], []),
            config.text_field,
            config.skip_broken_lines,
            config.document_unit,
        )

    wikipedia_source = (
        create_corpus("wikipedia") if config.data_dir else _create_tfds_source(config, _TFDS_NAME)
    )
    description = "span corruption on English Wikipedia"
    yield PretrainingTask(
        "wikipedia_span_corruption", wikipedia_source, objective, description, "en"
    )
    combined_source = create_corpus("wikipedia", "books")
    yield PretrainingTask(
        "wikipedia_books_span_corruption",
        combined_source,
        objective,
        f"{description} and your books",
        "en",
    )
    salient_span_source = _create_tfds_source(
        config, "salient_span_wikipedia/sentences:1.*.*", "spans"
    )
    description = "Wikipedia's sentences with their entities and dates marked, for salient_spans"
    yield PretrainingTask(
        "salient_span_wikipedia", salient_span_source, objective, description, "en"
    )


def _find_files(data_dir: str | None, part: str) -> list[Path]:
    if data_dir:
        root = storage.parse_path(data_dir)
        for directory in (root / part, root):
            if directory.is_dir() and storage.make_absolute(directory).name == part:
                return splits.find_split_files(str(directory), "train")
        if paths := storage.glob_files_in(root, f"{part}*"):
            return paths
    location = f"in {data_dir}" if data_dir else "available from TFDS for this task"
    raise UserError(f"There is no text of {part} {location}. {_LOCAL_FILES_HINT.format(part)}")


def _create_tfds_source(config: DataConfig, name: str, *fields: str) -> Source:
    """The TFDS dataset has no validation split, so a holdout set of articles is used."""

    def select_record(is_validation: bool, record: Record) -> Record | None:
        selected = {field: record[field] for field in ("text", *fields)}
        return selected if is_holdout_text(record["text"]) == is_validation else None

    download_hint = _LOCAL_FILES_HINT.format("wikipedia")
    source = TfdsSource(name, config.tfds_data_dir, {"train": "train"}, download_hint)
    split_specs = {
        split: SplitSpec(source, ["train"], functools.partial(select_record, split != "train"))
        for split in Corpus.splits
    }
    return SourceView("wikipedia", split_specs)
