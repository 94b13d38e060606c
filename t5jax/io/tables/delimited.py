"""Reading the rows of a TSV or CSV file, as saved by a spreadsheet or by a script."""

import contextlib
import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from t5jax.io import files

DELIMITERS = ("\t", ",", ";", "|")
SAMPLE_ROW_COUNT = 200

_QUOTED = re.compile(r'"(?:[^"]|"")*"')
# What a writer that quotes all text leaves unquoted.
_NOT_TEXT = re.compile(r"[\W\d_]*|[-+\d.]+e[-+]?\d+|-?inf|nan|na|true|false", re.IGNORECASE)

csv.field_size_limit(files.MAX_LINE_BYTES)


class Row(NamedTuple):
    """The cells of a row, and the number of its first line."""

    line_number: int
    cells: list[str]


class Dialect(NamedTuple):
    """The delimiter and quoting of a file.

    Attributes:
        has_quoting: if False, `"` is an ordinary character, as in most TSV files.
        splits_cells: if False, each row is one cell.
    """

    delimiter: str
    has_quoting: bool = True
    splits_cells: bool = True


_PLAIN_TSV, _QUOTED_TSV = Dialect("\t", has_quoting=False), Dialect("\t")


def read_cells(path: Path, dialect: Dialect) -> Iterator[tuple[int, list[str] | files.ParseError]]:
    """Yields each row's first line number and stripped cells. Blank rows are included.

    A row that is not valid text has the error in place of its cells.
    """
    errors: list[files.ParseError] = []

    def read_lines() -> Iterator[str]:
        previous_line = b""
        with files.open_bytes(path) as file:
            for raw_line_number, raw_line in enumerate(files.iterate_raw_lines(file), 1):
                # `csv.writer` on Windows ends a row with CR CR LF unless newline="" is passed.
                if raw_line == b"\r\n" and previous_line.endswith(b"\r"):
                    previous_line = raw_line
                    continue
                previous_line = raw_line
                try:
                    yield files.decode_line(raw_line).replace("\r\n", "\n")
                except files.ParseError as error:
                    if len(raw_line) > files.MAX_LINE_BYTES:
                        raise files.make_line_error(path, raw_line_number, error) from error
                    errors.append(error)
                    # Its quotes determine where the row ends.
                    yield raw_line.decode(errors="replace")

    delimiter = dialect.delimiter if dialect.splits_cells else "\0"
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE
    reader = csv.reader(
        read_lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    line_number = 1
    try:
        for cells in reader:
            if errors:
                yield line_number, errors[0]
                errors.clear()
            else:
                yield line_number, list(map(str.strip, cells))
            line_number = reader.line_num + 1
    except csv.Error as error:
        problem = f'its quotes are unbalanced ({error}); inside quotes, write " as ""'
        raise files.make_line_error(path, line_number, errors[0] if errors else problem) from error


def read_rows(path: Path, dialect: Dialect, skip_invalid: bool = False) -> Iterator[Row]:
    """Yields the rows that are not blank.

    `skip_invalid` omits rows that are not valid text, except the first, which may be the header.
    """
    is_first = True
    for line_number, cells in read_cells(path, dialect):
        if isinstance(cells, files.ParseError):
            if is_first or not skip_invalid:
                raise files.make_line_error(path, line_number, cells)
        elif any(cells):
            is_first = False
            yield Row(line_number, cells)


def sample_rows(path: Path, dialect: Dialect) -> list[Row]:
    """Returns the first valid rows, up to any error that would end the reading."""
    sample: list[Row] = []
    with contextlib.suppress(files.ParseError):
        sample.extend(
            itertools.islice(read_rows(path, dialect, skip_invalid=True), SAMPLE_ROW_COUNT)
        )
    return sample


def unquote_cell(cell: str) -> str:
    """Removes the enclosing double quotes of `cell`, if any, and unescapes inner quotes."""
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def measure_regularity(path: Path, delimiter: str) -> float:
    """Returns the fraction of the first rows that have the most common cell count above 1."""

    def measure_dialect_regularity(dialect: Dialect) -> float:
        sample = itertools.islice(read_rows(path, dialect, skip_invalid=True), SAMPLE_ROW_COUNT)
        widths: Counter[int] = Counter()
        try:
            widths.update(len(row.cells) for row in sample)
        except files.ParseError:
            widths[0] += 1
        counts = [count for width, count in widths.items() if width > 1]
        return max(counts) / widths.total() if counts else 0

    dialects = (_PLAIN_TSV, _QUOTED_TSV) if delimiter == "\t" else (Dialect(delimiter),)
    return max(map(measure_dialect_regularity, dialects))


def detect_tsv_dialect(path: Path) -> Dialect:
    """Returns the most plausible dialect of the TSV file `path`."""
    return find_tsv_dialects(path)[0]


def find_tsv_dialects(path: Path) -> list[Dialect]:
    """Returns the plausible dialects of the TSV file `path`: plain, quoted or both.

    Spreadsheets quote the cells that need it; scripts write quotes as text. Both dialects are
    returned if they give different rows and the file is consistent with either.
    """

    @functools.cache
    def count_quoted_widths() -> Counter[int] | None:
        try:
            return Counter(
                len(row.cells) for row in read_rows(path, _QUOTED_TSV, skip_invalid=True)
            )
        except files.ParseError:
            return None

    if not _contains_quote(path):
        return [_PLAIN_TSV]
    widths: Counter[int] = Counter()
    quotes = _QuoteUsage()
    for row in read_rows(path, _PLAIN_TSV, skip_invalid=True):
        widths[len(row.cells)] += 1
        quotes.add_row(row)
        # This ends the scan of most large files early.
        if quotes.has_stray_quote and count_quoted_widths() is None:
            return [_PLAIN_TSV]
    if not quotes.has_stray_quote:
        return [_QUOTED_TSV if quotes.is_from_writer else _PLAIN_TSV]
    quoted_widths = count_quoted_widths() or widths
    improvement = _count_irregular_rows(widths) - _count_irregular_rows(quoted_widths)
    if improvement < 0 or quoted_widths == widths or (quotes.is_inconsistent and not improvement):
        return [_PLAIN_TSV]
    return [_QUOTED_TSV] if improvement or quotes.is_from_writer else [_PLAIN_TSV, _QUOTED_TSV]


class _QuoteUsage:
    """How double quotes occur in the cells of a TSV file that is split without regard to them.

    A CSV writer quotes all text, or only the cells that need it. Excel also quotes every comma.
    """

    def __init__(self) -> None:
        self.has_stray_quote = self._is_inside_quotes = False
        self._has_required_quotes = self._has_optional_quotes = self._has_quoted_comma = False
        self._has_unquoted_text = self._has_unquoted_comma = False

    def add_row(self, row: Row) -> None:
        for cell in row.cells:
            if '"' not in cell:
                if not self._is_inside_quotes and row.line_number > 1:  # Line 1 may be a title.
                    self._has_unquoted_comma = self._has_unquoted_comma or "," in cell
                    if not self._has_unquoted_text:
                        self._has_unquoted_text = not _NOT_TEXT.fullmatch(cell)
            elif self._is_inside_quotes or not _QUOTED.fullmatch(cell):
                self.has_stray_quote = True
                self._is_inside_quotes ^= cell.count('"') % 2 == 1
            elif '""' in cell[1:-1] or row.cells == ['""']:
                self._has_required_quotes = True
            elif "," in cell:
                self._has_quoted_comma = True
            else:
                self._has_optional_quotes = True

    @property
    def is_inconsistent(self) -> bool:
        is_comma_mixed = self._has_quoted_comma and self._has_unquoted_comma
        return self._has_unquoted_text and (self._has_optional_quotes or is_comma_mixed)

    @property
    def is_from_writer(self) -> bool:
        has_quoted_cell = (
            self._has_required_quotes or self._has_optional_quotes or self._has_quoted_comma
        )
        return has_quoted_cell and not self.is_inconsistent


def _count_irregular_rows(widths: Counter[int]) -> int:
    return widths.total() - max(widths.values(), default=0)


def _contains_quote(path: Path) -> bool:
    with files.open_bytes(path) as file:
        return any(b'"' in block for block in iter(lambda: file.read(1 << 16), b""))
