"""What the dashboard shows at each address. Nothing here changes a record, or starts a controller."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from urllib.parse import unquote, urlencode

from orchestrator.base.errors import Mistake
from orchestrator.control.client import Oversight
from orchestrator.job.values import option
from orchestrator.reports.cost_pages import cost_page
from orchestrator.reports.documents import load_report, read_metrics
from orchestrator.reports.filters import read_count
from orchestrator.reports.home_page import attention_page, home_page
from orchestrator.reports.lists import Address, pager
from orchestrator.reports.log_pages import log_page
from orchestrator.reports.page import Block, Card, Cards, Cell, Links, Page, Text
from orchestrator.reports.period import read_period
from orchestrator.reports.pipeline_pages import pipeline_page
from orchestrator.reports.run_pages import run_page
from orchestrator.reports.schedule_pages import history_page, schedules_page
from orchestrator.reports.summary import Report, read_grouping
from orchestrator.reports.sweep_pages import sweep_page
from orchestrator.run.run import Run
from orchestrator.run.status import warnings_of_machines
from orchestrator.state.database import Database
from orchestrator.state.query import Found
from orchestrator.state.references import Ambiguous, Unknown
from orchestrator.store.records import utc_now
from orchestrator.web.comparing import compare_page
from orchestrator.web.lists import choices_page, list_page
from orchestrator.workflows.pipelines.advice import explain_any_run
from orchestrator.workflows.pipelines.record import Pipelines
from orchestrator.workflows.pipelines.workflow import PipelineWorkflow
from orchestrator.workflows.schedules.advice import warn_if_no_controller
from orchestrator.workflows.schedules.record import Schedules
from orchestrator.workflows.schedules.status import describe_schedule
from orchestrator.workflows.schedules.workflow import NightWorkflow
from orchestrator.workflows.sweeps.record import Sweep, Sweeps
from orchestrator.workflows.sweeps.workflow import SweepWorkflow

SECTIONS = ("Runs", "Sweeps", "Pipelines", "Schedules", "Costs")
NAVIGATION = (Cell("Now", link="/"), *(Cell(name, link=f"/{name.lower()}") for name in SECTIONS))
MOST_RUNS_WITH_COSTS = 20
NIGHTS_ON_A_PAGE = 50
MOST_TAGS = 8
DEFAULT_SINCE = "30d"
NO_DOUBTS = Oversight()

Query = Mapping[str, str]
"""An address's parameters. One that is repeated has a value on each line."""


class NotFound(Unknown):
    """An address at which the dashboard has no page."""

    def __init__(self) -> None:
        super().__init__(Mistake("there is nothing at this address", "follow a link at the top"))


def page_at(database: Database, path: str, query: Query, oversight: Oversight = NO_DOUBTS) -> Page:
    """Make the page at an address. Warnings of undeleted machines and of a missing controller come first."""
    own_page = {"": home_page, "attention": attention_page}.get(path.strip("/"))
    if own_page:
        return own_page(database, oversight, utc_now())
    try:
        page = _route(database, [unquote(part) for part in path.strip("/").split("/")], query)
    except Ambiguous as error:
        page = choices_page(database, error, Address(path, query), utc_now())
    warnings = [Text(warning, "bad") for warning in warnings_of_machines(database.unsettled(), utc_now())]
    warnings += [Text(str(doubt), "warning") for doubt in oversight.doubts if doubt.hides_machines]
    page.blocks[:0] = warnings
    return page


def report_at(database: Database, query: Query) -> Report:
    """Make the cost report that an address's query asks for."""
    typed_since = query.get("since", DEFAULT_SINCE)
    since, until = read_period(None if typed_since == "all" else typed_since, query.get("until"), utc_now())
    by = option("by", read_grouping, query.get("by", "provider"))
    return load_report(database, (), since, until, by, query.get("rehearsals") == "1")


def _route(database: Database, parts: list[str], query: Query) -> Page:
    now = utc_now()
    match parts:
        case ["costs"]:
            return _costs(database, query)
        case ["runs"]:
            return list_page(database, "run", query, now)
        case ["runs", reference]:
            return _whatever_is_named(database, reference, now)
        case ["runs", reference, "logs"]:
            return log_page(database.find(reference), query.get("q", ""), query.get("line", ""))
        case ["compare"]:
            return compare_page(database, query, now)
        case ["sweeps"]:
            return list_page(database, "sweep", query, now)
        case ["sweeps", reference]:
            return _sweep(database, Sweeps(database).require(reference), now)
        case ["pipelines"]:
            return list_page(database, "pipeline", query, now)
        case ["pipelines", reference]:
            return pipeline_page(PipelineWorkflow(database, Pipelines(database).require(reference)).status(now))
        case ["schedules"]:
            return _schedules(Schedules(database), now)
        case ["schedules", "one"]:
            return _schedule(Schedules(database), Address("/schedules/one", query), now)
    raise NotFound


def _costs(database: Database, query: Query) -> Page:
    report = report_at(database, query)
    since = query.get("since", DEFAULT_SINCE)
    all_runs = Address("/runs", {}).link(since="" if since == "all" else since, until=query.get("until", ""))
    page = cost_page(report, MOST_RUNS_WITH_COSTS, Links([Cell("All runs that began in this period", link=all_runs)]))
    page.blocks[:0] = _report_links(report, query)
    return page


def _whatever_is_named(database: Database, reference: str, now: datetime) -> Page:
    """Show what `orchestrate status` shows for a name or an id: a sweep, a pipeline or a run."""
    sweep = Sweeps(database).find(reference)
    if sweep:
        return _sweep(database, sweep, now)
    pipeline = Pipelines(database).find(reference)
    if pipeline:
        return pipeline_page(PipelineWorkflow(database, pipeline).status(now))
    return _run(database, database.find(reference), now)


def _run(database: Database, run: Run, now: datetime) -> Page:
    (metrics,) = read_metrics([run])
    page = run_page(run, metrics, now)
    links = [Cell("Logs", link=f"/runs/{run.id}/logs")]
    if run.sweep:
        links.append(Cell("Its sweep", link=f"/sweeps/{run.sweep}"))
    if run.pipeline:
        links.append(Cell("Its pipeline", link=f"/pipelines/{run.pipeline}"))
    if run.state in {"failed", "stopped"} and not run.removed:
        why = explain_any_run(database, run, now)
        page.blocks.insert(0, Cards([Card([Cell(why.summary)], advice=why.advice, command=why.command or "")]))
    page.blocks.insert(0, Links(links))
    return page


def _sweep(database: Database, sweep: Sweep, now: datetime) -> Page:
    page = sweep_page(SweepWorkflow(database, sweep).status(now))
    page.blocks.insert(0, Links([Cell("Its trials' curves", link=f"/compare?run={sweep.id}")]))
    return page


def _schedules(schedules: Schedules, now: datetime) -> Page:
    stored = schedules.all()
    page = schedules_page([describe_schedule(schedules, schedule, now) for schedule in stored])
    if any(not schedule.paused for schedule in stored):
        warning = warn_if_no_controller()
        if warning:
            page.blocks.append(Text(warning, "warning"))
    return page


def _schedule(schedules: Schedules, address: Address, now: datetime) -> Page:
    schedule = schedules.get(address.one("name"))
    if not schedule:
        raise NotFound
    number = read_count("page", address.one("page")) or 1
    found = Found.on_page(list(schedules.nights(schedule.name)), number, NIGHTS_ON_A_PAGE)
    if found.total and not found.items:
        raise NotFound
    nights = [NightWorkflow(schedules.database, schedule, night).status(now) for night in found.items]
    page = history_page(describe_schedule(schedules, schedule, now), nights)
    if found.pages > 1:
        page.blocks.append(pager(found, "night", address))
    return page


def _report_links(report: Report, query: Query) -> Iterator[Block]:
    """Give the links that change a report's period and grouping. What is chosen already is plain text."""

    def choice(text: str, key: str, value: str, default: str) -> Cell:
        if query.get(key, default) == value:
            return Cell(text)
        return Cell(text, link=f"/costs?{urlencode({**query, key: value})}")

    periods = {"7 days": "7d", "30 days": "30d", "this month": f"{report.made_at.astimezone():%Y-%m}", "all": "all"}
    period_links = [choice(text, "since", since, DEFAULT_SINCE) for text, since in periods.items()]
    if query.get("rehearsals") == "1":
        rehearsals_link = choice("without rehearsals", "rehearsals", "0", "0")
    else:
        rehearsals_link = choice("with rehearsals", "rehearsals", "1", "0")
    csv_link = Cell("CSV", link=f"/report.csv?{urlencode(query)}")
    yield Links([Cell("Period", "dim"), *period_links, rehearsals_link, csv_link])

    tags = sorted({key for run in report.runs for key in run.tags})
    groupings = ("provider", "gpu", "job", "day", *(f"tag:{key}" for key in tags[:MOST_TAGS]))
    links = [choice(grouping, "by", grouping, "provider") for grouping in groupings]
    if len(tags) > MOST_TAGS:
        links.append(Cell(f"and {len(tags) - MOST_TAGS:,} more tags, with by=tag:KEY in the address", "dim"))
    yield Links([Cell("By", "dim"), *links])
