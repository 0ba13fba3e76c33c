"""Schedules, and the nights of one."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

from orchestrator.base.wording import dollars, span
from orchestrator.job.times import read_duration
from orchestrator.reports.page import Block, Cell, Page, Table, Text, format_score, run_cell, state_cell
from orchestrator.workflows.schedules.digest import WORDS
from orchestrator.workflows.schedules.status import ScheduleStatus
from orchestrator.workflows.schedules.workflow import NightStatus


def schedules_page(schedules: Sequence[ScheduleStatus]) -> Page:
    if not schedules:
        return Page("No schedules", "`orchestrate schedule add` adds one.")
    rows = [
        (
            Cell(each.name, link=f"/schedules/one?name={quote(each.name, safe='')}"),
            f"{each.cron} {each.tz}",
            f"{each.next[0]:%a %Y-%m-%d %H:%M}" if each.next else state_cell("paused"),
            _month(each),
            state_cell(each.last.state, WORDS.get(each.last.state)) if each.last else "",
        )
        for each in schedules
    ]
    warnings = dict.fromkeys(warning for each in schedules for warning in each.warnings)
    table = Table(("schedule", "when", "next", "this month", "last night"), rows, right=(3,))
    return Page("Schedules", blocks=[table, *(Text(each, "warning") for each in warnings)])


def schedule_page(schedule: ScheduleStatus) -> Page:
    following = ", ".join(f"{due:%a %Y-%m-%d %H:%M}" for due in schedule.next)
    gate = f"better than the base model, and within {100 * schedule.tolerance:g}% of the last good run"
    finish_by = schedule.finish_by
    facts = {
        "Job": schedule.job_file + " (rehearsed)" * schedule.rehearse,
        "Next": following or "none, while it is paused",
        "Finish by": finish_by and (finish_by if ":" in finish_by else span(read_duration(finish_by).total_seconds())),
        "This month": _month(schedule),
        "Gate": gate if schedule.gate else "none",
        "Policies": f"overlap {schedule.overlap}, missed {schedule.missed}"
        + ", skip unchanged" * schedule.skip_unchanged,
    }
    blocks: list[Block] = [Table((), [(name, fact) for name, fact in facts.items() if fact])]
    blocks += [*(Text(each, "dim") for each in schedule.notes), *(Text(each, "warning") for each in schedule.warnings)]
    return Page(f"Schedule {schedule.name}", f"{schedule.when}, {schedule.tz}", blocks)


def history_page(schedule: ScheduleStatus, nights: Sequence[NightStatus]) -> Page:
    page = schedule_page(schedule)
    page.blocks.extend(_nights(nights))
    return page


def _nights(nights: Sequence[NightStatus]) -> Iterator[Block]:
    rows = [
        (
            f"{each.due:%a %Y-%m-%d %H:%M}" + " by hand" * each.by_hand,
            state_cell(each.state, WORDS.get(each.state)),
            run_cell(what) if (what := each.sweep or each.run) else "",
            format_score(each.score),
            dollars(each.usd) if each.runs else "",
            " ".join((*each.reason.split(), *filter(None, [each.url]))),
        )
        for each in nights
    ]
    yield (
        Table(("due", "outcome", "run", "score", "cost", "why"), rows, right=(3, 4))
        if rows
        else Text("It has not been due yet.")
    )


def _month(schedule: ScheduleStatus) -> str:
    budget = f" of {dollars(schedule.monthly_budget)}" if schedule.monthly_budget else ""
    return dollars(schedule.month_usd) + budget + " (rehearsal)" * schedule.rehearse
