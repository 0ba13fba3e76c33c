"""One try at a run's work on one machine: its terms, its progress and how it ended."""

from datetime import datetime, timedelta
from typing import Any

from pydantic import Field

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Offer
from orchestrator.market.facts import cloud_rates
from orchestrator.market.provider import Fault
from orchestrator.planning.placement.shortfall import Footprint
from orchestrator.run.rental import BILLING_UNIT, Rental
from orchestrator.store.readings import Readings
from orchestrator.store.records import (
    KEEP_LIMIT,
    LEASE,
    OUTCOME_GRACE,
    Allowance,
    Assignment,
    EndReason,
    Heartbeat,
    Hold,
)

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


class Token(Frozen):
    """What is known of the token for the store, of a machine that may outlast it."""

    keys: tuple[str, ...]
    """The public key of each launch that was sent. Renewals are sealed for them."""
    asked_at: datetime
    expires_at: datetime
    failures: int = 0
    """Of the latest renewals, in a row."""


class Attempt(Frozen):
    """What the controller knows about one attempt."""

    rental: Rental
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
    token: Token | None = Field(None, exclude_if=lambda token: token is None)

    prior_step_s: float | None = None
    prior_startup_s: float | None = None
    first_step_at: datetime | None = None
    last_step_at: datetime | None = None
    heartbeat: Heartbeat | None = None
    heard_at: datetime | None = None
    """When the heartbeat last changed, by the controller's clock."""
    outlasts_its_lease: bool = False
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

    @property
    def number(self) -> int:
        return self.assignment.attempt

    @property
    def offer(self) -> Offer:
        return self.rental.offer

    @property
    def started_at(self) -> datetime:
        return self.rental.started_at

    @property
    def is_standby(self) -> bool:
        return bool(self.standby_for)

    @property
    def existed(self) -> bool:
        """Whether its machine is known to have been made."""
        return self.rental.accepted or self.heartbeat is not None

    @property
    def has_restored(self) -> bool:
        """Whether its agent has settled which checkpoint it starts from, if any."""
        return self.heartbeat is not None and self.heartbeat.resumed_from is not None

    @property
    def counts_steps(self) -> bool:
        """Whether a user's own command has said how many steps it has."""
        return bool(self.heartbeat and self.heartbeat.total_steps)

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
    def has_saved(self) -> bool:
        """Whether it has left a new checkpoint."""
        return self.saved_step > self.resumed_from

    @property
    def began_at(self) -> datetime | None:
        """When its start-up was over."""
        if self.heartbeat and self.heartbeat.began_at:
            return self.heartbeat.began_at
        return self.first_step_at

    @property
    def startup_s(self) -> dict[str, float]:
        """Where its start-up went, or has gone so far. `booting` is the time before its agent ran."""
        if not (self.heartbeat and self.heartbeat.startup_s):
            return {}
        phases = self.heartbeat.startup_s
        total_s = ((self.heartbeat.began_at or self.heartbeat.at) - self.started_at).total_seconds()
        booting_s = round(max(total_s - sum(phases.values()), 0), 2)
        return {"booting": booting_s, **{str(phase): seconds for phase, seconds in phases.items()}}

    @property
    def last_alive_at(self) -> datetime:
        signs = (self.started_at, self.rental.alive_at, self.heartbeat.at if self.heartbeat else None)
        return max(filter(None, signs))

    @property
    def timer_at(self) -> datetime | None:
        """When the machine ends itself, unless it is given more time."""
        ends_at = (self.whole_allowance or self.assignment.allowance).ends_at
        return ends_at + OUTCOME_GRACE if ends_at else None

    @property
    def last_timer_at(self) -> datetime | None:
        """When the machine ends itself, whatever runs on it."""
        if self.slices and self.slices.ceiling.ends_at:
            return self.slices.ceiling.ends_at + OUTCOME_GRACE
        return self.timer_at

    @property
    def allowance(self) -> Allowance:
        """What its traffic has left of its allowance."""
        pays_for_traffic = self.heartbeat and self.heartbeat.traffic_usd is not None
        return self.assignment.allowance_after(self.traffic_usd if pays_for_traffic else 0)

    @property
    def reserve_usd(self) -> float:
        """What its agent keeps back for the traffic of its last save, or of the result."""
        return self.assignment.reserve_usd(self.heartbeat)

    @property
    def stops_at(self) -> datetime | None:
        """When its agent will have saved and stopped, with the reserve still in hand."""
        return self.assignment.allowance_after(self.traffic_usd + self.reserve_usd).ends_at

    @property
    def spared_until(self) -> datetime | None:
        """Until when its provider is left to end the machine, because that makes it free."""
        if not (self.heartbeat and self.heartbeat.reclaimed_by):
            return None
        rates = cloud_rates(self.rental.host, self.offer.cloud)
        return self.heartbeat.reclaimed_by if rates.reclaimed_first_hour_is_free else None

    @property
    def delete_due_at(self) -> datetime | None:
        if self.given_up_at is None:
            return None
        return max(filter(None, (self.given_up_at, self.spared_until, self.rental.kept_until)))

    @property
    def waits_until(self) -> datetime | None:
        """When its machine ends itself for want of an order, if it is waiting for one."""
        if self.heartbeat:
            return self.heartbeat.at + KEEP_LIMIT if self.heartbeat.machine_key else None
        return self.rental.inherited.waits_until if self.rental.inherited else None

    def is_kept(self, now: datetime) -> bool:
        """Whether it has ended, and its machine can still be given to a next trial."""
        kept_until = self.rental.kept_until
        if kept_until is None or self.rental.cleanup != "pending" or self.hold:
            return False
        # A clock that is set back must not keep a machine.
        return kept_until - KEEP_LIMIT <= now < kept_until

    @property
    def readings(self) -> Readings | None:
        """What its agent has measured of the machine."""
        return self.heartbeat.readings if self.heartbeat else None

    @property
    def hold(self) -> Hold | None:
        """What its agent has said of staying after a failure."""
        return self.heartbeat.hold if self.heartbeat else None

    @property
    def idles_until(self) -> datetime | None:
        """When its machine ends itself, if it stays after the outcome."""
        if self.hold is None:
            return self.waits_until
        return self.hold.until if self.rental.hold in {"open", "released"} else self.hold.unconfirmed_until

    def is_on_hold(self, now: datetime) -> bool:
        """Whether it has failed, and its machine is left alone so that commands can be run on it."""
        rental = self.rental
        if rental.hold in {None, "released"} or rental.cleanup != "pending":
            return False
        if not (rental.kept_until and self.idles_until):
            return False
        # A clock that is set back must not keep a machine.
        earliest = rental.kept_until - timedelta(seconds=self.assignment.hold_s) - OUTCOME_GRACE
        return earliest <= now < min(rental.kept_until, self.idles_until)

    def hold_usd(self, now: datetime) -> float:
        """Work out the part of its cost that has gone to a hold."""
        if not (self.hold and self.ended_at and self.idles_until):
            return 0
        if self.rental.hold not in {"open", "released"} and self.hold.unconfirmed_until < self.hold.until:
            return 0
        until = min(filter(None, (self.rental.billed_until or now, self.rental.kept_until, self.idles_until)))
        return self.rental.usd_between(self.ended_at, until)

    @property
    def traffic_usd(self) -> float:
        return self.assignment.traffic_usd(self.heartbeat) if self.heartbeat else 0

    @property
    def untimed_usd(self) -> float:
        """All that does not go by the time for which the machine ran."""
        return self.traffic_usd + self.rental.kept_disk_usd

    def usd(self, now: datetime) -> float:
        """Work out its cost, for wherever one is shown."""
        return self.rental.usd(now) + self.traffic_usd

    def held_usd(self, now: datetime) -> float:
        """Work out the most that it can have cost, which is what budgets count."""
        rental = self.rental
        if rental.confirmed_usd is not None:
            return self.usd(now)
        until = rental.held_until or max(filter(None, (now, self.spared_until, rental.kept_until)))
        return rental.usd_between(rental.started_at, rental.rounded_up(until)) + self.untimed_usd

    def overrun_usd(self, now: datetime) -> float:
        """Work out what its machine has cost since it should have been deleted."""
        due = min(filter(None, (self.delete_due_at, self.timer_at, now)))
        until = self.rental.billed_until or now
        return self.rental.usd_between(due, until) if until - due >= BILLING_UNIT else 0

    def with_rental(self, **changes: Any) -> "Attempt":
        """Copy it with some fields of its rental changed."""
        return self.but(rental=self.rental.but(**changes))

    def gone(self, now: datetime) -> "Attempt":
        """Copy it with its machine found gone. That went at some time between its last sign of life and now."""
        rental = self.rental
        last = min(max(self.last_alive_at, self.idles_until or self.started_at), now)
        gone_by = min(now, max(last, rental.quoted_timer_at or self.timer_at or now))
        # An agent ends its machine when it ends, or is cut off. One that was seen to outlive its heartbeat did not.
        if self.heartbeat and not self.outlasts_its_lease:
            ends_by = self.heartbeat.at + LEASE
            if self.hold:
                ends_by = max(ends_by, self.hold.until + OUTCOME_GRACE)
            if last < ends_by:
                gone_by = min(gone_by, ends_by + OUTCOME_GRACE)
        return self.with_rental(billed_until=rental.billed_until or last, held_until=rental.held_until or gone_by)
