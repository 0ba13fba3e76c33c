"""Pages on a terminal, or in a file."""

import os
import sys
from pathlib import Path

from rich.console import Console

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.wording import printable
from orchestrator.cli.views.tables import print_heading, print_table, print_text
from orchestrator.reports.page import Figures, Heading, Page, Table, Text

_STYLES = {"": "", "good": "green", "bad": "bold red", "warning": "yellow", "dim": "dim"}


def show_page(screen: Console, page: Page) -> None:
    print_text(screen, page.title, "bold")
    if page.subtitle:
        print_text(screen, page.subtitle)
    before: object = None
    for block in (each for each in page.blocks if isinstance(each, Heading | Text | Figures | Table)):
        if not isinstance(block, Heading) and before is not Heading and (type(block), before) != (Text, Text):
            screen.print()
        match block:
            case Heading(text):
                print_heading(screen, text)
            case Text(text, tone):
                print_text(screen, text, _STYLES[tone])
            case Figures(figures):
                print_table(screen, [(each.label, each.value, each.hint) for each in figures], right=[1])
            case Table(header, rows, right) if rows:
                print_table(
                    screen, [[" ".join(str(cell).split()) for cell in row] for row in rows], header, right=right
                )
        before = type(block)


def write_document(text: str, format: str, output: str | None) -> None:
    """In UTF-8, whatever the terminal's encoding is."""
    if output is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode(errors="replace"))
        sys.stdout.buffer.flush()
        return
    # Without the mark, Excel takes a file for its own code page.
    encoding = "utf-8-sig" if format == "csv" and not text.isascii() else "utf-8"
    try:
        Path(os.path.expanduser(output)).write_text(text, encoding, "replace")  # noqa: PTH111 - Path's own raises
    except OSError as error:
        raise BadInput(Mistake(f"can't be written: {error.strerror}", "choose another path", output)) from None
    print(printable(f"Wrote {output}"), file=sys.stderr)
