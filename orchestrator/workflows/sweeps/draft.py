"""A sweep before it is started: each trial checked and planned, and matched with what earlier sweeps have done."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from orchestrator.base.errors import BadInput, Mistake, NoOffer
from orchestrator.base.frozen import Frozen
from orchestrator.base.progress import progress_scope, report
from orchestrator.base.wording import counted, dollars
from orchestrator.catalog.offer import LOCAL
from orchestrator.control.client import ControllerClient, Needs
from orchestrator.job.evaluations import is_of_a_task
from orchestrator.job.load import JobFile, load_job
from orchestrator.job.values import InvalidValue, pick
from orchestrator.planning.placement.rank import Candidate
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.run import Run
from orchestrator.run.scores import default_metric, metrics_of
from orchestrator.store.records import utc_now
from orchestrator.submit.bundle import work_key
from orchestrator.submit.prepare import CheckedJob, Prepared, Preparer, new_id
from orchestrator.submit.pricing import this_month
from orchestrator.workflows.sweeps.early_stopping import EVALUATIONS, FEWEST_RIVALS
from orchestrator.workflows.sweeps.record import PREFIX, Sweep, Sweeps, Trial, has_an_answer
from orchestrator.workflows.sweeps.requests import AddSweep, EarlierRun, TrialToRun
from orchestrator.workflows.sweeps.trials import Settings, as_overrides, expand_trials, mistake_at, sweep_command
from orchestrator.workflows.sweeps.warm_starts import QueuedTrial, predict_warm_starts

DEFAULT_PARALLEL = 4

Grid = Mapping[str, tuple[str, ...]]
Work = Literal["new", "resumed", "finished", "running"]


class PlannedTrial(Frozen):
    """One trial of a sweep's plan, with the time and cost of what is left of it."""

    settings: dict[str, str]
    work: Work
    """An earlier sweep has `finished` it, has it `running`, or has left it to be `resumed`."""
    run: str
    offer: str
    hours: float
    usd: float
    usd_low: float
    usd_high: float
    """With a new machine."""
    warm: bool
    """Whether it is predicted to take over an earlier trial's machine."""


class SweepPlan(Frozen):
    """What a sweep would run, and its predicted time and cost."""

    name: str
    metric: str
    trials: tuple[PlannedTrial, ...]
    total_usd: float
    """If no trial is stopped early."""
    needed_usd: float
    """The same with a new machine for each trial. Budgets must hold it, since a warm machine may be lost."""
    usd_low: float
    usd_high: float
    hours: float
    budget: float | None
    parallel: int
    rents: bool
    rehearsal: bool
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _CheckedTrial:
    settings: Settings
    overrides: tuple[str, ...]
    """The sweep's own, and then this trial's settings."""
    job: CheckedJob


@dataclass(frozen=True)
class _TrialDraft:
    trial: Trial
    prepared: Prepared
    work: Work
    earlier: Run | None
    """The latest run that an earlier sweep had for the same work."""


@dataclass(frozen=True)
class SweepDraft:
    """A sweep that is checked and priced, and not stored yet."""

    sweep: Sweep
    plan: SweepPlan
    trial_drafts: list[_TrialDraft]
    preparer: Preparer

    @property
    def request(self) -> AddSweep:
        """The request that adds the sweep and its queued runs."""
        trials = (
            TrialToRun(
                key=draft.trial.key,
                run=draft.prepared.run,
                earlier=EarlierRun.of(draft.earlier),
                resumes=draft.work == "resumed",
            )
            for draft in self.trial_drafts
            if not draft.trial.reused
        )
        return AddSweep(sweep=self.sweep, trials=tuple(trials))

    @property
    def needs(self) -> Needs:
        return Needs.of(draft.prepared.run for draft in self.trial_drafts)

    @progress_scope()
    def store_bundles(self) -> None:
        """Write the bundle of each new trial to its store."""
        for number, draft in enumerate(self.trial_drafts):
            report("Sending the trials to the store", number / len(self.trial_drafts))
            if draft.work == "new":
                self.preparer.store(draft.prepared)


def draft_sweep(
    source: JobFile,
    overrides: tuple[str, ...],
    grid: Grid,
    client: ControllerClient,
    *,
    rehearsal: bool,
    scheduled: bool = False,
    scheduled_by: str | None = None,
) -> SweepDraft:
    """Check and price every trial, and store nothing. Raises `NoOffer` if they would cost more than the budget.

    A `scheduled` sweep takes up no earlier trial, and leaves its best to the gate.
    """
    wanted = source.job.sweep
    now = utc_now()
    preparer = Preparer(client, rehearsal=rehearsal, held_back=True, for_sweep=True, scheduled_by=scheduled_by)
    sweep_id = f"{PREFIX}{new_id()[:6]}"
    drafts_by_key: dict[str, _TrialDraft] = {}
    for checked in _check_trials(source, overrides, grid, preparer):
        examined = checked.job.examined
        key = work_key(examined.workload, examined.code, source.path, checked.settings)
        if rehearsal:
            key += " rehearsed"
        if scheduled:
            key += f" {sweep_id}"
        metric = choose_metric(source, examined.workload, wanted.metric, "sweep.metric")
        trial = _join_sweep(checked, sweep_id, now, early_stop=wanted.early_stop)
        with errors_for_trial(source, grid, trial.settings):
            prepared = preparer.plan(trial.job, trial.overrides)
        drafts_by_key.setdefault(key, _draft_trial(trial.settings, key, prepared, Sweeps(client.database), source))

    drafts = list(drafts_by_key.values())
    first_run = drafts[0].prepared.run
    trains_here = rehearsal or first_run.providers == (LOCAL,)
    default_parallel = 1 if trains_here else DEFAULT_PARALLEL
    sweep = Sweep(
        id=sweep_id,
        name=first_run.name,
        trials=tuple(draft.trial for draft in drafts),
        metric=metric,
        budget=wanted.budget or source.job.limits.budget,
        parallel=wanted.parallel or default_parallel,
        early_stop=wanted.early_stop,
        rehearsal=rehearsal,
        output_dir=None if scheduled else first_run.output_dir,
        created_at=now,
        remote=first_run.remote,
        launched_on=first_run.launched_on,
        command=sweep_command(first_run.job_file, overrides, grid, rehearsal=rehearsal),
    )
    plan = _plan_sweep(sweep, drafts, source)
    _require_budget(plan, source, preparer)
    return SweepDraft(sweep, plan, drafts, preparer)


def _check_trials(
    source: JobFile, overrides: tuple[str, ...], grid: Grid, preparer: Preparer
) -> Iterator[_CheckedTrial]:
    """Check each trial's job. All are loaded first, so that a wrong value shows before any data is read."""
    loaded = []
    for settings in expand_trials(source, grid):
        trial_overrides = (*overrides, *as_overrides(settings))
        with errors_for_trial(source, grid, settings):
            loaded.append((settings, trial_overrides, load_job(source.path, trial_overrides)))
    with progress_scope():
        for number, (settings, trial_overrides, trial_source) in enumerate(loaded):
            report("Checking the trials", number / len(loaded))
            with errors_for_trial(source, grid, settings):
                checked = preparer.check(trial_source)
            yield _CheckedTrial(settings, trial_overrides, checked)


def choose_metric(source: JobFile, workload: Workload, named: str | None, key: str) -> str:
    """Give the score that results are compared by. Raises `BadInput` if the run is known not to measure it.

    `named` is the user's choice, if any, and `key` is the job key or the flag that gives it.
    """
    metric = (named or default_metric(workload.job)).removeprefix("eval_")
    if workload.job.command or is_of_a_task(workload.job, metric):
        return metric
    if not workload.eval_rows and metric != "regression_loss":
        fix = "raise data.holdout, or give data.eval"
        raise BadInput(source.mistake("data.holdout", "no row is held out, so results can't be compared", fix))
    try:
        return pick(metric, metrics_of(workload.job))
    except InvalidValue as wrong:
        if key.startswith("-"):
            raise BadInput(Mistake(wrong.problem, wrong.fix, key)) from None
        raise BadInput(source.mistake(key, wrong.problem, wrong.fix)) from None


@contextmanager
def errors_for_trial(source: JobFile, grid: Grid, settings: Settings) -> Iterator[None]:
    """Have the errors of the block say which trial they are of, or where its wrong value was given."""
    try:
        yield
    except BadInput as bad:
        mistakes = []
        for mistake in bad.mistakes:
            if mistake.key and mistake.key in settings:
                mistake = mistake_at(source, grid, mistake.key, mistake.problem, mistake.fix)
            mistakes.append(mistake)
        raise BadInput(mistakes) from None
    except NoOffer as error:
        trial = ", ".join(as_overrides(settings))
        raise NoOffer(f"For the trial {trial}:\n{error.problem}", error.fix, error.keys) from None


def _join_sweep(trial: _CheckedTrial, sweep_id: str, now: datetime, *, early_stop: bool) -> _CheckedTrial:
    """Give a trial's job the sweep's tag and deadline, and the evaluations that early stopping needs."""
    examined = trial.job.examined
    overrides = trial.overrides
    job = examined.workload.job
    job = job.changed("limits.deadline", job.limits.due(now)).but(tags=job.tags | {"sweep": sweep_id})
    steps = examined.workload.total_steps
    evaluates = job.evaluation.every or job.evaluation.patience or {"eval_steps", "eval_strategy"} & set(job.train.args)
    if early_stop and not evaluates and steps >= 2 * EVALUATIONS:
        every = math.ceil(steps / EVALUATIONS)
        job = job.changed("evaluation.every", every)
        overrides = (*overrides, f"evaluation.every={every}")
    examined = examined._replace(source=replace(examined.source, job=job), workload=examined.workload.but(job=job))
    return _CheckedTrial(trial.settings, overrides, CheckedJob(examined, trial.job.check))


def _draft_trial(settings: Settings, key: str, prepared: Prepared, sweeps: Sweeps, source: JobFile) -> _TrialDraft:
    """Make a trial of a new run, or of the run in which an earlier sweep has done some of the same work."""
    wanted = source.job.sweep
    earlier = sweeps.run_for_key(key)
    run = prepared.run
    work: Work = "new"
    if earlier:
        work = _classify_earlier_run(earlier, run, sweeps, early_stop=wanted.early_stop)
        if work != "new":
            run = earlier
    trial = Trial(
        run=run.id,
        settings=settings,
        key=key,
        predicted_usd=prepared.plan.candidates[0].needed_usd,
        attempts_before=len(run.attempts),
        most_usd=source.job.limits.budget if wanted.budget else None,
        reused=work in {"finished", "running"},
    )
    return _TrialDraft(trial, prepared, work, earlier)


def _classify_earlier_run(earlier: Run, new: Run, sweeps: Sweeps, *, early_stop: bool) -> Work:
    if earlier.removed or earlier.cause == "adopted" or any(event.kind == "code_replaced" for event in earlier.events):
        return "new"
    if has_an_answer(earlier, early_stop=early_stop):
        return "finished"
    is_in_open_sweep = earlier.sweep and not sweeps.get(earlier.sweep).ended_at
    if not earlier.at_rest or is_in_open_sweep:
        return "running"
    has_same_store = earlier.store_url == new.store_url.replace(new.id, earlier.id)
    return "resumed" if has_same_store else "new"


def _plan_sweep(sweep: Sweep, drafts: list[_TrialDraft], source: JobFile) -> SweepPlan:
    warm_starts = predict_warm_starts(sweep, [_as_queued(draft) for draft in drafts if not draft.trial.reused])
    trials = [_plan_trial(draft, warm_starts.get(draft.trial.run)) for draft in drafts]
    needed_usd = sum(_plan_trial(draft).usd for draft in drafts)
    plans = [draft.prepared.plan for draft in drafts]
    notes = [note for plan in plans for note in plan.notes]
    if sweep.budget is None and any(plan.time_limit_s for plan in plans):
        notes.append("There is no budget, so only a time limit bounds each trial. --budget sets one.")
    if sweep.early_stop and len(trials) > FEWEST_RIVALS:
        notes.append("Trials that are clearly losing are stopped early, so it may cost less.")
    if warm_starts:
        reusing = counted(len(warm_starts), "trial")
        notes.append(f"{reusing} should reuse a warm machine. With new machines it would be {dollars(needed_usd)}.")
    if source.job.output.hub_repo and sweep.output_dir:
        notes.append("No trial is pushed to the Hub. `orchestrate publish RUN` pushes the one that you choose.")
    hours = [trial.hours for trial in trials]
    offers = (offer for draft in drafts if not draft.trial.reused for offer in draft.prepared.plan.candidates)
    return SweepPlan(
        name=sweep.name,
        metric=sweep.metric,
        trials=tuple(trials),
        total_usd=sum(trial.usd for trial in trials),
        needed_usd=needed_usd,
        usd_low=sum(trial.usd_low for trial in trials),
        usd_high=sum(trial.usd_high for trial in trials),
        hours=max(*hours, sum(hours) / sweep.parallel),
        budget=sweep.budget,
        parallel=sweep.parallel,
        rents=not sweep.rehearsal and any(offer.rented for offer in offers),
        rehearsal=sweep.rehearsal,
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(dict.fromkeys(warning for plan in plans for warning in plan.warnings)),
    )


def _as_queued(draft: _TrialDraft) -> QueuedTrial:
    run = draft.prepared.run
    if draft.earlier and draft.work == "resumed":
        run = draft.earlier.but(workload=run.workload)
    return QueuedTrial(run, draft.prepared.plan.candidates, draft.trial.most_usd)


def _plan_trial(draft: _TrialDraft, warm: Candidate | None = None) -> PlannedTrial:
    plan = draft.prepared.plan
    cold = plan.candidates[0]
    best = warm or cold
    earlier = draft.earlier
    share_left = 0.0 if draft.trial.reused else 1.0
    if draft.work == "resumed" and earlier and earlier.latest and plan.total_steps:
        startup_share = best.startup_s / 3600 / best.hours
        share_left = startup_share + (1 - startup_share) * (1 - earlier.saved_step / plan.total_steps)
    return PlannedTrial(
        settings=draft.trial.settings,
        work=draft.work,
        run=draft.trial.run,
        offer=best.label,
        hours=share_left * best.hours,
        usd=share_left * best.usd_to_finish,
        usd_low=share_left * best.usd_low,
        usd_high=share_left * max(best.usd_high, cold.usd_high),
        warm=warm is not None,
    )


def _require_budget(plan: SweepPlan, source: JobFile, preparer: Preparer) -> None:
    """Raise `NoOffer` if the trials would cost more than the sweep's budget, or than is left of the month's."""
    if source.job.command:
        return  # How long a command takes is unknown.
    trials = counted(sum(trial.usd > 0 for trial in plan.trials), "trial")
    cost = f"{trials} would cost about {dollars(plan.needed_usd)}"
    if any(trial.warm for trial in plan.trials):
        cost += " if none got a warm machine"
    if plan.budget and plan.needed_usd > plan.budget:
        if source.job.sweep.budget:
            key = "sweep.budget"
            budget_name = key
        else:
            key = "limits.budget"
            budget_name = f"{key}, which a sweep takes for all its trials,"
        fix = f"Pass --budget {math.ceil(plan.usd_high)}."
        raise NoOffer(f"{cost}, and {budget_name} is {dollars(plan.budget)}.", fix, [key])
    if not plan.rents:
        return
    month = this_month(preparer.accounts, preparer.client)
    if month and plan.needed_usd > month.budget - month.spent:
        raise NoOffer(f"{cost}, and {month}.", "Raise monthly_budget in config.yaml, or try fewer values.")


def start_sweep(client: ControllerClient, draft: SweepDraft) -> str:
    """Store a draft's trials and queue them. Returns the sweep's id, or that of an open one with the same trials."""
    twin = _find_open_twin(Sweeps(client.database), draft.sweep)
    if twin:
        return twin.id
    client.greet()
    draft.store_bundles()
    client.submit(draft.request, draft.needs)
    return draft.sweep.id


def _find_open_twin(sweeps: Sweeps, wanted: Sweep) -> Sweep | None:
    """Find an open sweep with the same trials. Raises `BadInput` if joining it would not give what was asked for."""
    run_ids = {trial.run for trial in wanted.trials}
    twin = next((sweep for sweep in sweeps.open() if {trial.run for trial in sweep.trials} == run_ids), None)
    if twin is None:
        return None
    if twin.cancelled:
        problem = f"{twin.id} has these trials, and is being cancelled"
        raise BadInput(Mistake(problem, "run this again once it has ended"))
    if wanted.budget not in {None, twin.budget}:
        budget = f"a budget of {dollars(twin.budget)}" if twin.budget else "no budget"
        fix = f"`orchestrate cancel {twin.id}` saves them, and this command then goes on with the new budget"
        raise BadInput(Mistake(f"{twin.id} is running these trials with {budget}", fix))
    return twin
