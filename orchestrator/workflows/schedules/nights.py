"""The slow work of a night: starting it, and publishing its result."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from orchestrator.base.errors import NoOffer
from orchestrator.base.wording import dollars
from orchestrator.control.client import ControllerClient, Needs
from orchestrator.control.local_client import LocalClient
from orchestrator.control.requests import AddRun, RecordPublication
from orchestrator.job.load import load_job
from orchestrator.job.spec import Job
from orchestrator.planning.placement.plan import Plan
from orchestrator.results.delivery import NoResult, deliver_result
from orchestrator.results.publication import publish_run
from orchestrator.store.opening import open_store
from orchestrator.store.records import utc_now
from orchestrator.submit.bundle import work_key
from orchestrator.submit.prepare import Preparer
from orchestrator.workflows.pipelines.draft import draft_pipeline
from orchestrator.workflows.pipelines.plan import PipelinePlan
from orchestrator.workflows.pipelines.requests import AddPipeline
from orchestrator.workflows.schedules.files import job_file_of
from orchestrator.workflows.schedules.record import Night, Schedule, Schedules
from orchestrator.workflows.schedules.requests import AddNight, NightUnderWay
from orchestrator.workflows.schedules.workflow import NightWorkflow
from orchestrator.workflows.sweeps.draft import SweepPlan, draft_sweep
from orchestrator.workflows.sweeps.record import has_an_answer
from orchestrator.workflows.sweeps.requests import AddSweep


class OverBudget(NoOffer):
    """What is left of the schedule's month can't pay for the night."""


@dataclass(frozen=True)
class NightDraft:
    """A night that is checked and priced, and not stored yet."""

    plan: Plan | SweepPlan | PipelinePlan
    night: Night
    """As it is once its runs are added."""
    store_bundles: Callable[[], None]
    """Writes its runs' bundles to their store."""
    work: AddRun | AddSweep | AddPipeline
    needs: Needs

    @property
    def request(self) -> AddNight:
        return AddNight(night=self.night, work=self.work)


def draft_night(client: ControllerClient, schedule: Schedule, night: Night) -> NightDraft:
    """Read the job file anew, and check and price a night of it. Nothing is stored.

    Raises `OverBudget` if what is left of the schedule's monthly budget is too little.
    """
    now = utc_now()
    schedule = schedule.but(job_file=job_file_of(schedule, Schedules(client.database), client.team_store))
    job = load_job(schedule.job_file, schedule.overrides).job
    is_sweep = schedule.is_sweep(job)
    overrides = _night_overrides(schedule, night, job, now, is_sweep=is_sweep)

    budget_key = "sweep.budget" if is_sweep and job.sweep.budget else "limits.budget"
    monthly_usd = schedule.monthly_budget
    left_usd = NightWorkflow(client.database, schedule, night).budget(now)
    over_budget = None
    if monthly_usd and left_usd is not None and left_usd < (job.get(budget_key) or math.inf):
        overrides.append(f"{budget_key}={max(left_usd, 1e-9):.9f}")
        over_budget = OverBudget(f"{dollars(max(left_usd, 0))} is left of its monthly budget of {dollars(monthly_usd)}")
    try:
        if is_sweep:
            draft = _draft_a_sweep(client, schedule, night, tuple(overrides))
        elif job.stages:
            draft = _draft_a_pipeline(client, schedule, night, tuple(overrides))
        else:
            draft = _draft_a_run(client, schedule, night, tuple(overrides))
    except NoOffer as error:
        if over_budget and budget_key in error.keys:
            raise over_budget from None
        raise
    key = _night_key(draft.night.key, schedule, job, is_sweep=is_sweep)
    return replace(draft, night=draft.night.but(key=key))


def _night_overrides(schedule: Schedule, night: Night, job: Job, now: datetime, *, is_sweep: bool) -> list[str]:
    """List the schedule's overrides, and those that give a night its tag, defaults, deadline and metric."""
    escaped_name = schedule.name.replace("'", "''")
    overrides = [*schedule.overrides, f"tags.schedule='{escaped_name}'"]
    if "defaults" not in job.model_fields_set and job.defaults != schedule.defaults:
        overrides.append(f"defaults={schedule.defaults}")
    deadline = schedule.deadline(night.due)
    if deadline:
        job_deadline = job.limits.due(now)
        if job_deadline is None or deadline < job_deadline:
            overrides.append(f"limits.deadline={deadline.isoformat()}")
    if is_sweep and schedule.metric:
        overrides.append(f"sweep.metric={schedule.metric}")
    return overrides


def _night_key(training_key: str, schedule: Schedule, job: Job, *, is_sweep: bool) -> str:
    """Make the key by which an unchanged night is known. Stored nights are compared with it, so it must not change."""
    # The same training is new work once it is for real, is judged otherwise, or goes to another place.
    sweep_metric = job.sweep.metric if is_sweep else False
    output = job.output.model_dump_json(exclude_defaults=True)
    facts = (training_key, schedule.rehearse, schedule.gate, schedule.metric, schedule.tolerance, sweep_metric, output)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _draft_a_run(client: ControllerClient, schedule: Schedule, night: Night, overrides: tuple[str, ...]) -> NightDraft:
    preparer = Preparer(client, rehearsal=schedule.rehearse, held_back=True, scheduled_by=schedule.added_by)
    prepared = preparer.prepare(load_job(schedule.job_file, overrides), overrides)
    run = prepared.run
    key = work_key(run.workload, prepared.examined.code, prepared.examined.source.path)
    return NightDraft(
        plan=prepared.plan,
        night=night.but(runs=(run.id,), key=key),
        store_bundles=lambda: preparer.store(prepared),
        work=AddRun(run=run.but(parent=night.as_parent)),
        needs=Needs.of([run]),
    )


def _draft_a_sweep(
    client: ControllerClient, schedule: Schedule, night: Night, overrides: tuple[str, ...]
) -> NightDraft:
    source = load_job(schedule.job_file, overrides)
    draft = draft_sweep(
        source,
        overrides,
        schedule.grid or {},
        client,
        rehearsal=schedule.rehearse,
        scheduled=True,
        scheduled_by=schedule.added_by,
    )
    # A scheduled trial's key ends in its sweep's id, which is another every night.
    key = " ".join(trial.key.split()[0] for trial in draft.sweep.trials)
    return NightDraft(
        plan=draft.plan,
        night=night.but(runs=draft.request.keys, sweep=draft.sweep.id, key=key),
        store_bundles=draft.store_bundles,
        work=draft.request,
        needs=draft.needs,
    )


def _draft_a_pipeline(
    client: ControllerClient, schedule: Schedule, night: Night, overrides: tuple[str, ...]
) -> NightDraft:
    source = load_job(schedule.job_file, overrides)
    draft = draft_pipeline(
        source, overrides, client, rehearsal=schedule.rehearse, scheduled=True, scheduled_by=schedule.added_by
    )
    runs = tuple(run.id for run in draft.request.runs)
    last = draft.stages[-1]
    key = repr(
        (last.key, last.job.output.model_dump_json(exclude_defaults=True), [stage.gate for stage in draft.stages])
    )
    night = night.but(runs=runs, pipeline=draft.pipeline.id, key=key)
    return NightDraft(draft.plan, night, draft.store_bundles, draft.request, draft.needs)


def advance_night(name: str, due: datetime) -> None:
    """Start a schedule's night if it is due, or publish it if it has passed the gate."""
    client = LocalClient()
    schedules = Schedules(client.database)
    schedule = schedules.get(name)
    night = schedules.night(name, due)
    if schedule is None or night is None:
        return
    if night.state == "due":
        _start_or_skip(client, schedule, night)
    elif night.state == "publishing":
        _publish(schedules, night)


def _start_or_skip(client: ControllerClient, schedule: Schedule, night: Night) -> None:
    database = client.database
    schedules = Schedules(database)
    try:
        draft = draft_night(client, schedule, night)
    except OverBudget as error:
        why = str(error)
        schedules.change(night, lambda stored: stored.with_state("not_started", why, utc_now()))
        return
    last = next((earlier for earlier in schedules.nights(schedule.name) if earlier.result), None)
    if schedule.skip_unchanged and last and last.key == draft.night.key and _is_last_word(schedules, last):
        why = f"job, data and code are as they were on {schedule.local(last.due):%Y-%m-%d}"
        schedules.change(night, lambda stored: stored.with_state("skipped", why, utc_now()))
        return
    draft.store_bundles()
    with suppress(NightUnderWay), database.transaction():
        draft.request.apply(database, utc_now())


def _is_last_word(schedules: Schedules, night: Night) -> bool:
    """Whether a judged night left nothing undone: no trial is unfinished, and a pass is published."""
    is_whole = not night.sweep or all(map(has_an_answer, schedules.runs(night)))
    return is_whole and (night.published or night.state == "held")


def _publish(schedules: Schedules, night: Night) -> None:
    """Deliver a night's result and push it, which a rehearsal does not. Both steps can be repeated."""
    database = schedules.database
    run = database.get(night.result or "")
    if not run.remote:
        folder = Path(run.output_dir)
        with suppress(NoResult):
            folder = deliver_result(database, run, open_store(run.store_url), folder, may_step_aside=True).folder
        database.update(run.id, lambda stored: stored.but(delivered=True, output_dir=str(folder)))
    url = None
    if run.job.output.hub_repo and not run.rehearsal:
        publication = publish_run(run)
        RecordPublication(run=run.id, publication=publication).apply(database, utc_now())
        url = publication.url
    schedules.change(
        night, lambda stored: stored.with_state("passed", stored.reason, utc_now()).but(published=True, url=url)
    )
