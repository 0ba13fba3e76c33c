"""The month's account: what machines have spent of the monthly budget, and have reserved. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from orchestrator.base.wording import dollars
from orchestrator.catalog.offer import LOCAL
from orchestrator.run.attempt import Attempt

YEAR_HOURS = 24 * 366
NEARLY_SPENT = 0.8


class Charge(NamedTuple):
    """One claim of a machine on the monthly budget, with times in seconds since 1970."""

    attempt: int
    kind: Literal["time", "untimed"]
    """What is not billed by time, such as traffic, is spread over the time for which the machine ran."""
    usd_per_hour: float
    since: float
    until: float
    is_open: bool
    """An open charge also grows past `until`, for as long as its machine is not known to be gone."""


@dataclass(frozen=True)
class Month:
    """The monthly budget, and how much of it is spent or spoken for."""

    budget: float
    spent: float
    reserved: float
    """What the live machines may still spend. All of it counts, also what would fall into the next month."""

    @classmethod
    def of(cls, budget: float, charges: Iterable[Charge], now: datetime) -> "Month":
        """Add up the charges that fall into the month of `now`."""
        start_s = month_start(now).timestamp()
        now_s = now.timestamp()
        spent = reserved = 0.0
        for charge in charges:
            spent_until = now_s if charge.is_open else charge.until
            spent += charge.usd_per_hour * max(spent_until - max(charge.since, start_s), 0) / 3600
            if charge.is_open:
                reserved += charge.usd_per_hour * max(charge.until - now_s, 0) / 3600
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
    """List what an attempt claims of the monthly budget."""
    rental = attempt.rental
    if rental.host == LOCAL:
        return []
    since = rental.started_at.timestamp()
    span_s = max(((rental.billed_until or attempt.last_alive_at) - rental.started_at).total_seconds(), 1)

    def spread(usd: float) -> Charge:
        return Charge(attempt.number, "untimed", 3600 * usd / span_s, since, since + span_s, is_open=False)

    if rental.confirmed_usd is not None:
        return [spread(attempt.usd(rental.started_at))]
    until = rental.rounded_up(rental.held_until or attempt.delete_due_at or _paid_until(attempt))
    is_open = rental.held_until is None
    for_time = Charge(attempt.number, "time", rental.usd_per_hour, since, until.timestamp(), is_open)
    return [for_time, spread(attempt.untimed_usd)] if attempt.untimed_usd else [for_time]


def _paid_until(attempt: Attempt) -> datetime:
    """Work out how long the rest of its dollars would last. What it may spend on traffic counts as further time."""
    allowance = attempt.whole_allowance or attempt.assignment.allowance
    if allowance.usd is None or not allowance.usd_per_hour:
        return attempt.timer_at or attempt.started_at
    return attempt.started_at + time_for(allowance.usd - attempt.traffic_usd, allowance.usd_per_hour)


def time_for(usd: float, usd_per_hour: float) -> timedelta:
    """Work out how long these dollars last at that rate, up to a year."""
    return timedelta(seconds=round(3600 * min(usd / usd_per_hour, YEAR_HOURS), 3))
