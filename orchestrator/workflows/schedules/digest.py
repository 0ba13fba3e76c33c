"""One message each morning about all schedules, whatever has or has not happened."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from itertools import groupby

from orchestrator.base.wording import dollars
from orchestrator.state.database import Alert
from orchestrator.workflows.schedules.record import OPEN, Night, Schedule, Schedules
from orchestrator.workflows.schedules.status import schedule_status_of
from orchestrator.workflows.schedules.times import to_utc
from orchestrator.workflows.schedules.workflow import NightStatus, NightWorkflow

LINES_FOR_A_SCHEDULE = 12

WORDS = {"due": "waiting to start", "held": "held by the gate", "not_started": "could not start"}
_GOOD = {"passed", "skipped", "running", "publishing"}


def send_digest(schedules: Schedules, at: time, now: datetime) -> bool:
    """It is due at that time in the oldest schedule's zone. The day is its key, so it is sent once."""
    if not (every := schedules.all()):
        return False
    day = every[0].local(now).date()
    key, due = f"digest {day}", to_utc(datetime.combine(day, at), every[0].tz)
    if not every[0].created_at < due <= now or schedules.database.query("SELECT 1 FROM alerts WHERE key = ?", key):
        return False
    with schedules.database.transaction():
        unreported = {each.name: schedules.unreported(each.name) for each in every}
        if all(each.paused for each in every) and not any(unreported.values()):
            return False
        schedules.database.add_alert(_digest(key, schedules, every, unreported, now))
        for night in (night for nights in unreported.values() for night in nights if night.state not in OPEN):
            schedules.change(night, lambda stored: stored.but(is_told=True))
    return True


def _digest(
    key: str, schedules: Schedules, every: Sequence[Schedule], unreported: dict[str, list[Night]], now: datetime
) -> Alert:
    told = {
        each.name: [NightWorkflow(schedules.database, each, night).status(now) for night in unreported[each.name]]
        for each in every
    }
    nights = [night for each in told.values() for night in each]
    tally = ", ".join(f"{count} {WORDS.get(state, state)}" for state, count in Counter(n.state for n in nights).items())
    is_well = all(each.state in _GOOD and (each.state != "passed" or each.published) for each in nights)
    return Alert(
        key=key,
        kind="succeeded" if is_well else "digest",
        title=f"Schedules on {every[0].local(now):%Y-%m-%d}: {tally or 'nothing was due'}",
        body="\n\n".join("\n".join(_lines(schedules, each, told[each.name], now)) for each in every),
    )


def _lines(schedules: Schedules, schedule: Schedule, nights: Sequence[NightStatus], now: datetime) -> Iterator[str]:
    status = schedule_status_of(schedules, schedule, now)
    yield schedule.name + " (a rehearsal: nothing is rented)" * schedule.rehearse
    alike = [list(each) for _, each in groupby(nights, lambda night: (night.state, night.reason, night.runs))]
    if (hidden := sum(map(len, alike[:-LINES_FOR_A_SCHEDULE]))) > 0:
        yield f"- {hidden} earlier ones are in `orchestrate schedule history`."
    for first, *more in alike[-LINES_FOR_A_SCHEDULE:]:
        when = f"{first.due:%a %d %b %H:%M}" + f" and {len(more)} more" * bool(more)
        yield f"- {when}: {night_in_words(first)}"
    budget = f" of {dollars(schedule.monthly_budget)}" if schedule.monthly_budget else ""
    following = f"Next: {status.next[0]:%a %d %b %H:%M}." if status.next else "It is paused."
    yield f"{'' if nights else 'Nothing was due. '}This month: {dollars(status.month_usd)}{budget}. {following}"


def night_in_words(night: NightStatus) -> str:
    what = night.sweep or night.run
    said = WORDS.get(night.state, night.state) + (f" ({what}, {dollars(night.usd)})" if what else "")
    said += f": {' '.join(night.reason.split()).rstrip('.')}." if night.reason else "."
    return said + (f" Published at {night.url}" if night.url else "")
