"""Lists of runs."""

from collections.abc import Sequence
from datetime import datetime

from orchestrator.reports.page import Row, Table, run_cell, state_cell
from orchestrator.reports.wording import format_cost, format_progress, format_time
from orchestrator.run.run import Run
from orchestrator.run.status import RunStatus, status_of


def runs_table(runs: Sequence[Run], now: datetime) -> Table:
    """Make a table of runs, the last one first."""
    rows = [_run_row(run, status_of(run, now)) for run in reversed(runs)]
    header: tuple[str, ...] = ("run", "name", "state", "step", "cost", "started", "machine")
    if any(run.launched_by for run in runs):
        rows = [(*row, run.launched_by or "you, here") for row, run in zip(rows, reversed(runs), strict=True)]
        header = (*header, "by")
    return Table(header, rows, right=(3, 4))


def _run_row(run: Run, status: RunStatus) -> Row:
    return (
        run_cell(run.id),
        run.name,
        state_cell(status.phase or status.state),
        format_progress(status),
        format_cost(status),
        format_time(run.created_at),
        run.latest.offer.label if run.latest else "",
    )
