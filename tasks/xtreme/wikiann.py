"""WikiAnn (Pan et al., 2017), in the splits of Rahimi et al. (2019): named entities, as text."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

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
from t5jax.data.task import SupervisedTask
from t5jax.metrics.spans import SEPARATOR, compute_span_f1
from t5jax.tasks.official import OfficialDataset
from t5jax.tasks.xtreme import tagging
from t5jax.tasks.xtreme.benchmark import Benchmark

TAGS = ("O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC")
"""In the order of TFDS's class indices."""

# The languages, by the size that their validation and test splits each have.
_LANGUAGES_BY_SIZE = {
    10000: "ar bg de el en es et eu fa fi fr he hu id it ja ka ko nl pt ru th tr vi zh",
    1000: "af bn hi kk ml mr ms sw ta te tl ur",
    100: "jv my yo",
}
LANGUAGES = dict(
    sorted((code, size) for size, codes in _LANGUAGES_BY_SIZE.items() for code in codes.split())
)

_RULES = "F1 over the (type, text) pairs of all sentences; one with a colon in it does not count."
_IOB_PATTERN = r"O|[BI]-\S+"


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask | Mixture]:
    """Yields a task for each language, and the zero-shot and in-language mixtures."""
    specs = {}
    for language, size in LANGUAGES.items():
        sizes = {"validation": size, "test": size}
        scoring = Scoring(_compute_metrics, _RULES, get_subject=_get_entity_text)
        objective = SupervisedObjective(
            _create_pair, scoring, target_length=128, official_splits=OfficialSplits(sizes)
        )
        tag_scoring = dataclasses.replace(scoring, compute_metrics=_compute_tag_metrics)
        tag_objective = dataclasses.replace(
            objective, format_prompt=tagging.create_pair, scoring=tag_scoring
        )
        objective = dataclasses.replace(objective, token_classification=tag_objective)
        specs[language] = _create_dataset(language).create_source(config), objective
    rates = dict.fromkeys(specs, 1.0)
    yield from Benchmark(
        "wikiann", "WikiAnn's entities", specs, in_language_rates=rates
    ).create_entries()


def _create_dataset(language: str) -> OfficialDataset:
    patterns = {
        split: [
            *(f"{directory}{file_split}-{language}.tsv" for directory in ("", "panx/")),
            *(f"{directory}{language}/{file_split}" for directory in ("", "panx_dataset/")),
        ]
        for split, file_split in tagging.SPLITS.items()
    }
    return OfficialDataset(
        "wikiann",
        patterns,
        functools.partial(tagging.read_records, language=language, tag_pattern=_IOB_PATTERN),
        f"wikiann/{language}:1.*.*",
        convert_tfds_record=lambda row: {
            "tokens": row["tokens"],
            "tags": [TAGS[index] for index in row["tags"]],
        },
    )


def extract_entities(tokens: Sequence[str], tags: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Returns each entity's type and tokens. An `I-` tag of a new type also begins an entity."""
    entities: list[tuple[str, list[str]]] = []
    previous_tag = "O"
    for token, tag in zip(tokens, tags, strict=True):
        if tag.startswith("I-") and tag[2:] == previous_tag[2:]:
            entities[-1][1].append(token)
        elif tag != "O":
            entities.append((tag[2:], [token]))
        previous_tag = tag
    return entities


def _create_pair(record: Record) -> Pair:
    inputs = f"tag: {' '.join(record['tokens'])}"
    if not record["tags"]:
        return Pair(inputs, UNLABELLED_TARGET)
    entities = extract_entities(record["tokens"], record["tags"])
    spans = [f"{entity_type}: {' '.join(words)}" for entity_type, words in entities]
    return Pair(inputs, SEPARATOR.join(spans) or "None")


def _compute_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
    return {
        "f1": compute_span_f1([_create_pair(record).targets for record in records], predictions)
    }


def _compute_tag_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
    tagged = (
        {**record, "tags": tagging.parse_tags(record, prediction)}
        for record, prediction in zip(records, predictions, strict=True)
    )
    return _compute_metrics(records, [_create_pair(record).targets for record in tagged])


def _get_entity_text(record: Record) -> str:
    tagged = zip(record["tokens"], record["tags"], strict=False)
    return " ".join(token for token, tag in tagged if tag != "O")
