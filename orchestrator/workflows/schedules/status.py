"""Schedules and nights as the API and `--json` show them. Times are in the schedule's zone."""

from datetime import datetime
from itertools import islice

from orchestrator.base.frozen import Frozen
from orchestrator.workflows.schedules.record import Night, NightState, Rules, Schedule, Schedules
from orchestrator.workflows.schedules.times import due_times, in_words

NEXT_SHOWN = 3


class NightStatus(Frozen):
    due: datetime
    state: NightState
    """`held` is a result that the gate did not pass."""
    reason: str
    by_hand: bool
    run: str | None
    """Of a sweep, the best."""
    runs: tuple[str, ...]
    sweep: str | None
    metric: str | None
    score: float | None
    base_score: float | None
    usd: float
    published: bool
    url: str | None
    ended_at: datetime | None


class ScheduleStatus(Rules):
    paused: bool
    when: str
    """The cron expression in words."""
    next: tuple[datetime, ...]
    """Empty while it is paused."""
    month_usd: float
    last: NightStatus | None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What would keep it from firing, or from starting its job."""


def next_times(schedule: Rules, after: datetime, count: int) -> list[datetime]:
    return [schedule.local(due) for due in islice(due_times(schedule.cron, schedule.tz, after), count)]


def schedule_status_of(schedules: Schedules, schedule: Schedule, now: datetime) -> ScheduleStatus:
    last = next(schedules.nights(schedule.name), None)
    return ScheduleStatus(
        **{key: getattr(schedule, key) for key in Rules.model_fields},
        paused=schedule.paused,
        when=in_words(schedule.cron),
        next=() if schedule.paused else tuple(next_times(schedule, now, NEXT_SHOWN)),
        month_usd=schedules.month_usd(schedule, now, now),
        last=last and night_status_of(schedules, schedule, last, now),
    )


def night_status_of(schedules: Schedules, schedule: Schedule, night: Night, now: datetime) -> NightStatus:
    mark = night.mark
    return NightStatus(
        **{key: getattr(night, key) for key in ("state", "reason", "by_hand", "runs", "sweep", "published", "url")},
        due=schedule.local(night.due),
        run=night.result or (night.runs[0] if night.runs and not night.sweep else None),
        metric=mark and mark.metric,
        score=mark and mark.score,
        base_score=mark and mark.base_score,
        usd=sum(run.usd(now) for run in schedules.runs(night)),
        ended_at=night.ended_at and schedule.local(night.ended_at),
    )


def history_of(schedules: Schedules, schedule: Schedule, count: int | None, now: datetime) -> list[NightStatus]:
    """The newest nights, oldest first."""
    return [night_status_of(schedules, schedule, each, now) for each in islice(schedules.nights(schedule.name), count)][
        ::-1
    ]
