"""Inference of the kind of the gold targets, which selects the metrics."""

import enum
from collections import Counter
from collections.abc import Callable

import regex

from t5jax.metrics import numbers, tokenization

_MAX_SHORT_LENGTH = 120
_MAX_SHORT_ANSWER_WORDS = 3
_MAX_LABEL_WORDS = 4
_MAX_UNPUNCTUATED_LABEL_WORDS = 10
_MAX_SPARSE_CLASS_IDS = 10
# The fraction of rows that must match a kind. The rest may be outliers, such as `unknown` among
# numbers.
_MIN_FRACTION = 0.9
_IDENTIFIER = regex.compile(r"\w+_\w+")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}\W*$")
_ZERO_PADDED = regex.compile(r"0\d")


class TargetKind(enum.Enum):
    """The type of a dataset's targets. The values appear in the stored scoring rules."""

    LABEL = "labels"
    BINARY_CLASS = "binary labels"
    INTEGER_CLASS = "integer labels"
    LABEL_SET = "label sets"
    WORD_LABELS = "a label for each word"
    EXACT_NUMBER = "integers or fractions"
    DECIMAL = "decimal numbers"
    SHORT_ANSWER = "short answers"
    TEXT = "text"

    @property
    def is_class(self) -> bool:
        """Whether each target is one of a fixed set of classes."""
        return self in (TargetKind.LABEL, TargetKind.BINARY_CLASS, TargetKind.INTEGER_CLASS)


def infer_target_kind(target_counts: Counter[str]) -> TargetKind:
    """Returns the kind of the targets, given the row count of each normalized target."""

    def get_row_fraction(predicate: Callable[[str], object]) -> float:
        row_count = sum(count for target, count in target_counts.items() if predicate(target))
        return row_count / target_counts.total()

    is_repeated = get_row_fraction(lambda target: target_counts[target] > 1) > 0.5
    decimal_comma = numbers.uses_decimal_comma(target_counts)
    values = {
        target: value
        for target in target_counts
        if (value := numbers.parse_number(target, decimal_comma)) is not None
    }
    has_codes = any(map(_ZERO_PADDED.match, values))  # Such as the postal code 01067.
    if get_row_fraction(values.__contains__) >= _MIN_FRACTION and not has_codes:
        if all(value.denominator == 1 for value in values.values()):
            integers = set(map(int, values.values()))
            if is_repeated and _are_class_ids(integers):
                return TargetKind.INTEGER_CLASS if len(integers) > 2 else TargetKind.BINARY_CLASS
        has_fractions = any("/" in target or "\N{FRACTION SLASH}" in target for target in values)
        integer_row_fraction = get_row_fraction(
            lambda target: target in values and values[target].denominator == 1
        )
        is_exact = has_fractions or integer_row_fraction >= _MIN_FRACTION
        return TargetKind.EXACT_NUMBER if is_exact else TargetKind.DECIMAL

    are_identifiers = get_row_fraction(_IDENTIFIER.fullmatch) > 0.5
    if (is_repeated or are_identifiers) and get_row_fraction(_could_be_label) >= _MIN_FRACTION:
        return TargetKind.LABEL
    return TargetKind.SHORT_ANSWER if get_row_fraction(_is_short) > 0.5 else TargetKind.TEXT


def _are_class_ids(values: set[int]) -> bool:
    """True for a few values, or for many that fill at least half of a range from 0 or 1."""
    is_dense = -1 <= min(values) <= 1 and max(values) < 2 * len(values)
    return len(values) <= _MAX_SPARSE_CLASS_IDS or is_dense


def _could_be_label(target: str) -> bool:
    return _is_short(target, _MAX_LABEL_WORDS) or (
        _is_short(target, _MAX_UNPUNCTUATED_LABEL_WORDS) and not _SENTENCE_END.search(target)
    )


def _is_short(target: str, max_words: int = _MAX_SHORT_ANSWER_WORDS) -> bool:
    is_short_line = len(target) <= _MAX_SHORT_LENGTH and "\n" not in target
    return is_short_line and tokenization.count_words(target) <= max_words
