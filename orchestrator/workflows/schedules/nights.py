"""The slow work of a night: starting it, and publishing its result."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from orchestrator.base.errors import NoOffer
from orchestrator.base.wording import dollars
from orchestrator.control.client import ControllerClient
from orchestrator.job.load import load_job
from orchestrator.planning.placement.plan import Plan
from orchestrator.results.delivery import NoResult, deliver_result
from orchestrator.results.publication import publish_run
from orchestrator.state.database import Database
from orchestrator.store.opening import open_store
from orchestrator.store.records import utc_now
from orchestrator.submit.bundle import work_key
from orchestrator.submit.prepare import Preparer
from orchestrator.workflows.schedules.record import Night, Schedule, Schedules
from orchestrator.workflows.schedules.workflow import NightWorkflow
from orchestrator.workflows.sweeps.draft import SweepPlan, draft_sweep


class OverBudget(NoOffer):
    """What is left of the schedule's month can't pay for the night."""


@dataclass(frozen=True)
class NightDraft:
    plan: Plan | SweepPlan
    night: Night
    """As it is once its runs are added."""
    store: Callable[[], None]
    add: Callable[[], None]


def draft_night(schedules: Schedules, schedule: Schedule, night: Night) -> NightDraft:
    """The job file is read anew each night. Nothing is stored."""
    now, job = utc_now(), load_job(schedule.job_file, schedule.overrides).job
    texts = [*schedule.overrides, f"tags.schedule='{schedule.name.replace(chr(39), 2 * chr(39))}'"]
    if "defaults" not in job.model_fields_set and job.defaults != schedule.defaults:
        texts.append(f"defaults={schedule.defaults}")
    if (deadline := schedule.deadline(night.due)) and deadline < (
        job.limits.due(now) or datetime.max.replace(tzinfo=now.tzinfo)
    ):
        texts.append(f"limits.deadline={deadline.isoformat()}")
    is_sweep = bool(schedule.grid or job.sweep.varies)
    texts += [f"sweep.metric={schedule.metric}"] * bool(is_sweep and schedule.metric)
    key, too_little = "sweep.budget" if is_sweep and job.sweep.budget else "limits.budget", None
    budget = schedule.monthly_budget
    left = NightWorkflow(schedules.database, schedule, night).budget(now)
    if budget and left is not None and left < (job.get(key) or budget + 1):
        too_little = OverBudget(f"{dollars(max(left, 0))} is left of its monthly budget of {dollars(budget)}")
        texts.append(f"{key}={max(left, 1e-9):.9f}")
    try:
        draft = (_draft_a_sweep if is_sweep else _draft_a_run)(schedules.database, schedule, night, tuple(texts))
    except NoOffer as error:
        raise too_little if too_little and key in error.keys else error from None
    # The same training is new work once it is for real, is judged otherwise, or goes to another place.
    judging = (schedule.gate, schedule.metric, schedule.tolerance, is_sweep and job.sweep.metric)
    facts = (draft.night.key, schedule.rehearse, *judging, job.output.model_dump_json(exclude_defaults=True))
    return replace(draft, night=draft.night.but(key=hashlib.sha256(repr(facts).encode()).hexdigest()))


def _draft_a_run(database: Database, schedule: Schedule, night: Night, texts: tuple[str, ...]) -> NightDraft:
    preparer = Preparer(rehearsal=schedule.rehearse, held_back=True)
    (source, _, _, code, *_), plan, run = prepared = preparer.prepare(load_job(schedule.job_file, texts), texts)
    night = night.but(runs=(run.id,), key=work_key(run.workload, code, source.path))
    return NightDraft(
        plan,
        night,
        lambda: preparer.store(prepared),
        lambda: database.add(run.but(created_at=utc_now(), parent=night.as_parent)),
    )


def _draft_a_sweep(database: Database, schedule: Schedule, night: Night, texts: tuple[str, ...]) -> NightDraft:
    source = load_job(schedule.job_file, texts)
    draft = draft_sweep(source, texts, schedule.grid or {}, database, rehearsal=schedule.rehearse, scheduled=True)
    key = " ".join(trial.key.split()[0] for trial in draft.sweep.trials)
    night = night.but(runs=tuple(draft.own_run_ids), sweep=draft.sweep.id, key=key)
    return NightDraft(draft.plan, night, draft.store, lambda: draft.add(database))


def start_night(schedules: Schedules, draft: NightDraft) -> bool:
    """False if the night is no longer due, or another has begun. One that is run by hand is claimed here."""
    night = draft.night
    draft.store()
    with schedules.database.transaction():
        if not schedules.get(night.schedule) or any(each.state != "due" for each in schedules.open(night.schedule)):
            return False
        if night.by_hand:
            schedules.claim(night)
        if has_begun := schedules.change(night, lambda _: night.with_state("running", "", utc_now())):
            draft.add()
    return has_begun


def advance_night(name: str, due: datetime) -> None:
    schedules = Schedules(ControllerClient().database)
    if not ((schedule := schedules.get(name)) and (night := schedules.night(name, due))):
        return
    if night.state == "due":
        _start(schedules, schedule, night)
    elif night.state == "publishing":
        _publish(schedules, night)


def _start(schedules: Schedules, schedule: Schedule, night: Night) -> None:
    try:
        draft = draft_night(schedules, schedule, night)
    except OverBudget as error:
        why = str(error)
        schedules.change(night, lambda stored: stored.with_state("not_started", why, utc_now()))
        return
    last = next((each for each in schedules.nights(schedule.name) if each.result), None)
    # A pass that could not be published is not the last word on that job.
    if schedule.skip_unchanged and last and last.key == draft.night.key and (last.published or last.state == "held"):
        why = f"job, data and code are as they were on {schedule.local(last.due):%Y-%m-%d}"
        schedules.change(night, lambda stored: stored.with_state("skipped", why, utc_now()))
    else:
        start_night(schedules, draft)


def _publish(schedules: Schedules, night: Night) -> None:
    """Both steps can be repeated. A rehearsal pushes nothing."""
    database, url = schedules.database, None
    run = database.get(night.result or "")
    folder = Path(run.output_dir)
    with suppress(NoResult):
        folder, _ = deliver_result(database, run, open_store(run.store_url), folder, may_step_aside=True)
    database.update(run.id, lambda stored: stored.but(delivered=True, output_dir=str(folder)))
    if run.job.output.hub_repo and not run.rehearsal:
        url = publish_run(database, run).url
    schedules.change(
        night, lambda stored: stored.with_state("passed", stored.reason, utc_now()).but(published=True, url=url)
    )
