"""What a sweep does next. No I/O.

A trial is started with a share of the sweep's budget as its own, and the shares never add up to more than there is.
So the budget holds as a run's does, also while no controller is alive. A trial that inherits a warm machine
gets what is left of the share that came with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter, itemgetter

from orchestrator.base.wording import dollars
from orchestrator.control.decisions.reuse import can_inherit
from orchestrator.run.rental import BILLING_UNIT
from orchestrator.run.run import Run, WarmMachine
from orchestrator.store.records import EndReason
from orchestrator.workflows.sweeps.early_stopping import reason_to_stop_early
from orchestrator.workflows.sweeps.needs import measure_overrun, predict_need_usd, predict_rest_usd
from orchestrator.workflows.sweeps.record import Sweep, Trial

LOSING = "losing"
"""Among a run's warnings. One that the user resumes after that is left alone."""
HEADROOM = 1.1
"""A trial starts once this many times its predicted cost is free."""
MOST_HEADROOM = 3
"""One trial that is far slower than predicted must not use up what the others need."""
MOST_RESUMES = 8
ERRORS_BEFORE_GIVING_UP = 3

Trials = Sequence[tuple[Trial, Run]]


@dataclass(frozen=True)
class Start:
    """Start or resume a trial, with this many dollars as its own budget."""

    run: Run
    budget: float | None


@dataclass(frozen=True)
class StopEarly:
    """Have a trial that is losing save and stop."""

    run: Run
    why: str


@dataclass(frozen=True)
class SetAside:
    """Have a trial save and stop, so that what is left of its share can finish others."""

    run: Run


@dataclass(frozen=True)
class Drop:
    """End a trial that has not started."""

    run: Run
    cause: EndReason
    why: str


@dataclass(frozen=True)
class OfferMachine:
    """Let a queued trial take the machine of one that has ended."""

    run: Run
    machine: WarmMachine


@dataclass(frozen=True)
class ReleaseMachine:
    """Have the machine of an ended trial deleted, since no queued one is to take it, or its hold is too dear."""

    run: Run


Step = Start | StopEarly | SetAside | Drop | OfferMachine | ReleaseMachine


@dataclass(frozen=True)
class _Waiting:
    """A trial that waits for a share of the budget."""

    trial: Trial
    run: Run
    need_usd: float


def next_steps(sweep: Sweep, trials: Trials, now: datetime) -> list[Step]:
    """Decide which trials of a sweep start, stop early or are dropped now, and what becomes of their machines."""
    own = _own_trials(sweep, trials)
    keeping = [run for _, run in own if run.at_rest and run.kept_attempt(now)]
    for_machines = _pass_machines_on(sweep, own, keeping, now)
    if for_machines or sweep.cancelled:
        return for_machines
    all_runs = [run for _, run in trials]
    running = [run for _, run in own if not run.at_rest and not run.queued]
    queued = [run for _, run in own if run.queued and not run.cancel]
    free_slots = max(sweep.parallel - len(running) - len(keeping), 0)
    in_the_way = _holds_in_the_way(sweep, own, free_slots, now)
    if in_the_way:
        return in_the_way
    stops = _stop_losers(running, all_runs, sweep.metric) if sweep.early_stop else []
    if not stops and sweep.budget is not None:
        set_aside = _set_aside(sweep.budget, own, now)
        if set_aside:
            return set_aside

    causes = [run.cause for run in all_runs]
    if causes.count(EndReason.USER_ERROR) >= ERRORS_BEFORE_GIVING_UP and EndReason.SUCCEEDED not in causes:
        why = f"it was not started, since {ERRORS_BEFORE_GIVING_UP} trials failed with an error and none succeeded"
        return [*stops, *(Drop(run, EndReason.CANCELLED, why) for run in queued)]
    starts = _choose_starts(sweep, own, free_slots, now)
    if starts or sweep.budget is None or not _none_is_spending(own, now):
        return [*stops, *starts]
    why = f"the sweep's budget of {dollars(sweep.budget)} is used up"
    return [Drop(run, EndReason.BUDGET, why) for run in queued]


def is_over(sweep: Sweep, trials: Trials, now: datetime) -> bool:
    """Tell whether every trial has ended for good."""
    if sweep.cancelled:
        trials = _own_trials(sweep, trials)
    if not all(run.at_rest for _, run in trials) or next_steps(sweep, trials, now):
        return False
    # A trial that has used up its share may yet get what a machine that is being deleted has left.
    return all(run.settled for _, run in trials) or all(run.cause is not EndReason.BUDGET for _, run in trials)


def _own_trials(sweep: Sweep, trials: Trials) -> Trials:
    """Leave out the trials whose runs belong to another sweep."""
    return [(trial, run) for trial, run in trials if run.sweep == sweep.id]


def _stop_losers(running: Sequence[Run], all_runs: Sequence[Run], metric: str) -> list[StopEarly]:
    stops = []
    for run in running:
        if run.cancel or LOSING in run.warned:
            continue
        why = reason_to_stop_early(run, all_runs, metric)
        if why:
            stops.append(StopEarly(run, why))
    return stops


def _set_aside(budget: float, own: Trials, now: datetime) -> list[Step]:
    """Stop the timed trials that the budget can't finish beside those which are nearer their end."""
    left_usd = budget - sum(_spent_usd(trial, run, now) for trial, run in own)
    rests = [(_rest_usd(run, now), run) for _, run in own if not run.at_rest]
    timed = sorted(((usd, run) for usd, run in rests if usd), key=itemgetter(0))
    steps: list[Step] = []
    for place, (rest_usd, run) in enumerate(timed):
        if place and rest_usd > left_usd:
            steps.append(SetAside(run))
        else:
            left_usd -= HEADROOM * rest_usd
    return steps


def _holds_in_the_way(sweep: Sweep, own: Trials, free_slots: int, now: datetime) -> list[Step]:
    """Release the longest hold of a failed trial's machine, if the holds' dollars would let more trials train."""
    held = {run.id: attempt for _, run in own if (attempt := run.attempt_on_hold(now))}
    if not held or sweep.budget is None:
        return []
    without = [
        (trial, run.with_rental(held[run.id].number, kept_until=now + BILLING_UNIT) if run.id in held else run)
        for trial, run in own
    ]
    starts = _choose_starts(sweep, own, free_slots, now)
    starts_more = len(_choose_starts(sweep, without, free_slots, now)) > len(starts)
    stops_fewer = len(_set_aside(sweep.budget, without, now)) < len(_set_aside(sweep.budget, own, now))
    if not (starts_more or stops_fewer):
        return []
    holders = [run for _, run in own if run.id in held]
    return [ReleaseMachine(max(holders, key=lambda run: held[run.id].delete_due_at or now))]


def _pass_machines_on(sweep: Sweep, own: Trials, keeping: Sequence[Run], now: datetime) -> list[Step]:
    """Offer each machine that waits to the first queued trial that can use it, or else release it."""
    if not keeping:
        return []
    offered = {run.offered.run for _, run in own if run.offered and not run.cancel}
    free = [run for _, run in own if not _has_an_offer(run, own, now)]
    # What has been begun comes first, and needs the share that the machine holds.
    if sweep.cancelled or any(_needs_another_share(trial, run, now) for trial, run in own):
        free = []
    steps: list[Step] = []
    for earlier in keeping:
        kept = earlier.kept_attempt(now)
        if kept is None or earlier.id in offered:
            continue
        heir = next((run for run in free if can_inherit(run, earlier, kept.rental)), None)
        if heir is None:
            steps.append(ReleaseMachine(earlier))
            continue
        free.remove(heir)
        shared_budget = None
        if sweep.budget is not None:
            # A share that the user has raised for one trial is not passed on to the others.
            shared_budget = (earlier.job.limits.budget or 0) + min(_free_usd(sweep.budget, own, now), 0)
        steps.append(OfferMachine(heir, WarmMachine(run=earlier.id, shared_budget=shared_budget)))
    return steps


def _has_an_offer(run: Run, own: Trials, now: datetime) -> bool:
    """Tell whether a queued trial has been offered a machine that still waits."""
    offered = run.offered
    return offered is not None and any(other.id == offered.run and other.kept_attempt(now) for _, other in own)


def _free_usd(budget: float, own: Trials, now: datetime) -> float:
    return budget - sum(_committed_usd(trial, run, now) for trial, run in own)


def _choose_starts(sweep: Sweep, own: Trials, free_slots: int, now: datetime) -> list[Start]:
    """Choose the trials that the free slots and the free budget allow, and share that budget among them."""
    queued = [(trial, run) for trial, run in own if run.queued and not (run.cancel or _has_an_offer(run, own, now))]
    if sweep.budget is None:
        return [Start(run, trial.most_usd) for trial, run in queued[:free_slots]]
    # What has been begun comes first, since some of it is paid for.
    begun = [(trial, run) for trial, run in own if _needs_another_share(trial, run, now)]
    waiting = sorted((_Waiting(*pair, predict_need_usd(*pair)) for pair in begun), key=attrgetter("need_usd"))
    overrun = measure_overrun(own)
    waiting += [_Waiting(trial, run, predict_need_usd(trial, run, overrun)) for trial, run in queued]
    free_usd = _free_usd(sweep.budget, own, now)

    chosen: list[_Waiting] = []
    for candidate in waiting:
        if len(chosen) < free_slots and HEADROOM * (candidate.need_usd + _total_need_usd(chosen)) <= free_usd:
            chosen.append(candidate)
    if not chosen and _none_is_spending(own, now):
        # The last trial may have what is left, if that is what it is predicted to cost.
        chosen = [candidate for candidate in waiting if candidate.need_usd <= free_usd][:1]
    if not chosen:
        return []

    most_headroom = MOST_HEADROOM * max(free_usd / _total_need_usd(waiting), 1)
    headroom = min(free_usd / _total_need_usd(chosen), most_headroom)
    starts = []
    for candidate in chosen:
        budget = candidate.run.held_usd(now) + headroom * candidate.need_usd
        if candidate.trial.most_usd:
            budget = min(budget, candidate.trial.most_usd)
        starts.append(Start(candidate.run, budget))
    return starts


def _total_need_usd(waiting: Sequence[_Waiting]) -> float:
    return sum(candidate.need_usd for candidate in waiting)


def _none_is_spending(own: Trials, now: datetime) -> bool:
    """Tell whether it is known what is left of the budget. A hold is counted to its end already."""
    return all(run.settled or run.queued or run.attempt_on_hold(now) for _, run in own)


def _needs_another_share(trial: Trial, run: Run, now: datetime) -> bool:
    """Tell whether a trial has stopped at its share, and not at the job's own budget."""
    if not (run.settled and run.cause is EndReason.BUDGET):
        return False
    if run.removed or run.resumes >= MOST_RESUMES:
        return False
    return trial.most_usd is None or run.held_usd(now) + predict_need_usd(trial, run) <= trial.most_usd


def _committed_usd(trial: Trial, run: Run, now: datetime) -> float:
    """Work out what a trial has spent of the sweep's budget, may yet spend, or will need beyond its share."""
    spent_usd = _spent_usd(trial, run, now)
    # What a held machine has spent includes the rest of its hold.
    if run.settled or run.queued or run.attempt_on_hold(now):
        return spent_usd
    return spent_usd + max(_share_left_usd(run, now), _rest_usd(run, now))


def _spent_usd(trial: Trial, run: Run, now: datetime) -> float:
    return sum(attempt.held_usd(now) for attempt in run.attempts[trial.attempts_before :])


def _share_left_usd(run: Run, now: datetime) -> float:
    return max((run.job.limits.budget or 0) - run.held_usd(now), 0)


def _rest_usd(run: Run, now: datetime) -> float:
    """Give what a timed trial that is to go on will yet cost, or else 0."""
    if run.cancel or run.queued or run.cause not in {None, EndReason.BUDGET}:
        return 0
    return predict_rest_usd(run, _share_left_usd(run, now)) or 0
