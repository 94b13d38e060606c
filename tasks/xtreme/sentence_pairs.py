"""XNLI (Conneau et al., 2018) and PAWS-X (Yang et al., 2019)."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mode

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.supervised import HIDDEN_LABEL, OfficialSplits
from t5jax.data.sources.base import Source
from t5jax.data.sources.views import SourceView, SplitSpec
from t5jax.data.task import SupervisedTask
from t5jax.io import files
from t5jax.io.tables import delimited
from t5jax.tasks.classification import Classification
from t5jax.tasks.official import OfficialDataset, report_malformed_rows
from t5jax.tasks.xtreme.benchmark import Benchmark

XNLI_LANGUAGES = "ar bg de el en es fr hi ru sw th tr ur vi zh".split()  # noqa: SIM905
PAWSX_LANGUAGES = ["de", "en", "es", "fr", "ja", "ko", "zh"]

_TARGET_LENGTH = 128
_XNLI = Classification("xnli:", ("premise", "hypothesis"), ("0", "1", "2"))
_PAWSX = Classification("paws", ("sentence1", "sentence2"), ("different_meaning", "paraphrase"))
_NLI_LABELS = {"entailment": 0, "neutral": 1, "contradiction": 2, "contradictory": 2}
_PAWSX_LABELS = {"0": 0, "1": 1}
_EVALUATION_SPLITS = {"validation": "dev", "test": "test"}

# The possible header names of the two sentences and the label.
_COLUMN_NAMES = (
    ("sentence1", "premise"),
    ("sentence2", "hypothesis", "hypo"),
    ("gold_label", "label"),
)
# Their indices in a file without a header, by column count. XTREME's test files have no labels,
# and its translations have the English sentences first.
_COLUMN_INDICES_BY_WIDTH = {2: [0, 1], 3: [0, 1, 2], 5: [2, 3, 4]}
_SNIFFED_ROW_COUNT = 50


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask | Mixture]:
    """Yields the tasks and mixtures of XNLI and PAWS-X."""
    yield from _create_benchmark(
        "xnli",
        "XNLI",
        _XNLI,
        {"validation": 2490, "test": 5010},
        {code: _create_xnli_dataset(code).create_source(config) for code in XNLI_LANGUAGES},
        {
            code: _create_xnli_training_dataset(code).create_source(config)
            for code in XNLI_LANGUAGES
        },
    ).create_entries()
    yield from _create_benchmark(
        "pawsx",
        "PAWS-X",
        _PAWSX,
        {"validation": 2000, "test": 2000},
        {code: _create_pawsx_dataset(code).create_source(config) for code in PAWSX_LANGUAGES},
        {
            code: _create_pawsx_training_dataset(code).create_source(config)
            for code in PAWSX_LANGUAGES
        },
    ).create_entries()


def _create_benchmark(
    name: str,
    title: str,
    classification: Classification,
    sizes: Mapping[str, int],
    evaluation_sources: Mapping[str, Source],
    training_sources: Mapping[str, Source],
) -> Benchmark:
    """The sources are by language. All training data except the English is translated."""
    objective = dataclasses.replace(
        classification.create_objective(_TARGET_LENGTH), official_splits=OfficialSplits(sizes)
    )
    english_specs = {"train": SplitSpec(training_sources["en"], ["train"])}
    for split in _EVALUATION_SPLITS:
        english_specs[split] = SplitSpec(evaluation_sources["en"], [split])
    sources = {**evaluation_sources, "en": SourceView(name, english_specs)}
    return Benchmark(
        name,
        title,
        {code: (source, objective) for code, source in sources.items()},
        translated={
            code: (source, objective) for code, source in training_sources.items() if code != "en"
        },
    )


def _create_xnli_dataset(language: str) -> OfficialDataset:
    patterns = {
        split: [
            f"{file_split}-{language}.tsv",
            f"xnli.{file_split}.tsv",
            f"XNLI-1.0/xnli.{file_split}.tsv",
        ]
        for split, file_split in _EVALUATION_SPLITS.items()
    }
    read_file = functools.partial(_read_records, _XNLI.fields, _NLI_LABELS, language)
    convert_tfds_record = functools.partial(_convert_tfds_record, language)
    return OfficialDataset(
        "xnli", patterns, read_file, "xnli:1.*.*", convert_tfds_record=convert_tfds_record
    )


def _create_xnli_training_dataset(language: str) -> OfficialDataset:
    translated_filename = f"multinli.train.{language}.tsv"
    patterns = [translated_filename, f"XNLI-MT-1.0/multinli/{translated_filename}"]
    if language != "en":
        return dataclasses.replace(
            _create_xnli_dataset(language),
            file_patterns={"train": [*_get_translation_patterns(language), *patterns]},
            tfds_name="xtreme_xnli:1.*.*",
            is_large=True,
        )
    original_patterns = ["multinli_1.0_train.txt", "multinli_1.0/multinli_1.0_train.txt"]
    return dataclasses.replace(
        _create_xnli_dataset(language),
        file_patterns={
            "train": ["train-en.tsv", *original_patterns, "glue/MNLI/train.tsv", *patterns]
        },
        tfds_name="multi_nli:1.*.*",
        convert_tfds_record=None,
    )


def _convert_tfds_record(language: str, row: Record) -> Record:
    """Selects `language` from a TFDS record, which has all languages."""
    hypothesis = row["hypothesis"]["translation"][row["hypothesis"]["language"].index(language)]
    return {"premise": row["premise"][language], "hypothesis": hypothesis, "label": row["label"]}


def _create_pawsx_dataset(language: str) -> OfficialDataset:
    patterns = {
        split: [
            f"{file_split}-{language}.tsv",
            *_get_pawsx_patterns(f"{language}/{file_split}_2k.tsv"),
        ]
        for split, file_split in _EVALUATION_SPLITS.items()
    }
    read_file = functools.partial(_read_records, _PAWSX.fields, _PAWSX_LABELS, language)
    return OfficialDataset("pawsx", patterns, read_file, f"paws_x_wiki/{language}:1.*.*")


def _create_pawsx_training_dataset(language: str) -> OfficialDataset:
    if language == "en":
        patterns = ["train-en.tsv", *_get_pawsx_patterns("en/train.tsv")]
        return dataclasses.replace(
            _create_pawsx_dataset(language), file_patterns={"train": patterns}
        )
    patterns = [
        *_get_translation_patterns(language),
        *_get_pawsx_patterns(f"{language}/translated_train.tsv"),
    ]
    return dataclasses.replace(
        _create_pawsx_dataset(language),
        file_patterns={"train": patterns},
        tfds_name=f"xtreme_pawsx/{language}:1.*.*",
    )


def _get_pawsx_patterns(name: str) -> list[str]:
    return [name, f"x-final/{name}"]


def _get_translation_patterns(language: str) -> list[str]:
    name = f"en-{language}-translated.tsv"
    return [f"translate-train/{name}", name, f"train-{language}.tsv"]


def _read_records(
    fields: Sequence[str], labels: Mapping[str, int], language: str, path: Path
) -> Iterator[Record]:
    """Reads an official file, which has a header, or one of XTREME's, which has none."""
    rows = delimited.read_rows(path, delimited.detect_tsv_dialect(path))
    first_rows = list(itertools.islice(rows, _SNIFFED_ROW_COUNT))
    if not first_rows:
        return
    header = [cell.lower() for cell in first_rows[0].cells]
    column_indices = [
        header.index(name) for names in _COLUMN_NAMES for name in names if name in header
    ]
    has_header = bool(column_indices)
    if not has_header:
        column_indices = _COLUMN_INDICES_BY_WIDTH.get(
            mode(_count_cells(row.cells) for row in first_rows), []
        )
    may_lack_labels = not has_header and bool(column_indices) and "test" in path.name
    if len(column_indices) != len(_COLUMN_NAMES) and not may_lack_labels:
        problem = "it is not two sentences and a label, with tabs between them"
        raise files.make_line_error(path, first_rows[0].line_number, problem)
    rows = itertools.chain(first_rows[1:] if has_header else first_rows, rows)

    row_count, malformed_lines = 0, []
    for line_number, cells in rows:
        if has_header and header[0] == "language" and cells[0] != language:
            continue
        row_count += 1
        has_all_cells = len(cells) > max(column_indices)
        has_extra_cells = not has_header and any(cells[column_indices[-1] + 1 :])
        if not has_all_cells or has_extra_cells:
            malformed_lines.append(line_number)
            continue
        values = [cells[index] for index in column_indices]
        label = labels.get(values[2]) if len(values) > 2 else HIDDEN_LABEL
        if label is None:
            malformed_lines.append(line_number)
        else:
            yield {**dict(zip(fields, values, strict=False)), "label": label}
    report_malformed_rows(
        path,
        malformed_lines,
        row_count,
        f"not two sentences and one of the labels {', '.join(labels)}",
    )


def _count_cells(cells: list[str]) -> int:
    """Ignores the trailing empty cells that a spreadsheet may add."""
    return max(number for number, cell in enumerate(cells, 1) if cell)
