"""What the controller knows about one attempt, and what its machine has cost."""

import math
from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import LOCAL, Offer
from orchestrator.market.provider import Fault
from orchestrator.planning.placement.shortfall import Footprint
from orchestrator.store.records import LAST_WORDS, LEASE, Allowance, Assignment, EndReason, Heartbeat

Cleanup = Literal["pending", "terminating", "confirmed"]

BILLING_UNIT = timedelta(minutes=1)
"""The coarsest of the providers'. Budgets count each machine's time rounded up to it."""

ON_DEMAND = "on_demand"


class Quote(Frozen):
    """Another offer, as it stood when an attempt was placed."""

    offer: str
    usd_per_hour: float
    """With disk and transfer, and on spot with the time that losses are expected to add."""
    slowdown: float
    """Its predicted time for a step, over that of the offer that was taken."""
    price_source: str


class Slices(Frozen):
    """How an attempt that has only a part of its allowance gets more."""

    usd: float
    """How much of the month's budget it keeps reserved, beside its `reserve_usd`."""
    ceiling: Allowance
    """The most that it can get, since its machine's timer goes by this."""


class Attempt(Frozen):
    machine: str
    host: str
    """The provider that runs it. In a rehearsal that is `local`, whoever made the offer."""
    owner: str | None = None
    """The mark that its machine carries. After an adoption, that is another computer's."""
    offer: Offer
    disk_usd_per_hour: float = 0
    fees_usd_per_hour: float = 0
    assignment: Assignment
    footprint: Footprint | None = None
    quotes: dict[str, Quote] = Field(default_factory=dict)
    """By provider, and under `ON_DEMAND`."""
    standby_for: str = ""
    """The purpose of the move, until it has taken over from the current attempt."""
    is_tentative: bool = False
    """It is announced only once it is accepted, and leaves no record if there is no capacity. Runs try thousands."""
    whole_allowance: Allowance | None = None
    """Set while a move has shortened the one in its assignment."""
    standbys_paid_usd: float = 0
    """What has been taken from its allowance for standbys that never took over."""
    slices: Slices | None = None
    quoted_timer_at: datetime | None = None
    """The timer that its machine was given, if a higher price has since shortened its allowance."""
    prior_step_s: float | None = None
    prior_startup_s: float | None = None
    first_step_at: datetime | None = None
    last_step_at: datetime | None = None
    started_at: datetime
    """Stored before the provider is called, so that no machine can exist without a record."""
    visible_within_s: float = 0
    """How long its provider may take to list a new machine."""
    launch_sent_at: datetime | None = None
    launches: int = 0
    accepted: bool = False
    listed: bool = False
    boot_log: str = ""
    """The end of the machine's console, if the agent never spoke."""
    heartbeat: Heartbeat | None = None
    heard_at: datetime | None = None
    """When the heartbeat last changed, by the controller's clock."""
    alive_at: datetime | None = None
    """When the machine was last taken to be running, other than by its heartbeat."""
    outlasts_its_lease: bool = Field(False, exclude_if=lambda does: not does)
    """Its agent has removed its heartbeat from a full store, and holds on."""
    stop_asked_at: datetime | None = None
    must_announce: bool = False
    """Whether the store has yet to be told of a stop, a shorter allowance, a take-over or a tentative launch."""
    ended_at: datetime | None = None
    end_reason: EndReason | None = None
    evidence: str = ""
    refusal: Fault | None = None
    """Set if the provider refused the launch or did not serve it as quoted."""
    given_up_at: datetime | None = None
    """When the controller learned of the end, which can be long after `ended_at`."""
    cleanup: Cleanup = "pending"
    delete_sent_at: datetime | None = None
    delete_accepted: bool = False
    billed_until: datetime | None = None
    held_until: datetime | None = None
    """What budgets count to. It is later than `billed_until` if the machine went while nobody looked."""
    disk_kept_until: datetime | None = None
    """Set if its provider stopped the machine, and billed the disk until we deleted it."""
    provider_id: str | None = None
    """The machine's name on its provider's bill."""
    confirmed_usd: float | None = None
    """For the machine and its disk."""

    @property
    def number(self) -> int:
        return self.assignment.attempt

    @property
    def is_standby(self) -> bool:
        return bool(self.standby_for)

    @property
    def resumed_from(self) -> int:
        if self.heartbeat and self.heartbeat.resumed_from is not None:
            return self.heartbeat.resumed_from
        return self.assignment.resume[0].step if self.assignment.resume else 0

    @property
    def last_step(self) -> int:
        return max(self.resumed_from, self.heartbeat.step if self.heartbeat else 0)

    @property
    def saved_step(self) -> int:
        return max(self.resumed_from, self.heartbeat.saved_step if self.heartbeat else 0)

    @property
    def began_at(self) -> datetime | None:
        return (self.heartbeat and self.heartbeat.began_at) or self.first_step_at

    @property
    def awaits_bill(self) -> bool:
        return self.provider_id is not None and self.confirmed_usd is None

    @property
    def existed(self) -> bool:
        return self.accepted or self.heartbeat is not None

    @property
    def timer_at(self) -> datetime | None:
        """When the machine ends itself, unless it is given more time."""
        ends_at = (self.whole_allowance or self.assignment.allowance).ends_at
        return ends_at and ends_at + LAST_WORDS

    @property
    def last_timer_at(self) -> datetime | None:
        """When the machine ends itself, whatever runs on it."""
        ends_at = self.slices and self.slices.ceiling.ends_at
        return ends_at + LAST_WORDS if ends_at else self.timer_at

    @property
    def allowance(self) -> Allowance:
        """What its traffic has left of it."""
        pays_for_traffic = self.heartbeat and self.heartbeat.traffic_usd is not None
        return self.assignment.allowance_after(self.traffic_usd if pays_for_traffic else 0)

    @property
    def reserve_usd(self) -> float:
        return self.assignment.reserve_usd(self.heartbeat)

    @property
    def stops_at(self) -> datetime | None:
        """When its agent will have saved and stopped, with the reserve still in hand."""
        return self.assignment.allowance_after(self.traffic_usd + self.reserve_usd).ends_at

    @property
    def spared_until(self) -> datetime | None:
        """Until then its provider is left to end the machine. machine.dev passes no free hour on."""
        is_on_aws = (self.offer.cloud or self.host) == "aws"
        return self.heartbeat.reclaimed_by if self.heartbeat and is_on_aws else None

    @property
    def delete_due_at(self) -> datetime | None:
        return self.given_up_at and max(self.given_up_at, self.spared_until or self.given_up_at)

    @property
    def last_alive_at(self) -> datetime:
        return max(filter(None, (self.started_at, self.alive_at, self.heartbeat.at if self.heartbeat else None)))

    @property
    def usd_per_hour(self) -> float:
        return self.offer.usd_per_hour + self.disk_usd_per_hour + self.fees_usd_per_hour

    @property
    def traffic_usd(self) -> float:
        return self.assignment.traffic_usd(self.heartbeat) if self.heartbeat else 0

    def usd(self, now: datetime) -> float:
        """Its cost, wherever one is shown. A machine costs money until it is known to be gone."""
        hours = _hours(self.started_at, self.billed_until or now)
        if self.confirmed_usd is not None:
            return self.confirmed_usd + hours * self.fees_usd_per_hour + self.traffic_usd
        return hours * self.usd_per_hour + self.untimed_usd

    @property
    def untimed_usd(self) -> float:
        """All that does not go by the time for which the machine ran."""
        if not (self.billed_until and self.disk_kept_until):
            return self.traffic_usd
        return self.traffic_usd + _hours(self.billed_until, self.disk_kept_until) * self.disk_usd_per_hour

    def held_usd(self, now: datetime) -> float:
        """The most that it can have cost, which is what budgets count."""
        if self.confirmed_usd is not None:
            return self.usd(now)
        until = self.held_until or max(now, self.spared_until or now)
        return self._usd_between(self.started_at, self.rounded_up(until)) + self.untimed_usd

    def overrun_usd(self, now: datetime) -> float:
        """What it has cost since it should have been deleted."""
        due, until = min(filter(None, (self.delete_due_at, self.timer_at, now))), self.billed_until or now
        return self._usd_between(due, until) if until - due >= BILLING_UNIT else 0

    def rounded_up(self, until: datetime) -> datetime:
        if self.host == LOCAL:
            return until
        return self.started_at + BILLING_UNIT * math.ceil((until - self.started_at) / BILLING_UNIT)

    def gone(self, now: datetime) -> "Attempt":
        """With its machine found gone. It went at some time between its last sign of life and now."""
        last = min(self.last_alive_at, now)
        latest = [now, max(last, self.quoted_timer_at or self.timer_at or now)]
        # An agent ends its machine when it ends, or is cut off. One that was seen to outlive its heartbeat did not.
        if self.heartbeat and last - self.heartbeat.at < LEASE and not self.outlasts_its_lease:
            latest.append(max(last, self.heartbeat.at + LEASE + LAST_WORDS))
        return self.but(billed_until=self.billed_until or last, held_until=self.held_until or min(latest))

    def _usd_between(self, start: datetime, end: datetime) -> float:
        return self.usd_per_hour * _hours(start, end)


def _hours(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds(), 0) / 3600
