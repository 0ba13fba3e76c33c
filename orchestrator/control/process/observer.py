"""Finds out what is going on with an attempt, without asking any provider or store more often than it allows."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta

from orchestrator.control.decisions.watchdog import Observation
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.polling import Listing, Poller
from orchestrator.market.provider import Machine, Provider, ProviderError
from orchestrator.run.attempt import Attempt
from orchestrator.run.events import WaitReason
from orchestrator.run.rental import Rental
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.records import Heartbeat
from orchestrator.store.run_store import RunStore

LONGEST_GAP_S = 120
"""A longer time between two looks means that this computer slept."""
POLLS_BETWEEN_INSPECTIONS = 6
POLLS_OF_SILENCE = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """All that one look at an attempt has found."""

    seen: Observation
    heartbeat: Heartbeat | None = None
    trouble: WaitReason | None = None
    """What could not be seen or saved."""
    lacks_a_heartbeat: bool = False
    """Whether the store is known to hold none."""


@dataclass
class _Watch:
    """An unbroken series of looks at one machine. Times are the clock's `elapsed_s`."""

    since: float
    last: float
    inspected: float
    unlisted_since: float | None = None
    wrote: float = -math.inf


class Observer:
    """Reads the store for each attempt, and remembers for how long it has been able to."""

    def __init__(self, poller: Poller, clock: Clock) -> None:
        self._poller, self._clock = poller, clock
        self._watches: dict[str, _Watch] = {}

    def forget(self, rental: Rental) -> None:
        self._watches.pop(rental.name, None)
        self._poller.forget(rental.name)

    def observe(
        self, attempt: Attempt, provider: Provider, listing: Listing | None, store: RunStore, write: Callable[[], None]
    ) -> Reading:
        """Look at an attempt. `write` puts something in the store, to learn whether a silent machine could."""
        rental = attempt.rental
        seen = as_listed(rental, listing)
        now = self._clock()
        report_s = store.store.report_s((now - attempt.started_at).total_seconds())
        quiet_s = (now - (attempt.heard_at or attempt.started_at)).total_seconds()
        outcome = None
        try:
            heartbeat = store.heartbeat(attempt.number)
            # A recent heartbeat says by itself that there is no outcome, which saves a request.
            is_overdue = heartbeat == attempt.heartbeat and quiet_s > report_s + store.store.poll_s
            if not heartbeat or heartbeat.is_last or is_overdue or not seen.is_running:
                outcome = store.outcome(attempt.number)
        except StoreUnavailable as error:
            self._watches.pop(rental.name, None)
            return Reading(replace(seen, store_reachable=False), trouble=waiting_for_the_store(error))

        now_s = self._clock.elapsed_s()
        watch = self._watches.get(rental.name)
        if watch is None or now_s - watch.last > LONGEST_GAP_S:
            watch = self._watches[rental.name] = _Watch(now_s, now_s, now_s)

        silence_s = max(POLLS_OF_SILENCE * store.store.poll_s, 2 * report_s)
        is_silent = heartbeat in (None, attempt.heartbeat) and quiet_s > silence_s
        if is_silent and seen.is_running and not outcome and now_s - watch.wrote >= store.store.slowest_report_s:
            watch.wrote = now_s
            try:
                write()
            except StoreUnavailable as error:
                self._watches.pop(rental.name, None)
                unsaved = _unsaved(f"the store takes no writes: {error}")
                return Reading(replace(seen, store_reachable=False), heartbeat, unsaved, not heartbeat)

        watch.last = now_s
        seen = replace(
            seen,
            outcome=outcome,
            watched_for=timedelta(seconds=now_s - watch.since),
            heartbeat_every=timedelta(seconds=report_s),
            unlisted_for=_unlisted_for(watch, seen, listing),
            inspected=self._inspect(provider, seen.machine, heartbeat, watch) if seen.machine and not outcome else None,
        )
        trouble = None
        if heartbeat and heartbeat.unsaved and not outcome:
            trouble = _unsaved(heartbeat.unsaved)
        elif listing and listing.error:
            text = f"{rental.host} can't be reached: {listing.error}"
            trouble = WaitReason(kind="provider_list", text=text, subjects=(rental.host,))
        if outcome:
            heartbeat = outcome.heartbeat
        return Reading(seen, heartbeat, trouble, lacks_a_heartbeat=not heartbeat)

    def _inspect(self, provider: Provider, machine: Machine, beat: Heartbeat | None, watch: _Watch) -> Machine | None:
        """Ask a machine that has ended why, and one that is still booting for its console."""
        if machine.state not in {"ended", "deleted"}:
            is_due = watch.last - watch.inspected >= POLLS_BETWEEN_INSPECTIONS * provider.poll_s
            if beat or machine.state == "queued" or not is_due or not self._poller.may_inspect(provider):
                return None
        watch.inspected = watch.last
        try:
            return provider.inspect(machine.name)
        except ProviderError:
            return None
        except Exception as error:
            log.error("inspecting %s failed with %s", machine.name, type(error).__name__)
            return None


def as_listed(rental: Rental, listing: Listing | None) -> Observation:
    """Give what the provider's list alone says of a machine."""
    if listing is None or listing.error:
        return Observation()
    return Observation(listing.at, listing.machines.get(rental.name))


def waiting_for_the_store(error: StoreUnavailable) -> WaitReason:
    return WaitReason(kind="store", text=f"Waiting for the store: {error}")


def _unsaved(why: str) -> WaitReason:
    return WaitReason(kind="unsaved", text=f"The work is not being saved: {why}")


def _unlisted_for(watch: _Watch, seen: Observation, listing: Listing | None) -> timedelta:
    """Measure, and keep track of, how long the machine has been missing from every list."""
    if seen.machine or not listing or listing.error:
        watch.unlisted_since = None
        return timedelta(0)
    if watch.unlisted_since is None:
        watch.unlisted_since = listing.elapsed_s
    return timedelta(seconds=listing.elapsed_s - watch.unlisted_since)
