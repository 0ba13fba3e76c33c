"""The pages of schedules: a list of them, and one schedule with its nights."""

from collections.abc import Sequence
from datetime import datetime

from orchestrator.base.wording import dollars, span
from orchestrator.job.times import read_duration
from orchestrator.reports.page import Page, Row, Table, Text, run_cell, schedule_cell, state_cell
from orchestrator.reports.wording import format_score
from orchestrator.workflows.schedules.digest import WORDS
from orchestrator.workflows.schedules.status import ScheduleStatus
from orchestrator.workflows.schedules.workflow import NightStatus


def schedules_page(schedules: Sequence[ScheduleStatus]) -> Page:
    """Lay out a table of schedules, and each of their warnings once."""
    if not schedules:
        return Page("No schedules", "`orchestrate schedule add` adds one.")
    rows = [_schedule_row(schedule) for schedule in schedules]
    table = Table(("schedule", "when", "next", "cost this month", "last night"), rows, right=(3,))
    warnings = dict.fromkeys(warning for schedule in schedules for warning in schedule.warnings)
    return Page("Schedules", blocks=[table, *(Text(warning, "warning") for warning in warnings)])


def schedule_page(schedule: ScheduleStatus) -> Page:
    """Lay out one schedule's settings, next times and spending."""
    job = f"{schedule.job_file} (rehearsed)" if schedule.rehearse else schedule.job_file
    next_times = ", ".join(map(_format_due, schedule.next))
    gate = "none"
    if schedule.gate:
        gate = f"better than the base model, and within {100 * schedule.tolerance:g}% of the last good run"
    policies = f"overlap {schedule.overlap}, missed {schedule.missed}"
    if schedule.skip_unchanged:
        policies += ", skip unchanged"

    rows = [("Job", job), ("Next", next_times or "none, while it is paused")]
    if schedule.finish_by:
        rows.append(("Finish by", _format_deadline(schedule.finish_by)))
    rows += [("This month", _format_spending(schedule)), ("Gate", gate), ("Policies", policies)]
    page = Page(f"Schedule {schedule.name}", f"{schedule.when}, {schedule.tz}", [Table((), rows)])
    page.blocks.extend(Text(note, "dim") for note in schedule.notes)
    page.blocks.extend(Text(warning, "warning") for warning in schedule.warnings)
    return page


def history_page(schedule: ScheduleStatus, nights: Sequence[NightStatus]) -> Page:
    """Lay out a schedule, and below it what became of its nights."""
    page = schedule_page(schedule)
    if nights:
        rows = [_night_row(night) for night in nights]
        page.blocks.append(Table(("due", "outcome", "id", "score", "cost", "why"), rows, right=(3, 4)))
    else:
        page.blocks.append(Text("It has not been due yet."))
    return page


def _schedule_row(schedule: ScheduleStatus) -> Row:
    return (
        schedule_cell(schedule.name),
        f"{schedule.cron} {schedule.tz}",
        _format_due(schedule.next[0]) if schedule.next else state_cell("paused"),
        _format_spending(schedule),
        state_cell(schedule.last.state, WORDS.get(schedule.last.state)) if schedule.last else "",
    )


def _night_row(night: NightStatus) -> Row:
    due = _format_due(night.due)
    if night.by_hand:
        due += " by hand"
    work = night.sweep or night.pipeline or night.run or next(iter(night.runs), None)
    reason_words = night.reason.split()
    if night.url:
        reason_words.append(night.url)
    return (
        due,
        state_cell(night.state, WORDS.get(night.state)),
        run_cell(work) if work else "",
        format_score(night.score),
        dollars(night.usd) if night.runs else "",
        " ".join(reason_words),
    )


def _format_due(due: datetime) -> str:
    return f"{due:%a %Y-%m-%d %H:%M}"


def _format_deadline(finish_by: str) -> str:
    is_time_of_day = ":" in finish_by
    if is_time_of_day:
        return finish_by
    return span(read_duration(finish_by).total_seconds())


def _format_spending(schedule: ScheduleStatus) -> str:
    text = dollars(schedule.month_usd)
    if schedule.monthly_budget:
        text += f" of {dollars(schedule.monthly_budget)}"
    if schedule.rehearse:
        text += " (rehearsal)"
    return text
