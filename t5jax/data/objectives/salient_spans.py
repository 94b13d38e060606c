"""Salient span masking (Guu et al., 2020), as in T5's closed-book question answering."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from t5jax.data.examples import Example, Lengths, Record, Rng
from t5jax.data.objectives.base import UnsupervisedObjective
from t5jax.data.objectives.sentences import split_sentences
from t5jax.data.objectives.spec import ObjectiveOptions, ObjectiveSpec
from t5jax.errors import UserError
from t5jax.io.user_modules import load_function
from t5jax.vocabulary import Ids, Vocabulary

Span = tuple[int, int]
Tagger = Callable[[list[str]], Iterable[Iterable[Span]]]
"""Returns, for each sentence, the `[start, end)` character offsets of its named entities."""

_PREFIX, _MASK = "nem: ", "_X_"
_MAX_ANSWER_LENGTH = 32
_MAX_CHARACTERS_PER_TOKEN = 8
_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_YEAR = r"(?:1\d{3}|20\d\d)"
_DATE = re.compile(
    rf"\b(?:\d\d? {_MONTH}(?: {_YEAR})?|{_MONTH} (?:{_YEAR}|\d\d?(?:, {_YEAR})?)|{_YEAR}s?)\b"
)
_DIGIT = re.compile(r"\d")
_CAPITALISED = r"[A-ZÀ-ÖØ-Þ](?<!\w.)[\w-]+"  # With \b in front, a search could not skip ahead.
_NAME = re.compile(rf"{_CAPITALISED}(?: (?:(?:of|de|van|von|[A-Z]\.) )?{_CAPITALISED})*")
_SENTENCE_OPENER = re.compile(
    r"(?:The|An|In|On|At|By|For|From|But|And|When|After|Before|As|If|With) "
)


def find_capitalised_names(sentences: list[str]) -> Iterator[list[Span]]:
    """The default `Tagger`: yields the runs of capitalised words of each sentence, without a model.

    A sentence's first word counts only as part of a longer name.
    """
    for sentence in sentences:
        text_start = len(sentence) - len(sentence.lstrip("\"'“‘( "))
        opener = _SENTENCE_OPENER.match(sentence, text_start)
        names = _NAME.finditer(sentence, opener.end() if opener else text_start)
        yield [name.span() for name in names if name.start() > text_start or " " in name[0]]


@dataclasses.dataclass(frozen=True)
class SalientSpans(UnsupervisedObjective):
    """One example per span of each sentence: the record's `spans`, or else entities and dates."""

    tagger: Tagger = find_capitalised_names
    language: str | None = None

    def get_row_lengths(self, length: int) -> Lengths:
        # In a packed row, the targets are about an eighth as long as the inputs.
        return Lengths(length, max(_MAX_ANSWER_LENGTH, length // 8))

    def count_sentinels(self, length: int) -> int:
        return 0

    def __call__(
        self, records: Sequence[Record], vocabulary: Vocabulary, lengths: Lengths, rng: Rng
    ) -> list[Example]:
        annotated = [
            (record["text"], _read_annotated_spans(record))
            for record in records
            if "spans" in record
        ]
        sentences = [
            stripped
            for record in records
            if "spans" not in record
            for sentence in split_sentences(record["text"], self.language)
            if (stripped := sentence.strip())
        ]
        entities = list(self.tagger(sentences))
        if len(entities) != len(sentences):
            raise UserError("Pretraining.tagger must give one list of spans for each sentence.")
        tagged = zip(sentences, map(_add_date_spans, sentences, entities), strict=True)
        context_characters = _MAX_CHARACTERS_PER_TOKEN * lengths.inputs // 2
        masked_spans = [
            _MaskedSpan(
                sentence[max(0, start - context_characters) : start],
                sentence[start:end],
                sentence[end : end + context_characters],
            )
            for sentence, spans in itertools.chain(annotated, tagged)
            for start, end in spans
        ]
        texts = list({span.answer for span in masked_spans})
        answers = dict(zip(texts, vocabulary.encode_plain(texts, eos=True), strict=True))
        inputs = _encode_inputs(masked_spans, vocabulary, lengths.inputs)
        return list(map(Example, inputs, (answers[span.answer] for span in masked_spans)))


class _MaskedSpan(NamedTuple):
    before: str
    answer: str
    after: str

    def truncate_context(self, fraction: float) -> "_MaskedSpan":
        """Keeps `fraction` of the context. Truncating the input's end could remove the mask."""
        before, answer, after = self
        total = int(fraction * (len(before) + len(after)))
        side_length = max(total // 2, total - min(len(before), len(after)))
        return _MaskedSpan(before[max(0, len(before) - side_length) :], answer, after[:side_length])


def _encode_inputs(
    masked_spans: list[_MaskedSpan], vocabulary: Vocabulary, length: int
) -> list[Ids]:
    """Returns the input ids of each span, with its context truncated to fit `length`."""
    texts = [f"{_PREFIX}{before}{_MASK}{after}" for before, _, after in masked_spans]
    inputs = vocabulary.encode_plain(texts, eos=True)
    long_indices = [
        index
        for index, ids in enumerate(inputs)
        if len(ids) > length and (masked_spans[index].before or masked_spans[index].after)
    ]
    if long_indices:
        truncated = [
            masked_spans[index].truncate_context(0.95 * length / len(inputs[index]))
            for index in long_indices
        ]
        truncated_inputs = _encode_inputs(truncated, vocabulary, length)
        for index, ids in zip(long_indices, truncated_inputs, strict=True):
            inputs[index] = ids
    return inputs


def _add_date_spans(sentence: str, entities: Iterable[Span]) -> list[Span]:
    """Returns the spans of the dates in `sentence`, and the `entities` that overlap no date."""
    if not _DIGIT.search(sentence):
        return list(entities)
    dates = [date.span() for date in _DATE.finditer(sentence)]
    return dates + [
        (start, end)
        for start, end in entities
        if all(end <= date_start or date_end <= start for date_start, date_end in dates)
    ]


def _read_annotated_spans(record: Record) -> list[Span]:
    """Returns the `spans` of `record` as character offsets.

    They are stored as UTF-8 byte offsets: `{"start": [...], "limit": [...]}`, or a list of objects
    with these keys.
    """
    text, spans = record["text"].encode(), record["spans"]
    get_character_offset = functools.cache(lambda offset: len(text[:offset].decode()))
    try:
        if isinstance(spans, dict):
            pairs = list(zip(spans["start"], spans["limit"], strict=True))
        else:
            pairs = [(span["start"], span["limit"]) for span in spans]
        if not all(0 <= start < limit <= len(text) for start, limit in pairs):
            raise ValueError
        return [
            (get_character_offset(start), get_character_offset(limit)) for start, limit in pairs
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The spans of {record['text']!r:.60} are not ranges within it. Each needs a start and "
            "a limit, counted in UTF-8 bytes."
        ) from error


def _create_objective(options: ObjectiveOptions) -> SalientSpans:
    tagger = load_function(options.tagger) if options.tagger else find_capitalised_names
    return SalientSpans(tagger, options.language)


OBJECTIVES = (ObjectiveSpec("salient_spans", _create_objective, settings=("tagger",)),)
