"""The controller's time. Machines keep their limits by their own clocks, so this computer's must not be trusted."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from orchestrator.store.records import utc_now

TOLERANCE = timedelta(seconds=30)
TRUSTED_FOR_S = 3600


def since_boot() -> float:
    """Read a clock that nobody can set, and that goes on during sleep. On macOS, that is the monotonic one."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Clock:
    """Tells this computer's time, unless that is far from the time that a provider has lately told."""

    def __init__(self, wall: Callable[[], datetime] = utc_now, elapsed_s: Callable[[], float] = since_boot) -> None:
        self.elapsed_s = elapsed_s
        self._wall = wall
        self._told: tuple[datetime, float] | None = None

    def __call__(self) -> datetime:
        wall = self._wall()
        if self._told is None:
            return wall
        told, told_at_s = self._told
        since_s = self.elapsed_s() - told_at_s
        if since_s > TRUSTED_FOR_S:
            return wall
        theirs = told + timedelta(seconds=since_s)
        return wall if abs(theirs - wall) < TOLERANCE else theirs

    def at(self, elapsed_s: float) -> datetime:
        """Tell the time of an earlier reading of `elapsed_s`."""
        return self() - timedelta(seconds=self.elapsed_s() - elapsed_s)

    def hear(self, skew_s: float) -> None:
        """Note that a provider's clock is this far ahead of this computer's."""
        self._told = self._wall() + timedelta(seconds=skew_s), self.elapsed_s()
