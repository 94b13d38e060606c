"""F1 of named entities, written as `PER: Ada $$ LOC: London`."""

from collections import Counter
from collections.abc import Sequence

SEPARATOR = " $$ "


def compute_span_f1(gold: Sequence[str], predicted: Sequence[str]) -> float:
    """Returns the micro F1 over the (type, text) pairs of all sentences."""
    pairs = list(zip(map(_parse_spans, gold), map(_parse_spans, predicted), strict=True))
    common_count = sum(
        (gold_spans & predicted_spans).total() for gold_spans, predicted_spans in pairs
    )
    total_count = sum(
        gold_spans.total() + predicted_spans.total() for gold_spans, predicted_spans in pairs
    )
    return 200 * common_count / total_count if common_count else 0.0


def _parse_spans(text: str) -> Counter[tuple[str, ...]]:
    """As in mT5's scorer, `None` and spans with a colon in their text are ignored."""
    parts = (part.split(":") for part in text.split(SEPARATOR))
    return Counter(tuple(map(str.strip, part)) for part in parts if len(part) == 2)
