"""A sweep before it is started: each trial checked and planned, and matched with what earlier sweeps have done."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from orchestrator.base.errors import BadInput, Mistake, NoOffer, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.progress import metered, report
from orchestrator.base.wording import counted, dollars
from orchestrator.catalog.offer import LOCAL
from orchestrator.control.client import ControllerClient
from orchestrator.job.load import JobFile, load_job
from orchestrator.job.values import Wrong, pick
from orchestrator.planning.checks.job import Check
from orchestrator.planning.examine import Examined
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.run import Run
from orchestrator.run.scores import default_metric, metrics_of
from orchestrator.state.database import Database
from orchestrator.store.records import EndReason, utc_now
from orchestrator.submit.bundle import work_key
from orchestrator.submit.prepare import Prepared, Preparer, new_id
from orchestrator.submit.pricing import this_month
from orchestrator.workflows.sweeps.early_stopping import EVALUATIONS, FEWEST_RIVALS
from orchestrator.workflows.sweeps.record import PREFIX, Sweep, Sweeps, Trial
from orchestrator.workflows.sweeps.trials import Settings, expand_trials, mistake_at

DEFAULT_PARALLEL = 4

Grid = Mapping[str, tuple[str, ...]]
Work = Literal["new", "resumed", "finished", "running"]


class PlannedTrial(Frozen):
    settings: dict[str, str]
    work: Work
    """An earlier sweep has `finished` it, has it `running`, or has left it to be `resumed`."""
    run: str
    offer: str
    hours: float
    usd: float
    usd_low: float
    usd_high: float


class SweepPlan(Frozen):
    name: str
    metric: str
    trials: tuple[PlannedTrial, ...]
    total_usd: float
    """If no trial is stopped early."""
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
class _Drafted:
    trial: Trial
    prepared: Prepared
    work: Work
    earlier: Run | None


@dataclass(frozen=True)
class SweepDraft:
    sweep: Sweep
    plan: SweepPlan
    drafted: list[_Drafted]
    preparer: Preparer

    @property
    def own_run_ids(self) -> list[str]:
        return [each.trial.run for each in self.drafted if not each.trial.reused]

    @metered()
    def store(self) -> None:
        for number, each in enumerate(self.drafted):
            report("Sending the trials to the store", number / len(self.drafted))
            if each.work == "new":
                self.preparer.store(each.prepared)

    def add(self, database: Database) -> None:
        """All or nothing."""
        sweeps, now = Sweeps(database), utc_now()
        with database.transaction():
            for each in (each for each in self.drafted if not each.trial.reused):
                if sweeps.run_for_key(each.trial.key) != each.earlier:
                    raise OrchestrateError("Another command has just started these trials. Run this one again.")
                run = each.prepared.run
                if earlier := each.earlier if each.work == "resumed" else None:
                    job = earlier.job.but(limits=run.job.limits, resources=run.job.resources, tags=run.job.tags)
                    run = earlier.resumed(earlier.workload.but(job=job), run.output_dir, run.providers, now)
                database.add(run.but(parent=self.sweep.as_parent, queued=True))
            sweeps.put(self.sweep.but(created_at=now))


def draft_sweep(
    source: JobFile,
    overrides: tuple[str, ...],
    grid: Grid,
    database: Database,
    *,
    rehearsal: bool,
    scheduled: bool = False,
) -> SweepDraft:
    """Nothing is stored. Raises `NoOffer` if the trials are predicted to cost more than the budget.

    A `scheduled` one takes up no earlier trial, and leaves its best to the gate.
    """
    wanted, limits, now = source.job.sweep, source.job.limits, utc_now()
    preparer, sweep_id = Preparer(rehearsal=rehearsal, held_back=True, for_sweep=True), f"{PREFIX}{new_id()[:6]}"
    drafted: dict[str, _Drafted] = {}
    for settings, texts, examined, checked in _examine_trials(source, overrides, grid, preparer):
        key = work_key(examined.workload, examined.code, source.path, settings)
        key += " rehearsed" * rehearsal + f" {sweep_id}" * scheduled
        metric = choose_metric(source, examined.workload, wanted.metric, "sweep.metric")
        examined, texts = _as_a_trial(examined, texts, sweep_id, now, wanted.early_stop)
        with errors_for_trial(source, grid, settings):
            prepared = preparer.plan(examined, checked, texts)
        drafted.setdefault(key, _matched(settings, key, prepared, Sweeps(database), source))
    trials, first = list(drafted.values()), next(iter(drafted.values())).prepared.run
    is_here = rehearsal or first.providers == (LOCAL,)
    sweep = Sweep(
        id=sweep_id,
        name=first.name,
        trials=tuple(each.trial for each in trials),
        metric=metric,
        budget=wanted.budget or limits.budget,
        parallel=wanted.parallel or (1 if is_here else DEFAULT_PARALLEL),
        early_stop=wanted.early_stop,
        rehearsal=rehearsal,
        output_dir=None if scheduled else first.output_dir,
        created_at=now,
    )
    plan = _plan(sweep, trials, source)
    _require_money(plan, source, preparer)
    return SweepDraft(sweep, plan, trials, preparer)


def _examine_trials(
    source: JobFile, overrides: tuple[str, ...], grid: Grid, preparer: Preparer
) -> Iterator[tuple[Settings, tuple[str, ...], Examined, Check]]:
    every = expand_trials(source, grid)
    loaded = []
    for settings in every:
        texts = (*overrides, *(f"{key}={value}" for key, value in settings.items()))
        with errors_for_trial(source, grid, settings):
            loaded.append((settings, texts, load_job(source.path, texts)))
    with metered():
        for number, (settings, texts, trial) in enumerate(loaded):
            report("Checking the trials", number / len(loaded))
            with errors_for_trial(source, grid, settings):
                examined = preparer.examine(trial)
            yield settings, texts, *examined


def choose_metric(source: JobFile, workload: Workload, named: str | None, key: str) -> str:
    """Raises `BadInput` if the run is known not to measure it. `key` is the job key or the flag that names it."""
    metric = (named or default_metric(workload.job)).removeprefix("eval_")
    if workload.job.command:
        return metric
    if not workload.eval_rows and metric != "regression_loss":
        fix = "raise data.holdout, or give data.eval"
        raise BadInput(source.mistake("data.holdout", "no row is held out, so results can't be compared", fix))
    try:
        return pick(metric, metrics_of(workload.job))
    except Wrong as wrong:
        place = Mistake(wrong.problem, wrong.fix, key)
        raise BadInput(place if key.startswith("-") else source.mistake(key, wrong.problem, wrong.fix)) from None


@contextmanager
def errors_for_trial(source: JobFile, grid: Grid, settings: Settings) -> Iterator[None]:
    """Errors say which trial they are of."""
    trial = ", ".join(f"{key}={value}" for key, value in settings.items())
    try:
        yield
    except BadInput as bad:
        raise BadInput(
            mistake_at(source, grid, each.key or "", each.problem, each.fix) if each.key in settings else each
            for each in bad.mistakes
        ) from None
    except NoOffer as error:
        raise NoOffer(f"For the trial {trial}:\n{error.problem}", error.fix, error.keys) from None


def _as_a_trial(
    examined: Examined, texts: tuple[str, ...], sweep_id: str, now: datetime, early_stop: bool
) -> tuple[Examined, tuple[str, ...]]:
    """A deadline is the whole sweep's, and early stopping needs evaluations on the way."""
    job, steps = examined.workload.job, examined.workload.total_steps
    job = job.changed("limits.deadline", job.limits.due(now)).but(tags=job.tags | {"sweep": sweep_id})
    evaluates = job.evaluation.every or job.evaluation.patience or {"eval_steps", "eval_strategy"} & set(job.train.args)
    if early_stop and not evaluates and steps >= 2 * EVALUATIONS:
        job = job.changed("evaluation.every", every := math.ceil(steps / EVALUATIONS))
        texts = (*texts, f"evaluation.every={every}")
    return examined._replace(source=replace(examined.source, job=job), workload=examined.workload.but(job=job)), texts


def _matched(settings: Settings, key: str, prepared: Prepared, sweeps: Sweeps, source: JobFile) -> _Drafted:
    earlier, new, wanted = sweeps.run_for_key(key), prepared.run, source.job.sweep
    work: Work = "new"
    if earlier and earlier.cause != "adopted":
        is_lost = earlier.state == "cancelled" and earlier.stopped_early and wanted.early_stop
        has_a_keeper = earlier.sweep and not sweeps.get(earlier.sweep).ended_at
        if earlier.cause in {EndReason.SUCCEEDED, EndReason.DIVERGED} or is_lost:
            work = "finished"
        elif not earlier.at_rest or has_a_keeper:
            work = "running"
        elif earlier.store_url == new.store_url.replace(new.id, earlier.id):
            work = "resumed"
    run = earlier if earlier and work != "new" else new
    trial = Trial(
        run=run.id,
        settings=settings,
        key=key,
        predicted_usd=prepared.plan.candidates[0].needed_usd,
        attempts_before=len(run.attempts),
        most_usd=source.job.limits.budget if wanted.budget else None,
        reused=work in {"finished", "running"},
    )
    return _Drafted(trial, prepared, work, earlier)


def _plan(sweep: Sweep, trials: list[_Drafted], source: JobFile) -> SweepPlan:
    planned = list(map(_planned, trials))
    hours, plans = [each.hours for each in planned], [each.prepared.plan for each in trials]
    notes = [note for each in plans for note in each.notes]
    if sweep.budget is None and any(each.time_limit_s for each in plans):
        notes.append("There is no budget, so only a time limit bounds each trial. --budget sets one.")
    if sweep.early_stop and len(trials) > FEWEST_RIVALS:
        notes.append("Trials that are clearly losing are stopped early, so it may cost less.")
    if source.job.output.hub_repo and sweep.output_dir:
        notes.append("No trial is pushed to the Hub. `orchestrate publish RUN` pushes the one that you choose.")
    return SweepPlan(
        name=sweep.name,
        metric=sweep.metric,
        trials=tuple(planned),
        total_usd=sum(each.usd for each in planned),
        usd_low=sum(each.usd_low for each in planned),
        usd_high=sum(each.usd_high for each in planned),
        hours=max(*hours, sum(hours) / sweep.parallel),
        budget=sweep.budget,
        parallel=sweep.parallel,
        rents=not sweep.rehearsal
        and any(offer.rented for each in trials if not each.trial.reused for offer in each.prepared.plan.candidates),
        rehearsal=sweep.rehearsal,
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(dict.fromkeys(warning for each in plans for warning in each.warnings)),
    )


def _planned(drafted: _Drafted) -> PlannedTrial:
    (_, plan, _), earlier = drafted.prepared, drafted.earlier
    best, share = plan.candidates[0], float(not drafted.trial.reused)
    if drafted.work == "resumed" and earlier and earlier.latest and plan.total_steps:
        starting = best.startup_s / 3600 / best.hours
        share = starting + (1 - starting) * (1 - earlier.latest.saved_step / plan.total_steps)
    return PlannedTrial(
        settings=drafted.trial.settings,
        work=drafted.work,
        run=drafted.trial.run,
        offer=best.label,
        hours=share * best.hours,
        usd=share * best.usd_to_finish,
        usd_low=share * best.usd_low,
        usd_high=share * best.usd_high,
    )


def _require_money(plan: SweepPlan, source: JobFile, preparer: Preparer) -> None:
    """How long a command takes is unknown, so its sweep is never refused for its cost."""
    trials = counted(sum(each.usd > 0 for each in plan.trials), "trial")
    cost = f"{trials} would cost about {dollars(plan.total_usd)}"
    if source.job.command:
        return
    if plan.budget and plan.total_usd > plan.budget:
        if source.job.sweep.budget:
            key = named = "sweep.budget"
        else:
            key, named = "limits.budget", "limits.budget, which a sweep takes for all its trials,"
        fix = f"Pass --budget {math.ceil(plan.usd_high)}."
        raise NoOffer(f"{cost}, and {named} is {dollars(plan.budget)}.", fix, [key])
    if plan.rents and (month := this_month(preparer.accounts)) and plan.total_usd > month.budget - month.spent:
        raise NoOffer(f"{cost}, and {month}.", "Raise monthly_budget in config.yaml, or try fewer values.")


def start_sweep(client: ControllerClient, draft: SweepDraft) -> str:
    """Store a draft's trials and queue them. Returns the sweep's id, or that of an open one with the same trials."""
    if same := _going_already(Sweeps(client.database), draft.sweep):
        return same.id
    draft.store()
    with client.submitting(draft.own_run_ids) as database:
        draft.add(database)
    return draft.sweep.id


def _going_already(sweeps: Sweeps, wanted: Sweep) -> Sweep | None:
    """Raises `BadInput` if joining it would not give what was asked for."""
    runs = {trial.run for trial in wanted.trials}
    same = next((each for each in sweeps.open() if {trial.run for trial in each.trials} == runs), None)
    if same and same.cancelled:
        raise BadInput(
            Mistake(f"{same.id} has these trials, and is being cancelled", "run this again once it has ended")
        )
    if same and wanted.budget not in {None, same.budget}:
        budget = f"a budget of {dollars(same.budget)}" if same.budget else "no budget"
        fix = f"`orchestrate cancel {same.id}` saves them, and this command then goes on with the new budget"
        raise BadInput(Mistake(f"{same.id} is running these trials with {budget}", fix))
    return same
