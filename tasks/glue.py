"""GLUE (Wang et al., 2019)."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.supervised import (
    HIDDEN_LABEL,
    OfficialSplits,
    Pair,
    Scoring,
    Submission,
    SupervisedObjective,
)
from t5jax.data.task import SupervisedTask
from t5jax.io import files
from t5jax.io.tables import delimited
from t5jax.metrics import labels
from t5jax.tasks import pronouns
from t5jax.tasks.classification import (
    ENTAILMENT,
    F1_AND_ACCURACY,
    Classification,
    format_prompt,
)
from t5jax.tasks.official import OfficialDataset, report_malformed_rows

_TARGET_LENGTH = 84
_SENTENCE_FIELDS = ("sentence1", "sentence2")
_MNLI = Classification(
    "mnli", ("hypothesis", "premise"), ("entailment", "neutral", "contradiction")
)
_CLASSIFICATIONS = {
    "cola": Classification(
        "cola",
        ["sentence"],
        ("unacceptable", "acceptable"),
        {"matthews": labels.compute_matthews_correlation, "accuracy": labels.compute_accuracy},
    ),
    "sst2": Classification("sst2", ["sentence"], ("negative", "positive")),
    "mrpc": Classification(
        "mrpc", _SENTENCE_FIELDS, ("not_equivalent", "equivalent"), F1_AND_ACCURACY
    ),
    "qqp": Classification(
        "qqp", ("question1", "question2"), ("not_duplicate", "duplicate"), F1_AND_ACCURACY
    ),
    "mnli": _MNLI,
    "mnli_matched": _MNLI,
    "mnli_mismatched": _MNLI,
    "qnli": Classification("qnli", ("question", "sentence"), ENTAILMENT),
    "rte": Classification("rte", _SENTENCE_FIELDS, ENTAILMENT),
    "wnli": Classification("wnli", _SENTENCE_FIELDS, ENTAILMENT[::-1]),
    "ax": _MNLI,
}


class _DatasetSpec(NamedTuple):
    """A GLUE dataset. `title` names its submission, and `train_size` is T5's mixing rate."""

    directory: str
    title: str
    train_size: int
    validation_size: int
    test_size: int

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of the evaluation splits."""
        sizes = {"validation": self.validation_size, "test": self.test_size}
        return {split: size for split, size in sizes.items() if size}


_SPECS = {
    "cola": _DatasetSpec("CoLA", "CoLA", 8551, 1043, 1063),
    "sst2": _DatasetSpec("SST-2", "SST-2", 67349, 872, 1821),
    "mrpc": _DatasetSpec("MRPC", "MRPC", 3668, 408, 1725),
    "stsb": _DatasetSpec("STS-B", "STS-B", 5749, 1500, 1379),
    "qqp": _DatasetSpec("QQP", "QQP", 363849, 40430, 390965),
    "mnli": _DatasetSpec("MNLI", "MNLI-m", 392702, 9815, 9796),
    "mnli_matched": _DatasetSpec("MNLI", "MNLI-m", 0, 9815, 9796),
    "mnli_mismatched": _DatasetSpec("MNLI", "MNLI-mm", 0, 9832, 9847),
    "qnli": _DatasetSpec("QNLI", "QNLI", 104743, 5463, 5463),
    "rte": _DatasetSpec("RTE", "RTE", 2490, 277, 3000),
    "wnli": _DatasetSpec("WNLI", "WNLI", 635, 71, 146),
    "ax": _DatasetSpec("diagnostic", "AX", 0, 0, 1104),
}
# By directory, the lowercase column name of each record field whose column is named differently.
_COLUMNS = {
    "MRPC": {"sentence1": "#1 string", "sentence2": "#2 string", "label": "quality"},
    "STS-B": {"label": "score"},
    "QQP": {"label": "is_duplicate"},
    "MNLI": {"premise": "sentence1", "hypothesis": "sentence2", "label": "gold_label"},
    "diagnostic": {"premise": "sentence1", "hypothesis": "sentence2"},
}
# The average on the development sets excludes WNLI.
_BENCHMARK_GROUPS = [
    *([f"glue_{name}"] for name in ("cola", "sst2", "mrpc", "stsb", "qqp", "qnli", "rte")),
    ["glue_mnli_matched", "glue_mnli_mismatched"],
]
_COLA_HEADER = ["source", "label", "mark", "sentence"]

SUBMISSION_FILES = {
    f"{spec.title}.tsv": "glue_wnli_referent" if name == "wnli" else f"glue_{name}"
    for name, spec in _SPECS.items()
    if name != "mnli"
}
"""The task that writes each file of a submission."""

ALIASES = {
    **{f"glue_{name}_v002": f"glue_{name}" for name in _SPECS},
    "glue_wnli_v002_simple_eval": "glue_wnli_referent",
    "glue_v002_proportional": "glue",
}


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask | Mixture]:
    """Yields the GLUE tasks, and their proportional mixture."""
    tasks_by_name = {
        name: SupervisedTask(
            f"glue_{name}",
            _create_dataset(name).create_source(config),
            _create_objective(name),
            f"GLUE: {spec.title}",
            "en",
        )
        for name, spec in _SPECS.items()
    }
    yield from tasks_by_name.values()
    referent_task = SupervisedTask(
        "glue_wnli_referent",
        tasks_by_name["wnli"].source,
        pronouns.create_objective(
            pronouns.create_wnli_pair,
            _SPECS["wnli"].sizes,
            Submission("WNLI.tsv", _format_wnli_tsv),
        ),
        "GLUE: WNLI asked as WSC, as in the paper's submission",
        "en",
    )
    yield referent_task

    # In the mixture, MNLI's two evaluation sets are separate tasks.
    mnli_training = dataclasses.replace(
        _create_dataset("mnli"), file_patterns={"train": ["train.tsv"]}
    )
    members = {
        **tasks_by_name,
        "mnli": dataclasses.replace(
            tasks_by_name["mnli"], source=mnli_training.create_source(config)
        ),
    }
    rates = [
        (task, 0 if name == "wnli" else _SPECS[name].train_size) for name, task in members.items()
    ]
    yield Mixture(
        "glue",
        [*rates, (referent_task, 0)],
        "all of GLUE, in proportion to the tasks' sizes",
        benchmark_groups=_BENCHMARK_GROUPS,
    )


def _create_dataset(name: str) -> OfficialDataset:
    directory, sizes = _SPECS[name].directory, _SPECS[name].sizes
    suffix = ""
    if directory == "MNLI":
        suffix = "_mismatched" if name == "mnli_mismatched" else "_matched"
    patterns = {
        "train": ["train.tsv"],
        "validation": [f"dev{suffix}.tsv"],
        "test": [f"test{suffix}.tsv"],
    }
    if name == "ax":
        patterns["test"] = ["diagnostic.tsv", "AX.tsv"]
    splits = ["train", *sizes] if _SPECS[name].train_size else list(sizes)
    fields = _SENTENCE_FIELDS if name == "stsb" else _CLASSIFICATIONS[name].fields
    parse_label = _parse_stsb_label if name == "stsb" else _CLASSIFICATIONS[name].parse_label
    return OfficialDataset(
        f"glue/{directory}",
        {split: patterns[split] for split in splits},
        functools.partial(_read_records, directory, fields, parse_label),
        f"glue/{name}:*.*.*",
        {split: split + suffix for split in sizes} if name == "mnli" else {},
    )


def _read_records(
    directory: str, fields: Sequence[str], parse_label: Callable[[Any], float], path: Path
) -> Iterator[Record]:
    # QQP's official files use CSV quoting, but T5 and TFDS keep those quotes as text.
    dialect = (
        delimited.Dialect("\t", has_quoting=False)
        if directory == "QQP"
        else delimited.detect_tsv_dialect(path)
    )
    rows = delimited.read_rows(path, dialect)
    is_test = not path.name.startswith(("train", "dev"))
    header = _COLA_HEADER
    if directory != "CoLA" or is_test:
        header = [cell.lower() for cell in next(rows, delimited.Row(1, [])).cells]
    required_fields = fields if is_test else (*fields, "label")
    column_by_field = {
        field: _COLUMNS.get(directory, {}).get(field, field) for field in required_fields
    }
    missing_columns = set(column_by_field.values()) - set(header)
    if missing_columns:
        column = min(missing_columns)
        raise files.make_line_error(
            path, 1, f"it has no column {column}, so it is not GLUE's {directory}"
        )
    index_by_field = {field: header.index(column) for field, column in column_by_field.items()}

    row_count, short_lines = 0, []
    for row_count, (line_number, cells) in enumerate(rows, 1):
        if len(cells) <= max(index_by_field.values()):
            short_lines.append(line_number)
            continue
        record: dict[str, Any] = {
            field: cells[column_index] for field, column_index in index_by_field.items()
        }
        try:
            yield {**record, "label": parse_label(record.get("label")), "idx": row_count - 1}
        except files.ParseError as error:
            raise files.make_line_error(path, line_number, error) from error
    report_malformed_rows(path, short_lines, row_count, "missing tab-separated fields")


def _create_objective(name: str) -> SupervisedObjective:
    def format_labels(predictions: Sequence[str]) -> Sequence[object]:
        if name == "stsb":
            return [
                min(max(labels.parse_float(prediction), 0.0), 5.0) for prediction in predictions
            ]
        classes = _CLASSIFICATIONS[name].get_submission_labels(predictions)
        label_words = _CLASSIFICATIONS[name].label_words
        if label_words[0] == "entailment":
            return [label_words[index] for index in classes]
        return classes

    submission = Submission(
        f"{_SPECS[name].title}.tsv",
        lambda records, predictions: _format_tsv(records, format_labels(predictions)),
    )
    if name == "stsb":
        rules = "Against gold scores rounded to 0.2, as in T5. An answer that is no number is -1."
        objective = SupervisedObjective(
            _create_stsb_pair, Scoring(_compute_stsb_metrics, rules), _TARGET_LENGTH
        )
    else:
        objective = _CLASSIFICATIONS[name].create_objective(_TARGET_LENGTH)
    return dataclasses.replace(
        objective,
        scoring=dataclasses.replace(
            objective.scoring, primary_metrics=["matthews"] if name == "cola" else ()
        ),
        official_splits=OfficialSplits(
            _SPECS[name].sizes, submission=None if name == "wnli" else submission
        ),
    )


def _format_tsv(records: Sequence[Record], predictions: Sequence[object]) -> Iterator[str]:
    yield "index\tprediction"
    indices = [record["idx"] for record in records]
    for index, prediction in sorted(zip(indices, predictions, strict=True)):
        yield f"{index}\t{prediction}"


def _format_wnli_tsv(records: Sequence[Record], predictions: Sequence[str]) -> Iterator[str]:
    return _format_tsv(
        records, pronouns.get_submission_labels(pronouns.create_wnli_pair, records, predictions)
    )


def _parse_stsb_label(text: str | None) -> float:
    if text is not None and not 0 <= labels.parse_float(text) <= 5:
        raise files.ParseError(f"its score {text!r} is not a number from 0 to 5")
    return HIDDEN_LABEL if text is None else float(text)


def _create_stsb_pair(record: Record) -> Pair:
    rounded = np.round(np.float32(record["label"]) * np.float32(5)) / 5
    return Pair(format_prompt("stsb", _SENTENCE_FIELDS, record), f"{rounded:.1f}")


def _compute_stsb_metrics(
    records: Sequence[Record], predictions: Sequence[str]
) -> dict[str, float]:
    gold = [float(_create_stsb_pair(record).targets) for record in records]
    return labels.compute_correlations(
        gold, [labels.parse_float(prediction) for prediction in predictions]
    )
