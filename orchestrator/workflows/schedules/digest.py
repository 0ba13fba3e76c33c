"""One message each morning about all schedules, whatever has or has not happened."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from itertools import chain, groupby

from orchestrator.base.wording import dollars
from orchestrator.state.alerts import Alert
from orchestrator.workflows.schedules.record import OPEN, Night, Schedule, Schedules
from orchestrator.workflows.schedules.status import describe_schedule
from orchestrator.workflows.schedules.times import to_utc
from orchestrator.workflows.schedules.workflow import NightStatus, NightWorkflow

LINES_FOR_A_SCHEDULE = 12

WORDS = {"due": "waiting to start", "held": "held by the gate", "not_started": "could not start"}
_GOOD_STATES = {"passed", "skipped", "running", "publishing"}


def send_digest(schedules: Schedules, at: time, now: datetime) -> bool:
    """Queue today's digest if it is due, and return whether that was done.

    It is due at that time in the oldest schedule's zone. The day is its key, so it is sent once.
    """
    all_schedules = schedules.all()
    if not all_schedules:
        return False
    oldest = all_schedules[0]
    day = oldest.local(now).date()
    key = f"digest {day}"
    due = to_utc(datetime.combine(day, at), oldest.tz)
    if not oldest.created_at < due <= now or schedules.database.query("SELECT 1 FROM alerts WHERE key = ?", key):
        return False
    with schedules.database.transaction():
        unreported = {schedule.name: schedules.unreported(schedule.name) for schedule in all_schedules}
        if all(schedule.paused for schedule in all_schedules) and not any(unreported.values()):
            return False
        schedules.database.add_alert(_make_digest(key, schedules, all_schedules, unreported, now))
        for night in chain.from_iterable(unreported.values()):
            if night.state not in OPEN:
                schedules.change(night, lambda stored: stored.but(is_told=True))
    return True


def _make_digest(
    key: str, schedules: Schedules, all_schedules: Sequence[Schedule], unreported: dict[str, list[Night]], now: datetime
) -> Alert:
    all_nights: list[NightStatus] = []
    paragraphs = []
    for schedule in all_schedules:
        nights = [NightWorkflow(schedules.database, schedule, night).status(now) for night in unreported[schedule.name]]
        all_nights += nights
        paragraphs.append("\n".join(_describe_schedule(schedules, schedule, nights, now)))
    counts = Counter(night.state for night in all_nights)
    tally = ", ".join(f"{count} {WORDS.get(state, state)}" for state, count in counts.items())
    return Alert(
        key=key,
        kind="succeeded" if all(map(_went_well, all_nights)) else "digest",
        title=f"Schedules on {all_schedules[0].local(now):%Y-%m-%d}: {tally or 'nothing was due'}",
        body="\n\n".join(paragraphs),
    )


def _went_well(night: NightStatus) -> bool:
    if night.state == "passed":
        return night.published
    return night.state in _GOOD_STATES


def _describe_schedule(
    schedules: Schedules, schedule: Schedule, nights: Sequence[NightStatus], now: datetime
) -> Iterator[str]:
    """Yield a schedule's lines of the digest. Nights in a row that came to the same share a line."""
    if schedule.rehearse:
        yield f"{schedule.name} (a rehearsal: nothing is rented)"
    else:
        yield schedule.name

    groups = [list(group) for _, group in groupby(nights, lambda night: (night.state, night.reason, night.runs))]
    hidden = sum(map(len, groups[:-LINES_FOR_A_SCHEDULE]))
    if hidden:
        yield f"- {hidden} earlier ones are in `orchestrate schedule history`."
    for first, *more in groups[-LINES_FOR_A_SCHEDULE:]:
        when = f"{first.due:%a %d %b %H:%M}"
        if more:
            when += f" and {len(more)} more"
        yield f"- {when}: {describe_night(first)}"

    status = describe_schedule(schedules, schedule, now)
    spent = dollars(status.month_usd)
    if schedule.monthly_budget:
        spent += f" of {dollars(schedule.monthly_budget)}"
    following = f"Next: {status.next[0]:%a %d %b %H:%M}." if status.next else "It is paused."
    summary = f"This month: {spent}. {following}"
    yield summary if nights else f"Nothing was due. {summary}"


def describe_night(night: NightStatus) -> str:
    """Describe a night in one line: its state, cost and reason, and where its result is published."""
    text = WORDS.get(night.state, night.state)
    work = night.sweep or night.pipeline or night.run
    if work:
        text += f" ({work}, {dollars(night.usd)})"
    if night.reason:
        text += ": " + " ".join(night.reason.split()).rstrip(".")
    text += "."
    if night.url:
        text += f" Published at {night.url}"
    return text
