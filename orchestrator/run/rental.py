"""A machine that is asked of a provider: from the launch to its confirmed deletion, and what it costs."""

import math
from datetime import datetime, timedelta
from typing import Literal

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import LOCAL, Offer

Cleanup = Literal["pending", "terminating", "confirmed"]

BILLING_UNIT = timedelta(minutes=1)
"""The coarsest of the providers'. Budgets count each machine's time rounded up to it."""


class Rental(Frozen):
    """One machine, apart from the attempt that runs on it. It outlasts that attempt until it is deleted."""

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
        """Whether it is known to be gone for good."""
        return self.cleanup == "confirmed"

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
        """Extend a time to the end of the billing unit in which it falls."""
        if self.host == LOCAL:
            return until
        return self.started_at + BILLING_UNIT * math.ceil((until - self.started_at) / BILLING_UNIT)


def _hours(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds(), 0) / 3600
