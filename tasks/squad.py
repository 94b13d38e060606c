"""SQuAD 1.1 (Rajpurkar et al., 2016)."""

import dataclasses
import functools
import logging
import re
import string
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.objectives.supervised import (
    OfficialSplits,
    Pair,
    Scoring,
    SupervisedObjective,
    is_labelled,
)
from t5jax.data.task import SupervisedTask
from t5jax.io import files, json_files
from t5jax.io.json_files import check_text
from t5jax.metrics import question_answering
from t5jax.tasks.official import OfficialDataset

log = logging.getLogger(__name__)

ALIASES = {
    "squad_v010_allanswers": "squad",
    "squad_v010": "squad",
    "squad_v010_context_free": "squad_context_free",
}

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")
_NON_WORD_CHARACTER = re.compile(r"\W", re.ASCII)
_MAX_UNKNOWN_TOKENS = 3
_RULES = (
    "em and f1 follow the T5 paper: the best over the gold answers, with spaces put around their "
    "punctuation. official_em and official_f1 are the official script's, for answers mapped back "
    "to the raw context. Answers from a file are scored against the raw gold answers."
)


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask]:
    """Yields SQuAD, its variant with the first T5's padding, and its context-free variant."""
    source = DATASET.create_source(config)
    yield SupervisedTask(
        "squad", source, _create_english_objective(_PUNCTUATION), "SQuAD 1.1", "en"
    )
    yield SupervisedTask(
        "squad_old_padding",
        source,
        _create_english_objective(_NON_WORD_CHARACTER),
        "SQuAD as the first T5 saw it, with spaces around accented letters too",
        "en",
    )
    yield SupervisedTask(
        "squad_context_free",
        source,
        _create_english_objective(_PUNCTUATION, with_context=False),
        "SQuAD's questions without their paragraphs",
        "en",
    )


def _create_english_objective(
    padded_pattern: re.Pattern[str], with_context: bool = True
) -> SupervisedObjective:
    objective = create_objective(
        lambda text: collapse_whitespace(padded_pattern.sub(r" \g<0> ", text)), with_context
    )
    return dataclasses.replace(objective, official_splits=OfficialSplits({"validation": 10570}))


def create_objective(
    pad: Callable[[str], str],
    with_context: bool = True,
    tokenize: question_answering.Tokenizer = question_answering.tokenize_squad,
    tokenize_official: question_answering.Tokenizer = question_answering.tokenize_squad,
) -> SupervisedObjective:
    """Returns the objective of an extractive question answering task in SQuAD's format.

    Args:
        pad: puts spaces around the punctuation of a text.
        with_context: whether the input includes the paragraph.
        tokenize: the answer normalization for padded answers.
        tokenize_official: the answer normalization for raw answers.
    """
    compute_raw_metrics = functools.partial(_compute_raw_metrics, tokenize_official)

    def create_pair(record: Record) -> Pair:
        inputs = f"question: {pad(record['question'])}"
        if with_context:
            inputs = f"{inputs} context: {pad(record['context'])}"
        else:
            inputs = f"squad trivia {inputs}"
        return Pair(collapse_whitespace(inputs), pad(record["answers"]["text"][0]))

    def compute_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
        gold = [[pad(text) for text in record["answers"]["text"]] for record in records]
        official_metrics = compute_raw_metrics(
            records, list(map(_find_raw_span, records, predictions))
        )
        return question_answering.compute_squad_metrics(gold, predictions, tokenize) | {
            f"official_{name}": value for name, value in official_metrics.items()
        }

    scoring = Scoring(
        compute_metrics,
        _RULES,
        ("em", "f1"),
        postprocess=_find_raw_span,
        compute_postprocessed_metrics=compute_raw_metrics,
    )
    return SupervisedObjective(create_pair, scoring, target_length=97)


def collapse_whitespace(text: str) -> str:
    """Replaces each run of whitespace with one space."""
    return re.sub(r"\s+", " ", text)


def _find_raw_span(record: Record, prediction: str) -> str:
    """Returns the span of the context that matches: `U.S. team` for `U . S . team`."""
    # A character that the vocabulary lacks is decoded as U+2047.
    parts = (r"\S+?" if part == "⁇" else re.escape(part) for part in prediction.split())
    if prediction.count("⁇") > _MAX_UNKNOWN_TOKENS:
        return prediction
    match = re.search(r"\s*".join(parts), record["context"])
    return match[0] if match else prediction


def _compute_raw_metrics(
    tokenize: question_answering.Tokenizer, records: Sequence[Record], predictions: Sequence[str]
) -> dict[str, float]:
    return question_answering.compute_squad_metrics(
        [record["answers"]["text"] for record in records], predictions, tokenize
    )


def read_records(path: Path) -> Iterator[Record]:
    """Reads a file in SQuAD 1.1's format. Duplicate questions are merged, with all answers.

    Duplicates are identified by id, context and question, since XTREME truncates TyDi QA's ids to a
    few digits.

    Raises:
        UserError: if the file has another format, or a question has no answer.
    """
    merged: dict[tuple[str, ...], Record] = {}
    content = json_files.read_json(path)
    with json_files.translate_schema_errors(path, "SQuAD 1.1"):
        paragraphs = (
            paragraph for article in content["data"] for paragraph in article["paragraphs"]
        )
        for paragraph in paragraphs:
            for question in paragraph["qas"]:
                texts = {
                    "id": question["id"],
                    "context": check_text(paragraph["context"]).strip(),
                    "question": check_text(question["question"]).strip(),
                }
                record = merged.setdefault(
                    tuple(texts.values()), {**texts, "answers": {"text": []}}
                )
                answer_texts = record["answers"]["text"]
                answer_texts += [
                    check_text(answer["text"]).strip() for answer in question["answers"]
                ]
                if not answer_texts:
                    problem = f"question {question['id']} has no answer, as in SQuAD 2.0"
                    raise files.ParseError(problem)
    answered = list(filter(is_labelled, merged.values()))
    blank_count = len(merged) - len(answered)
    if answered and blank_count:
        log.warning("%s: %d question(s) have a blank answer, and are skipped.", path, blank_count)
    return iter(answered or merged.values())


DATASET = OfficialDataset(
    "squad",
    {"train": ["train-v1.1.json"], "validation": ["dev-v1.1.json"]},
    read_records,
    "squad/v1.1:3.*.*",
)
