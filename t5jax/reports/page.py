"""The building blocks of a page: its style, headings, paragraphs and tables.

A plain `str` is always escaped. Only `Html`, which these functions return, is inserted verbatim.
"""

import html
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from t5jax.io import atomic_write

_WRAP_LINE_LENGTH = 28  # A cell with more characters on a line is wrapped.
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { --faint: #5f6873; --rule: #e1e5ea; --shade: #f4f6f8 }
body { max-width: 84rem; margin: 0 auto; padding: 1rem clamp(.75rem, 3vw, 2rem) 3rem;
  font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff;
  overflow-wrap: break-word }
h1 { font-size: 1.6rem; margin: .5rem 0 }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
p { max-width: 60rem; margin: .5rem 0 }
small { color: var(--faint); font-size: .85em }
details { margin: .75rem 0 }
summary { cursor: pointer; color: #1f5fa8 }
.table { overflow: auto; width: fit-content; max-width: 100%; max-height: 85vh; margin: .75rem 0;
  border: 1px solid var(--rule); border-radius: 6px }
table { border-spacing: 0; font-size: .875rem; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .7rem; text-align: start; vertical-align: top; white-space: pre;
  unicode-bidi: plaintext; background: #fff }
td { border-top: 1px solid var(--rule) }
th { position: sticky; top: 0; z-index: 1; vertical-align: bottom; font-weight: 600 }
th, tr:hover td { background: var(--shade) }
tr > :first-child { position: sticky; left: 0 }
th:first-child { z-index: 2 }
.number { text-align: right }
.long { white-space: pre-wrap; overflow-wrap: anywhere; min-width: min(12em, 36vw);
  max-width: 44em }
@media print { .table { max-height: none } }
"""


class Html(str):
    """Markup that needs no escaping. Concatenating or formatting it gives a plain `str`."""


def join_html(parts: Iterable[str]) -> Html:
    """Concatenates `parts`, escaping those that are not `Html`."""
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts))


def render_tag(name: str, /, *content: str, **attributes: object) -> Html:
    """Returns the element `name`. `class_` means `class`, and None attributes are omitted."""
    attribute_text = "".join(
        f' {key.rstrip("_")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{attribute_text}>{join_html(content)}</{name}>")


def render_heading(text: str) -> Html:
    """Returns an `h2` element."""
    return render_tag("h2", text)


def render_paragraph(*content: str) -> Html:
    """Returns a `p` element."""
    return render_tag("p", *content)


def render_details(summary: str, *content: str, is_open: bool = False) -> Html:
    """Returns a collapsible section, which is initially expanded if `is_open`."""
    return render_tag(
        "details", render_tag("summary", summary), *content, open="" if is_open else None
    )


def render_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], numeric_columns: Container[int] = ()
) -> Html:
    """Returns a table. The columns in `numeric_columns` are right-aligned; long text wraps."""

    def render_cell(tag_name: str, column: int, content: str) -> Html:
        css_classes = []
        if column in numeric_columns:
            css_classes.append("number")
        if _is_long(content):
            css_classes.append("long")
        return render_tag(tag_name, content, class_=" ".join(css_classes) or None)

    def render_row(tag_name: str, cells: Sequence[str]) -> Html:
        return render_tag(
            "tr", *(render_cell(tag_name, column, content) for column, content in enumerate(cells))
        )

    body = render_tag("tbody", *(render_row("td", row) for row in rows))
    return render_tag(
        "div",
        render_tag("table", render_tag("thead", render_row("th", header)), body),
        class_="table",
    )


def write_page(path: Path, title: str, parts: Iterable[str], style: str = "") -> None:
    """Atomically writes a page with the body `parts`. `style` is trusted CSS, not escaped."""
    document = (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        f"{render_tag('title', title)}<style>{_STYLE}{style}</style></head>\n"
        f"{render_tag('body', render_tag('h1', title), *parts)}</html>\n"
    )
    with atomic_write.write_atomically(path) as temporary_path:
        # A file name in the document may not be valid UTF-8.
        temporary_path.write_text(document, "utf-8", "backslashreplace")


def _is_long(cell: str) -> bool:
    text = re.sub("<[^>]*>", "", cell) if isinstance(cell, Html) else cell
    return any(len(line) > _WRAP_LINE_LENGTH for line in text.splitlines())
