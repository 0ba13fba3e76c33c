"""The ends of a report's period, as people type them."""

import re
from datetime import date, datetime, time, timedelta

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.job.times import read_duration
from orchestrator.job.values import Wrong

When = datetime | date | str | None

_EXAMPLE = "2026-11-01, 2026-11, '2026-11-01 18:00', yesterday or 7d"


def read_period(since: When, until: When, now: datetime) -> tuple[datetime | None, datetime | None]:
    """A day or a month counts whole at either end. Times without a zone are this computer's."""
    first = None if since is None else _span(since, now, "--since")[0]
    last = None if until is None else _span(until, now, "--until")[1]
    if first and last and first >= last:
        raise BadInput(Mistake("is not after --since", "give a later time", "--until"))
    return first, last


def midnight(day: date) -> datetime:
    return datetime.combine(day, time()).astimezone()


def _span(when: datetime | date | str, now: datetime, flag: str) -> tuple[datetime, datetime]:
    text, today = " ".join(str(when).lower().split()), now.astimezone().date()
    text = {"today": str(today), "yesterday": str(today - timedelta(days=1))}.get(text, text)
    try:
        if re.fullmatch(r"\d{4}-\d\d", text):
            first = date.fromisoformat(f"{text}-01")
            return midnight(first), midnight((first + timedelta(days=31)).replace(day=1))
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            return midnight(day := date.fromisoformat(text)), midnight(day + timedelta(days=1))
        if re.match(r"\d{4}-", text):
            moment = datetime.fromisoformat(text.upper()).astimezone()
        elif back := re.fullmatch(r"([1-9]\d{0,3}) ?(?:d(?:ays?)?|(w)(?:eeks?)?)(?: ago)?", text):
            moment = (now - timedelta(days=int(back[1]) * (7 if back[2] else 1))).astimezone()
        else:
            moment = (now - read_duration(text.removesuffix(" ago"))).astimezone()
    except (Wrong, ValueError, OverflowError, OSError):
        raise BadInput(Mistake(f"{quoted(when)} is not a time", f"write it like {_EXAMPLE}", flag)) from None
    return moment, moment
