"""Reads parallel text: two files that are aligned by line or by `<seg>` element."""

import html
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from t5jax.errors import UserError
from t5jax.io import files

log = logging.getLogger(__name__)


def read_sentence_pairs(source_path: Path, target_path: Path) -> Iterator[tuple[str, str]]:
    """Yields `(source, target)` sentence pairs, skipping those with a blank side.

    Raises:
        UserError: if one file has sentences past the end of the other.
    """
    unpaired_count = 0
    pairs = itertools.zip_longest(_read_sentences(source_path), _read_sentences(target_path))
    for line_index, (source, target) in enumerate(pairs):
        if source and target:
            yield source, target
        elif (source or target) and None in (source, target):
            raise UserError(
                f"{source_path} and {target_path} do not have the same number of lines: the "
                f"{'first' if source else 'second'} goes on past line {line_index:,}."
            )
        elif source or target:
            unpaired_count += 1
    if unpaired_count:
        # Not an error, because Europarl has many such lines.
        log.warning(
            "%s: %d line(s) are blank in one language, and are left out.",
            source_path,
            unpaired_count,
        )


def _read_sentences(path: Path) -> Iterator[str]:
    if files.get_format_suffix(path) != ".sgm":
        # News Commentary has carriage returns inside sentences, which must not shift the lines.
        return (line.strip() for line in files.iterate_lines(path, cr_may_be_text=True))
    segments = (re.search(r"<seg[^>]*>(.*)</seg>", line) for line in files.iterate_lines(path))
    return (html.unescape(segment[1]).strip() for segment in segments if segment)
