"""How much of a run's limits and of the month's budget one attempt may use. No I/O."""

import math
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from orchestrator.catalog.offer import LOCAL
from orchestrator.planning.placement.rank import Candidate
from orchestrator.run.attempt import Attempt, Slices
from orchestrator.run.month import YEAR_HOURS, Month, charges_of, time_for
from orchestrator.run.run import Run
from orchestrator.store.records import OUTCOME_GRACE, STANDBY_LIMIT, Allowance, EndReason

SHORTEST_TIME_LIMIT = timedelta(hours=12)
TIME_LIMIT_FACTOR = 5
HOUR = timedelta(hours=1)

SLICE_OF_THE_FREE = 0.5
"""A run without a budget leaves this much of what is free in the month to those that come later."""
SHORTEST_SLICE = timedelta(hours=1)
"""It outlasts the longest boot, during which nothing on the machine knows of the slice."""
RENEW_BELOW, LEAST_RENEWAL = 0.75, timedelta(minutes=5)
ROOM_FOR_TRAFFIC = 2
"""Times the predicted traffic, to which a tenth of the machine's cost is added since a command's is unknown."""


class _Funds(NamedTuple):
    usd: float
    is_monthly: bool


class _Limit(NamedTuple):
    ends_at: datetime
    reason: EndReason
    is_monthly: bool = False


class MoveAllowances(NamedTuple):
    """What each of the two machines of a move may spend."""

    kept: Allowance
    """The current attempt's."""
    given: Allowance
    """The standby's."""


def time_limit(offer: Candidate) -> timedelta:
    """Work out how long a rented machine may run if its job sets no budget."""
    return max(SHORTEST_TIME_LIMIT, timedelta(hours=min(TIME_LIMIT_FACTOR * offer.hours, YEAR_HOURS)))


def allowance_for(
    run: Run, offer: Candidate, month: Month | None, now: datetime, longest_s: float, aside_usd: float = 0
) -> Allowance:
    """Work out what an attempt on an offer may spend, and until when: the tightest of all limits.

    The machine's timer, which comes `OUTCOME_GRACE` after the allowance, falls within every budget.
    """
    budget = run.job.limits.budget
    is_rented = run.host_of(offer) != LOCAL
    usd_per_hour = offer.held_usd_per_hour

    funds = []
    if budget is not None:
        funds.append(_Funds(budget - run.held_usd(now) - aside_usd, is_monthly=False))
    if month and is_rented and usd_per_hour:
        funds.append(_Funds(month.free - aside_usd, is_monthly=True))

    limits = []
    if usd_per_hour:
        last_words = OUTCOME_GRACE if is_rented else timedelta(0)
        for usd, is_monthly in funds:
            limits.append(_Limit(now + time_for(usd, usd_per_hour) - last_words, EndReason.BUDGET, is_monthly))
    if is_rented and (budget is None or not offer.usd_per_hour):
        limits.append(_Limit(now + time_limit(offer), EndReason.TIME_LIMIT))
    if due := run.job.limits.due(run.created_at):
        limits.append(_Limit(due, EndReason.DEADLINE))
    if math.isfinite(longest_s):
        limits.append(_Limit(now + timedelta(seconds=longest_s), EndReason.TIME_LIMIT))

    allowance = Allowance(usd_per_hour=usd_per_hour, is_partial=aside_usd > 0)
    if funds:
        least = min(funds)
        allowance = allowance.but(usd=least.usd, usd_is_monthly=least.is_monthly)
    if limits:
        first = min(limits)
        allowance = allowance.but(ends_at=first.ends_at, reason=first.reason, monthly=first.is_monthly)
    return allowance


def with_a_slice(run: Run, attempt: Attempt, offer: Candidate, month: Month | None) -> Attempt:
    """Cut a new attempt's claim on the monthly budget to what it is likely to need, so that others can start.

    A slice outlasts the slowest that the run is predicted to be, because a controller may not be there to renew it.
    """
    whole = attempt.assignment.allowance
    if month is None or whole.usd is None or whole.ends_at is None or not whole.usd_per_hour:
        return attempt
    time_usd = whole.usd_per_hour * (whole.ends_at + OUTCOME_GRACE - attempt.started_at) / HOUR
    traffic_usd = offer.transfer_usd
    if attempt.assignment.has_priced_traffic:
        traffic_usd += time_usd / 10
    usd = time_usd + ROOM_FOR_TRAFFIC * traffic_usd
    if run.job.limits.budget is None:
        shortest_usd = whole.usd_per_hour * SHORTEST_SLICE / HOUR
        slice_usd = max(SLICE_OF_THE_FREE * month.free, offer.usd_high, shortest_usd)
        usd = min(usd, slice_usd)
    if usd + attempt.reserve_usd >= whole.usd:
        return attempt
    return _given(attempt.but(slices=Slices(usd=usd, ceiling=whole)), usd + attempt.reserve_usd)


def needs_renewal(attempt: Attempt, now: datetime) -> bool:
    """Whether so much of its slice is used that it should be filled up again, and more of it could be used."""
    if not attempt.slices or attempt.whole_allowance or attempt.stop_asked_at or not attempt.heartbeat:
        return False
    is_low = _unspent_usd(attempt, now) - attempt.reserve_usd < RENEW_BELOW * attempt.slices.usd
    return is_low and attempt.stops_at != attempt.slices.ceiling.ends_at


def renewed(run: Run, attempt: Attempt, month: Month | None, now: datetime) -> Attempt | None:
    """Fill an attempt's slice up, as far as the budgets allow. Returns None if that would add hardly anything."""
    assert attempt.slices, "needs_renewal was asked first"
    unspent_usd = _unspent_usd(attempt, now)
    budget = run.job.limits.budget
    more_usd = min(
        attempt.slices.usd + attempt.reserve_usd - unspent_usd,
        month.free if month else math.inf,
        budget - run.held_usd(now) - unspent_usd if budget else math.inf,
    )
    if more_usd < attempt.rental.usd_per_hour * LEAST_RENEWAL / HOUR:
        return None
    return _given(attempt, (attempt.assignment.allowance.usd or 0) + more_usd).but(must_announce=True)


def _unspent_usd(attempt: Attempt, now: datetime) -> float:
    return (attempt.assignment.allowance.usd or 0) - attempt.usd(now)


def _given(attempt: Attempt, usd: float) -> Attempt:
    """Give an attempt that much of the month's budget in all, and as much time as it pays for."""
    assert attempt.slices, "only a slice is given"
    allowance = attempt.slices.ceiling.but(usd=usd, usd_is_monthly=True, usd_per_hour=attempt.rental.usd_per_hour)
    return attempt.but(assignment=attempt.assignment.but(allowance=allowance.within(usd, attempt.started_at)))


def allowances_in_a_move(
    run: Run, old: Candidate, new: Candidate, month: Month | None, now: datetime, longest_s: float
) -> MoveAllowances:
    """Share the budgets between the two machines of a move.

    Only one of them goes on, and each leaves what the other can cost until that is settled.
    """
    attempt = run.current
    assert attempt, "a run without a machine has nothing to move from"
    hours = (STANDBY_LIMIT + 3 * OUTCOME_GRACE) / HOUR
    month = _without_its_reservation(run, month, now)
    had = attempt.assignment.allowance
    left = allowance_for(run, old, month, now, math.inf, hours * new.held_usd_per_hour + new.transfer_usd)
    given = allowance_for(
        run, new, month, now, longest_s, hours * attempt.rental.usd_per_hour + old.transfer_usd + old.reserve_usd
    )
    if left.usd is None:
        return MoveAllowances(had, given)
    usd = attempt.usd(now) + left.usd
    # Rounding moves that by up to a minute's worth from look to look, which is no reason to tell the machine again.
    if had.usd is not None and usd >= had.usd - attempt.rental.usd_per_hour * OUTCOME_GRACE / HOUR:
        return MoveAllowances(had, given)
    kept = had.but(
        usd=usd, usd_is_monthly=left.usd_is_monthly, usd_per_hour=attempt.rental.usd_per_hour, is_partial=True
    )
    return MoveAllowances(kept.within(usd, attempt.started_at), given)


def allowance_after_a_move(run: Run, new: Candidate, month: Month | None, now: datetime, longest_s: float) -> Allowance:
    """Work out what the new machine could have if the current machine were ended first."""
    return allowance_for(run, new, _without_its_reservation(run, month, now), now, longest_s)


def restored(run: Run, attempt: Attempt, now: datetime) -> Attempt:
    """Give an attempt its whole allowance again, less what the standbys that never took over have cost."""
    whole = attempt.whole_allowance
    assert whole, "only a shortened allowance is restored"
    standbys_usd = sum(standby.held_usd(now) for standby in run.attempts[attempt.number :])
    if standbys_usd > attempt.standbys_paid_usd:
        usd = (whole.usd or 0) - standbys_usd + attempt.standbys_paid_usd
        whole = whole.but(usd=usd, usd_per_hour=attempt.rental.usd_per_hour, is_partial=True).within(
            usd, attempt.started_at
        )
    assignment = attempt.assignment.but(allowance=whole)
    return attempt.but(assignment=assignment, whole_allowance=None, standbys_paid_usd=standbys_usd, must_announce=True)


def _without_its_reservation(run: Run, month: Month | None, now: datetime) -> Month | None:
    if not (month and run.current):
        return month
    return replace(month, reserved=max(month.reserved - Month.of(0, charges_of(run.current), now).reserved, 0))


def repriced(attempt: Attempt, usd_per_hour: float) -> Attempt:
    """Put an attempt at the rate that the provider really charges. Within a budget, a dearer machine gets less time."""
    priced = attempt.with_rental(offer=attempt.offer.but(usd_per_hour=usd_per_hour))
    allowance = attempt.assignment.allowance.but(usd_per_hour=priced.rental.usd_per_hour)
    if allowance.usd is None:
        return priced
    assignment = attempt.assignment.but(allowance=allowance.within(allowance.usd, attempt.started_at))
    priced = priced.with_rental(quoted_timer_at=attempt.rental.quoted_timer_at or attempt.timer_at)
    return priced.but(assignment=assignment, whole_allowance=None, must_announce=True)
