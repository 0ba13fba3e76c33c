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
from orchestrator.planning.placement.policy import ASK_AGAIN_S, sold_out
from orchestrator.planning.placement.rank import Candidate, rank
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
    standby: Attempt | None
    """None if the budget can't pay for two machines at once, and the current one is to end first."""
    allowance: Allowance
    """The current attempt's, less what the standby may cost."""


def may_move(run: Run) -> bool:
    attempt, limits = run.current, run.job.limits
    if attempt is None or attempt.host == LOCAL or run.standby or run.cancel or attempt.stop_asked_at:
        return False
    if not attempt.existed or attempt.last_step >= run.workload.total_steps:
        return False
    if run.attempts_left <= 0:
        return False
    if limits.deadline:
        return True
    has_attempts = run.attempts_left > 2
    return has_attempts and run.job.resources.objective == "cost" and measured_step_s(attempt) is not None


def next_move(run: Run, choices: MarketView, now: datetime) -> Move | float:
    """The move to begin, or else the seconds until the next look."""
    attempt, limits = run.current, run.job.limits
    assert attempt, "may_move was asked first"
    again_s = ASK_AGAIN_S if limits.deadline else UNHURRIED_S
    done, unlimited = run.progress(attempt.last_step, now), run.workload.but(job=run.job.but(limits=Limits()))
    if not (own := rank(unlimited, [attempt.offer.but(stock=None)], done).candidates):
        return again_s
    failed = [each for each in run.attempts[attempt.number :] if each.is_standby]
    served = {each.offer.provider for each in run.attempts if each.existed}
    refused = [each for each in (*run.recent_attempts, *failed) if each.refusal]
    offers = [offer for offer in choices.offers.offers if offer.rented and not offer.needs]
    candidates = [
        each
        for each in at_any_pace(run, offers, done)
        if not any(bars(refusal, each, served) for refusal in refused)
        and not any(_pauses(standby, each, now) for standby in failed)
    ]
    if (picked := pick(run, affordable(run, candidates, done), done, now, own[0])) is None:
        return again_s
    is_forced = picked.choice.is_forced
    for offer in picked.offers if is_forced or sum(each.existed for each in failed) < FAILURES_BEFORE_STAYING else ():
        # The old machine trains on while the new one starts, and may leave it too little to do.
        if not is_forced and (run.workload.total_steps - done.steps) * own[0].step_s < 2 * offer.startup_s:
            continue
        longest_s = choices.longest_s.get(offer.provider, math.inf)
        kept, given = allowances_in_a_move(run, own[0], offer, choices.month, now, longest_s)
        staying, done_at = timedelta(hours=0 if is_forced else own[0].hours), now + timedelta(hours=offer.hours)
        if _lasts(kept, now + max(staying, STANDBY_LIMIT)) and _lasts(given, done_at):
            saving = own[0].usd_to_finish * (1 - own[0].startup_s / 3600 / own[0].hours) - offer.usd_to_finish
            standby = attempt_on(run, offer, choices, now, given).but(
                standby_for="to meet the deadline" if is_forced else _for_less(saving), prior_startup_s=None
            )
            return Move(standby, kept)
        is_sure = is_forced and offer.market == "on_demand" and offer.id not in sold_out(run.spells, now.timestamp())
        if is_sure and _lasts(allowance_after_a_move(run, offer, choices.month, now, longest_s), done_at):
            return Move(None, attempt.assignment.allowance)
    return min(again_s, max(picked.choice.holds_s, HURRIED_S))


def _for_less(saving_usd: float) -> str:
    return f"to save about {dollars(saving_usd)}" if saving_usd > 0 else "to need less of a dearer machine later"


def _lasts(allowance: Allowance, until: datetime) -> bool:
    """The deadline is the policy's concern."""
    return allowance.ends_at is None or allowance.reason == "deadline" or allowance.ends_at >= until


def _pauses(standby: Attempt, offer: Candidate, now: datetime) -> bool:
    if now - (standby.given_up_at or now) >= PAUSE:
        return False
    of_the_provider = standby.refusal in {Fault.TRANSIENT, Fault.CREDENTIALS, Fault.BALANCE}
    return standby.offer.provider == offer.provider if of_the_provider else standby.offer.id == offer.id
