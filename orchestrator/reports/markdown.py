"""Pages as GitHub's Markdown."""

import html
import re
from collections.abc import Iterable

from orchestrator.base.wording import printable
from orchestrator.reports.page import Block, Figure, Figures, Heading, Page, Table, Text

# A dollar sign opens a formula unless a digit follows. The last three make a mention, an emoji and a link.
_SPECIAL = re.compile(r"[\\`*\[\]|~#!]|(?<![^\W_])_|_(?![^\W_])|\$(?!\d)|@|:(?=[\w+-]+:|//)(?!\d)|(?<=www)\.")
_OPENS_A_BLOCK = re.compile(r"^(\d*)((?<=\d)[.)](?= |$)|(?<!\d)[-+=])")


def as_markdown(page: Page) -> str:
    """Write a page as Markdown, without its charts, links and logs."""
    parts = [f"# {_escape(page.title)}", _paragraph(page.subtitle), *map(_block, page.blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"## {_escape(text)}"
        case Text(text, tone):
            return f"**{_escape(text)}**" if tone in {"warning", "bad"} else _paragraph(text)
        case Figures(figures):
            return "\n".join(map(_figure, figures))
        case Table(header, rows, right) if rows:
            columns = len(rows[0])
            rule = " | ".join("---:" if column in right else "---" for column in range(columns))
            return "\n".join((_row(header or [""] * columns), f"| {rule} |", *map(_row, rows)))
    return ""


def _figure(figure: Figure) -> str:
    line = f"- {_escape(figure.label)}: **{_escape(figure.value)}**"
    if figure.hint:
        line += f" ({_escape(figure.hint)})"
    return line


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(_escape(str(cell)) for cell in cells)} |"


def _paragraph(text: str) -> str:
    return _OPENS_A_BLOCK.sub(r"\1\\\2", _escape(text))


def _escape(text: str) -> str:
    one_line = " ".join(printable(text).split())
    return _SPECIAL.sub(r"\\\g<0>", html.escape(one_line, quote=False))
