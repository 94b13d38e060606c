"""Detection of the delimiter and the quoting of a delimited file."""

from collections.abc import Collection
from pathlib import Path

from t5jax.errors import UserError
from t5jax.io import files
from t5jax.io.tables import cells, delimited, headers
from t5jax.io.tables.columns import (
    COLUMN_ADVICE,
    INPUT_NAMES,
    TableOptions,
    format_names,
    normalize_name,
)
from t5jax.io.tables.delimited import Dialect

_ONE_COLUMN_CSV = Dialect(",", splits_cells=False)
_MIN_REGULARITY = 0.5
_MIN_REGULAR_ROWS = 5


def detect_dialect(path: Path, options: TableOptions, expected_names: Collection[str]) -> Dialect:
    """Returns the dialect of `path`. Raises `UserError` if several are plausible.

    `expected_names` are normalized names that identify a header, besides the conventional ones.
    """
    dialect = _detect_delimiter(path, options, expected_names)
    if dialect.delimiter != "\t":
        return dialect
    dialect, *others = delimited.find_tsv_dialects(path)
    if others:
        raise UserError(
            f"{path} has double quotes that may be text, or may enclose tabs and line breaks. "
            "Save it as CSV or JSON lines."
        )
    return dialect


def has_tabs(path: Path) -> bool:
    """Whether most of the first lines have text on both sides of a tab."""
    sample = delimited.sample_rows(path, Dialect("\t", has_quoting=False))
    multi_cell_row_count = sum(sum(map(bool, row.cells)) > 1 for row in sample)
    return 2 * multi_cell_row_count > len(sample)


def has_header(path: Path, expected_names: Collection[str]) -> bool:
    """Whether a file that may be lines of text starts with a header.

    Raises `UserError` if that header is one name above sentences, since it may be a line of text.
    """
    for delimiter in delimited.DELIMITERS:
        sample = delimited.sample_rows(path, Dialect(delimiter))
        header = headers.find_header(sample, expected_names)
        if not header or len(header.cells) == 1:
            continue
        if delimiter == "\t" or headers.count_conventional_names(header) > 1:
            return True
        is_likely = len(sample) >= _MIN_REGULAR_ROWS or headers.has_familiar_names(
            header, expected_names
        )
        if is_likely and all(len(row.cells) == len(header.cells) for row in sample):
            return True
    sample = delimited.sample_rows(path, Dialect("\t", has_quoting=False, splits_cells=False))
    first, *others = [row.cells[0] for row in sample] or [""]
    if normalize_name(first) in {*INPUT_NAMES, *expected_names} and cells.are_prose(others):
        raise UserError(
            f"The first line of {path.name}, {first!r}, may be a header or an input. "
            "Pass --header or --no-header."
        )
    return False


def _detect_delimiter(
    path: Path, options: TableOptions, expected_names: Collection[str]
) -> Dialect:
    """A header determines the delimiter. Otherwise the most regular rows do."""
    regularity = {
        delimiter: delimited.measure_regularity(path, delimiter)
        for delimiter in delimited.DELIMITERS
    }
    max_regularity = max(regularity.values())
    samples = {
        delimiter: delimited.sample_rows(path, Dialect(delimiter))
        for delimiter in regularity
        if regularity[delimiter]
    }
    for delimiter in sorted(samples, key=regularity.__getitem__, reverse=True):
        header = headers.find_header(samples[delimiter], expected_names)
        if not header or len(header.cells) == 1 or "\t" in "".join(header.cells):
            continue
        is_regular = regularity[delimiter] == max_regularity >= _MIN_REGULARITY
        if is_regular or headers.count_conventional_names(header) > 1:
            return Dialect(delimiter)

    is_csv = files.get_format_suffix(path) == ".csv"
    one_column = _ONE_COLUMN_CSV if is_csv else Dialect("\t")
    if not max_regularity or (regularity["\t"] and not is_csv):
        return one_column
    candidates = [
        delimiter
        for delimiter in samples
        if regularity[delimiter] == max_regularity and samples[delimiter]
    ]
    if not candidates:
        return one_column
    first_cells = samples[candidates[0]][0].cells
    if not options.with_targets:
        if headers.find_header(delimited.sample_rows(path, one_column), expected_names):
            return one_column
        if max_regularity < _MIN_REGULARITY or (options.header and len(first_cells) == 1):
            return one_column
        if (
            not is_csv
            and not options.inputs
            and (max_regularity < 1 or len(samples[candidates[0]]) == 1)
        ):
            return one_column
    may_be_one_column = not (options.with_targets or options.inputs or options.header)
    if may_be_one_column or len(candidates) > 1:
        raise UserError(
            f"{path} splits evenly by {' and by '.join(map(repr, candidates))}, into "
            f"{format_names(first_cells)}. If those are its columns: {COLUMN_ADVICE}. If not, add "
            "a header row with `input` in it."
        )
    return Dialect(candidates[0])
