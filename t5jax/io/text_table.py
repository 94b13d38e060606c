"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Literal

import tabulate

type Alignment = Literal["left", "right"]


def format_table(rows: Iterable[Sequence[str]], alignments: Sequence[Alignment]) -> list[str]:
    """Returns one line for each row, with two spaces between columns.

    Args:
        rows: the cells, which are printed as they are. A header is the first row.
        alignments: one for each column.
    """
    return tabulate.tabulate(
        rows, tablefmt="plain", colalign=alignments, disable_numparse=True, preserve_whitespace=True
    ).splitlines()
