"""Whether a run that has a machine should go to another. No I/O.

The new machine starts as a standby while the old one trains on. Once it is ready the old one saves and ends, and the
standby takes over from that checkpoint. A move that is refused, or whose machine never starts, costs the run no step.
"""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from orchestrator.base.wording import dollars
from orchestrator.catalog.offer import LOCAL
from orchestrator.control.decisions.allowances import allowance_after_a_move, allowances_in_a_move
from orchestrator.control.decisions.assignment import MarketView, attempt_on
from orchestrator.control.decisions.deadline import at_any_pace, pick
from orchestrator.control.decisions.next_attempt import affordable
from orchestrator.control.decisions.refusals import bars
from orchestrator.job.spec import Limits
from orchestrator.market.provider import Fault
from orchestrator.planning.placement.policy import ASK_AGAIN_S, recently_refused
from orchestrator.planning.placement.rank import Candidate, Progress, rank
from orchestrator.run.attempt import Attempt
from orchestrator.run.measurements import measured_step_s
from orchestrator.run.run import Run
from orchestrator.store.records import STANDBY_LIMIT, Allowance

UNHURRIED_S = 900.0
"""Between two looks for a cheaper machine, for a run without a deadline."""
HURRIED_S = 60.0
FAILURES_BEFORE_STAYING = 3
"""Of standbys that got as far as a machine, for moves that would only save money."""
PAUSE = timedelta(minutes=30)
"""For an offer whose standby failed."""


@dataclass(frozen=True)
class Move:
    """Begin a move."""

    standby: Attempt | None
    """None if the budget can't pay for two machines at once, and the current one is to end first."""
    allowance: Allowance
    """The current attempt's, less what the standby may cost."""


@dataclass(frozen=True)
class Stay:
    """Keep the current machine, and look again after this long."""

    for_s: float


def may_move(run: Run) -> bool:
    """Whether it is worth looking for another machine for a run that has one."""
    attempt = run.current
    if attempt is None or attempt.rental.host == LOCAL or run.standby or run.cancel or attempt.stop_asked_at:
        return False
    if not attempt.existed or attempt.last_step >= run.workload.total_steps:
        return False
    if run.attempts_left <= 0:
        return False
    if run.job.limits.deadline:
        return True
    has_attempts = run.attempts_left > 2
    return has_attempts and run.job.resources.objective == "cost" and measured_step_s(attempt) is not None


def next_move(run: Run, market: MarketView, now: datetime) -> Move | Stay:
    """Decide whether a run moves, to meet its deadline or to save money."""
    attempt = run.current
    assert attempt, "may_move was asked first"
    again_s = ASK_AGAIN_S if run.job.limits.deadline else UNHURRIED_S
    done = run.progress(attempt.last_step, now)
    unlimited = run.workload.but(job=run.job.but(limits=Limits()))
    own = rank(unlimited, [attempt.offer.but(stock=None)], done).candidates
    if not own:
        return Stay(again_s)
    here = own[0]
    failed = [later for later in run.attempts[attempt.number :] if later.is_standby]
    picked = pick(run, _destinations(run, failed, market, done, now), done, now, here)
    if picked is None:
        return Stay(again_s)
    is_forced = picked.choice.is_forced
    if is_forced or sum(standby.existed for standby in failed) < FAILURES_BEFORE_STAYING:
        for offer in picked.offers:
            if move := _move_to(run, attempt, here, offer, market, now, is_forced=is_forced):
                return move
    return Stay(min(again_s, max(picked.choice.review_after_s, HURRIED_S)))


def _destinations(
    run: Run, failed: list[Attempt], market: MarketView, done: Progress, now: datetime
) -> list[Candidate]:
    """Rank the offers that the run may move to. `failed` are the standbys that the current attempt has outlived."""
    served = {attempt.offer.provider for attempt in run.attempts if attempt.existed}
    refused = [attempt for attempt in (*run.recent_attempts, *failed) if attempt.refusal]
    offers = [offer for offer in market.offers.offers if offer.rented and not offer.needs]
    candidates = [
        candidate
        for candidate in at_any_pace(run, offers, done)
        if not any(bars(attempt, candidate, served) for attempt in refused)
        and not any(_pauses(standby, candidate, now) for standby in failed)
    ]
    return affordable(run, candidates, done)


def _move_to(
    run: Run, attempt: Attempt, here: Candidate, offer: Candidate, market: MarketView, now: datetime, *, is_forced: bool
) -> Move | None:
    """Plan the move to one offer, if it is worth it and the budgets can pay for it."""
    # The old machine trains on while the new one starts, and may leave it too little to do.
    work_s = (run.workload.total_steps - attempt.last_step) * here.step_s
    if not is_forced and work_s < 2 * offer.startup_s:
        return None
    longest_s = market.longest_s.get(offer.provider, math.inf)
    kept, given = allowances_in_a_move(run, here, offer, market.month, now, longest_s)
    staying = timedelta(hours=0 if is_forced else here.hours)
    done_at = now + timedelta(hours=offer.hours)
    if _lasts(kept, now + max(staying, STANDBY_LIMIT)) and _lasts(given, done_at):
        saving_usd = here.usd_to_finish * (1 - here.startup_s / 3600 / here.hours) - offer.usd_to_finish
        purpose = "to meet the deadline" if is_forced else _for_less(saving_usd)
        standby = attempt_on(run, offer, market, now, given).but(standby_for=purpose, prior_startup_s=None)
        return Move(standby, kept)
    is_sure = (
        is_forced and offer.market == "on_demand" and offer.id not in recently_refused(run.spells, now.timestamp())
    )
    if is_sure and _lasts(allowance_after_a_move(run, offer, market.month, now, longest_s), done_at):
        return Move(None, attempt.assignment.allowance)
    return None


def _for_less(saving_usd: float) -> str:
    return f"to save about {dollars(saving_usd)}" if saving_usd > 0 else "to need less of a dearer machine later"


def _lasts(allowance: Allowance, until: datetime) -> bool:
    """Whether an allowance pays until then. The deadline is the policy's concern."""
    return allowance.ends_at is None or allowance.reason == "deadline" or allowance.ends_at >= until


def _pauses(standby: Attempt, offer: Candidate, now: datetime) -> bool:
    if now - (standby.given_up_at or now) >= PAUSE:
        return False
    of_the_provider = standby.refusal in {Fault.TRANSIENT, Fault.CREDENTIALS, Fault.BALANCE}
    return standby.offer.provider == offer.provider if of_the_provider else standby.offer.id == offer.id
