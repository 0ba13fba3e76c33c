"""Whether a sweep's queued trial takes the machine of one that has ended. No I/O.

A machine's timer is set at its launch and never moves. So the next trial inherits the time that is left, together
with the dollars that pay for it, and no budget has to hold more than it did.
"""

import math
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from orchestrator.base.errors import NoOffer
from orchestrator.control.decisions.allowances import allowance_for
from orchestrator.control.decisions.assignment import MarketView, attempt_on
from orchestrator.control.decisions.next_attempt import choose_next_attempt
from orchestrator.planning.memory.host import disk_gib
from orchestrator.planning.placement.duration import STARTUP_SPREAD
from orchestrator.planning.placement.rank import Candidate, rank
from orchestrator.run.attempt import Attempt
from orchestrator.run.rental import Inheritance, Rental
from orchestrator.run.run import Run
from orchestrator.store.records import OUTCOME_GRACE

WARM_START_S = 60
"""The prior for a start with the packages and the model on the disk."""

MEASURES = {"cost": "usd_to_finish", "hourly": "usd_per_hour", "time": "hours"}
"""By `resources.objective`."""


class WarmStart(NamedTuple):
    """A trial's first attempt, on an inherited machine, and the budget that comes with that."""

    attempt: Attempt
    budget: float | None


def can_inherit(run: Run, earlier: Run, rental: Rental) -> bool:
    """Tell whether a queued trial wants just what an earlier one has put on its machine, and may see all of that."""
    if not (run.queued and run.sweep and run.parent == earlier.parent) or run.cancel or run.attempts:
        return False
    # Nothing is known of how long a command takes, or of whether a set-up can run twice.
    if run.job.command or run.job.setup or run.job.resources.nodes > 1 or not rental.offer.rented:
        return False
    return _needs(run) == _needs(earlier) and disk_gib(run.job, run.workload.shape) <= _disk_gib(earlier, rental)


def expecting_a_trial(run: Run, attempt: Attempt, others: Iterable[Run]) -> Attempt:
    """Have a new attempt's machine wait afterwards, if one of `others` could inherit it."""
    is_expected = any(can_inherit(other, run, attempt.rental) for other in others if other.id != run.id)
    return attempt.but(assignment=attempt.assignment.but(awaits_next_trial=is_expected))


def choose_warm_start(run: Run, earlier: Run, market: MarketView, now: datetime) -> WarmStart | None:
    """Draw up a trial's attempt on the machine that it is offered.

    Returns None if a new machine is better, or if the trial might not finish in the time and the dollars that are left.
    """
    kept = earlier.kept_attempt(now)
    if not (kept and run.offered and earlier.at_rest and can_inherit(run, earlier, kept.rental)):
        return None
    fitting = rank(run.workload, [kept.offer], run.progress(0, now)).candidates
    if not fitting:
        return None
    warm = warmed(fitting[0], kept.rental)
    if _prefers_a_new_machine(run, warm, market, now):
        return None

    budget = run.job.limits.budget
    if run.offered.shared_budget is not None:
        left_usd = run.offered.shared_budget - earlier.replacing(passed_on(kept, now)).held_usd(now)
        budget = min(budget or math.inf, left_usd)
        if budget <= 0:
            return None
    funded = with_budget(run, budget)
    longest_s = market.longest_s.get(kept.rental.host, math.inf)
    if kept.last_timer_at:
        longest_s = min(longest_s, (kept.last_timer_at - OUTCOME_GRACE - now).total_seconds())
    allowance = allowance_for(funded, warm, market.month, now, longest_s)
    lacks_time = allowance.ends_at is not None and allowance.ends_at < now + timedelta(hours=warm.hours_high)
    lacks_money = allowance.usd is not None and allowance.usd < warm.usd_high - warm.hold_usd + warm.reserve_usd
    if lacks_time or lacks_money:
        return None
    try:
        attempt = attempt_on(funded, warm, market, now, allowance)
    except NoOffer:
        return None
    return WarmStart(_on_the_machine(attempt, earlier, kept), budget)


def passed_on(attempt: Attempt, now: datetime) -> Attempt:
    """Close an attempt's hold on its machine at the moment at which the next one's begins."""
    return attempt.with_rental(cleanup="passed_on", billed_until=now, held_until=now, kept_until=now)


def with_budget(run: Run, budget: float | None) -> Run:
    return run.but(workload=run.workload.but(job=run.job.changed("limits.budget", budget)))


def _needs(run: Run) -> tuple[object, ...]:
    """All that a launch, an install or a download depends on, and whose accounts and secrets a machine has seen."""
    job = run.job
    model = run.workload.model
    return (
        (run.binding, job.secrets, run.store_url.rpartition("/")[0], run.rehearsal, run.providers),
        (job.image, job.resources, job.limits.max_hourly, job.env, job.command, job.setup, job.engine, job.uses_vllm),
        (model.name, model.revision, model.digest) if model else None,
    )


def _disk_gib(run: Run, rental: Rental) -> int:
    return rental.inherited.disk_gib if rental.inherited else disk_gib(run.job, run.workload.shape)


def warmed(cold: Candidate, rental: Rental) -> Candidate:
    """Take the boot, the install and the download out of a candidate, and give it the machine's own disk."""
    startup_s = min(WARM_START_S, cold.startup_s / 2)
    saved_hours = (cold.startup_s - startup_s) / 3600
    hours = cold.hours - saved_hours
    return cold.but(
        startup_s=startup_s,
        hours=hours,
        hours_low=cold.hours_low - saved_hours / STARTUP_SPREAD,
        hours_high=cold.hours_high - saved_hours * STARTUP_SPREAD,
        disk_usd=hours * rental.disk_usd_per_hour,
        fees_usd=hours * rental.fees_usd_per_hour,
        usd_to_finish=hours * rental.usd_per_hour + cold.transfer_usd,
    )


def _prefers_a_new_machine(run: Run, warm: Candidate, market: MarketView, now: datetime) -> bool:
    """Compare with what the trial would launch otherwise. If it would have to wait, the warm machine wins."""
    new = choose_next_attempt(run, market, now)
    if not isinstance(new, Attempt):
        return False
    if run.job.limits.deadline and warm.market == "spot" and new.offer.market != "spot":
        return True
    measure = MEASURES[run.job.resources.objective]
    cold = rank(run.workload, [new.offer], run.progress(0, now)).candidates
    return any(getattr(candidate, measure) < getattr(warm, measure) for candidate in cold)


def _on_the_machine(attempt: Attempt, earlier: Run, kept: Attempt) -> Attempt:
    old = kept.rental
    assert kept.waits_until, "only a machine that waits is kept"
    inheritance = Inheritance(
        run=earlier.id,
        attempt=kept.number,
        waits_until=kept.waits_until,
        rented_at=old.rented_at,
        disk_gib=_disk_gib(earlier, old),
    )
    # Its start-up says nothing of a new machine's.
    attempt = attempt.but(assignment=attempt.assignment.but(rented_at=old.rented_at), prior_startup_s=None)
    return attempt.with_rental(
        name=old.name, provider_id=old.provider_id, accepted=True, listed=True, inherited=inheritance
    )
