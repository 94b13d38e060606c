"""SuperGLUE (Wang et al., 2019), and DPR, which T5 trains on with it."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.supervised import (
    UNLABELLED_TARGET,
    OfficialSplits,
    Pair,
    Scoring,
    Submission,
    SupervisedObjective,
    is_labelled,
)
from t5jax.data.task import SupervisedTask
from t5jax.io import files, json_files
from t5jax.io.json_files import check_text
from t5jax.metrics import labels, question_answering
from t5jax.tasks import pronouns
from t5jax.tasks.classification import ENTAILMENT, Classification
from t5jax.tasks.official import OfficialDataset

_TARGET_LENGTH = 62
_BOOLEAN_LABELS = ("False", "True")
_RTE = Classification("rte", ("hypothesis", "premise"), ENTAILMENT)
_MULTIRC = Classification("multirc", ("question", "answer", "paragraph"), _BOOLEAN_LABELS)
_WSC = Classification("wsc", (), _BOOLEAN_LABELS)
_CLASSIFICATIONS = {
    "boolq": Classification("boolq", ("passage", "question"), _BOOLEAN_LABELS),
    "cb": Classification(
        "cb",
        ("hypothesis", "premise"),
        ("entailment", "contradiction", "neutral"),
        {
            "f1": functools.partial(labels.compute_macro_f1, class_count=3),
            "accuracy": labels.compute_accuracy,
        },
    ),
    # The released T5 weights may have been trained with the targets False and True.
    "copa": Classification(
        "copa",
        ("choice1", "choice2", "premise", "question"),
        ("choice1", "choice2"),
        label_aliases={"False": 0, "True": 1},
    ),
    "rte": _RTE,
    "wic": Classification("wic", ("sentence1", "sentence2", "word"), _BOOLEAN_LABELS),
    "axb": _RTE,
    "axg": _RTE,
}


class _DatasetSpec(NamedTuple):
    """A SuperGLUE dataset. `rate` is T5's mixing rate, or 0 if there is only a test split."""

    directory: str
    rate: int
    validation_size: int
    test_size: int


_SPECS = {
    "boolq": _DatasetSpec("BoolQ", 9427, 3270, 3245),
    "cb": _DatasetSpec("CB", 250, 56, 250),
    "copa": _DatasetSpec("COPA", 400, 100, 500),
    "multirc": _DatasetSpec("MultiRC", 27243, 4848, 9693),
    "record": _DatasetSpec("ReCoRD", 138854, 10000, 10000),
    "rte": _DatasetSpec("RTE", 2490, 277, 3000),
    "wic": _DatasetSpec("WiC", 5428, 638, 1400),
    "wsc": _DatasetSpec("WSC", 259, 104, 146),
    "axb": _DatasetSpec("AX-b", 0, 0, 1104),
    "axg": _DatasetSpec("AX-g", 0, 0, 356),
}
_DPR_RATE = 1322

SUBMISSION_FILES = {
    f"{spec.directory}.jsonl": f"super_glue_{name}" for name, spec in _SPECS.items()
}
"""The task that writes each file of a submission."""

ALIASES = {
    **{f"super_glue_{name}_v102": f"super_glue_{name}" for name in _SPECS},
    "super_glue_wsc_v102_simple_train": "super_glue_wsc",
    "super_glue_wsc_v102_simple_eval": "super_glue_wsc",
    "dpr_v001_simple": "dpr",
    "super_glue_v102_proportional": "super_glue",
}


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask | Mixture]:
    """Yields the SuperGLUE tasks, DPR, and their proportional mixture."""
    rates = []
    for name, (directory, rate, validation_size, test_size) in _SPECS.items():
        patterns = {"train": ["train.jsonl"], "validation": ["val.jsonl"], "test": ["test.jsonl"]}
        dataset = OfficialDataset(
            f"superglue/{directory}",
            patterns if rate else {"test": [f"{directory}.jsonl"]},
            functools.partial(_read_records, name),
            f"super_glue/{'wsc.fixed' if name == 'wsc' else name}:1.*.*",
        )
        official_splits = OfficialSplits(
            {"validation": validation_size, "test": test_size} if rate else {"test": test_size},
            submission=Submission(
                f"{directory}.jsonl", functools.partial(_format_submission, name)
            ),
        )
        objective = dataclasses.replace(_create_objective(name), official_splits=official_splits)
        task = SupervisedTask(
            f"super_glue_{name}",
            dataset.create_source(config),
            objective,
            f"SuperGLUE: {directory}",
            "en",
            copy_of="glue_rte" if name == "rte" else None,
        )
        rates.append((task, rate))
        yield task

    patterns = {"train": ["train.c.txt"], "test": ["test.c.txt"]}
    source = OfficialDataset(
        "superglue/DPR", patterns, _read_dpr, "definite_pronoun_resolution:1.*.*"
    ).create_source(config)
    dpr = SupervisedTask(
        "dpr",
        source,
        _DPR_OBJECTIVE,
        "Definite Pronoun Resolution, more training data for WSC",
        "en",
    )
    yield dpr
    # DPR is optional, because SuperGLUE's official download does not include it.
    yield Mixture(
        "super_glue",
        [*rates, (dpr, _DPR_RATE)],
        "all of SuperGLUE and DPR, in proportion to the tasks' sizes",
        optional_tasks=["dpr"],
        benchmark_groups=[[task.name] for task, rate in rates if rate],
    )


def _create_objective(name: str) -> SupervisedObjective:
    if name == "wsc":
        return pronouns.create_objective(pronouns.create_wsc_pair, {})
    if name == "multirc":
        rules = "F1 over all answers together; EM is the share of questions with no wrong answer."
        return SupervisedObjective(
            _create_multirc_pair, Scoring(_compute_multirc_metrics, rules), _TARGET_LENGTH
        )
    if name == "record":
        return SupervisedObjective(
            lambda record: _create_record_pairs(record)[0],
            Scoring(
                lambda records, predictions: question_answering.compute_squad_metrics(
                    [record["answers"] for record in records], predictions
                ),
                "SQuAD's EM and F1, against the best of each query's answers.",
            ),
            _TARGET_LENGTH,
            format_training_pairs=_create_record_pairs,
        )
    objective = _CLASSIFICATIONS[name].create_objective(_TARGET_LENGTH)
    if name == "axb":
        return dataclasses.replace(objective, format_prompt=_create_axb_pair)
    return objective


def _create_axb_pair(record: Record) -> Pair:
    return _RTE.create_pair(
        {**record, "premise": record["sentence1"], "hypothesis": record["sentence2"]}
    )


def _create_multirc_pair(record: Record) -> Pair:
    inputs, target = _MULTIRC.create_pair(record)
    return Pair(re.sub("</?b>", "", inputs.replace("<br>", " ")), target)


def _compute_multirc_metrics(
    records: Sequence[Record], predictions: Sequence[str]
) -> dict[str, float]:
    gold = [record["label"] for record in records]
    predicted = _MULTIRC.parse_predictions(predictions)
    questions = [(record["idx"]["paragraph"], record["idx"]["question"]) for record in records]
    return {
        "f1": labels.compute_binary_f1(gold, predicted),
        "em": labels.compute_group_exact_match(questions, gold, predicted),
    }


def _create_record_pairs(record: Record) -> list[Pair]:
    passage = re.sub(r"""(?<=[.?!"'])\n@highlight\n""", " ", record["passage"])
    passage, entities = passage.replace("\n@highlight\n", ". "), ", ".join(record["entities"])
    inputs = f"record query: {record['query']} entities: {entities} passage: {passage}"
    return [Pair(inputs, answer) for answer in record["answers"] or [UNLABELLED_TARGET]]


def _compute_dpr_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
    gold = [pronouns.create_dpr_pair(record).targets for record in records]
    return {"accuracy": labels.compute_accuracy(gold, predictions)}


_DPR_OBJECTIVE = SupervisedObjective(
    pronouns.create_dpr_pair,
    Scoring(_compute_dpr_metrics, "Exact match of the referent."),
    _TARGET_LENGTH,
)


def _read_records(name: str, path: Path) -> Iterator[Record]:
    convert = _CONVERTERS.get(name) or functools.partial(_convert_classification_row, name)
    needs_labels = path.name.startswith(("train", "val"))

    def convert_and_validate(row: Record) -> Iterator[Record]:
        for record in convert(row):
            if needs_labels and not is_labelled(record):
                raise files.ParseError("it has no label, which only a test file may lack")
            yield record

    return json_files.read_json_lines(path, convert_and_validate)


def _convert_classification_row(name: str, row: Record) -> Iterator[Record]:
    classification = _CLASSIFICATIONS[name]
    fields = ("sentence1", "sentence2") if name == "axb" else classification.fields
    label = classification.parse_label(row.get("label"))
    texts = {field: check_text(row[field]) for field in fields}
    yield {**texts, "label": label, "idx": int(row["idx"])}


def _convert_multirc_row(row: Record) -> Iterator[Record]:
    for question in row["passage"]["questions"]:
        for answer in question["answers"]:
            yield {
                "paragraph": check_text(row["passage"]["text"]),
                "question": check_text(question["question"]),
                "answer": check_text(answer["text"]),
                "label": _MULTIRC.parse_label(answer.get("label")),
                "idx": {
                    "paragraph": int(row["idx"]),
                    "question": int(question["idx"]),
                    "answer": int(answer["idx"]),
                },
            }


def _convert_record_row(row: Record) -> Iterator[Record]:
    text, spans = check_text(row["passage"]["text"]), row["passage"]["entities"]
    entities = {text[int(span["start"]) : int(span["end"]) + 1] for span in spans}
    for query in row["qas"]:
        yield {
            "passage": text,
            "query": check_text(query["query"]),
            "entities": sorted(entities),
            "answers": sorted({check_text(gold["text"]) for gold in query.get("answers", ())}),
            "idx": {"passage": int(row["idx"]), "query": int(query["idx"])},
        }


def _convert_wsc_row(row: Record) -> Iterator[Record]:
    """Corrects the referent to match the text, as TFDS's `wsc.fixed` does."""
    target, text = row["target"], check_text(row["text"])
    for span in ("span1", "span2"):
        check_text(target[f"{span}_text"])
        target[f"{span}_index"] = int(target[f"{span}_index"])
    referent = target["span1_text"]
    if referent not in text:
        normalized = referent.rstrip(".").replace("\n", " ")
        first_character = "".join(text.split()[target["span1_index"] :])[:1]
        convert_case = str.lower if first_character.islower() else str.upper
        recased = convert_case(normalized[0]) + normalized[1:]
        referent = recased if recased in text else referent
    label = _WSC.parse_label(row.get("label"))
    yield {**target, "span1_text": referent, "text": text, "label": label, "idx": int(row["idx"])}


_CONVERTERS: dict[str, Callable[[Record], Iterator[Record]]] = {
    "multirc": _convert_multirc_row,
    "record": _convert_record_row,
    "wsc": _convert_wsc_row,
}


def _read_dpr(path: Path) -> Iterator[Record]:
    lines = [
        (line_number, line.strip())
        for line_number, line in enumerate(files.iterate_lines(path), 1)
        if line.strip()
    ]
    for start in range(0, len(lines), 4):
        try:
            sentence, pronoun, candidate_list, correct = (
                line for _, line in lines[start : start + 4]
            )
            candidates = [candidate.strip() for candidate in candidate_list.split(",")]
            label = candidates.index(correct)
        except ValueError as error:
            problem = "this is not a sentence, a pronoun, two candidates and the correct one"
            raise files.make_line_error(path, lines[start][0], problem) from error
        yield {"sentence": sentence, "pronoun": pronoun, "candidates": candidates, "label": label}


def _format_submission(
    name: str, records: Sequence[Record], predictions: Sequence[str]
) -> Iterator[str]:
    if name == "multirc":
        yield from map(json.dumps, _format_multirc_submission(records, predictions))
        return
    indices = [record["idx"]["query"] if name == "record" else record["idx"] for record in records]
    submitted_labels: Sequence[Any] = predictions
    if name == "wsc":
        classes = pronouns.get_submission_labels(pronouns.create_wsc_pair, records, predictions)
        submitted_labels = [_BOOLEAN_LABELS[label] for label in classes]
    elif name != "record":
        submission_words = {"copa": (0, 1), "boolq": ("false", "true"), "wic": ("false", "true")}
        submitted_labels = [
            submission_words.get(name, _CLASSIFICATIONS[name].label_words)[label]
            for label in _CLASSIFICATIONS[name].get_submission_labels(predictions)
        ]
    for index, label in sorted(zip(indices, submitted_labels, strict=True)):
        yield json.dumps({"idx": index, "label": label})


def _format_multirc_submission(
    records: Sequence[Record], predictions: Sequence[str]
) -> Iterator[Any]:
    indices = (
        tuple(record["idx"][key] for key in ("paragraph", "question", "answer"))
        for record in records
    )
    rows = sorted(
        (*index, label)
        for index, label in zip(indices, _MULTIRC.get_submission_labels(predictions), strict=True)
    )
    for paragraph, paragraph_rows in itertools.groupby(rows, lambda row: row[0]):
        questions = [
            {"idx": question, "answers": [{"idx": row[2], "label": row[3]} for row in group]}
            for question, group in itertools.groupby(paragraph_rows, lambda row: row[1])
        ]
        yield {"idx": paragraph, "passage": {"questions": questions}}
