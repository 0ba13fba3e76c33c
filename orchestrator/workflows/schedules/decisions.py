"""Which nights a schedule has, and whether one may start. No I/O."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile

from orchestrator.run.run import Run
from orchestrator.store.records import EndReason
from orchestrator.workflows.schedules.record import Night, NightState, Schedule
from orchestrator.workflows.schedules.times import due_times

ON_TIME = timedelta(hours=1)
"""A controller that cron or GitHub starts can be this late."""
MOST_MISSED = 100
"""How many nights of one outage are recorded."""


@dataclass(frozen=True)
class Start:
    """Start the night now."""


@dataclass(frozen=True)
class Wait:
    """Wait for an earlier night to end, and cancel that one if it is given."""

    cancels: Night | None = None


@dataclass(frozen=True)
class Close:
    """End the night without running it."""

    state: NightState
    reason: str


def new_nights(schedule: Schedule, now: datetime) -> list[Night]:
    """Make a night for each time that has come due since the last look. Only the latest may still run."""
    times = takewhile(lambda due: due <= now, due_times(schedule.cron, schedule.tz, schedule.claimed_until))
    due_nights = [Night(schedule=schedule.name, due=due) for due in deque(times, MOST_MISSED)]
    if not due_nights:
        return []
    nights = [night.with_state("missed", "no controller was running", now) for night in due_nights]
    latest = due_nights[-1]
    if schedule.missed == "run" or now - latest.due <= ON_TIME:
        nights[-1] = latest
    return nights


def decide_due_night(
    schedule: Schedule, night: Night, open_nights: Sequence[Night], runs: Iterable[Run], now: datetime
) -> Start | Wait | Close:
    """Decide whether a night that is due starts, waits or is closed. `runs` are those of the open nights."""
    if schedule.paused:
        return Close("skipped", "the schedule was paused")
    if any(other.state == "due" and other.due > night.due for other in open_nights):
        return _give_up(night, "skipped", "the next one came due before it could start")
    earlier = next((other for other in open_nights if other.state != "due"), None)
    deadline = schedule.deadline(night.due)
    if deadline and now >= deadline:
        return _give_up(night, "skipped" if earlier else "missed", "its finish-by time passed before it could start")
    if earlier is None:
        return Start()
    if earlier.state != "running":
        return Wait()
    if schedule.overlap == "replace":
        return Wait(cancels=earlier)
    if schedule.overlap == "skip" and any(_was_going(run, night.due) for run in runs):
        return Close("skipped", f"the run of {schedule.local(earlier.due):%Y-%m-%d %H:%M} was still going")
    return Wait()


def _was_going(run: Run, due: datetime) -> bool:
    """Tell whether a run was under way at a due time.

    After an outage, the record still has a run as going that may have ended long before.
    """
    if run.at_rest or (run.latest and run.latest.end_reason is EndReason.SUCCEEDED):
        return False
    return run.current is None or bool(run.current.heartbeat and run.current.heartbeat.at >= due)


def _give_up(night: Night, state: NightState, reason: str) -> Close:
    """Close a night. One that has tried to start keeps its last error as the reason."""
    if night.failures:
        return Close("not_started", night.reason)
    return Close(state, reason)
