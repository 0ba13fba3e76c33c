"""The look of all tables."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console

from orchestrator.base.wording import printable

INDENT = "  "


def print_heading(screen: Console, text: str) -> None:
    screen.print()
    print_text(screen, text, "bold")


def print_text(screen: Console, text: str, style: str = "") -> None:
    """Lines break between words, and a long path stays whole."""
    lines = (
        _wrap(line, screen.width, "", "") if len(line) > screen.width else [line]
        for line in printable(text).split("\n")
    )
    screen.print("\n".join(part for line in lines for part in line), style=style, soft_wrap=True)


def print_table(
    screen: Console,
    rows: Iterable[Sequence[str]],
    header: Sequence[str] = (),
    *,
    right: Iterable[int] = (),
    first_style: str = "",
) -> None:
    """`right` holds the columns of numbers. However narrow the terminal, no word or figure is split."""
    cells = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    styles = [*(["dim"] if header else []), first_style, *[""] * len(cells)]
    widths, right = [max(map(cell_len, column)) for column in zip(*cells, strict=True)], set(right)
    gap = INDENT if sum(widths) + len(INDENT) * len(widths) <= screen.width else " "
    last_starts_at = len(INDENT) + sum(widths[:-1]) + len(gap) * (len(widths) - 1)
    longest_word = max((len(word) for row in cells for word in row[-1].split()), default=0)
    for row, style in zip(cells, styles, strict=False):
        if last_starts_at + longest_word > screen.width:
            lines = _wrap(", ".join(filter(None, row)), screen.width, INDENT, 2 * INDENT)
        else:
            padded = [_pad(cell, widths[index], index in right) for index, cell in enumerate(row)]
            start = INDENT + "".join(cell + gap for cell in padded[:-1])
            lines = _wrap(padded[-1], screen.width, start, " " * last_starts_at) or [start.rstrip()]
        print_text(screen, "\n".join(lines), style)


def _pad(cell: str, width: int, right: bool) -> str:
    spaces = " " * (width - cell_len(cell))
    return spaces + cell if right else cell + spaces


def _wrap(text: str, width: int, first: str, later: str) -> list[str]:
    return textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )
