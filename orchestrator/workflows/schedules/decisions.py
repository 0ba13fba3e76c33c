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
"""That are recorded of one outage."""


@dataclass(frozen=True)
class Start:
    pass


@dataclass(frozen=True)
class Wait:
    cancels: Night | None = None


@dataclass(frozen=True)
class Close:
    state: NightState
    reason: str


def new_nights(schedule: Schedule, now: datetime) -> list[Night]:
    """Of several that have come due, only the latest can run."""
    times = takewhile(lambda due: due <= now, due_times(schedule.cron, schedule.tz, schedule.claimed_until))
    nights = [Night(schedule=schedule.name, due=due) for due in deque(times, MOST_MISSED)]
    runs = bool(nights) and (schedule.missed == "run" or now - nights[-1].due <= ON_TIME)
    missed = nights[: len(nights) - runs]
    return [*(each.with_state("missed", "no controller was running", now) for each in missed), *nights[len(missed) :]]


def decide_due_night(
    schedule: Schedule, night: Night, open_: Sequence[Night], runs: Iterable[Run], now: datetime
) -> Start | Wait | Close:
    """`runs` are those of the open nights."""
    earlier = next((each for each in open_ if each.state != "due"), None)
    if schedule.paused:
        return Close("skipped", "the schedule was paused")
    if any(each.state == "due" and each.due > night.due for each in open_):
        return _given_up(night, "skipped", "the next one came due before it could start")
    if (deadline := schedule.deadline(night.due)) and now >= deadline:
        return _given_up(night, "skipped" if earlier else "missed", "its finish-by time passed before it could start")
    if earlier is None:
        return Start()
    if schedule.overlap == "skip" and earlier.state == "running" and any(_was_going(run, night.due) for run in runs):
        return Close("skipped", f"the run of {schedule.local(earlier.due):%Y-%m-%d %H:%M} was still going")
    return Wait(earlier if schedule.overlap == "replace" and earlier.state == "running" else None)


def _was_going(run: Run, due: datetime) -> bool:
    """After an outage, the record still has a run as going that may have ended long before."""
    if run.at_rest or (run.latest and run.latest.end_reason is EndReason.SUCCEEDED):
        return False
    return run.current is None or bool(run.current.heartbeat and run.current.heartbeat.at >= due)


def _given_up(night: Night, state: NightState, reason: str) -> Close:
    return Close("not_started", night.reason) if night.failures else Close(state, reason)
