"""Adding, changing and looking at schedules."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.control.client import POLL_S, controller_is_listening, fresh_database, ring, wake_controller
from orchestrator.control.process.credentials import schedule_key
from orchestrator.control.process.service import own_environment
from orchestrator.job.load import JobPath
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.job.values import option, pick, read_dollars, read_line, read_share
from orchestrator.planning.placement.plan import Plan
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now
from orchestrator.workflows.schedules.advice import advice_on, binding_of, who_fires
from orchestrator.workflows.schedules.nights import begin, draft_night
from orchestrator.workflows.schedules.record import OPEN, Missed, Night, Overlap, Rules, Schedule, Schedules
from orchestrator.workflows.schedules.status import (
    NightStatus,
    ScheduleStatus,
    history_of,
    next_times,
    night_status_of,
    schedule_status_of,
)
from orchestrator.workflows.schedules.times import moment_of, read_cron, read_finish_by, read_zone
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
    exists, and keeps its history and its pause.
    """
    if len(name := option("NAME", read_line, name)) > LONGEST_NAME:
        raise BadInput(Mistake("is too long", f"keep it within {LONGEST_NAME} characters", "NAME"))
    rules = Rules.model_validate(
        {
            "name": name,
            "job_file": os.fspath(job),
            "overrides": as_texts(overrides),
            "grid": read_grid_option(grid) or None,
            "cron": option("--cron", read_cron, cron),
            "tz": option("--tz", read_zone, tz),
            "rehearse": rehearse,
            "overlap": option("--overlap", lambda typed: pick(typed, get_args(Overlap)), overlap),
            "missed": option("--missed", lambda typed: pick(typed, get_args(Missed)), missed),
            "finish_by": None if finish_by is None else option("--finish-by", read_finish_by, finish_by),
            "monthly_budget": None
            if monthly_budget is None
            else option("--monthly-budget", read_dollars, monthly_budget),
            "skip_unchanged": skip_unchanged,
            "metric": option("--metric", read_line, metric) if metric else None,
            "tolerance": option("--tolerance", read_share, tolerance),
        }
    )
    schedules = Schedules(Database())
    _refuse_a_second(schedules, name, replace)
    rules, notes, warnings = advice_on(rules, gate)
    binding = binding_of(rules)
    with schedules.database.transaction():
        _refuse_a_second(schedules, name, replace)
        now, earlier = utc_now(), schedules.get(name)
        schedule = Schedule(**dict(rules.but(job_file=_lasting_path(job))), created_at=now, claimed_until=now)
        if earlier:
            schedule = schedule.but(created_at=earlier.created_at, paused=earlier.paused)
            if (earlier.cron, earlier.tz) == (rules.cron, rules.tz):
                schedule = schedule.but(claimed_until=earlier.claimed_until)
        schedules.put(schedule.but(binding=binding))
    ring(launched=[schedule_key(name)], environment=own_environment())
    return _status(schedules, schedule, notes, warnings)


def schedule_list() -> list[ScheduleStatus]:
    schedules = Schedules(fresh_database())
    return [_status(schedules, each) for each in schedules.all()]


def schedule_next(name: str, *, after: datetime | str | None = None, count: int = 5) -> list[datetime]:
    """Its due times, paused or not. A time without a zone is in the schedule's."""
    schedule = Schedules(Database()).find(name)
    if not 1 <= count <= MOST_TIMES:
        raise BadInput(Mistake(f"{count} is no count of times", f"give one from 1 to {MOST_TIMES:,}", "--count"))
    try:
        moment = datetime.fromisoformat(after.strip().upper()) if isinstance(after, str) else after or utc_now()
        return next_times(schedule, moment.astimezone(UTC) if moment.tzinfo else moment_of(moment, schedule.tz), count)
    except (ValueError, OverflowError):
        raise BadInput(Mistake(f"{quoted(after)} is not a time", "write it like 2027-03-27T12:00", "--after")) from None


def schedule_pause(name: str) -> ScheduleStatus:
    """A run that has started goes on."""
    return _changed(name, lambda schedule: schedule.but(paused=True))


def schedule_resume(name: str) -> ScheduleStatus:
    """The due times that fell into the pause are not made up for."""
    return _changed(name, lambda each: each.but(paused=False, claimed_until=utc_now()) if each.paused else each)


def schedule_remove(name: str) -> ScheduleStatus:
    """Its history goes too. Its runs stay, and one that has started goes on, without a gate to publish it."""
    schedules = Schedules(Database())
    with schedules.database.transaction():
        status = schedule_status_of(schedules, schedule := schedules.find(name), utc_now())
        going = [each.sweep or each.runs[0] for each in schedules.open(schedule.name) if each.state == "running"]
        schedules.remove(schedule.name)
    notes = (f"{each} goes on, and will not be published. `orchestrate cancel {each}` ends it." for each in going)
    return status.but(next=(), notes=tuple(notes))


def schedule_history(name: str, *, count: int | None = None) -> list[NightStatus]:
    """Its nights, or the newest `count`, oldest first."""
    schedules = Schedules(fresh_database())
    most = None if count is None else min(max(count, 0), sys.maxsize)
    return history_of(schedules, schedules.find(name), most, utc_now())


def schedule_run(name: str, *, review: Callable[[Plan | SweepPlan], None] | None = None) -> NightStatus:
    """Start a night now, also if the schedule is paused or nothing has changed, and return without waiting."""
    schedules = Schedules(fresh_database())
    schedule = schedules.find(name)
    busy = BadInput(Mistake(f"a night of {quoted(name)} is under way", "wait for it; `schedule history` shows it"))
    if any(each.state != "due" for each in schedules.open(schedule.name)):
        raise busy
    draft = draft_night(schedules, schedule, Night(schedule=schedule.name, due=utc_now(), by_hand=True))
    if review:
        review(draft.plan)
    ring(launched=draft.night.runs)
    if not begin(schedules, draft):
        raise busy
    wake_controller(launched=draft.night.runs)
    return night_status_of(schedules, schedule, draft.night.but(state="running"), utc_now())


def schedule_wait(name: str, due: datetime) -> NightStatus:
    """The night of that due time, once it has been judged and published."""
    schedules = Schedules(fresh_database())
    while (night := schedules.night(schedules.find(name).name, due)) and night.state in OPEN and not night.failures:
        time.sleep(POLL_S)
        if not controller_is_listening():
            fresh_database()
    if night is None:
        raise BadInput(Mistake(f"{quoted(name)} has no night at {due}", "`schedule history` lists them"))
    return night_status_of(schedules, schedules.find(name), night, utc_now())


def _lasting_path(job: JobPath) -> str:
    """It must not lead through the folder that the command was typed in. Links are kept, since they may be moved."""
    path = Path(job).absolute()
    return str(path.parent.resolve() / path.name if ".." in path.parts else path)


def _refuse_a_second(schedules: Schedules, name: str, replace: bool) -> None:
    if schedules.get(name) and not replace:
        raise BadInput(Mistake(f"a schedule is called {quoted(name)} already", "pass --replace to change it"))


def _changed(name: str, change: Callable[[Schedule], Schedule]) -> ScheduleStatus:
    schedules = Schedules(Database())
    with schedules.database.transaction():
        schedules.put(schedule := change(schedules.find(name)))
    return _status(schedules, schedule)


def _status(
    schedules: Schedules, schedule: Schedule, notes: Iterable[str] = (), warnings: Iterable[str] = ()
) -> ScheduleStatus:
    trouble = [] if schedule.paused else filter(None, [who_fires()])
    status = schedule_status_of(schedules, schedule, utc_now())
    return status.but(notes=tuple(notes), warnings=(*warnings, *trouble))
