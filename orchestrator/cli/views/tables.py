"""Text, headings and tables that fit a terminal of any width. All views print through these."""

import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console

from orchestrator.base.wording import printable

INDENT = "  "


class Fact(NamedTuple):
    """A row of a table that has a label on the left and no header."""

    label: str
    text: str


def print_heading(screen: Console, text: str) -> None:
    screen.print()
    print_text(screen, text, "bold")


def print_text(screen: Console, text: str, style: str = "") -> None:
    """Print text that is wrapped between words, so that a long path stays whole."""
    lines = []
    for line in printable(text).split("\n"):
        if len(line) > screen.width:
            lines += _wrap(line, screen.width, "", "")
        else:
            lines.append(line)
    screen.print("\n".join(lines), style=style, soft_wrap=True)


def print_notes(screen: Console, notes: Sequence[str]) -> None:
    if notes:
        screen.print()
    for note in notes:
        print_text(screen, note, "dim")


def print_warnings(screen: Console, warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_text(screen, f"\n{warning}", "yellow")


def print_table(
    screen: Console,
    rows: Iterable[Sequence[str]],
    header: Sequence[str] = (),
    *,
    right: Collection[int] = (),
    first_row_style: str = "",
) -> None:
    """Print rows in aligned columns, of which only the last wraps. `right` holds the columns of numbers.

    However narrow the terminal, no word or figure is split: if the columns don't fit, each row becomes a list.
    """
    styles = {0: first_row_style}
    if header:
        rows = [header, *rows]
        styles = {0: "dim", 1: first_row_style}
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    gap = INDENT if sum(widths) + len(INDENT) * len(widths) <= screen.width else " "
    last_column_at = len(INDENT) + sum(widths[:-1]) + len(gap) * (len(widths) - 1)
    longest_word = max((len(word) for row in cells for word in row[-1].split()), default=0)
    columns_fit = last_column_at + longest_word <= screen.width
    for number, row in enumerate(cells):
        if columns_fit:
            *leading, last = [_pad(cell, widths[column], column in right) for column, cell in enumerate(row)]
            start = INDENT + "".join(cell + gap for cell in leading)
            lines = _wrap(last, screen.width, start, " " * last_column_at) or [start.rstrip()]
        else:
            lines = _wrap(", ".join(filter(None, row)), screen.width, INDENT, 2 * INDENT)
        print_text(screen, "\n".join(lines), styles.get(number, ""))


def _pad(cell: str, width: int, align_right: bool) -> str:
    spaces = " " * (width - cell_len(cell))
    return spaces + cell if align_right else cell + spaces


def _wrap(text: str, width: int, first_indent: str, later_indent: str) -> list[str]:
    return textwrap.wrap(
        text,
        width,
        initial_indent=first_indent,
        subsequent_indent=later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
