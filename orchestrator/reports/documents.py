"""Gathers what a report shows, and gives reports and plans in the formats that people pass on."""

import os
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from typing import Literal, get_args

from orchestrator.base.concurrency import gather
from orchestrator.base.masking import Masker
from orchestrator.control.clients import Clients
from orchestrator.job.values import option, pick
from orchestrator.planning.placement.plan import Plan
from orchestrator.reports.cost_pages import cost_page
from orchestrator.reports.markdown import as_markdown
from orchestrator.reports.page import Block, Heading, Page, Text
from orchestrator.reports.plan_pages import plan_page
from orchestrator.reports.run_pages import RunMetrics, run_blocks
from orchestrator.reports.spreadsheets import plan_csv, report_csv
from orchestrator.reports.summary import Report, make_report
from orchestrator.results.kept_streams import kept_run
from orchestrator.run.costs import costs_of
from orchestrator.run.run import Run
from orchestrator.run.status import warnings_of_machines
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now
from orchestrator.workflows.sweeps.record import Sweeps, find_runs

Format = Literal["html", "markdown", "csv", "json"]
RUNS_LISTED = 100
RUNS_DRAWN = 3
"""How many of the newest runs get their own chart in an HTML report."""
STORE_WAIT_S = 15


def load_report(
    database: Database, runs: Sequence[str], since: datetime | None, until: datetime | None, by: str, rehearsals: bool
) -> Report:
    """Make the report of the named runs, or of all, from the database alone. It changes nothing."""
    now = utc_now()
    if runs:
        costs = [costs_of(run, now) for run in find_runs(Sweeps(database), runs)]
    else:
        since_s = since.timestamp() if since else 0
        end = until or now + timedelta(days=366)
        costs = database.costs(since_s, end.timestamp(), now)
    return make_report(costs, since, until, by, rehearsals, now)


def with_undeleted(report: Report, database: Database) -> Report:
    """Add a warning for each machine that should be gone, and may still be billed."""
    return report.but(undeleted=warnings_of_machines(database.unsettled(), report.made_at))


def render(document: Report | Plan, format: str, *, everything: bool = False) -> str:
    """Write a report or a plan as `html`, `markdown`, `csv` or `json`.

    With `everything`, the first two list every run or offer.
    """
    match read_format(format):
        case "json":
            return document.model_dump_json(indent=2, ensure_ascii=True) + "\n"
        case "csv":
            return plan_csv(document) if isinstance(document, Plan) else report_csv(document)
        case "markdown":
            return as_markdown(_page(document, everything))
    from orchestrator.reports.html import as_html

    page = _page(document, everything)
    if isinstance(document, Report):
        page.blocks.extend(_newest_runs(document, RUNS_LISTED if everything else RUNS_DRAWN))
    return as_html(page)


def read_format(typed: str) -> str:
    """Read the value of `--format`, where `md` is short for `markdown`."""
    if typed.lower() == "md":
        return "markdown"
    return option("--format", lambda name: pick(name, get_args(Format)), typed)


def read_metrics(runs: Sequence[Run]) -> list[RunMetrics]:
    """Read the runs' metrics, all at once. A store that fails or is slow gives an error, with what has been read."""
    kept = {run.id: kept_run(run) for run in runs}
    reads = {run.id: partial(kept[run.id].read_metrics, run) for run in runs if not run.removed}
    errors = gather(reads, STORE_WAIT_S)
    mask = Masker(os.environ)
    metrics = []
    for run in runs:
        if run.removed:
            metrics.append(RunMetrics({}, f"the run was removed {run.removed.when}"))
        else:
            error = errors[run.id]
            metrics.append(RunMetrics(kept[run.id].metrics, None if error is None else mask(str(error))))
    return metrics


def _newest_runs(report: Report, count: int) -> Iterator[Block]:
    """Give the chart and the attempts of the newest runs that have any."""
    database = Clients().view(refreshed=False)
    run_ids = (run.id for run in reversed(report.runs) if run.attempts and database.has(run.id))
    runs = [database.get(run_id) for run_id in islice(run_ids, count)]
    for run, metrics in zip(runs, read_metrics(runs), strict=True):
        yield Heading(f"Run {run.id}: {run.name}")
        yield from run_blocks(run, metrics, report.made_at)
    others = sum(bool(run.attempts) for run in report.runs) - len(runs)
    if others and len(runs) == count:
        yield Text(f"{others:,} more are not drawn. `orchestrate report RUN --format html` draws any one.", "dim")


def _page(document: Report | Plan, everything: bool) -> Page:
    if isinstance(document, Plan):
        return plan_page(document, utc_now(), everything=everything)
    return cost_page(document, len(document.runs) if everything else RUNS_LISTED)
