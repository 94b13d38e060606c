"""Detects hard-wrapped text, and reads it one paragraph at a time from any offset."""

import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from t5jax.errors import UserError
from t5jax.io import files

_SAMPLE_BYTES = 64 << 10
_WRAP_WIDTHS = range(16, 201)
_MIN_WRAPPED_LINES = 4
_FULL_LINE_FRACTION = 0.85  # `fmt` and manual wrapping break lines short of the width.
_MAX_LINES_PER_PARAGRAPH = 100
_BOM = b"\xef\xbb\xbf"

# Latin, Chinese and Japanese, Arabic and Urdu, Devanagari, Ethiopic, Armenian, Burmese, Khmer.
_SENTENCE_END = re.compile(
    r"[.!?:\u2026\u3002\uff01\uff1f\u061f\u06d4\u0964\u1362\u0589\u104b\u17d4][\W_]{0,4}$"
)
_CJK_CHARACTER = "[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"
_BREAK_WITHIN_WORD = re.compile(rf"\n(?:(?<=\w-\n)|(?<={_CJK_CHARACTER}\n)(?={_CJK_CHARACTER}))")


@dataclasses.dataclass(frozen=True)
class ParagraphLayout:
    """How the paragraphs of a file are separated. A blank line always separates them.

    Attributes:
        width: the wrap width in characters; used only by the `short_line` separator.
    """

    separator: Literal["blank_line", "indent", "short_line"] = "blank_line"
    width: int = 0

    def starts_paragraph(self, previous_line: bytes, line: bytes) -> bool:
        """Returns whether the non-blank `line` starts a paragraph after `previous_line`."""
        if not previous_line.strip():
            return True
        if self.separator == "blank_line":
            return False
        if self.separator == "indent":
            return line[:1].isspace()
        text, next_line = (data.decode(errors="replace").rstrip() for data in (previous_line, line))
        return _ends_sentence(text) and _get_extended_length(text, next_line) <= self.width


class Paragraph(NamedTuple):
    """The raw lines of one paragraph.

    Attributes:
        anchor: the byte offset of the preceding line. A reader must see that line to know that a
            paragraph starts, so the paragraph belongs to the byte range that contains `anchor`.
        offset: the byte offset of `data` in the file.
    """

    anchor: int
    offset: int
    data: bytes


def detect_layout(path: Path) -> ParagraphLayout | None:
    """Returns the layout of the file if it starts with hard-wrapped prose; otherwise None.

    In such text most lines are full and break within a sentence, and the others end a sentence.
    """
    with files.open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
    lines = [line.decode(errors="replace").rstrip() for line in sample.splitlines()]
    lengths = sorted(len(line) for line in lines if line)
    if not lengths:
        return None
    width = lengths[len(lengths) * 19 // 20]  # The 95th percentile.
    if width not in _WRAP_WIDTHS:
        return None

    def is_full(line: str, next_line: str) -> bool:
        return _get_extended_length(line, next_line) > _FULL_LINE_FRACTION * width

    pairs = [pair for pair in itertools.pairwise([*lines, ""]) if pair[0]]
    final_lines = [line for line, next_line in pairs if not next_line]
    wrapped = [pair for pair in pairs if pair[1] and is_full(*pair)]
    inner_count = len(pairs) - len(final_lines)
    if (
        len(wrapped) < max(_MIN_WRAPPED_LINES, 0.4 * inner_count)
        or fmean(_ends_sentence(line) for line, _ in wrapped) > 0.5
        or fmean(next_line.lstrip()[0].isupper() for _, next_line in wrapped) > 0.6
    ):
        return None

    unwrapped = [line for line, next_line in pairs if not (next_line and is_full(line, next_line))]
    is_punctuated = fmean(map(_ends_sentence, unwrapped)) >= 0.5
    # Without punctuation, as in Thai, the only short lines are those before a blank line.
    is_filled = len(final_lines) > 1 and len(wrapped) >= 0.9 * inner_count
    if is_punctuated or (is_filled and fmean(is_full(line, "") for line in final_lines) < 0.5):
        return _choose_layout([line for line, _ in pairs], len(final_lines), width)
    return None


def read_paragraphs(
    file: io.BufferedIOBase, path: Path, layout: ParagraphLayout, start: int = 0
) -> Iterator[Paragraph]:
    """Yields the paragraphs of `file` whose `anchor` is at least the byte offset `start`.

    Raises:
        UserError: if a paragraph exceeds `files.MAX_LINE_BYTES`.
    """
    previous_line: bytes | None = None if start else b""
    if start:
        file.seek(start - 1)
        start += len(files.read_line(file, path)) - 1
    lines: list[bytes] = []
    anchor = previous_start = offset = first_offset = start
    while chunk := files.read_line(file, path):
        chunk_start = offset
        for raw_line in chunk.splitlines(keepends=True):  # A lone CR ends a line too.
            line = raw_line.removeprefix(_BOM)
            if line.strip():
                if previous_line is not None and layout.starts_paragraph(previous_line, line):
                    if lines:
                        yield Paragraph(anchor, first_offset, b"".join(lines))
                    anchor, first_offset, lines = previous_start, offset, [line]
                elif lines:
                    lines.append(line)
                    _check_size(path, offset - first_offset)
            previous_line, previous_start = line, chunk_start
            offset += len(raw_line)
    if lines:
        yield Paragraph(anchor, first_offset, b"".join(lines))


def unwrap_lines(text: str) -> str:
    """Joins lines with a space, except after a hyphen and within Chinese or Japanese."""
    joined = "\n".join(map(str.strip, text.strip().splitlines()))
    return _BREAK_WITHIN_WORD.sub("", joined).replace("\n", " ")


def _choose_layout(lines: Sequence[str], block_count: int, width: int) -> ParagraphLayout:
    """Returns the layout of `lines`, which blank lines divide into `block_count` blocks."""
    if block_count > max(1, len(lines) / _MAX_LINES_PER_PARAGRAPH):
        return ParagraphLayout()
    if 1 / _MAX_LINES_PER_PARAGRAPH < fmean(line[0].isspace() for line in lines) < 0.7:
        return ParagraphLayout("indent")
    return ParagraphLayout("short_line", width)


def _ends_sentence(line: str) -> bool:
    return bool(_SENTENCE_END.search(line[-5:]))


def _get_extended_length(line: str, next_line: str) -> int:
    """Returns the length that `line` would have with the first word of `next_line`."""
    next_line = next_line.lstrip()
    word_length = 0 if re.match(_CJK_CHARACTER, next_line) else len(next_line.partition(" ")[0])
    return len(line) + 1 + word_length


def _check_size(path: Path, paragraph_bytes: int) -> None:
    if paragraph_bytes > files.MAX_LINE_BYTES:
        raise UserError(
            f"{path} has a paragraph of more than {files.MAX_LINE_BYTES >> 20} MB. Separate its "
            "paragraphs with blank lines, or set Data.document_unit = 'line'."
        )
