"""The pages of `orchestrator.reports` on a terminal, and finished documents on stdout or in a file."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.wording import printable
from orchestrator.cli.views.tables import print_heading, print_table, print_text
from orchestrator.reports.page import Block, Figures, Heading, Page, Table, Text

if TYPE_CHECKING:
    from orchestrator import Dashboard, Report

_TONE_STYLES = {"": "", "good": "green", "bad": "bold red", "warning": "yellow", "dim": "dim"}
RUNS_SHOWN = 10


def show_page(screen: Console, page: Page) -> None:
    """Print a page, without the blocks that only a browser can show."""
    print_text(screen, page.title, "bold")
    if page.subtitle:
        print_text(screen, page.subtitle)
    previous: Block | None = None
    for block in page.blocks:
        if not isinstance(block, Heading | Text | Figures | Table):
            continue
        if _needs_blank_line(previous, block):
            screen.print()
        match block:
            case Heading(text):
                print_heading(screen, text)
            case Text(text, tone):
                print_text(screen, text, _TONE_STYLES[tone])
            case Figures(figures):
                print_table(screen, [(figure.label, figure.value, figure.hint) for figure in figures], right=[1])
            case Table(header, rows, right) if rows:
                one_line_rows = [[" ".join(str(cell).split()) for cell in row] for row in rows]
                print_table(screen, one_line_rows, list(map(str, header)), right=right)
        previous = block


def _needs_blank_line(previous: Block | None, block: Block) -> bool:
    # A heading brings its own blank line, and has none below it.
    if isinstance(block, Heading) or isinstance(previous, Heading):
        return False
    return not (isinstance(previous, Text) and isinstance(block, Text))


def write_document(text: str, format: str, output: str | None) -> None:
    """Write a document to the file `output`, or to stdout. It is UTF-8, whatever the terminal's encoding is."""
    if output is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode(errors="replace"))
        sys.stdout.buffer.flush()
        return
    # Without a byte order mark, Excel takes a file for its own code page.
    encoding = "utf-8-sig" if format == "csv" and not text.isascii() else "utf-8"
    try:
        Path(os.path.expanduser(output)).write_text(text, encoding, "replace")  # noqa: PTH111 - Path's own raises
    except OSError as error:
        raise BadInput(Mistake(f"can't be written: {error.strerror}", "choose another path", output)) from None
    print(printable(f"Wrote {output}"), file=sys.stderr)


def show_report(screen: Console, report: "Report", *, everything: bool) -> None:
    """Show the cost report, with its newest runs or with `everything`."""
    # Every command that follows a run imports this module.
    from orchestrator.reports.cost_pages import cost_page

    most_runs = len(report.runs) if everything else RUNS_SHOWN
    show_page(screen, cost_page(report, most_runs))


def show_dashboard(dashboard: "Dashboard", *, browse: bool) -> None:
    """Print the dashboard's address, and open it in a browser if asked."""
    print(f"The dashboard is at {dashboard.url}  Ctrl-C ends it.")
    if browse:
        typer.launch(dashboard.opening_page().as_uri())
