"""What the dashboard shows at each address. Nothing here changes a record, or starts a controller."""

from collections import deque
from collections.abc import Iterator, Mapping
from urllib.parse import urlencode

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.control.client import ControllerClient
from orchestrator.job.values import option
from orchestrator.reports.cost_pages import cost_page
from orchestrator.reports.documents import read_metrics, report_of
from orchestrator.reports.page import Block, Cell, Heading, Links, Log, Page, Text
from orchestrator.reports.period import read_period
from orchestrator.reports.run_pages import run_page, runs_table
from orchestrator.reports.schedule_pages import history_page, schedules_page
from orchestrator.reports.summary import Report, read_grouping
from orchestrator.reports.sweep_pages import sweep_page, sweeps_table
from orchestrator.results.logs import log_lines
from orchestrator.run.status import warnings_of_machines
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now
from orchestrator.workflows.schedules.advice import who_fires
from orchestrator.workflows.schedules.record import Schedules
from orchestrator.workflows.schedules.status import history_of, schedule_status_of
from orchestrator.workflows.sweeps.record import Sweeps
from orchestrator.workflows.sweeps.workflow import SweepWorkflow

NAVIGATION = tuple(Cell(name, link=f"/{name.lower()}") for name in ("Costs", "Runs", "Sweeps", "Schedules"))
RUNS, SWEEPS, NIGHTS, LOG_LINES = 200, 20, 100, 2000
DEFAULT_SINCE = "30d"

Query = Mapping[str, str]


class NotFound(BadInput):
    def __init__(self) -> None:
        super().__init__(Mistake("there is nothing at this address", "follow a link at the top"))


def page_at(database: Database, path: str, query: Query) -> Page:
    page = _page(database, path.strip("/").split("/"), query)
    if database.unsettled() and not ControllerClient().is_listening():
        said = "No controller is running, so this may be out of date. `orchestrate status` starts one."
        page.blocks.insert(0, Text(said, "warning"))
    first = [Text(warning, "bad") for warning in warnings_of_machines(database.unsettled(), utc_now())]
    page.blocks[:] = [*first, *(block for block in page.blocks if block not in first)]
    return page


def report_at(database: Database, query: Query) -> Report:
    since = query.get("since", DEFAULT_SINCE)
    period = read_period(None if since == "all" else since, query.get("until"), utc_now())
    by = option("by", read_grouping, query.get("by", "provider"))
    return report_of(database, (), *period, by, query.get("rehearsals") == "1")


def _page(database: Database, parts: list[str], query: Query) -> Page:
    now, sweeps, schedules = utc_now(), Sweeps(database), Schedules(database)
    match parts:
        case [""] | ["costs"]:
            page = cost_page(report := report_at(database, query), 20)
            going = [run for run in database.unsettled() if not run.at_rest][-RUNS:]
            page.blocks[:0] = _choices(report, query)
            page.blocks.extend((Heading("Going now"), runs_table(going, now)) if going else ())
            return page
        case ["runs"]:
            runs = database.newest(RUNS)
            return Page("Runs", "The newest first.", [runs_table(runs, now) if runs else Text("There are none yet.")])
        case ["runs", run_id] if database.has(run_id):
            page = run_page(run := database.get(run_id), read_metrics([run])[0], now)
            links = [Cell("Logs", link=f"/runs/{run.id}/logs")]
            page.blocks.insert(0, Links(links + [Cell("Its sweep", link=f"/sweeps/{run.sweep}")] * bool(run.sweep)))
            return page
        case ["runs", run_id, "logs"] if database.has(run_id):
            lines = deque(log_lines([run := database.get(run_id)], run.store_url, tail=LOG_LINES), LOG_LINES)
            text = "\n".join(f"#{line.attempt}  {line.text}" for line in lines) or "Nothing has been printed yet."
            back = Links([Cell("The run", link=f"/runs/{run.id}")])
            return Page(f"Logs of {run.id}: {run.name}", f"The last {LOG_LINES:,} lines.", [back, Log(text)])
        case ["sweeps"]:
            found = [SweepWorkflow(database, sweep).status(now) for sweep in sweeps.newest(SWEEPS)]
            return Page("Sweeps", "The newest first.", [sweeps_table(found) if found else Text("There are none yet.")])
        case ["sweeps", sweep_id] if sweep := sweeps.find(sweep_id):
            return sweep_page(SweepWorkflow(database, sweep).status(now))
        case ["schedules"]:
            page = schedules_page([schedule_status_of(schedules, each, now) for each in schedules.all()])
            if any(not each.paused for each in schedules.all()) and (warning := who_fires()):
                page.blocks.append(Text(warning, "warning"))
            return page
        case ["schedules", "one"] if schedule := schedules.get(query.get("name", "")):
            nights = history_of(schedules, schedule, NIGHTS, now)
            return history_page(schedule_status_of(schedules, schedule, now), nights[::-1])
    raise NotFound


def _choices(report: Report, query: Query) -> Iterator[Block]:
    def choice(text: str, key: str, value: str, default: str) -> Cell:
        is_chosen = query.get(key, default) == value
        return Cell(text) if is_chosen else Cell(text, link=f"/costs?{urlencode({**query, key: value})}")

    periods = {"7 days": "7d", "30 days": "30d", "this month": f"{report.made_at.astimezone():%Y-%m}", "all": "all"}
    tags = sorted({key for run in report.runs for key in run.tags})[:8]
    groupings = ("provider", "gpu", "job", "day", *(f"tag:{key}" for key in tags))
    has_them = query.get("rehearsals") == "1"
    yield Links(
        [
            Cell("Period", "dim"),
            *(choice(text, "since", value, DEFAULT_SINCE) for text, value in periods.items()),
            choice("without rehearsals" if has_them else "with rehearsals", "rehearsals", str(int(not has_them)), "0"),
            Cell("CSV", link=f"/report.csv?{urlencode(query)}"),
        ]
    )
    yield Links([Cell("By", "dim"), *(choice(each, "by", each, "provider") for each in groupings)])
