"""Detection of a table's header from its first rows."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from t5jax.io.tables import cells
from t5jax.io.tables.columns import ID_NAMES, INPUT_NAMES, TARGET_NAMES, normalize_name
from t5jax.io.tables.delimited import Row

_MAX_HEADER_INDEX = 10
_MAX_TITLE_ROWS = 3  # Of rows that could also be data.
_CONVENTIONAL_NAMES = INPUT_NAMES | TARGET_NAMES
_HEADER_WORDS = (_CONVENTIONAL_NAMES | ID_NAMES) | {
    *("body", "category", "class", "comment", "comments", "content", "context", "date"),
    *("description", "feedback", "headline", "intent", "message", "name", "original", "phrase"),
    *("questions", "rating", "reviews", "score", "sentences", "sentiment", "tag", "term", "texts"),
    *("title", "topic", "tweet", "utterance", "word"),
}
_LANGUAGE_NAMES = re.compile(
    r"ar|de|en|es|fr|hi|it|ja|ko|nl|pl|pt|ru|sv|tr|zh|eng|deu|fra|spa|arabic|chinese|deutsch|dutch"
    r"|english|french|german|hindi|italian|japanese|korean|portuguese|russian|spanish"
)
_NAME = re.compile(r"[^\W\d][\w-]*( [\w-]+)?( ?\(.*\))?")
_SENTENCE_ENDS = tuple(".!?。！？।")


def find_header(rows: Sequence[Row], expected_names: Collection[str]) -> Row | None:
    """Returns the row that has conventional or `expected_names`, with only titles above it."""
    candidates = [
        row
        for index, row in enumerate(rows[:_MAX_HEADER_INDEX])
        if _is_header(row, rows[index + 1 :], expected_names) and _follows_titles(rows, index)
    ]
    return max(candidates, key=lambda row: sum(map(bool, row.cells)), default=None)


def assume_header(rows: Sequence[Row]) -> Row:
    """Returns the header of a table that is known to have one, whatever its names."""
    first_rows = rows[:_MAX_HEADER_INDEX]
    wide = (row for row in first_rows if any(row.cells[1:]))
    named = (row for row in first_rows[: _MAX_TITLE_ROWS + 1] if _is_input_name(row))
    return next(wide, None) or next(named, rows[0])


def find_possible_header(rows: Sequence[Row]) -> Row | None:
    """Returns a row that may be either a header or data, in a table where `find_header` fails."""
    for index, row in enumerate(rows[1:_MAX_HEADER_INDEX], 1):
        if _has_input_and_target_names(row) or (index <= _MAX_TITLE_ROWS and _is_input_name(row)):
            return row
    return rows[0] if _differs_from_data(rows[0], _exclude_copies(rows[1:], rows[0])) else None


def count_conventional_names(row: Row) -> int:
    """Returns the number of distinct conventional input, target and ID names in `row`."""
    return len({normalize_name(cell) for cell in row.cells} & (_CONVENTIONAL_NAMES | ID_NAMES))


def has_familiar_names(row: Row, expected_names: Collection[str]) -> bool:
    """Whether `row` has one of `expected_names`, or only cells that are common in headers."""
    has_expected_name = any(normalize_name(cell) in expected_names for cell in row.cells)
    return has_expected_name or all(_has_header_word(cell) for cell in row.cells if cell)


def _is_header(row: Row, later_rows: Sequence[Row], expected_names: Collection[str]) -> bool:
    keys = [normalize_name(cell) for cell in row.cells]
    if count_conventional_names(row) > 1 or any(key in expected_names for key in keys):
        return True
    index = next((i for i, key in enumerate(keys) if key in _CONVENTIONAL_NAMES | ID_NAMES), None)
    if index is None:
        return False
    data = _exclude_copies(later_rows, row)
    values = _get_column_values(data, index)
    others = [cell for i, cell in enumerate(row.cells) if cell and i != index]
    if row.cells[index] in values:
        return False
    if len(others) != 1 or cells.are_prose(values) or cells.are_identifiers(values):
        return True
    if _is_word_list(data) and not cells.are_categories(values):  # `answer,Antwort` may be data.
        return _has_header_word(others[0])
    return bool(_NAME.fullmatch(others[0])) or _has_header_word(others[0])


def _follows_titles(rows: Sequence[Row], index: int) -> bool:
    header, titles = rows[index], rows[:index]
    if not titles:
        return True
    if len(header.cells) == 1:  # A title looks like data here, so a blank line must follow it.
        last_line = titles[-1].line_number + "".join(titles[-1].cells).count("\n")
        is_separate = header.line_number > last_line + 1 and _is_input_name(header)
        return is_separate and index <= _MAX_TITLE_ROWS
    if all(
        sum(map(bool, title.cells)) == 1 or len(title.cells) < len(header.cells) for title in titles
    ):
        return True
    is_clear = _has_input_and_target_names(header) and not _is_word_list(rows[index + 1 :])
    return is_clear and index <= _MAX_TITLE_ROWS


def _differs_from_data(first: Row, data: Sequence[Row]) -> bool:
    """Whether `first` has the wording of a header, or a value unlike the rest of its column."""
    columns = [(cell, _get_column_values(data, i)) for i, cell in enumerate(first.cells) if cell]
    names = [cell for cell, _ in columns]
    if names == list(map(str, range(len(names)))):  # The default column names of pandas.
        return any(values and not cells.are_numeric(values) for _, values in columns)
    if any(_resembles_values(*column) for column in columns):
        return False
    if any(_is_outlier(*column) for column in columns):
        return True
    # A survey's export has a question above the responses. Two columns may be a translation.
    if len(data) >= (2 if len(columns) == 1 else 10) and any(
        cell.endswith("?") and not any(value.endswith("?") for value in values)
        for cell, values in columns
    ):
        return True
    if any(map(_has_header_word, names)) and all(_is_short_phrase(*column) for column in columns):
        return True
    if all(_LANGUAGE_NAMES.fullmatch(normalize_name(name)) for name in names):
        return True
    max_spaces = max(name.count(" ") for name in names)
    similar_count = sum(
        all(_NAME.fullmatch(cell) and cell.count(" ") <= max_spaces for cell in row.cells if cell)
        for row in data
    )
    return bool(data) and all(map(_NAME.fullmatch, names)) and similar_count <= len(data) / 10


def _resembles_values(cell: str, values: Sequence[str]) -> bool:
    """Whether `cell` is among the `values` below it, or is a sentence that ends as most do."""
    same_end_count = sum(value[-1] == cell[-1] for value in values)
    return cell in values or (cell.endswith(_SENTENCE_ENDS) and 2 * same_end_count > len(values))


def _is_outlier(cell: str, values: Sequence[str]) -> bool:
    """Whether `cell` is unlike the `values` below it in the way that a column name is."""
    if len(values) < 2:
        return False
    if cells.are_identifiers(values):
        return not any(map(str.isdigit, cell)) and not cells.are_identifiers([cell])
    word_count = cells.compute_mean_word_count([cell])
    word_counts = [cells.compute_mean_word_count([value]) for value in values]
    if cells.are_categories(values):
        is_complete = len(values) >= 8 and min(Counter(values).values()) > 2
        return is_complete or word_count > max(word_counts)
    if cell.endswith(_SENTENCE_ENDS):
        return False
    are_sentences = all(value.endswith(_SENTENCE_ENDS) for value in values)
    return word_count <= 5 and (are_sentences or 2 * word_count < min(word_counts) - 1)


def _is_short_phrase(cell: str, values: Sequence[str]) -> bool:
    """Whether `cell` is not a sentence, and is short absolutely or relative to `values`."""
    word_count = len(cell.split())
    if cell.endswith((".", "!")) or word_count > 5:
        return False
    is_shorter = word_count < cells.compute_mean_word_count(values) or cells.are_categories(values)
    return word_count <= 2 or cell.istitle() or is_shorter


def _has_header_word(cell: str) -> bool:
    """True for `Customer review text`."""
    words = normalize_name(cell).split("_")
    return len(words) <= 4 and words[-1] in _HEADER_WORDS


def _has_input_and_target_names(row: Row) -> bool:
    keys = {normalize_name(cell) for cell in row.cells}
    return bool(keys & INPUT_NAMES and keys & (TARGET_NAMES | ID_NAMES))


def _is_input_name(row: Row) -> bool:
    return len(row.cells) == 1 and normalize_name(row.cells[0]) in INPUT_NAMES


def _is_word_list(rows: Sequence[Row]) -> bool:
    return bool(rows) and all(cell.isalpha() for row in rows for cell in row.cells if cell)


def _exclude_copies(rows: Sequence[Row], header: Row) -> list[Row]:
    return [row for row in rows if row.cells != header.cells]


def _get_column_values(rows: Sequence[Row], index: int) -> list[str]:
    return [row.cells[index] for row in rows if index < len(row.cells) and row.cells[index]]
