"""What a sweep does next. No I/O.

A trial is started with a share of the sweep's budget as its own, and the shares never add up to more than there is.
So the budget holds as a run's does, also while no controller is alive.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from orchestrator.base.wording import dollars
from orchestrator.control.decisions.next_attempt import COMMAND_LEAST_SHARE
from orchestrator.run.run import Run
from orchestrator.store.records import EndReason
from orchestrator.workflows.sweeps.early_stopping import reason_to_stop_early
from orchestrator.workflows.sweeps.record import Sweep, Trial

LOSING = "losing"
"""Among a run's warnings. One that the user resumes after that is left alone."""
HEADROOM = 1.1
MOST_HEADROOM = 3
"""One trial that is far slower than predicted must not use up what the others need."""
MOST_RESUMES = 8
ERRORS_BEFORE_GIVING_UP = 3

Trials = Sequence[tuple[Trial, Run]]


@dataclass(frozen=True)
class Start:
    run: Run
    budget: float | None


@dataclass(frozen=True)
class StopEarly:
    run: Run
    why: str


@dataclass(frozen=True)
class Drop:
    """For a trial that has not started."""

    run: Run
    cause: EndReason
    why: str


Step = Start | StopEarly | Drop


def next_steps(sweep: Sweep, trials: Trials, now: datetime) -> list[Step]:
    own = [(trial, run) for trial, run in trials if run.sweep == sweep.id]
    running = [run for _, run in own if not run.at_rest and not run.queued]
    if sweep.cancelled:
        return []
    steps: list[Step] = [
        StopEarly(run, why)
        for run in running
        if sweep.early_stop and not run.cancel and LOSING not in run.warned
        if (why := reason_to_stop_early(run, [each for _, each in trials], sweep.metric))
    ]
    queued = [run for _, run in own if run.queued and not run.cancel]
    causes = [run.cause for _, run in trials]
    if causes.count(EndReason.USER_ERROR) >= ERRORS_BEFORE_GIVING_UP and EndReason.SUCCEEDED not in causes:
        why = f"it was not started, since {ERRORS_BEFORE_GIVING_UP} trials failed with an error and none succeeded"
        return [*steps, *(Drop(run, EndReason.CANCELLED, why) for run in queued)]
    if starts := _starts(sweep, own, max(sweep.parallel - len(running), 0), now):
        return [*steps, *starts]
    if sweep.budget is None or not _is_quiet(own):
        return steps
    return [Drop(run, EndReason.BUDGET, f"the sweep's budget of {dollars(sweep.budget)} is used up") for run in queued]


def is_over(sweep: Sweep, trials: Trials, now: datetime) -> bool:
    """A trial that has used up its share may yet get what a machine that is being deleted has left."""
    if sweep.cancelled:
        trials = [(trial, run) for trial, run in trials if run.sweep == sweep.id]
    if not all(run.at_rest for _, run in trials) or next_steps(sweep, trials, now):
        return False
    return all(run.settled for _, run in trials) or all(run.cause is not EndReason.BUDGET for _, run in trials)


def _starts(sweep: Sweep, own: Trials, room: int, now: datetime) -> list[Start]:
    queued = [(trial, run) for trial, run in own if run.queued and not run.cancel]
    if sweep.budget is None:
        return [Start(run, trial.most_usd) for trial, run in queued[:room]]
    # What has been begun comes first, since some of it is paid for.
    waiting = [*((trial, run) for trial, run in own if _wants_more(trial, run, now)), *queued]
    needs = [_need_usd(trial, run) for trial, run in waiting]
    free = sweep.budget - sum(_claim_usd(trial, run, now) for trial, run in own)
    chosen: list[int] = []
    for number, need in enumerate(needs):
        if len(chosen) < room and HEADROOM * (need + sum(needs[each] for each in chosen)) <= free:
            chosen.append(number)
    if not chosen and _is_quiet(own):
        # The last trial may have what is left, if that is what it is predicted to cost.
        chosen = [number for number, need in enumerate(needs) if need <= free][:1]
    if not chosen:
        return []
    times = min(free / sum(needs[each] for each in chosen), MOST_HEADROOM * max(free / sum(needs), 1))
    budgets = ((*waiting[each], waiting[each][1].held_usd(now) + times * needs[each]) for each in chosen)
    return [Start(run, min(usd, trial.most_usd or usd)) for trial, run, usd in budgets]


def _is_quiet(own: Trials) -> bool:
    return all(run.settled or run.queued for _, run in own)


def _wants_more(trial: Trial, run: Run, now: datetime) -> bool:
    """Whether it has stopped at its share, and not at the job's own budget."""
    if not (run.settled and run.cause is EndReason.BUDGET):
        return False
    if sum(event.kind == "resumed" for event in run.events) >= MOST_RESUMES:
        return False
    return trial.most_usd is None or run.held_usd(now) + _need_usd(trial, run) <= trial.most_usd


def _need_usd(trial: Trial, run: Run) -> float:
    steps, saved = run.workload.total_steps, run.latest.saved_step if run.latest else 0
    predicted = trial.predicted_usd * (1 - saved / steps if steps else COMMAND_LEAST_SHARE)
    return max(predicted, run.usd_to_finish, 1e-6)


def _claim_usd(trial: Trial, run: Run, now: datetime) -> float:
    """What it has spent of the sweep's budget, or may yet spend."""
    may_spend = 0 if run.settled or run.queued else run.job.limits.budget or 0
    before = sum(each.held_usd(now) for each in run.attempts[: trial.attempts_before])
    return max(run.held_usd(now), may_spend) - before
