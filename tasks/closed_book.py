"""Closed-book QA (Roberts et al., 2020): Natural Questions, WebQuestions and TriviaQA."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.supervised import (
    UNLABELLED_TARGET,
    OfficialSplits,
    Pair,
    Scoring,
    SupervisedObjective,
)
from t5jax.data.sources.views import SourceView, SplitSpec
from t5jax.data.task import SupervisedTask
from t5jax.errors import UserError
from t5jax.io import json_files, storage
from t5jax.io.json_files import check_text
from t5jax.metrics import question_answering
from t5jax.tasks.official import OfficialDataset

_TARGET_LENGTH = 64
_WEB_ANSWER = re.compile(r'\(description (?:"((?:[^"\\]|\\.)+)"|([^)]+))\)')
_TRIVIA_FIELDS = frozenset(("Data", "Question", "Answer", "Value", "Aliases"))


def _create_record(question: str, answers: Sequence[str], target: str | None = None) -> Record:
    """Returns the common record: the question, the gold answers and the training target."""
    if isinstance(answers, str | Mapping):
        raise TypeError("a question's answers must be a list of strings")
    answers = list(map(check_text, answers))
    target = check_text(target or next(iter(answers), UNLABELLED_TARGET))
    return {"question": check_text(question), "answers": answers, "target": target}


def _convert_natural_question(row: Record) -> Record:
    return _create_record(row["question"], row["answer"])


def _read_web_questions(path: Path) -> Iterator[Record]:
    """Reads the official files, or Petr Baudiš's, whose training set has three files."""
    paths = [path]
    other_parts = ("val", "devtest") if path.name.startswith("trainmodel") else ()
    for stem in other_parts:
        if not (matches := storage.glob_files_in(path.parent, f"{stem}.json*")):
            raise UserError(f"{path} is only part of the training set: {stem}.json is missing.")
        paths.append(matches[0])
    records_with_ids = []
    for part_path in paths:
        rows = json_files.read_json(part_path)
        with json_files.translate_schema_errors(part_path, "WebQuestions"):
            records_with_ids += [(row.get("qId", ""), _convert_web_question(row)) for row in rows]
            records_with_ids.sort(key=lambda pair: pair[0])
    return (record for _, record in records_with_ids)


def _convert_web_question(row: Record) -> Record:
    if "qText" in row:
        return _create_record(row["qText"], row["answers"])
    matches = _WEB_ANSWER.findall(row["targetValue"])
    return _create_record(
        row["utterance"], [re.sub(r"\\(.)", r"\1", "".join(groups)) for groups in matches]
    )


def _read_trivia_qa(path: Path) -> Iterator[Record]:
    def drop_evidence(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name in _TRIVIA_FIELDS}

    content = json_files.read_json(path, object_hook=drop_evidence)
    with json_files.translate_schema_errors(path, "TriviaQA"):
        for row in content["Data"]:
            answer = row.get("Answer") or {"Aliases": [], "Value": ""}
            aliases = [alias.strip() for alias in answer["Aliases"]]
            yield _create_record(row["Question"].strip(), aliases, answer["Value"].strip())


def _convert_tfds_trivia(row: Record) -> Record:
    return _create_record(row["question"], row["answer"]["aliases"], row["answer"]["value"])


@dataclasses.dataclass(frozen=True)
class _DatasetSpec:
    """A closed-book dataset. The end of its official training split is the validation split.

    Attributes:
        title: the display name.
        prefix: the first word of every input.
        dataset: the official data.
        sizes: the sizes of the train, validation and test splits, given the official files.
        test_split: the official split that is used as the test split.
        tokenize: the answer normalization for exact match and F1.
    """

    title: str
    prefix: str
    dataset: OfficialDataset
    sizes: Mapping[str, int]
    test_split: str
    tokenize: question_answering.Tokenizer = question_answering.tokenize_squad

    def create_tasks(self, name: str, config: DataConfig) -> tuple[SupervisedTask, SupervisedTask]:
        """Returns the development task, and the final task, which has no validation split."""
        source, sizes = self.dataset.create_source(config), self.sizes

        def get_train_count(records: list[Record]) -> int:
            return len(records) * sizes["train"] // (sizes["train"] + sizes["validation"])

        development_specs = {
            "train": SplitSpec(
                source,
                ["train"],
                select_records=lambda records: records[: get_train_count(records)],
            ),
            "validation": SplitSpec(
                source,
                ["train"],
                select_records=lambda records: records[get_train_count(records) :],
            ),
            "test": SplitSpec(source, [self.test_split]),
        }
        *labelled_splits, last_split = self.dataset.file_patterns
        final_specs = {
            "train": SplitSpec(source, labelled_splits),
            "test": SplitSpec(source, [last_split]),
        }
        objective = SupervisedObjective(
            lambda record: Pair(f"{self.prefix} question: {record['question']}", record["target"]),
            Scoring(
                self._compute_metrics,
                f"Exact match and F1 against the best gold answer, normalised as in {self.title}.",
                primary_metrics=["em"],
            ),
            _TARGET_LENGTH,
            official_splits=OfficialSplits(sizes, default_split="test"),
        )
        final_splits = OfficialSplits(
            sizes if last_split == self.test_split else {}, default_split="test"
        )
        final_objective = dataclasses.replace(objective, official_splits=final_splits)
        description = "the same, trained on all labelled data but the test set"
        return (
            SupervisedTask(
                name,
                SourceView(name, development_specs),
                objective,
                f"{self.title}, without any context",
                "en",
            ),
            SupervisedTask(
                f"{name}_final", SourceView(name, final_specs), final_objective, description, "en"
            ),
        )

    def _compute_metrics(
        self, records: Sequence[Record], predictions: Sequence[str]
    ) -> dict[str, float]:
        gold = [record["answers"] or [record["target"]] for record in records]
        return question_answering.compute_squad_metrics(gold, predictions, self.tokenize)


def _get_trivia_patterns(part: str) -> list[str]:
    return [f"{directory}unfiltered-web-{part}.json" for directory in ("", "triviaqa-unfiltered/")]


_SPECS = {
    "natural_questions": _DatasetSpec(
        "Natural Questions",
        "nq",
        OfficialDataset(
            "nq_open",
            {"train": ["NQ-open.train.jsonl"], "validation": ["NQ-open.dev.jsonl"]},
            functools.partial(
                json_files.read_json_lines, convert=lambda row: [_convert_natural_question(row)]
            ),
            "natural_questions_open:1.*.*",
            convert_tfds_record=_convert_natural_question,
        ),
        {"train": 79168, "validation": 8757, "test": 3610},
        "validation",
    ),
    "web_questions": _DatasetSpec(
        "WebQuestions",
        "wq",
        OfficialDataset(
            "webquestions",
            {
                "train": ["webquestions.examples.train.json", "trainmodel.json"],
                "test": ["webquestions.examples.test.json", "test.json"],
            },
            _read_web_questions,
            "web_questions:1.*.*",
            convert_tfds_record=lambda row: _create_record(row["question"], row["answers"]),
        ),
        {"train": 3417, "validation": 361, "test": 2032},
        "test",
    ),
    "trivia_qa": _DatasetSpec(
        "TriviaQA",
        "trivia_qa",
        OfficialDataset(
            "triviaqa",
            {
                "train": _get_trivia_patterns("train"),
                "validation": _get_trivia_patterns("dev"),
                "test": _get_trivia_patterns("test-without-answers"),
            },
            _read_trivia_qa,
            "trivia_qa/unfiltered.nocontext:1.*.*",
            is_large=True,
            convert_tfds_record=_convert_tfds_trivia,
        ),
        {"train": 78785, "validation": 8837, "test": 11313},
        "validation",
        question_answering.tokenize_trivia_qa,
    ),
}

ALIASES = {
    **{f"{name}_open": name for name in _SPECS},
    **{f"{name}_open_test": f"{name}_final" for name in _SPECS},
    "closed_book_qa_test": "closed_book_qa_final",
}


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask | Mixture]:
    """Yields the development and final task of each dataset, and a mixture of each kind."""
    development_rates, final_rates = [], []
    for name, spec in _SPECS.items():
        development_task, final_task = spec.create_tasks(name, config)
        yield from (development_task, final_task)
        development_rates.append((development_task, spec.sizes["train"]))
        final_train_count = sum(spec.sizes.values())
        has_third_split = len(spec.dataset.file_patterns) == len(spec.sizes)
        if not has_third_split:
            final_train_count -= spec.sizes["test"]
        final_rates.append((final_task, final_train_count))
    yield Mixture(
        "closed_book_qa", development_rates, "the three closed-book tasks, in proportion to size"
    )
    yield Mixture("closed_book_qa_final", final_rates, "the same, with no validation split")
