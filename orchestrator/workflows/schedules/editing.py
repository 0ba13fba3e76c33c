"""What a user does to a schedule: adding, changing and removing it, and starting a night by hand."""

from collections.abc import Callable
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.control.client import ControllerClient
from orchestrator.control.process.credentials import schedule_key
from orchestrator.control.process.service import own_environment
from orchestrator.job.load import JobPath
from orchestrator.planning.placement.plan import Plan
from orchestrator.store.records import utc_now
from orchestrator.workflows.schedules.advice import bind_schedule, review_rules, warn_if_no_controller
from orchestrator.workflows.schedules.nights import draft_night, start_night
from orchestrator.workflows.schedules.record import Night, Rules, Schedule, Schedules
from orchestrator.workflows.schedules.status import ScheduleStatus, describe_schedule
from orchestrator.workflows.schedules.workflow import NightStatus, NightWorkflow
from orchestrator.workflows.sweeps.draft import SweepPlan


def add_schedule(
    client: ControllerClient, rules: Rules, *, gate: bool | None, replace: bool, keeps_budget: bool
) -> ScheduleStatus:
    """Check a schedule's job, and store the schedule with the accounts of this shell.

    With `keeps_budget`, the monthly budget of the schedule that it replaces goes on holding.
    """
    schedules = Schedules(client.database)
    _refuse_duplicate(schedules, rules.name, replace)
    replaced = schedules.get(rules.name)
    if replaced and keeps_budget:
        rules = rules.but(monthly_budget=replaced.monthly_budget)
    job_file = _lasting_path(rules.job_file)
    reviewed = review_rules(rules, gate)
    rules = reviewed.rules
    binding = bind_schedule(rules)
    with schedules.database.transaction():
        _refuse_duplicate(schedules, rules.name, replace)
        now = utc_now()
        schedule = Schedule(**dict(rules.but(job_file=job_file)), created_at=now, claimed_until=now)
        earlier = schedules.get(rules.name)
        if earlier:
            schedule = schedule.but(created_at=earlier.created_at, paused=earlier.paused)
            if (earlier.cron, earlier.tz) == (rules.cron, rules.tz):
                schedule = schedule.but(claimed_until=earlier.claimed_until)
        schedules.put(schedule.but(binding=binding))
    client.send_environment([schedule_key(rules.name)], own_environment())
    status = status_with_warnings(schedules, schedule)
    return status.but(notes=reviewed.notes, warnings=(*reviewed.warnings, *status.warnings))


def set_paused(schedules: Schedules, name: str, *, paused: bool) -> ScheduleStatus:
    """Pause a schedule or end its pause. The due times that fell into a pause are passed over."""
    with schedules.database.transaction():
        schedule = schedules.find(name)
        if schedule.paused and not paused:
            schedule = schedule.but(claimed_until=utc_now())
        schedule = schedule.but(paused=paused)
        schedules.put(schedule)
    return status_with_warnings(schedules, schedule)


def remove_schedule(schedules: Schedules, name: str) -> ScheduleStatus:
    """Remove a schedule with its nights, and return its last status."""
    with schedules.database.transaction():
        schedule = schedules.find(name)
        status = describe_schedule(schedules, schedule, utc_now())
        going = [night.sweep or night.runs[0] for night in schedules.open(schedule.name) if night.state == "running"]
        schedules.remove(schedule.name)
    notes = (f"{work} goes on, and will not be published. `orchestrate cancel {work}` ends it." for work in going)
    return status.but(next=(), notes=tuple(notes))


def start_night_by_hand(
    client: ControllerClient, name: str, review: Callable[[Plan | SweepPlan], None] | None
) -> NightStatus:
    """Start a night that is due now. Raises `BadInput` while another is under way."""
    schedules = Schedules(client.refreshed())
    schedule = schedules.find(name)
    busy = BadInput(Mistake(f"a night of {quoted(name)} is under way", "wait for it; `schedule history` shows it"))
    if any(night.state != "due" for night in schedules.open(schedule.name)):
        raise busy
    draft = draft_night(schedules, schedule, Night(schedule=schedule.name, due=utc_now(), by_hand=True))
    if review:
        review(draft.plan)
    with client.submitting(draft.night.runs):
        if not start_night(schedules, draft):
            raise busy
    return NightWorkflow(schedules.database, schedule, draft.night.but(state="running")).status(utc_now())


def status_with_warnings(schedules: Schedules, schedule: Schedule) -> ScheduleStatus:
    """Describe a schedule, with a warning if no controller will be there to fire it."""
    warning = None if schedule.paused else warn_if_no_controller()
    status = describe_schedule(schedules, schedule, utc_now())
    return status.but(warnings=(warning,)) if warning else status


def _lasting_path(job: JobPath) -> str:
    """Make an absolute path that does not lead through the folder that the command was typed in.

    Links are kept, since they may be moved.
    """
    path = Path(job).absolute()
    if ".." in path.parts:
        path = path.parent.resolve() / path.name
    return str(path)


def _refuse_duplicate(schedules: Schedules, name: str, replace: bool) -> None:
    if schedules.get(name) and not replace:
        raise BadInput(Mistake(f"a schedule is called {quoted(name)} already", "pass --replace to change it"))
