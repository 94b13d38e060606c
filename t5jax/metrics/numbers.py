"""Parsing numbers in text, and metrics for numeric targets."""

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from statistics import fmean

import numpy as np

from t5jax.metrics import labels

# The limits on the length and on the exponent keep the square of any value a finite float.
_MAX_LENGTH = 40
_NUMBER = re.compile(r"[+-]?(?:\d+/\d+|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d\d?)?)")
_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")
_TO_ASCII = str.maketrans("\N{MINUS SIGN}\N{FRACTION SLASH}\N{ARABIC DECIMAL SEPARATOR}", "-/.")
_SWAP_SEPARATORS = str.maketrans(",.", ".,")


def uses_decimal_comma(texts: Iterable[str]) -> bool:
    """Whether a text such as `3,14` shows that commas are not thousands separators."""
    return any(
        _DECIMAL_COMMA.fullmatch(text) and not _GROUPED_DIGITS.fullmatch(text) for text in texts
    )


def parse_number(text: str, decimal_comma: bool = False) -> Fraction | None:
    """Returns the value of an integer, decimal or fraction in any script's digits, or None."""
    text = text.translate(_TO_ASCII)
    if decimal_comma and "," in text:
        text = text.translate(_SWAP_SEPARATORS)
    if _GROUPED_DIGITS.fullmatch(text):
        text = text.replace(",", "")
    if len(text) > _MAX_LENGTH or not _NUMBER.fullmatch(text):
        return None
    try:
        return Fraction(text)
    except ZeroDivisionError:
        return None


def compute_regression_metrics(
    gold: Sequence[object], predicted: Sequence[object]
) -> dict[str, float]:
    """Returns three correlations and the mean absolute error, over the gold `Fraction` values.

    A prediction of another type counts as the mean of those values, which carries no information.
    Where a correlation is undefined, it is 100 for an exact copy and otherwise 0.
    """
    pairs = [
        (target, prediction)
        for target, prediction in zip(gold, predicted, strict=True)
        if isinstance(target, Fraction)
    ]
    if not pairs:
        return dict.fromkeys(("pearson", "spearman", "concordance", "mae"), 0.0)
    expected = np.array([float(target) for target, _ in pairs])
    mean = fmean(expected)
    actual = np.array(
        [float(prediction) if isinstance(prediction, Fraction) else mean for _, prediction in pairs]
    )
    correlations = labels.compute_correlations(expected.tolist(), actual.tolist())
    correlations["concordance"] = _compute_concordance(expected, actual)
    if all(target == prediction for target, prediction in pairs):
        correlations = dict.fromkeys(correlations, 100.0)
    return correlations | {"mae": float(np.abs(expected - actual).mean())}


def _compute_concordance(expected: np.ndarray, actual: np.ndarray) -> float:
    """Lin's coefficient: Pearson's, reduced by any difference in mean or in scale."""
    covariance = np.mean((expected - expected.mean()) * (actual - actual.mean()))
    denominator = expected.var() + actual.var() + (expected.mean() - actual.mean()) ** 2
    return float(200 * covariance / denominator) if denominator else 0.0
