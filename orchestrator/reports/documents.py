"""Gathers what a report shows, and gives reports and plans in the formats that people pass on."""

import json
import os
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from typing import Literal, get_args

from orchestrator.base.concurrency import at_once
from orchestrator.base.masking import Masker
from orchestrator.control.client import ControllerClient
from orchestrator.job.values import option, pick
from orchestrator.planning.placement.plan import Plan
from orchestrator.reports.cost_pages import cost_page
from orchestrator.reports.markdown import as_markdown
from orchestrator.reports.page import Heading, Page
from orchestrator.reports.plan_pages import plan_page
from orchestrator.reports.run_pages import Metrics, run_blocks
from orchestrator.reports.spreadsheets import plan_csv, report_csv
from orchestrator.reports.summary import Report, make_report
from orchestrator.run.costs import costs_of
from orchestrator.run.run import Run
from orchestrator.run.status import warnings_of_machines
from orchestrator.state.database import Database
from orchestrator.store.opening import open_store
from orchestrator.store.records import utc_now
from orchestrator.store.streams import StreamReader
from orchestrator.workflows.sweeps.record import Sweeps, runs_named

Format = Literal["html", "markdown", "csv", "json"]
RUNS_LISTED, RUNS_DRAWN = 100, 3
STORE_WAIT_S = 15


def report_of(
    database: Database, runs: Sequence[str], since: datetime | None, until: datetime | None, by: str, rehearsals: bool
) -> Report:
    """It changes nothing, and asks nobody."""
    now = utc_now()
    if runs:
        costs = [costs_of(run, now) for run in runs_named(Sweeps(database), runs)]
    else:
        costs = database.costs(since.timestamp() if since else 0, (until or now + timedelta(days=366)).timestamp(), now)
    report = make_report(costs, since, until, by, rehearsals, now)
    return report.but(undeleted=warnings_of_machines(database.unsettled(), now))


def render(document: Report | Plan, format: str, *, everything: bool = False) -> str:
    """As `html`, `markdown`, `csv` or `json`. With `everything`, the first two list every run or offer."""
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
        database = ControllerClient().database
        newest = (run.id for run in reversed(document.runs) if run.attempts and database.has(run.id))
        drawn = [database.get(each) for each in islice(newest, RUNS_LISTED if everything else RUNS_DRAWN)]
        for run, metrics in zip(drawn, read_metrics(drawn), strict=True):
            page.blocks.extend((Heading(f"Run {run.id}: {run.name}"), *run_blocks(run, metrics, document.made_at)))
    return as_html(page)


def read_format(typed: str) -> str:
    return option("--format", lambda name: pick({"md": "markdown"}.get(name.lower(), name), get_args(Format)), typed)


def read_metrics(runs: Sequence[Run]) -> list[Metrics | str]:
    """For a run whose store can't be read, the reason."""
    found = at_once({run.id: partial(_metrics, run) for run in runs}, STORE_WAIT_S)
    mask = Masker(os.environ)
    return [mask(str(each)) if isinstance(each, Exception) else each for each in found.values()]


def _metrics(run: Run) -> Metrics:
    store = open_store(run.store_url)
    readers = {each.number: StreamReader(store, each.number, "metrics") for each in run.attempts if each.heartbeat}
    return {number: list(map(json.loads, reader.new_lines())) for number, reader in readers.items()}


def _page(document: Report | Plan, everything: bool) -> Page:
    if isinstance(document, Plan):
        return plan_page(document, utc_now(), everything=everything)
    return cost_page(document, len(document.runs) if everything else RUNS_LISTED)
