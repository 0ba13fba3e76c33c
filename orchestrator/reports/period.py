"""The ends of a report's period, as people type them."""

import re
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.job.times import read_duration
from orchestrator.job.values import InvalidValue

When = datetime | date | str | None

_EXAMPLE = "2026-11-01, 2026-11, '2026-11-01 18:00', yesterday or 7d"
_DAYS_OR_WEEKS = re.compile(r"(?P<count>[1-9]\d{0,3}) ?(?:d(?:ays?)?|(?P<weeks>w)(?:eeks?)?)(?: ago)?")


class _Span(NamedTuple):
    """A month, a day, or a moment, which starts and ends at once."""

    start: datetime
    end: datetime


def read_period(since: When, until: When, now: datetime) -> tuple[datetime | None, datetime | None]:
    """Read `--since` and `--until` as a period's start and end.

    A day or a month counts whole at either end. Times without a zone are this computer's.
    """
    start = None if since is None else _read_span(since, now, "--since").start
    end = None if until is None else _read_span(until, now, "--until").end
    if start and end and start >= end:
        raise BadInput(Mistake("is not after --since", "give a later time", "--until"))
    return start, end


def midnight(day: date) -> datetime:
    """Give the moment at which a day starts, in this computer's zone."""
    return datetime.combine(day, time()).astimezone()


def _read_span(when: datetime | date | str, now: datetime, flag: str) -> _Span:
    today = now.astimezone().date()
    named_days = {"today": str(today), "yesterday": str(today - timedelta(days=1))}
    text = " ".join(str(when).lower().split())
    text = named_days.get(text, text)
    try:
        if re.fullmatch(r"\d{4}-\d\d", text):
            month = date.fromisoformat(f"{text}-01")
            next_month = (month + timedelta(days=31)).replace(day=1)
            return _Span(midnight(month), midnight(next_month))
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            day = date.fromisoformat(text)
            return _Span(midnight(day), midnight(day + timedelta(days=1)))
        if re.match(r"\d{4}-", text):
            moment = datetime.fromisoformat(text.upper()).astimezone()
        else:
            moment = (now - _read_age(text)).astimezone()
    except (InvalidValue, ValueError, OverflowError, OSError):
        raise BadInput(Mistake(f"{quoted(when)} is not a time", f"write it like {_EXAMPLE}", flag)) from None
    return _Span(moment, moment)


def _read_age(text: str) -> timedelta:
    """Read how long ago something was. Days and weeks may reach back further than a job's durations."""
    match = _DAYS_OR_WEEKS.fullmatch(text)
    if not match:
        return read_duration(text.removesuffix(" ago"))
    count = int(match["count"])
    return timedelta(weeks=count) if match["weeks"] else timedelta(days=count)
