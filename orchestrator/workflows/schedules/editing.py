"""What a user does to a schedule: adding, changing and removing it, and starting a night by hand."""

import shlex
from collections.abc import Callable
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.wording import counted
from orchestrator.control.client import ControllerClient
from orchestrator.control.clients import Clients
from orchestrator.control.process.service import own_environment
from orchestrator.control.process.stand_in import submit_or_stand_in
from orchestrator.control.remote.client import RemoteClient
from orchestrator.job.load import JobPath, load_job
from orchestrator.market.accounts import person
from orchestrator.planning.placement.plan import Plan
from orchestrator.store.records import utc_now
from orchestrator.workflows.pipelines.plan import PipelinePlan
from orchestrator.workflows.pipelines.preview import pipeline_trains_here
from orchestrator.workflows.schedules.advice import (
    bind_schedule,
    needs_of_schedule,
    review_rules,
    warn_if_no_controller,
)
from orchestrator.workflows.schedules.files import discard, find_files, upload
from orchestrator.workflows.schedules.nights import draft_night
from orchestrator.workflows.schedules.record import Night, Rules, Schedule, Schedules
from orchestrator.workflows.schedules.requests import (
    NightUnderWay,
    PauseSchedule,
    PutSchedule,
    RemoveSchedule,
    refuse_duplicate,
)
from orchestrator.workflows.schedules.status import ScheduleStatus, describe_schedule
from orchestrator.workflows.schedules.workflow import NightStatus, NightWorkflow
from orchestrator.workflows.sweeps.draft import SweepPlan


def add_schedule(
    rules: Rules, *, remote: bool | None, gate: bool | None, replace: bool, keeps_budget: bool
) -> ScheduleStatus:
    """Check a schedule's job, and store the schedule with the accounts of this shell.

    With `keeps_budget`, the monthly budget of the schedule that it replaces goes on holding.
    """
    clients = Clients()
    known = Schedules(clients.view(refreshed=False))
    refuse_duplicate(known, rules.name, replace=replace)
    replaced = known.get(rules.name)
    if replaced and remote not in {None, replaced.remote}:
        problem = f"{quoted(rules.name)} is with the other controller, and its history can't move"
        raise BadInput(Mistake(problem, f"first run `orchestrate schedule remove {shlex.quote(rules.name)}`"))
    if replaced:
        remote = replaced.remote
    if replaced and keeps_budget:
        rules = rules.but(monthly_budget=replaced.monthly_budget)
    source = load_job(rules.job_file, rules.overrides)
    client = clients.choose(remote, trains_here=pipeline_trains_here(source, rehearsal=rules.rehearse))
    reviewed = review_rules(rules, gate, client)
    rules = reviewed.rules
    now = utc_now()
    schedule = Schedule(**dict(rules.but(job_file=_lasting_path(rules.job_file))), created_at=now, claimed_until=now)
    needs = needs_of_schedule(rules, reviewed.trials, client)
    notes = reviewed.notes
    if client.team_store:
        files = find_files(reviewed.trials)
        client.greet()
        schedule = schedule.but(files=upload(files, Path(rules.job_file), client.team_store), added_by=person())
        copied = f"The remote controller has a copy of the job's {counted(len(files), 'local file')}."
        notes = (*notes, f"{copied} After an edit, add the schedule again with --replace.")
    else:
        schedule = schedule.but(binding=bind_schedule(rules, needs))
    client.submit(PutSchedule(schedule=schedule, replace=replace), needs, own_environment())
    discard(replaced.files if replaced else None, client.team_store)
    schedules = Schedules(client.database)
    status = status_with_warnings(schedules, schedules.find(rules.name))
    return status.but(notes=notes, warnings=(*reviewed.warnings, *status.warnings))


def find_schedule(name: str, *, refreshed: bool = False) -> tuple[ControllerClient, Schedule]:
    """Find a schedule by a name that a user has typed, with its controller."""
    clients = Clients()
    schedule = Schedules(clients.view(refreshed=refreshed)).find(name)
    return clients.choose(schedule.remote), schedule


def set_paused(name: str, *, paused: bool) -> ScheduleStatus:
    """Pause a schedule or end its pause."""
    client, schedule = find_schedule(name)
    client.submit(PauseSchedule(name=schedule.name, paused=paused))
    schedules = Schedules(client.database)
    return status_with_warnings(schedules, schedules.find(name))


def remove_schedule(name: str) -> ScheduleStatus:
    """Remove a schedule with its nights, and return its last status."""
    client, schedule = find_schedule(name)
    schedules = Schedules(client.database)
    status = describe_schedule(schedules, schedule, utc_now())
    going = [
        night.sweep or night.pipeline or night.runs[0]
        for night in schedules.open(schedule.name)
        if night.state == "running"
    ]
    request = RemoveSchedule(name=schedule.name, files=schedule.files)
    if isinstance(client, RemoteClient):
        submit_or_stand_in(client, request)
    else:
        client.submit(request)
    discard(schedule.files, client.team_store)
    notes = (f"{work} goes on, and will not be published. `orchestrate cancel {work}` ends it." for work in going)
    return status.but(next=(), notes=tuple(notes))


def start_night_by_hand(name: str, review: Callable[[Plan | SweepPlan | PipelinePlan], None] | None) -> NightStatus:
    """Start a night that is due now. Raises `BadInput` while another is under way."""
    client, schedule = find_schedule(name, refreshed=True)
    if any(night.state != "due" for night in Schedules(client.database).open(schedule.name)):
        raise NightUnderWay(schedule.name)
    asked = schedule.but(added_by=person()) if schedule.remote else schedule
    draft = draft_night(client, asked, Night(schedule=schedule.name, due=utc_now(), by_hand=True))
    if review:
        review(draft.plan)
    client.greet()
    draft.store_bundles()
    client.submit(draft.request, draft.needs)
    return NightWorkflow(client.database, schedule, draft.night.but(state="running")).status(utc_now())


def status_with_warnings(schedules: Schedules, schedule: Schedule) -> ScheduleStatus:
    """Describe a schedule, with a warning if no controller will be there to fire it."""
    warning = None if schedule.paused else warn_if_no_controller(remote=schedule.remote)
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
