"""Durations, deadlines and intervals, read the way that people type them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Annotated, Any

from pydantic import PlainSerializer, WithJsonSchema

from orchestrator.base.errors import quoted
from orchestrator.job.values import InvalidValue, read_scalar, read_with

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d{1,9}(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) ?"
_LONGEST_S = 366 * 86400


def read_duration(value: Any, example: str = "90m, 8h or 1h30m") -> timedelta:
    """Read a duration such as `90m`, `1h30m` or `1:30:00`. `example` goes into the fix for a wrong one."""
    if isinstance(value, timedelta):
        return value
    text = read_scalar(value, example).lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        raise InvalidValue(f"{text} is ambiguous without a unit", f"write {text}s, {text}m or {text}h")
    short = re.fullmatch(r"(\d+):(\d\d)", text)
    if short:
        large, small = short.groups()
        raise InvalidValue(f"{text} is ambiguous", f"write {large}h{small}m or {large}m{small}s")
    text = re.sub(r"^(\d+):([0-5]\d):([0-5]\d)$", r"\1h\2m\3s", text)
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise InvalidValue(f"{quoted(value)} is not a duration", f"write it like {example}")
    seconds = sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(_PART, text))
    if not 0 < seconds <= _LONGEST_S:
        raise InvalidValue(f"{quoted(value)} is not between a second and a year", f"write it like {example}")
    return timedelta(seconds=seconds)


def _read_deadline(value: Any) -> timedelta | datetime:
    """Read a duration or a time. A time without a zone is this computer's, and a time of day means the next one."""
    example = "8h, 07:30, 6pm or 2027-01-15 07:30"
    if isinstance(value, timedelta):
        return value
    text = " ".join(read_scalar(value, example).split())
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        raise InvalidValue(f"{text} has no time of day", f"write {text} 07:30")
    try:
        if re.match(r"\d{4}-", text):
            return _read_timestamp(text)
        day, _, rest = text.lower().partition(" ")
        if day in {"today", "tomorrow", "at"}:
            clock = time_of_day(rest.removeprefix("at "), is_sure=True)
        else:
            day = ""
            clock = time_of_day(text)
        if clock:
            return _next_time(day, clock)
    except (ValueError, OverflowError):
        raise InvalidValue(f"{quoted(value)} is not a time", f"write it like {example}") from None
    short = re.fullmatch(r"(\d):([0-5]\d)", text)
    if short:
        durations = short.expand(r"\1h\2m or \1m\2s")
        raise InvalidValue(f"{text} is ambiguous", f"write {durations}, or 0{text} for the time of day")
    return read_duration(value, example)


def _read_timestamp(text: str) -> datetime:
    """Read ISO 8601, which may have a space before its zone, and UTC in place of Z."""
    text = re.sub(r" ?(UTC|Z)$", "Z", text.upper())
    text = re.sub(r" (?=[+-])", "", text)
    return datetime.fromisoformat(text).astimezone()


def time_of_day(text: str, *, is_sure: bool = False) -> time | None:
    """Read a time of day such as `07:30` or `6pm`. None if the text is something else.

    Unless `is_sure`, that includes what could be a duration too, like 7:30. Raises `ValueError` for one like 25:00.
    """
    found = re.fullmatch(r"(\d\d?)(?::([0-5]\d))? ?(am|pm)?", text.strip().lower())
    if not found:
        return None
    hour, minute, am_or_pm = found.groups()
    if am_or_pm:
        if not 1 <= int(hour) <= 12:
            raise ValueError
        first_hour = 12 if am_or_pm == "pm" else 0
        return time(first_hour + int(hour) % 12, int(minute or 0))
    if minute and (is_sure or len(hour) == 2):
        return time(int(hour), int(minute))
    return None


def _next_time(day: str, clock: time) -> datetime:
    now = datetime.now().astimezone()
    today, tomorrow = (datetime.combine(now.date() + timedelta(days=days), clock).astimezone() for days in (0, 1))
    return today if day == "today" or (day != "tomorrow" and today > now) else tomorrow


def _read_time_of_day(value: Any) -> time:
    with suppress(ValueError):
        clock = time_of_day(read_scalar(value, "08:00"), is_sure=True)
        if clock:
            return clock
    raise InvalidValue(f"{quoted(value)} is not a time of day", "write it like 08:00 or 8am")


def _deadline_text(deadline: timedelta | datetime) -> str:
    if isinstance(deadline, datetime):
        return deadline.isoformat()
    return f"{deadline.total_seconds():.10g}s"


@dataclass(frozen=True)
class Interval:
    """How often to save. With neither field set, the agent decides."""

    steps: int | None = None
    seconds: float | None = None

    def __str__(self) -> str:
        if self.steps:
            return f"{self.steps} steps"
        return f"{self.seconds:.10g}s" if self.seconds else "auto"


def _read_interval(value: Any) -> Interval:
    example = "auto, 10m or 50 steps"
    text = read_scalar(value, example).lower()
    if text == "auto":
        return Interval()
    if text.isdecimal():
        raise InvalidValue(f"{text} is ambiguous without a unit", f"write {text} steps, {text}s or {text}m")
    steps = re.fullmatch(r"([1-9]\d{0,8}) ?steps?", text)
    if steps:
        return Interval(steps=int(steps[1]))
    return Interval(seconds=read_duration(value, example).total_seconds())


Duration = Annotated[
    timedelta,
    read_with(read_duration),
    PlainSerializer(lambda duration: f"{duration.total_seconds():.10g}s"),
    WithJsonSchema({"type": "string"}),
]
Deadline = Annotated[
    timedelta | datetime, read_with(_read_deadline), PlainSerializer(_deadline_text), WithJsonSchema({"type": "string"})
]
Every = Annotated[Interval, read_with(_read_interval), PlainSerializer(str), WithJsonSchema({"type": "string"})]
TimeOfDay = Annotated[time, read_with(_read_time_of_day)]
