"""What the dashboard shows at each address. Nothing here changes a record, or starts a controller."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from urllib.parse import urlencode

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.job.values import option
from orchestrator.reports.cost_pages import cost_page
from orchestrator.reports.documents import load_report, read_metrics
from orchestrator.reports.page import Block, Cell, Heading, Links, Log, Page, Text
from orchestrator.reports.period import read_period
from orchestrator.reports.pipeline_pages import pipeline_page, pipelines_table
from orchestrator.reports.run_lists import runs_table
from orchestrator.reports.run_pages import run_page
from orchestrator.reports.schedule_pages import history_page, schedules_page
from orchestrator.reports.summary import Report, read_grouping
from orchestrator.reports.sweep_pages import sweep_page, sweeps_table
from orchestrator.results.logs import log_lines
from orchestrator.run.run import Run
from orchestrator.run.status import warnings_of_machines
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now
from orchestrator.workflows.pipelines.record import Pipelines
from orchestrator.workflows.pipelines.workflow import PipelineWorkflow
from orchestrator.workflows.schedules.advice import warn_if_no_controller
from orchestrator.workflows.schedules.record import Schedules
from orchestrator.workflows.schedules.status import describe_schedule, night_history
from orchestrator.workflows.sweeps.record import Sweeps
from orchestrator.workflows.sweeps.workflow import SweepWorkflow

SECTIONS = ("Costs", "Runs", "Sweeps", "Pipelines", "Schedules")
NAVIGATION = tuple(Cell(name, link=f"/{name.lower()}") for name in SECTIONS)
MOST_RUNS = 200
MOST_RUNS_WITH_COSTS = 20
MOST_SWEEPS = 20
MOST_PIPELINES = 50
MOST_NIGHTS = 100
MOST_LOG_LINES = 2000
MOST_TAGS = 8
DEFAULT_SINCE = "30d"

Query = Mapping[str, str]


class NotFound(BadInput):
    """An address at which the dashboard has no page."""

    def __init__(self) -> None:
        super().__init__(Mistake("there is nothing at this address", "follow a link at the top"))


def page_at(database: Database, path: str, query: Query, absences: Sequence[str] = ()) -> Page:
    """Make the page at an address. Warnings of undeleted machines and of a missing controller come first."""
    unsettled = database.unsettled()
    page = _route(database, path.strip("/").split("/"), query, unsettled)
    warnings = [Text(warning, "bad") for warning in warnings_of_machines(unsettled, utc_now())]
    warnings += [Text(absence, "warning") for absence in absences]
    page.blocks[:0] = warnings
    return page


def report_at(database: Database, query: Query) -> Report:
    """Make the cost report that an address's query asks for."""
    typed_since = query.get("since", DEFAULT_SINCE)
    since, until = read_period(None if typed_since == "all" else typed_since, query.get("until"), utc_now())
    by = option("by", read_grouping, query.get("by", "provider"))
    return load_report(database, (), since, until, by, query.get("rehearsals") == "1")


def _route(database: Database, parts: list[str], query: Query, unsettled: Sequence[Run]) -> Page:
    now = utc_now()
    match parts:
        case [""] | ["costs"]:
            return _costs(database, query, unsettled, now)
        case ["runs"]:
            return _runs(database, now)
        case ["runs", run_id] if database.has(run_id):
            return _run(database.get(run_id), now)
        case ["runs", run_id, "logs"] if database.has(run_id):
            return _logs(database.get(run_id))
        case ["sweeps"]:
            return _sweeps(database, now)
        case ["sweeps", sweep_id]:
            return _sweep(database, sweep_id, now)
        case ["pipelines"]:
            return _pipelines(database, now)
        case ["pipelines", pipeline_id]:
            return _pipeline(database, pipeline_id, now)
        case ["schedules"]:
            return _schedules(Schedules(database), now)
        case ["schedules", "one"]:
            return _schedule(Schedules(database), query.get("name", ""), now)
    raise NotFound


def _costs(database: Database, query: Query, unsettled: Sequence[Run], now: datetime) -> Page:
    report = report_at(database, query)
    page = cost_page(report, MOST_RUNS_WITH_COSTS)
    page.blocks[:0] = _report_links(report, query)
    going = [run for run in unsettled if not run.at_rest]
    if going:
        page.blocks.extend((Heading("Going now"), runs_table(going[-MOST_RUNS:], now)))
    return page


def _runs(database: Database, now: datetime) -> Page:
    runs = database.newest(MOST_RUNS)
    return Page("Runs", "The newest first.", [runs_table(runs, now) if runs else Text("There are none yet.")])


def _run(run: Run, now: datetime) -> Page:
    (metrics,) = read_metrics([run])
    page = run_page(run, metrics, now)
    links = [Cell("Logs", link=f"/runs/{run.id}/logs")]
    if run.sweep:
        links.append(Cell("Its sweep", link=f"/sweeps/{run.sweep}"))
    if run.pipeline:
        links.append(Cell("Its pipeline", link=f"/pipelines/{run.pipeline}"))
    page.blocks.insert(0, Links(links))
    return page


def _logs(run: Run) -> Page:
    lines = deque(log_lines([run], run.store_url, tail=MOST_LOG_LINES), MOST_LOG_LINES)
    text = "\n".join(f"#{line.attempt}  {line.text}" for line in lines) or "Nothing has been printed yet."
    back = Links([Cell("The run", link=f"/runs/{run.id}")])
    return Page(f"Logs of {run.id}: {run.name}", f"The last {MOST_LOG_LINES:,} lines.", [back, Log(text)])


def _sweeps(database: Database, now: datetime) -> Page:
    sweeps = [SweepWorkflow(database, sweep).status(now) for sweep in Sweeps(database).newest(MOST_SWEEPS)]
    return Page("Sweeps", "The newest first.", [sweeps_table(sweeps) if sweeps else Text("There are none yet.")])


def _sweep(database: Database, sweep_id: str, now: datetime) -> Page:
    sweep = Sweeps(database).find(sweep_id)
    if not sweep:
        raise NotFound
    return sweep_page(SweepWorkflow(database, sweep).status(now))


def _pipelines(database: Database, now: datetime) -> Page:
    newest = Pipelines(database).newest(MOST_PIPELINES)
    pipelines = [PipelineWorkflow(database, pipeline).status(now) for pipeline in newest]
    listing = pipelines_table(pipelines) if pipelines else Text("There are none yet.")
    return Page("Pipelines", "The newest first.", [listing])


def _pipeline(database: Database, pipeline_id: str, now: datetime) -> Page:
    pipeline = Pipelines(database).find(pipeline_id)
    if not pipeline:
        raise NotFound
    return pipeline_page(PipelineWorkflow(database, pipeline).status(now))


def _schedules(schedules: Schedules, now: datetime) -> Page:
    stored = schedules.all()
    page = schedules_page([describe_schedule(schedules, schedule, now) for schedule in stored])
    if any(not schedule.paused for schedule in stored):
        warning = warn_if_no_controller()
        if warning:
            page.blocks.append(Text(warning, "warning"))
    return page


def _schedule(schedules: Schedules, name: str, now: datetime) -> Page:
    schedule = schedules.get(name)
    if not schedule:
        raise NotFound
    nights = night_history(schedules, schedule, MOST_NIGHTS, now)
    return history_page(describe_schedule(schedules, schedule, now), nights[::-1])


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

    tags = sorted({key for run in report.runs for key in run.tags})[:MOST_TAGS]
    groupings = ("provider", "gpu", "job", "day", *(f"tag:{key}" for key in tags))
    yield Links([Cell("By", "dim"), *(choice(grouping, "by", grouping, "provider") for grouping in groupings)])
