"""The cost report on a terminal, and the way to the dashboard."""

from typing import TYPE_CHECKING

import typer
from rich.console import Console

from orchestrator.cli.views.pages import show_page
from orchestrator.reports.cost_pages import cost_page

if TYPE_CHECKING:
    from orchestrator import Dashboard, Report

RUNS_SHOWN = 10


def show_report(screen: Console, report: "Report", *, everything: bool) -> None:
    """Show the cost report, with its newest runs or with `everything`."""
    most_runs = len(report.runs) if everything else RUNS_SHOWN
    show_page(screen, cost_page(report, most_runs))


def show_dashboard(dashboard: "Dashboard", *, browse: bool) -> None:
    """Print the dashboard's address, and open it in a browser if asked."""
    print(f"The dashboard is at {dashboard.url}  Ctrl-C ends it.")
    if browse:
        typer.launch(dashboard.opening_page().as_uri())
