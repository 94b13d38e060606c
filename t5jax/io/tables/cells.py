"""Classification of a column's values, and detection of missing values."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

# Written by pandas, NumPy, spreadsheets and databases.
MISSING_VALUES = frozenset(
    (
        *("NaN", "nan", "NAN", "-nan", "<NA>", "NaT", "null", "NULL", "(null)", "<null>", "[NULL]"),
        *("\\N", "#N/A", "#NA", "#NULL!", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!"),
        *("#ERROR!", "#NV"),
    )
)
_NOT_AVAILABLE = frozenset(("NA", "N/A", "n/a"))
_NONE = frozenset(("None", "undefined"))

_NUMERIC = re.compile(r"[-+$€£(]?\d[\d\s.,:/TZ%)+-]*(e[-+]?\d+)?|[-+]?\.\d+")
_IDENTIFIER = re.compile(r"(?=\S*\d)[\w.:/#-]+|\w+://\S+|\S+@\S+", re.ASCII)
# Thai, Lao, Burmese, Khmer, kana and Chinese have no spaces: two characters count as one word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]{{1,2}}|[^\\s{_UNSPACED}]+")
_MIN_PROSE_WORDS = 3
_MIN_SENTENCE_WORDS = 6


def find_missing_values(values: Sequence[str]) -> frozenset[str]:
    """Returns the cells that mean "no value" in the column of which `values` is a sample.

    `None` and `NA` are also real labels and answers, so they depend on the other values.
    """
    ambiguous = _NONE | _NOT_AVAILABLE
    others = [value for value in values if value not in ambiguous and value not in MISSING_VALUES]
    if not others:
        return MISSING_VALUES
    if are_numeric(others) or compute_mean_word_count(others) >= _MIN_SENTENCE_WORDS:
        return MISSING_VALUES | ambiguous
    has_codes = any(re.fullmatch(r"[A-Z]{2,5}", value) for value in others)
    counts = Counter(values)
    frequent = {value for value in _NOT_AVAILABLE if counts[value] >= max(2, len(values) / 5)}
    missing = _NOT_AVAILABLE - frequent
    if has_codes:
        missing -= {"NA"}
    return MISSING_VALUES | missing


def are_numeric(values: Sequence[str]) -> bool:
    """Whether there are values, and all are numbers, dates or times."""
    return bool(values) and all(map(_NUMERIC.fullmatch, values))


def are_identifiers(values: Sequence[str]) -> bool:
    """Whether all are numbers, dates, URLs, email addresses or codes such as `INV-002`."""
    return bool(values) and all(_NUMERIC.fullmatch(v) or _IDENTIFIER.fullmatch(v) for v in values)


def are_dates_or_codes(values: Sequence[str]) -> bool:
    """Whether they are identifiers that are neither plain numbers nor a few repeated labels."""
    are_numbers = all(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", value) for value in values)
    return are_identifiers(values) and not are_numbers and not are_categories(values)


def are_prose(values: Sequence[str]) -> bool:
    """Whether `values` are non-numeric text with a mean length of at least three words."""
    return compute_mean_word_count(values) >= _MIN_PROSE_WORDS and not are_numeric(values)


def are_categories(values: Sequence[str]) -> bool:
    """Whether they are a few short values that repeat."""
    return 0 < len(set(values)) <= len(values) * 2 / 3 and not are_prose(values)


def compute_mean_word_count(values: Sequence[str]) -> float:
    """Returns the mean word count of the first 1,000 characters of each of `values`."""
    return fmean(len(_WORD.findall(value[:1000])) for value in values) if values else 0
