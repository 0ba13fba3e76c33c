"""Adding, changing and looking at schedules."""

import os
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import get_args

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.control.clients import Clients
from orchestrator.job.load import JobPath
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.job.values import option, pick, read_dollars, read_line, read_share
from orchestrator.planning.placement.plan import Plan
from orchestrator.store.records import utc_now
from orchestrator.workflows.pipelines.plan import PipelinePlan
from orchestrator.workflows.schedules.editing import (
    add_schedule,
    find_schedule,
    remove_schedule,
    set_paused,
    start_night_by_hand,
    status_with_warnings,
)
from orchestrator.workflows.schedules.record import OPEN, Missed, Overlap, Rules, Schedules
from orchestrator.workflows.schedules.status import ScheduleStatus, next_times, night_history
from orchestrator.workflows.schedules.times import read_cron, read_finish_by, read_zone, to_utc
from orchestrator.workflows.schedules.workflow import NightStatus, NightWorkflow
from orchestrator.workflows.sweeps.draft import SweepPlan
from orchestrator.workflows.sweeps.trials import GridOption, read_grid_option

LONGEST_NAME = 60
MOST_TIMES = 10_000


def schedule_add(
    name: str,
    job: JobPath,
    overrides: Overrides = (),
    *,
    cron: str,
    tz: str | None = None,
    grid: GridOption = (),
    rehearse: bool = False,
    remote: bool | None = None,
    overlap: str = "skip",
    missed: str = "run",
    finish_by: str | None = None,
    monthly_budget: float | str | None = None,
    skip_unchanged: bool = False,
    gate: bool | None = None,
    metric: str | None = None,
    tolerance: float | str = 0.02,
    replace: bool = False,
) -> ScheduleStatus:
    """Have a controller start the job, or its sweep, at each due time. Nothing is rented now.

    The gate is on unless the job is a command of your own and no `metric` is named. `replace` changes a schedule that
    exists, and keeps its history and its pause. It also keeps its `monthly_budget`, unless another or "none" is given.
    """
    name = option("NAME", read_line, name)
    if len(name) > LONGEST_NAME:
        raise BadInput(Mistake("is too long", f"keep it within {LONGEST_NAME} characters", "NAME"))
    has_a_budget = str(monthly_budget).strip().lower() != "none"
    rules = Rules(
        name=name,
        job_file=os.fspath(job),
        overrides=as_texts(overrides),
        grid=read_grid_option(grid) or None,
        cron=option("--cron", read_cron, cron),
        tz=option("--tz", read_zone, tz),
        rehearse=rehearse,
        overlap=option("--overlap", lambda typed: pick(typed, get_args(Overlap)), overlap),
        missed=option("--missed", lambda typed: pick(typed, get_args(Missed)), missed),
        finish_by=None if finish_by is None else option("--finish-by", read_finish_by, finish_by),
        monthly_budget=option("--monthly-budget", read_dollars, monthly_budget) if has_a_budget else None,
        skip_unchanged=skip_unchanged,
        metric=option("--metric", read_line, metric) if metric else None,
        tolerance=option("--tolerance", read_share, tolerance),
    )
    return add_schedule(rules, remote=remote, gate=gate, replace=replace, keeps_budget=monthly_budget is None)


def schedule_list() -> list[ScheduleStatus]:
    """List the schedules, oldest first."""
    schedules = Schedules(Clients().view())
    return [status_with_warnings(schedules, schedule) for schedule in schedules.all()]


def schedule_next(name: str, *, after: datetime | str | None = None, count: int = 5) -> list[datetime]:
    """List a schedule's due times, paused or not. A time without a zone is in the schedule's."""
    schedule = find_schedule(name)[1]
    if not 1 <= count <= MOST_TIMES:
        raise BadInput(Mistake(f"{count} is no count of times", f"give one from 1 to {MOST_TIMES:,}", "--count"))
    try:
        moment = datetime.fromisoformat(after.strip().upper()) if isinstance(after, str) else after or utc_now()
        return next_times(schedule, moment.astimezone(UTC) if moment.tzinfo else to_utc(moment, schedule.tz), count)
    except (ValueError, OverflowError):
        raise BadInput(Mistake(f"{quoted(after)} is not a time", "write it like 2027-03-27T12:00", "--after")) from None


def schedule_pause(name: str) -> ScheduleStatus:
    """Start no more nights. A run that has started goes on."""
    return set_paused(name, paused=True)


def schedule_resume(name: str) -> ScheduleStatus:
    """End a pause. The due times that fell into it are not made up for."""
    return set_paused(name, paused=False)


def schedule_remove(name: str) -> ScheduleStatus:
    """Remove a schedule and its history. Its runs stay, and one that has started goes on, without being published."""
    return remove_schedule(name)


def schedule_history(name: str, *, count: int | None = None) -> list[NightStatus]:
    """List a schedule's nights, or the newest `count`, oldest first."""
    schedules = Schedules(Clients().view())
    most = None if count is None else min(max(count, 0), sys.maxsize)
    return night_history(schedules, schedules.find(name), most, utc_now())


def schedule_run(name: str, *, review: Callable[[Plan | SweepPlan | PipelinePlan], None] | None = None) -> NightStatus:
    """Start a night now, also if the schedule is paused or nothing has changed, and return without waiting."""
    return start_night_by_hand(name, review)


def schedule_wait(name: str, due: datetime) -> NightStatus:
    """Return the night of that due time, once it has been judged and published."""
    client, _ = find_schedule(name, refreshed=True)
    schedules = Schedules(client.database)
    while True:
        schedule = schedules.find(name)
        night = schedules.night(schedule.name, due)
        if night is None:
            raise BadInput(Mistake(f"{quoted(name)} has no night at {due}", "`schedule history` lists them"))
        if night.state not in OPEN or night.failures:
            return NightWorkflow(schedules.database, schedule, night).status(utc_now())
        client.pause()
