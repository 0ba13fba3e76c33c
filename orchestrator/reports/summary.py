"""Adds up what runs have cost. No I/O."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from functools import cache

from orchestrator.base.errors import quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import counted
from orchestrator.job.values import Wrong, pick, read_line
from orchestrator.reports.period import midnight
from orchestrator.run.attempt import ON_DEMAND
from orchestrator.run.costs import DIGITS, PARTS, AttemptCosts, RunCosts, Split, split_of, total_of

UNTAGGED = "(none)"

Line = tuple[RunCosts, AttemptCosts]


class Group(Split):
    key: str
    runs: int


class Elsewhere(Frozen):
    """The work of the attempts for which that choice had a price."""

    where: str
    """A provider, or `on_demand`."""
    usd: float
    paid_usd: float
    saved_usd: float
    """Negative if we came out worse."""
    attempts: int
    bundled_usd: float
    """The part of `usd` for which only the snapshot's prices were known."""


class Report(Frozen):
    total_usd: float
    confirmed_usd: float
    """From providers' bills."""
    estimated_usd: float
    split: Split
    since: datetime | None
    until: datetime | None
    made_at: datetime
    rehearsed_usd: float
    """The part of the total that was never spent."""
    by: str
    groups: tuple[Group, ...]
    days: tuple[Group, ...]
    elsewhere: tuple[Elsewhere, ...]
    runs: tuple[RunCosts, ...]
    """With the part of each attempt that lies in the period."""
    notes: tuple[str, ...]
    undeleted: tuple[str, ...] = ()
    """A warning for each machine that should be gone, and may still be billed, whatever the period."""


def read_grouping(by: str) -> str:
    kind, colon, key = by.partition(":")
    if kind.strip().lower() != "tag":
        return pick(by, ("provider", "gpu", "job", "day", "tag:KEY"))
    if not (colon and key):
        raise Wrong(f"{quoted(by)} names no tag", "write it like tag:project")
    read_line(by)
    return f"tag:{key}"


def make_report(
    costs: Iterable[RunCosts], since: datetime | None, until: datetime | None, by: str, rehearsals: bool, now: datetime
) -> Report:
    first, last = since.timestamp() if since else -math.inf, until.timestamp() if until else math.inf
    within = [clipped for run in costs if (clipped := _run_within(run, first, last))]
    runs = [run for run in within if rehearsals or not run.rehearsal]
    lines = [(run, attempt) for run in runs for attempt in run.attempts]
    split, days = Split(**total_of(runs)), _by_day(lines, first, last)
    confirmed = _sum(attempt.usd for _, attempt in lines if attempt.confirmed)
    return Report(
        total_usd=split.usd,
        confirmed_usd=confirmed,
        estimated_usd=round(split.usd - confirmed, DIGITS),
        split=split,
        since=since,
        until=until,
        made_at=now,
        rehearsed_usd=_sum(run.usd for run in runs if run.rehearsal),
        by=by,
        groups=days if by == "day" else _grouped(lines, _key_of(by)),
        days=days,
        elsewhere=_elsewhere([attempt for _, attempt in lines]),
        runs=tuple(runs),
        notes=tuple(_notes(runs, len(within) - len(runs))),
    )


def _sum(amounts: Iterable[float]) -> float:
    return round(math.fsum(amounts), DIGITS)


def _run_within(run: RunCosts, first: float, last: float) -> RunCosts | None:
    attempts = tuple(clipped for each in run.attempts if (clipped := _attempt_within(each, first, last)))
    if not attempts and not first <= run.created_at.timestamp() < last:
        return None
    is_whole = len(attempts) == len(run.attempts) and all(a is b for a, b in zip(attempts, run.attempts, strict=True))
    return run if is_whole else run.but(attempts=attempts, **total_of(attempts))


def _attempt_within(attempt: AttemptCosts, first: float, last: float) -> AttemptCosts | None:
    """One that crosses an end is shared out by time, so that periods which meet add up exactly."""
    start, end = attempt.started_at.timestamp(), attempt.billed_until.timestamp()
    if first <= start < last and end <= last:
        return attempt
    if start >= last or end <= first:
        return None
    before, through = max(first - start, 0) / (end - start), min((last - start) / (end - start), 1)

    def part(usd: float) -> float:
        return round(round(usd * through, DIGITS) - round(usd * before, DIGITS), DIGITS)

    elsewhere = {name: part(usd) for name, usd in attempt.elsewhere_usd.items()}
    return attempt.but(elsewhere_usd=elsewhere, **split_of(part(getattr(attempt, name)) for name in PARTS))


def _key_of(by: str) -> Callable[[Line], str]:
    match by:
        case "provider":
            return lambda line: line[1].provider
        case "gpu":
            return lambda line: line[1].gpu
        case "job":
            return lambda line: line[0].name
    return lambda line: line[0].tags.get(by.removeprefix("tag:"), UNTAGGED)


def _grouped(lines: Sequence[Line], key_of: Callable[[Line], str]) -> tuple[Group, ...]:
    groups: dict[str, list[Line]] = defaultdict(list)
    for line in lines:
        groups[key_of(line)].append(line)
    return tuple(sorted((_group(key, each) for key, each in groups.items()), key=lambda each: (-each.usd, each.key)))


def _group(key: str, lines: Sequence[tuple[RunCosts, Split]]) -> Group:
    return Group(key=key, runs=len({run.id for run, _ in lines}), **total_of(split for _, split in lines))


def _by_day(lines: Sequence[Line], first: float, last: float) -> tuple[Group, ...]:
    """This computer's days. An attempt that runs past midnight is shared out by time."""
    ends_at = cache(lambda day: midnight(day + timedelta(days=1)).timestamp())
    days: dict[date, list[tuple[RunCosts, Split]]] = defaultdict(list)
    for run, attempt in lines:
        start, end = max(attempt.started_at.timestamp(), first), min(attempt.billed_until.timestamp(), last)
        day, left = date.fromtimestamp(start), attempt  # noqa: DTZ012 - the local day is meant
        while ends_at(day) < end:
            share = (ends_at(day) - start) / (end - start)
            piece = Split(**split_of(getattr(left, name) * share for name in PARTS))
            days[day].append((run, piece))
            left = left.but(**split_of(getattr(left, name) - getattr(piece, name) for name in PARTS))
            start, day = ends_at(day), day + timedelta(days=1)
        days[day].append((run, left))
    return tuple(_group(str(day), days[day]) for day in sorted(days))


def _elsewhere(attempts: Sequence[AttemptCosts]) -> tuple[Elsewhere, ...]:
    found = []
    for where in sorted({name for each in attempts for name in each.elsewhere_usd}, key=lambda n: (n != ON_DEMAND, n)):
        priced = [each for each in attempts if where in each.elsewhere_usd]
        usd, paid = _sum(each.elsewhere_usd[where] for each in priced), _sum(each.usd for each in priced)
        bundled = _sum(each.elsewhere_usd[where] for each in priced if where in each.bundled_prices)
        saved = round(usd - paid, DIGITS)
        found.append(
            Elsewhere(where=where, usd=usd, paid_usd=paid, saved_usd=saved, attempts=len(priced), bundled_usd=bundled)
        )
    return tuple(found)


def _notes(runs: Sequence[RunCosts], left_out: int) -> Iterator[str]:
    if left_out:
        yield f"{counted(left_out, 'rehearsal')} left out. --rehearsals counts them too."
    if going := sum(run.state in {"pending", "running"} for run in runs):
        yield f"{counted(going, 'run')} still going, and counted up to now."
