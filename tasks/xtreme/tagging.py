"""Shared code of the token classification tasks: XTREME's file format, and per-word labels."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from t5jax.data.examples import Record
from t5jax.data.objectives.supervised import Pair
from t5jax.io import files
from t5jax.io.tables import delimited

SPLITS = {"train": "train", "validation": "dev", "test": "test"}


def create_pair(record: Record) -> Pair:
    """Returns space-separated tokens and tags. Whitespace within a token is removed."""
    words = ("".join(token.split()) or "_" for token in record["tokens"])
    return Pair(" ".join(words), " ".join(record["tags"]))


def parse_tags(record: Record, prediction: str) -> list[str]:
    """Returns one tag per token of `record`, truncating `prediction` or padding it with `O`."""
    token_count = len(record["tokens"])
    padded_tags = prediction.split() + ["O"] * token_count
    return padded_tags[:token_count]


def read_records(path: Path, language: str, tag_pattern: str = ".+") -> Iterator[Record]:
    """Reads a file with a token and its tag per line, and a blank line after each sentence.

    XTREME's test files have no tags.

    Args:
        path: the file.
        language: the official files have `language:` before every token, which is removed.
        tag_pattern: a regular expression for the valid tags.

    Raises:
        UserError: if a line is malformed or has an invalid tag.
    """
    is_quoted = delimited.detect_tsv_dialect(path).has_quoting

    def iterate_rows() -> Iterator[delimited.Row]:
        """Unlike `delimited.read_rows`, keeps blank lines, and a no-break space as a token."""
        for line_number, line in enumerate(files.iterate_lines(path, cr_may_be_text=True), 1):
            cells = [cell.strip(" ") for cell in line.strip("\t\r\n ").split("\t")]
            cells = list(map(delimited.unquote_cell, cells)) if is_quoted else cells
            yield delimited.Row(line_number, cells if any(cells) else [])

    is_tagged = "test" not in path.name or any(len(row.cells) > 1 for row in iterate_rows())
    prefix = f"{language}:"
    if not all(row.cells[0].startswith(prefix) for row in iterate_rows() if row.cells):
        prefix = ""
    for is_sentence, group in itertools.groupby(iterate_rows(), lambda row: bool(row.cells)):
        if not is_sentence:
            continue
        tokens, tags = [], []
        for line_number, cells in group:
            if len(cells) != (2 if is_tagged else 1):
                raise files.make_line_error(path, line_number, "it is not a token, a tab and a tag")
            if is_tagged and not re.fullmatch(tag_pattern, cells[1]):
                raise files.make_line_error(
                    path, line_number, f"{cells[1]!r} is not a tag of this task"
                )
            tokens.append(cells[0].removeprefix(prefix))
            tags += cells[1:]
        yield {"tokens": tokens, "tags": tags}
