"""The month's account: what machines have spent of the monthly budget, and have reserved. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from orchestrator.base.wording import dollars
from orchestrator.catalog.offer import LOCAL
from orchestrator.run.attempt import Attempt

YEAR_HOURS = 24 * 366
NEARLY_SPENT = 0.8


class Charge(NamedTuple):
    """One machine's claim on the monthly budget, with times in seconds since 1970."""

    attempt: int
    usd_per_hour: float
    since: float
    until: float
    is_open: bool
    """An open charge also grows past `until`, for as long as its machine is not known to be gone."""


@dataclass(frozen=True)
class Month:
    budget: float
    spent: float
    reserved: float
    """What the live machines may still spend. All of it counts, also what would fall into the next month."""

    @classmethod
    def of(cls, budget: float, charges: Iterable[Charge], now: datetime) -> "Month":
        start, at, spent, reserved = month_start(now).timestamp(), now.timestamp(), 0.0, 0.0
        for _, usd_per_hour, since, until, is_open in charges:
            spent += usd_per_hour * max((at if is_open else until) - max(since, start), 0) / 3600
            reserved += usd_per_hour * max(until - at, 0) * is_open / 3600
        return cls(budget, spent, reserved)

    @property
    def free(self) -> float:
        return self.budget - self.spent - self.reserved

    def __str__(self) -> str:
        reserved = f", and {dollars(self.reserved)} is reserved for running machines" if self.reserved else ""
        return f"{dollars(self.spent)} of the monthly budget of {dollars(self.budget)} is spent{reserved}"


def month_start(now: datetime) -> datetime:
    return now.astimezone(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)


def charges_of(attempt: Attempt) -> list[Charge]:
    """One for the machine's time, and one under the negative of its number for all else, spread over that time."""
    if attempt.host == LOCAL:
        return []
    since, is_open = attempt.started_at.timestamp(), attempt.held_until is None
    span_s = max(((attempt.billed_until or attempt.last_alive_at) - attempt.started_at).total_seconds(), 1)

    def spread(number: int, usd: float) -> Charge:
        return Charge(number, 3600 * usd / span_s, since, since + span_s, is_open=False)

    if attempt.confirmed_usd is not None:
        return [spread(attempt.number, attempt.usd(attempt.started_at)), spread(-attempt.number, 0)]
    until = attempt.rounded_up(attempt.held_until or attempt.delete_due_at or _paid_until(attempt))
    for_time = Charge(attempt.number, attempt.usd_per_hour, since, until.timestamp(), is_open)
    return [for_time, spread(-attempt.number, attempt.untimed_usd)] if attempt.untimed_usd else [for_time]


def _paid_until(attempt: Attempt) -> datetime:
    """How long the rest of its dollars would last. What it may spend on traffic is reserved as further time."""
    allowance = attempt.whole_allowance or attempt.assignment.allowance
    if allowance.usd is None or not allowance.usd_per_hour:
        return attempt.timer_at or attempt.started_at
    return attempt.started_at + _time_for(allowance.usd - attempt.traffic_usd, allowance.usd_per_hour)


def _time_for(usd: float, usd_per_hour: float) -> timedelta:
    return timedelta(seconds=round(3600 * min(usd / usd_per_hour, YEAR_HOURS), 3))
