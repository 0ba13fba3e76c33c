"""A machine that is asked of a provider: from the launch to its confirmed deletion, and what it costs."""

import math
from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import LOCAL, Offer

Cleanup = Literal["pending", "terminating", "confirmed", "passed_on"]
"""A machine that is `passed_on` is another run's to pay for and to delete."""

HoldState = Literal["awaits_verdict", "open", "released"]
"""A failed machine's hold opens once its run is at rest. A cancel or a resume releases it."""

BILLING_UNIT = timedelta(minutes=1)
"""The coarsest of the providers'. Budgets count each machine's time rounded up to it."""


class Inheritance(Frozen):
    """Where a machine comes from that was not launched for its attempt."""

    run: str
    attempt: int
    """That run's, whose agent waits on the machine."""
    waits_until: datetime
    rented_at: datetime
    """When its first holder asked for it, which is what its provider bills from."""
    disk_gib: int


class Rental(Frozen):
    """One run's hold on a machine. It outlasts the attempt, until the machine is deleted or passed on."""

    name: str
    """What its provider lists it as."""
    host: str
    """The provider that runs it. In a rehearsal that is `local`, whoever made the offer."""
    owner: str | None = None
    """The mark that it carries. After an adoption, that is another computer's."""
    offer: Offer
    disk_usd_per_hour: float = 0
    fees_usd_per_hour: float = 0
    started_at: datetime
    """Stored before the provider is called, so that no machine can exist without a record."""
    inherited: Inheritance | None = None
    """Set if an earlier trial has passed it on. Its launch is then the order that tells it of this run."""

    visible_within_s: float = 0
    """How long its provider may take to list a new machine."""
    launch_sent_at: datetime | None = None
    launches: int = 0
    accepted: bool = False
    listed: bool = False
    boot_log: str = ""
    """The end of its console, if the agent never spoke."""
    alive_at: datetime | None = None
    """When it was last taken to be running, other than by a heartbeat."""
    quoted_timer_at: datetime | None = None
    """The timer that it was given, if a higher price has since shortened the attempt's allowance."""

    kept_until: datetime | None = None
    """Until when it is not deleted, because a sweep's next trial may take it, or because of `hold`."""
    hold: HoldState | None = Field(None, exclude_if=lambda state: state is None)
    cleanup: Cleanup = "pending"
    delete_sent_at: datetime | None = None
    delete_accepted: bool = False

    billed_until: datetime | None = None
    held_until: datetime | None = None
    """What budgets count to. It is later than `billed_until` if the machine went while nobody looked."""
    disk_kept_until: datetime | None = None
    """Set if its provider stopped it, and billed the disk until we deleted it."""
    provider_id: str | None = None
    """Its name on its provider's bill."""
    confirmed_usd: float | None = None
    """What that bill says for the machine and its disk."""

    @property
    def is_deleted(self) -> bool:
        """Whether it is known to be gone for good, or is no longer this run's."""
        return self.cleanup in {"confirmed", "passed_on"}

    @property
    def rented_at(self) -> datetime:
        return self.inherited.rented_at if self.inherited else self.started_at

    @property
    def awaits_its_order(self) -> bool:
        """Whether it is inherited, and is not known to have been told so."""
        return self.inherited is not None and not self.launches

    @property
    def awaits_bill(self) -> bool:
        return self.provider_id is not None and self.confirmed_usd is None

    @property
    def usd_per_hour(self) -> float:
        """All that is billed by time."""
        return self.offer.usd_per_hour + self.disk_usd_per_hour + self.fees_usd_per_hour

    @property
    def kept_disk_usd(self) -> float:
        """What its disk cost after it had stopped."""
        if not (self.billed_until and self.disk_kept_until):
            return 0
        return _hours(self.billed_until, self.disk_kept_until) * self.disk_usd_per_hour

    def usd(self, now: datetime) -> float:
        """Work out its cost without traffic. A machine costs money until it is known to be gone."""
        hours = _hours(self.started_at, self.billed_until or now)
        if self.confirmed_usd is not None:
            return self.confirmed_usd + hours * self.fees_usd_per_hour
        return hours * self.usd_per_hour + self.kept_disk_usd

    def usd_between(self, start: datetime, end: datetime) -> float:
        return self.usd_per_hour * _hours(start, end)

    def rounded_up(self, until: datetime) -> datetime:
        """Extend a time to the end of the billing unit in which it falls. A machine's last holder pays for that."""
        if self.host == LOCAL or self.cleanup == "passed_on":
            return until
        return self.rented_at + BILLING_UNIT * math.ceil((until - self.rented_at) / BILLING_UNIT)


def _hours(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds(), 0) / 3600
