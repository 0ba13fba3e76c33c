"""Pages as GitHub's Markdown."""

import html
import re
from collections.abc import Iterable

from orchestrator.base.wording import printable
from orchestrator.reports.page import Block, Figures, Heading, Page, Table, Text

# A dollar sign opens a formula unless a digit follows. The last three make a mention, an emoji and a link.
_SPECIAL = re.compile(r"[\\`*\[\]|~#!]|(?<![^\W_])_|_(?![^\W_])|\$(?!\d)|@|:(?=[\w+-]+:|//)(?!\d)|(?<=www)\.")
_OPENS_A_BLOCK = re.compile(r"^(\d*)((?<=\d)[.)](?= |$)|(?<!\d)[-+=])")


def as_markdown(page: Page) -> str:
    parts = [f"# {_escaped(page.title)}", _paragraph(page.subtitle), *map(_block, page.blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"## {_escaped(text)}"
        case Text(text, tone):
            return f"**{_escaped(text)}**" if tone in {"warning", "bad"} else _paragraph(text)
        case Figures(figures):
            lines = (f"- {_escaped(each.label)}: **{_escaped(each.value)}**" for each in figures)
            hints = (f" ({_escaped(each.hint)})" if each.hint else "" for each in figures)
            return "\n".join(line + hint for line, hint in zip(lines, hints, strict=True))
        case Table(header, rows, right) if rows:
            rule = " | ".join("---:" if number in right else "---" for number in range(len(rows[0])))
            return "\n".join((_row(header or [""] * len(rows[0])), f"| {rule} |", *map(_row, rows)))
    return ""


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(_escaped(str(cell)) for cell in cells)} |"


def _paragraph(text: str) -> str:
    return _OPENS_A_BLOCK.sub(r"\1\\\2", _escaped(text))


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", html.escape(" ".join(printable(text).split()), quote=False))
