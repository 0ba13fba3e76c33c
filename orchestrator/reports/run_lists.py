"""Lists of runs."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime

from orchestrator.base.masking import Masker
from orchestrator.reports.job_settings import format_tags
from orchestrator.reports.page import Cell, Row, Table, run_cell, state_cell
from orchestrator.reports.wording import cut_to, format_cause, format_cost, format_progress, format_time
from orchestrator.run.run import Run
from orchestrator.run.status import status_of

LONGEST_MODEL = 28


def runs_table(runs: Sequence[Run], now: datetime) -> Table:
    """Make a table of runs, in their order."""
    mask = Masker(os.environ)
    rows = [_run_row(run, mask, now) for run in runs]
    return Table(("run", "name", "state", "model", "provider", "cost", "started"), rows, right=(5,))


def with_boxes(table: Table, picked: Collection[str]) -> Table:
    """Give each row of a table of runs a box to tick. Those of `picked` are ticked."""
    rows = [(run_cell(str(run_id))._replace(is_picked=str(run_id) in picked), *rest) for run_id, *rest in table.rows]
    return replace(table, rows=rows)


def _run_row(run: Run, mask: Masker, now: datetime) -> Row:
    status = status_of(run, now)
    offer = run.latest.offer if run.latest else None
    cost, _, remark = format_cost(status).partition(" ")
    cause = format_cause(run.cause) if status.standing in {"failed", "stopped"} else ""
    step = f"step {format_progress(status)}" if run.attempts else ""
    return (
        run_cell(run.id),
        Cell(run.name, hint=format_tags(status.tags, mask)),
        state_cell(status.standing)._replace(hint=", ".join(filter(None, (cause, step)))),
        _short_model(run, mask),
        Cell(offer.provider, hint=offer.label.removeprefix(offer.provider).strip()) if offer else "",
        Cell(cost, hint=remark),
        Cell(format_time(run.created_at), hint=f"by {run.launched_by}" if run.launched_by else ""),
    )


def _short_model(run: Run, mask: Masker) -> str:
    """Leave out a model's owner or folder, and the end of a long command."""
    subject = mask.setting("model", run.workload.subject)
    name = subject.rstrip("/").rpartition("/")[2] if run.workload.model else subject
    return cut_to(name, LONGEST_MODEL)
