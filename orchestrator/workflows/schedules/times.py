"""When a schedule is due. A local time that comes twice counts once, and one that is skipped counts after the gap."""

import math
import zoneinfo
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from orchestrator.base.errors import quoted
from orchestrator.base.wording import closest
from orchestrator.job.times import read_duration, time_of_day
from orchestrator.job.values import InvalidValue

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}
_EXAMPLE = "write minute, hour, day, month and weekday, in quotes, like '0 2 * * *' for 02:00 each day"


def read_cron(text: str) -> str:
    """Read a cron expression or a nickname such as @daily into five fields. Raises `InvalidValue`."""
    cron = " ".join(_NICKNAMES.get(text.strip().lower(), text).split())
    fields = len(cron.split())
    if fields != 5:
        raise InvalidValue(f"{quoted(text)} has {fields} fields, not 5", _EXAMPLE)
    try:
        next(CronSim(cron, datetime.now(UTC)))
    except CronSimError as error:
        raise InvalidValue(f"{quoted(text)} has a {str(error).lower()}", _EXAMPLE) from None
    except ValueError:
        raise InvalidValue(f"{quoted(text)} has a number that is too large", _EXAMPLE) from None
    except StopIteration:
        raise InvalidValue(f"{quoted(text)} never comes", _EXAMPLE) from None
    return cron


def read_zone(text: str | None) -> str:
    """Read the name of a time zone into its IANA spelling. Without a name, it is this computer's zone."""
    if text is None:
        from tzlocal import get_localzone_name

        with suppress(LookupError, OSError, ValueError):
            text = get_localzone_name()
    known = {name.casefold(): name for name in zoneinfo.available_timezones() - {"localtime", "Factory"}}
    typed = (text or "").strip().replace(" ", "_").casefold()
    if typed in known:
        return known[typed]
    cities = {name.rpartition("/")[2]: name for name in sorted(known.values())}
    guess = closest(typed, known.values()) or cities.get(closest(typed, cities) or "")
    problem = f"{quoted(text)} is not an IANA time zone" if text else "this computer's zone has no name"
    raise InvalidValue(problem, f"did you mean {guess}?" if guess else "write it like Europe/Berlin or UTC")


def read_finish_by(text: Any) -> str:
    """Read `--finish-by` into a time of day as HH:MM, or a duration in seconds such as 3600s."""
    try:
        clock = time_of_day(str(text), is_sure=True)
    except ValueError:
        raise InvalidValue(f"{quoted(text)} is not a time", "write it like 07:00, 7am or 5h") from None
    if clock:
        return f"{clock:%H:%M}"
    duration = read_duration(text, "07:00, 7am or 5h")
    return f"{math.ceil(duration.total_seconds())}s"


def describe_cron(cron: str) -> str:
    """Say a cron expression in words."""
    return CronSim(cron, datetime.now(UTC)).explain()


def due_times(cron: str, zone: str, after: datetime) -> Iterator[datetime]:
    """Yield the due times that follow `after`. They are in UTC, in which alone two times of a repeated hour differ."""
    previous = after
    for local in CronSim(cron, after.astimezone(ZoneInfo(zone)).replace(tzinfo=None)):
        due = to_utc(local, zone)
        if due > previous:
            yield due
            previous = due


def to_utc(local: datetime, zone: str) -> datetime:
    """Convert a time on the clocks of `zone` to UTC. One that the clocks skip becomes the first after the gap."""
    while True:
        moment = local.replace(tzinfo=ZoneInfo(zone), fold=0).astimezone(UTC)
        if moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None) == local:
            return moment
        local = local.replace(second=0, microsecond=0) + timedelta(minutes=1)


def finish_time(finish_by: str, zone: str, due: datetime) -> datetime:
    """Work out a night's deadline, from what `read_finish_by` has returned."""
    if ":" not in finish_by:
        return due + read_duration(finish_by)
    clock = time.fromisoformat(finish_by)
    return next(due_times(f"{clock.minute} {clock.hour} * * *", zone, due))
