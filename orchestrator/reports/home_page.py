"""The dashboard's home page: what is billing, what needs attention, what is running, and what came of last night."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from operator import itemgetter

from orchestrator.base.wording import counted, dollars, span
from orchestrator.control.client import Oversight
from orchestrator.reports.attention.finding import find_attention, list_recent_runs
from orchestrator.reports.attention.items import KEPT_FOR, Item
from orchestrator.reports.page import (
    Block,
    Cards,
    Cell,
    Figure,
    Glance,
    Heading,
    Links,
    Page,
    Row,
    Table,
    Text,
    run_cell,
    schedule_cell,
    state_cell,
)
from orchestrator.reports.wording import (
    cut_to,
    format_age,
    format_cause,
    format_cost,
    format_progress,
    format_score,
    format_time,
    format_usd,
)
from orchestrator.run.run import Run
from orchestrator.run.scores import default_metric, scores_of
from orchestrator.run.status import RunStatus, hold_of, status_of
from orchestrator.state.database import Database
from orchestrator.state.recent import RecentRun
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines
from orchestrator.workflows.pipelines.workflow import PipelineWorkflow
from orchestrator.workflows.schedules.digest import WORDS
from orchestrator.workflows.schedules.record import Night, Schedule, Schedules
from orchestrator.workflows.schedules.workflow import NightWorkflow
from orchestrator.workflows.sweeps.record import Sweep, Sweeps
from orchestrator.workflows.sweeps.workflow import SweepWorkflow

LAST_NIGHT = timedelta(hours=24)
MOST_CARDS = 5
MOST_CARDS_ON_THEIR_PAGE = 200
MOST_ROWS = 10
MOST_NAMED = 3
LONGEST_NAME = 24


def home_page(database: Database, oversight: Oversight, now: datetime) -> Page:
    """Lay out how things are now. It opens only the runs that are going, and those that it shows."""
    recent = list_recent_runs(database, now)
    items = find_attention(database, recent, oversight.doubts, now)
    unsettled = database.unsettled()
    going = [run for run in unsettled if not run.at_rest]
    running = [status_of(run, now) for run in going if not run.queued]
    queued = len(going) - len(running)
    glance = (
        _billing(unsettled, recent, oversight, now),
        _running(running, queued, is_known=not any(doubt.hides_machines for doubt in oversight.doubts)),
        _attention(items),
    )
    page = Page("Now", blocks=[Glance(glance)])
    if items:
        page.blocks.extend((Heading("Needs attention"), Cards([item.describe() for item in items[:MOST_CARDS]])))
    if len(items) > MOST_CARDS:
        page.blocks.append(Links([Cell(f"{len(items) - MOST_CARDS:,} more need attention", link="/attention")]))
    page.blocks.extend(_running_blocks(running))
    page.blocks.extend(_last_night_blocks(database, recent, now))
    page.blocks.append(Text(f"As of {format_time(now)}.", "dim"))
    return page


def attention_page(database: Database, oversight: Oversight, now: datetime) -> Page:
    """Lay out all that needs attention."""
    items = find_attention(database, list_recent_runs(database, now), oversight.doubts, now)
    shown = items[:MOST_CARDS_ON_THEIR_PAGE]
    subtitle = f"A failure stays here for {KEPT_FOR.days} days, unless it is resumed, launched again or removed."
    cards = Cards([item.describe() for item in shown])
    page = Page("Needs attention", subtitle, [cards if items else Text("Nothing needs attention.")])
    if len(items) > len(shown):
        more = Cell(f"{len(items) - len(shown):,} more are among the runs", link="/runs?state=failed,stopped")
        page.blocks.append(Links([more]))
    return page


def _billing(unsettled: Sequence[Run], recent: Sequence[RecentRun], oversight: Oversight, now: datetime) -> Figure:
    """Say what is billing. A machine counts from before it is asked for until its provider confirms that it is gone."""
    rentals = [rental for run in unsettled for rental in run.billed_rentals]
    machines = counted(len(rentals), "machine")
    price = f"{dollars(sum(rental.usd_per_hour for rental in rentals))}/h"
    reasons = [f"{doubt.title}." for doubt in oversight.doubts if doubt.hides_machines]
    moved = [run for run in recent if run.cause == "adopted" and not (run.rehearsal or run.is_removed)]
    if moved:
        reasons.append(f"Another computer has taken over {counted(len(moved), 'run')}, and only it knows of that.")
    if reasons:
        known = f"The records here have {machines}, at {price}." if rentals else "The records here have no machine."
        return Figure("Billing", "What is billing is not known.", " ".join((*reasons, known)), "warning")
    if not rentals:
        if oversight.has_own_machine:
            return Figure("Billing", "Only the hosted controller is billing.", "It ends itself once it is idle.")
        return Figure("Billing", "Nothing is billing.", "No machine is rented.", "good")

    undeleted = sum(len(run.undeleted(now)) for run in unsettled)
    held = sum(1 for run in unsettled if run.billed_rentals and hold_of(run, now))
    remarks = (
        f"{undeleted:,} should be gone." if undeleted else "",
        f"{held:,} {_is(held)} held after a failure." if held else "",
        "So is the hosted controller." if oversight.has_own_machine else "",
    )
    value = f"{machines} {_is(len(rentals))} billing {price}."
    return Figure("Billing", value, " ".join(filter(None, remarks[::-1])), "bad" if undeleted else "")


def _running(running: Sequence[RunStatus], queued: int, *, is_known: bool) -> Figure:
    if not running:
        hint = f"{counted(queued, 'run')} {_is(queued)} queued." if queued else ""
        return Figure("Running", "Nothing is running." if is_known else "Nothing is known to be running.", hint)
    names = Counter(run.name for run in running)
    parts = []
    for run in {run.name: run for run in reversed(running)}.values():
        progress = f"{run.step / run.total_steps:.0%}" if run.total_steps and run.step else run.standing
        if names[run.name] > 1:
            progress = counted(names[run.name], "run")
        parts.append(f"{cut_to(run.name, LONGEST_NAME)} ({'rehearsal, ' if run.rehearsal else ''}{progress})")
    hints = (_name_some(parts), f"{queued:,} more {_is(queued)} queued." if queued else "")
    verb = _is(len(running)) if is_known else "may be"
    return Figure("Running", f"{counted(len(running), 'run')} {verb} running.", " ".join(filter(None, hints)))


def _attention(items: Sequence[Item]) -> Figure:
    if not items:
        return Figure("Attention", "Nothing needs attention.", tone="good")
    value = "1 thing needs attention." if len(items) == 1 else f"{len(items):,} things need attention."
    causes = [f"{cut_to(item.name, LONGEST_NAME)} ({item.cause})" for item in items if item.name]
    return Figure("Attention", value, _name_some(causes), "bad")


def _name_some(parts: Sequence[str]) -> str:
    more = f" and {len(parts) - MOST_NAMED:,} more" if len(parts) > MOST_NAMED else ""
    return f"{', '.join(parts[:MOST_NAMED])}{more}." if parts else ""


def _is(count: int) -> str:
    return "is" if count == 1 else "are"


def _running_blocks(running: Sequence[RunStatus]) -> Iterator[Block]:
    if not running:
        return
    yield Heading("Running")
    header = ("name", "run", "state", "step", "loss", "tokens/s", "time left", "cost", "to finish", "budget left")
    rows = [_running_row(run) for run in running[::-1][:MOST_ROWS]]
    yield _without_empty_columns(Table((*header, "machine"), rows, right=range(3, len(header))))
    if len(running) > MOST_ROWS:
        yield Links([Cell(f"{len(running) - MOST_ROWS:,} more are running", link="/runs?state=pending,running")])


def _running_row(run: RunStatus) -> Row:
    attempt = next((attempt for attempt in run.attempts if attempt.ended_at is None), None)
    return (
        run.name,
        run_cell(run.id),
        state_cell(run.standing),
        format_progress(run),
        format_score(run.loss),
        f"{run.tokens_per_second:,.0f}" if run.tokens_per_second else "",
        span(run.seconds_left) if run.seconds_left else "",
        format_cost(run),
        dollars(run.usd_to_finish) if run.usd_to_finish else "",
        "" if run.budget_left_usd is None else dollars(run.budget_left_usd),
        attempt.label if attempt else "",
    )


def _last_night_blocks(database: Database, recent: Sequence[RecentRun], now: datetime) -> Iterator[Block]:
    """Give what has lately ended, newest first. A sweep, a pipeline or a night is one row."""
    since = now - LAST_NIGHT
    schedules = Schedules(database)
    ends = [(run.ended_at, partial(_run_row, database, run.id)) for run in recent if run.parent is None]
    for sweep in Sweeps(database).since(since):
        ends.append((sweep.ended_at if sweep.output_dir else None, partial(_sweep_row, database, sweep)))
    for pipeline in Pipelines(database).since(since):
        ends.append((pipeline.ended_at if pipeline.output_dir else None, partial(_pipeline_row, database, pipeline)))
    for schedule in schedules.all():
        night = next((night for night in schedules.nights(schedule.name, now - KEPT_FOR) if night.ended_at), None)
        if night:
            ends.append((night.ended_at, partial(_night_row, database, schedule, night)))
    ended = sorted(((at, row) for at, row in ends if at and at >= since), key=itemgetter(0), reverse=True)

    yield Heading("Last night")
    if not ended:
        yield Text("Nothing has ended in the last 24 hours.", "dim")
        return
    rows = [(*row(now), format_age(at, now)) for at, row in ended[:MOST_ROWS]]
    yield _without_empty_columns(Table(("name", "id", "state", "held-out score", "cost", "ended"), rows, right=(4,)))
    if len(ended) > MOST_ROWS:
        yield Links([Cell(f"{len(ended) - MOST_ROWS:,} more have ended in the last 24 hours", link="/runs")])


def _run_row(database: Database, run_id: str, now: datetime) -> Row:
    run = database.get(run_id)
    status = status_of(run, now)
    state = state_cell(status.standing)
    if status.standing in {"failed", "stopped"}:
        state = state._replace(hint=format_cause(run.cause))
    return run.name, run_cell(run.id), state, _score(run), format_cost(status)


def _sweep_row(database: Database, sweep: Sweep, now: datetime) -> Row:
    status = SweepWorkflow(database, sweep).status(now)
    score = _score(database.get(sweep.best), sweep.metric) if sweep.best else ""
    return sweep.name, run_cell(sweep.id), state_cell(sweep.state), score, format_usd(status.usd, sweep.rehearsal)


def _pipeline_row(database: Database, pipeline: Pipeline, now: datetime) -> Row:
    status = PipelineWorkflow(database, pipeline).status(now)
    score = _score(database.get(pipeline.result)) if pipeline.result else ""
    return pipeline.name, run_cell(pipeline.id), state_cell(pipeline.state), score, format_cost(status)


def _night_row(database: Database, schedule: Schedule, night: Night, now: datetime) -> Row:
    status = NightWorkflow(database, schedule, night).status(now)
    work = status.sweep or status.pipeline or status.run
    return (
        schedule_cell(schedule.name),
        run_cell(work) if work else "",
        state_cell(night.state, WORDS.get(night.state)),
        _score(database.get(night.result), status.metric) if night.result else "",
        format_usd(status.usd, schedule.rehearse) if night.runs else "",
    )


def _score(run: Run, metric: str | None = None) -> str:
    metric = metric or default_metric(run.job)
    scores = scores_of(run)
    if run.state != "succeeded" or metric not in scores.after:
        return ""
    before = f", from {format_score(scores.before[metric])}" if metric in scores.before else ""
    return f"{metric} {format_score(scores.after[metric])}{before}"


def _without_empty_columns(table: Table) -> Table:
    kept = [column for column in range(len(table.header)) if any(str(row[column]) for row in table.rows)]
    right = [place for place, column in enumerate(kept) if column in table.right]
    return Table([table.header[column] for column in kept], [[row[c] for c in kept] for row in table.rows], right)
