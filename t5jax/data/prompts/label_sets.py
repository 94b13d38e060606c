"""Conversion between a set of labels and the target text that represents it."""

import json
import re
from collections.abc import Iterable

_QUOTED_OR_BARE_LABEL = re.compile(r'\s*"((?:[^"]|"")*)"\s*(?:,|$)|([^,]+)')


def normalize_labels(labels: Iterable[str]) -> list[str]:
    """Returns the distinct non-empty labels, sorted, with whitespace collapsed as in decoding."""
    return sorted({" ".join(label.split()) for label in labels} - {""})


def format_label_set(labels: Iterable[str]) -> str:
    """Returns `a, b`, with CSV quoting where a label needs it. The empty set is the empty text."""
    return ", ".join(map(_quote_label, normalize_labels(labels)))


def parse_label_set(text: str) -> list[str]:
    """Inverts `format_label_set`, for labels in any order. Also accepts a JSON list."""
    if text.lstrip().startswith("["):
        try:
            values = json.loads(text)
        except (ValueError, RecursionError):
            pass
        else:
            return normalize_labels(
                value if isinstance(value, str) else json.dumps(value) for value in values
            )
    matches = _QUOTED_OR_BARE_LABEL.findall(text)
    return normalize_labels(quoted.replace('""', '"') or bare for quoted, bare in matches)


def _quote_label(label: str) -> str:
    if "," in label or label.startswith(('"', "[")):
        return '"' + label.replace('"', '""') + '"'
    return label
