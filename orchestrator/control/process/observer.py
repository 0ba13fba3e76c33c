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
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.records import Heartbeat
from orchestrator.store.run_store import RunStore

LONGEST_GAP_S = 120
"""A longer time between two looks means that this computer slept."""
POLLS_BETWEEN_INSPECTIONS = 6
POLLS_OF_SILENCE = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sighting:
    seen: Observation
    heartbeat: Heartbeat | None = None
    trouble: str = ""
    """What could not be seen or saved, for the user."""
    lacks_a_heartbeat: bool = False
    """Whether the store is known to hold none."""


@dataclass
class _Watch:
    """Times are the clock's `elapsed_s`."""

    since: float
    last: float
    inspected: float
    unlisted_since: float | None = None
    wrote: float = -math.inf


class Observer:
    def __init__(self, poller: Poller, clock: Clock) -> None:
        self._poller, self._clock = poller, clock
        self._watches: dict[str, _Watch] = {}

    def forget(self, attempt: Attempt) -> None:
        self._watches.pop(attempt.machine, None)
        self._poller.forget(attempt.machine)

    def observe(
        self, attempt: Attempt, provider: Provider, listing: Listing | None, store: RunStore, write: Callable[[], None]
    ) -> Sighting:
        """`write` puts something in the store, to learn whether a silent machine could."""
        seen, now = as_listed(attempt, listing), self._clock()
        report_s = store.store.report_s((now - attempt.started_at).total_seconds())
        quiet_s = (now - (attempt.heard_at or attempt.started_at)).total_seconds()
        try:
            heartbeat, outcome = store.heartbeat(attempt.number), None
            # A recent heartbeat says by itself that there is no outcome, which saves a request.
            is_overdue = heartbeat == attempt.heartbeat and quiet_s > report_s + store.store.poll_s
            if not heartbeat or heartbeat.is_last or is_overdue or not seen.is_running:
                outcome = store.outcome(attempt.number)
        except StoreUnavailable as error:
            self._watches.pop(attempt.machine, None)
            return Sighting(replace(seen, store_reachable=False), trouble=f"Waiting for the store: {error}")
        silence_s = max(POLLS_OF_SILENCE * store.store.poll_s, 2 * report_s)
        is_silent = heartbeat in (None, attempt.heartbeat) and quiet_s > silence_s
        now_s, watch = self._clock.elapsed_s(), self._watches.get(attempt.machine)
        if watch is None or now_s - watch.last > LONGEST_GAP_S:
            watch = self._watches[attempt.machine] = _Watch(now_s, now_s, now_s)
        if is_silent and seen.is_running and not outcome and now_s - watch.wrote >= store.store.slowest_report_s:
            watch.wrote = now_s
            try:
                write()
            except StoreUnavailable as error:
                self._watches.pop(attempt.machine, None)
                trouble = f"The work is not being saved: the store takes no writes: {error}"
                return Sighting(
                    replace(seen, store_reachable=False), heartbeat, trouble, lacks_a_heartbeat=not heartbeat
                )
        watch.last, unlisted_s = now_s, 0.0
        if seen.machine or not listing or listing.error:
            watch.unlisted_since = None
        else:
            watch.unlisted_since = listing.elapsed_s if watch.unlisted_since is None else watch.unlisted_since
            unlisted_s = listing.elapsed_s - watch.unlisted_since
        seen = replace(
            seen,
            outcome=outcome,
            watched_for=timedelta(seconds=now_s - watch.since),
            heartbeat_every=timedelta(seconds=report_s),
            inspected=self._inspect(provider, seen.machine, heartbeat, watch) if seen.machine and not outcome else None,
            unlisted_for=timedelta(seconds=unlisted_s),
        )
        trouble = f"{attempt.host} can't be reached: {listing.error}" if listing and listing.error else ""
        if heartbeat and heartbeat.unsaved and not outcome:
            trouble = f"The work is not being saved: {heartbeat.unsaved}"
        return Sighting(seen, outcome.heartbeat if outcome else heartbeat, trouble, not (heartbeat or outcome))

    def _inspect(self, provider: Provider, machine: Machine, beat: Heartbeat | None, watch: _Watch) -> Machine | None:
        """A machine that has ended is asked why, and one that is still booting for its console."""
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


def as_listed(attempt: Attempt, listing: Listing | None) -> Observation:
    if listing is None or listing.error:
        return Observation()
    return Observation(listing.at, listing.machines.get(attempt.machine))
