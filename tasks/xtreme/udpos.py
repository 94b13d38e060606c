"""Part-of-speech tagging on Universal Dependencies, from CoNLL-U or from XTREME's files."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.supervised import Scoring, SupervisedObjective
from t5jax.data.task import SupervisedTask
from t5jax.io import files
from t5jax.metrics import labels
from t5jax.tasks.official import OfficialDataset
from t5jax.tasks.xtreme import tagging
from t5jax.tasks.xtreme.benchmark import Benchmark

log = logging.getLogger(__name__)

LANGUAGES = (  # noqa: SIM905
    "af ar bg de el en es et eu fa fi fr he hi hu id it ja kk ko mr nl pt ru ta te th tl tr ur vi "
    "yo zh"
).split()
TAGS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X _".split()  # noqa: SIM905
"""In the order of TFDS's class indices."""

_RULES = "The share of words that have their universal tag. A word with no answer is wrong."
_TFDS_LANGUAGE_CODES = {"ta": "tl", "tl": "ta"}  # TFDS swaps the codes of Tamil and Tagalog.
_COLUMN_COUNT = 10
_NON_WORD_ID = re.compile(r"\d+[-.]\d+")


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask | Mixture]:
    """Yields a tagging task for each language, and their zero-shot mixture."""
    objective = SupervisedObjective(
        tagging.create_pair, Scoring(_compute_metrics, _RULES), target_length=512
    )
    specs = {
        language: (_create_dataset(language).create_source(config), objective)
        for language in LANGUAGES
    }
    yield from Benchmark("udpos", "Parts of speech", specs).create_entries()


def _create_dataset(language: str) -> OfficialDataset:
    patterns = {
        split: [
            *(f"{prefix}{file_split}-{language}.tsv" for prefix in ("", "udpos/", "udpos-")),
            *(f"{directory}{language}_*-ud-{file_split}.conllu" for directory in ("", "UD_*/")),
        ]
        for split, file_split in tagging.SPLITS.items()
    }
    return OfficialDataset(
        "ud",
        patterns,
        functools.partial(_read_records, language),
        f"xtreme_pos/xtreme_pos_{_TFDS_LANGUAGE_CODES.get(language, language)}:1.*.*",
        tfds_splits={"validation": "dev"},
        convert_tfds_record=lambda row: {
            "tokens": row["tokens"],
            "tags": [TAGS[index] for index in row["upos"]],
        },
    )


def _read_records(language: str, path: Path) -> Iterator[Record]:
    is_conllu, unknown_tags = files.get_format_suffix(path) == ".conllu", set()
    for record in _read_conllu(path) if is_conllu else tagging.read_records(path, language):
        unknown_tags |= set(record["tags"]).difference(TAGS)
        yield record
    if unknown_tags:
        message = "%s has %d tag(s) that are not universal parts of speech, such as %r."
        log.warning(message, path, len(unknown_tags), min(unknown_tags))


def _read_conllu(path: Path) -> Iterator[Record]:
    """Yields sentences. Each begins at word ID 1, regardless of blank lines.

    Comments, multiword token lines (`1-2`) and empty nodes (`1.1`) are skipped.
    """
    tokens: list[str] = []
    tags: list[str] = []
    for line_number, line in enumerate(map(str.strip, files.iterate_lines(path)), 1):
        if not line or line.startswith("#"):
            continue
        cells = line.split("\t")
        if len(cells) != _COLUMN_COUNT:
            raise files.make_line_error(path, line_number, "it does not have CoNLL-U's ten columns")
        if cells[0] == "1" and tokens:
            yield {"tokens": tokens, "tags": tags}
            tokens, tags = [], []
        expected_id = str(len(tokens) + 1)
        if cells[0] == expected_id:
            tokens.append(cells[1])
            tags.append(cells[3])
        elif not _NON_WORD_ID.fullmatch(cells[0]):
            raise files.make_line_error(
                path, line_number, f"it has the ID {cells[0]!r:.30}; expected {expected_id}"
            )
    if tokens:
        yield {"tokens": tokens, "tags": tags}


def _compute_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
    gold = [tag for record in records for tag in record["tags"]]
    predicted = itertools.chain.from_iterable(map(tagging.parse_tags, records, predictions))
    return {"accuracy": labels.compute_accuracy(gold, list(predicted))}
