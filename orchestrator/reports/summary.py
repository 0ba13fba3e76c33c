"""Adds up what runs have cost. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from functools import cache

from orchestrator.base.errors import quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import counted
from orchestrator.job.values import InvalidValue, pick, read_line
from orchestrator.reports.period import midnight
from orchestrator.run.attempt import ON_DEMAND
from orchestrator.run.costs import DIGITS, PARTS, AttemptCosts, RunCosts, Split, split_of, total_of

UNTAGGED = "(none)"

Charge = tuple[RunCosts, Split]
"""A run, and what one of its attempts or a part of one has cost."""


class Group(Split):
    """The costs that share a provider, GPU, job, day or tag."""

    key: str
    runs: int


class Elsewhere(Frozen):
    """What our work would have cost in another place. It covers the attempts for which that place had a price."""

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
    """What runs have cost in a period: in all, by what it paid for, by group, by day and by run."""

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
    """Read what to group by: `provider`, `gpu`, `job`, `day` or `tag:KEY`."""
    kind, colon, key = by.partition(":")
    if kind.strip().lower() != "tag":
        return pick(by, ("provider", "gpu", "job", "day", "tag:KEY"))
    if not (colon and key):
        raise InvalidValue(f"{quoted(by)} names no tag", "write it like tag:project")
    read_line(by)
    return f"tag:{key}"


def make_report(
    costs: Iterable[RunCosts], since: datetime | None, until: datetime | None, by: str, rehearsals: bool, now: datetime
) -> Report:
    """Add up the part of the runs' costs that lies in a period. Rehearsals count only if asked for."""
    since_s = since.timestamp() if since else -math.inf
    until_s = until.timestamp() if until else math.inf
    clipped = (_clip_run(run, since_s, until_s) for run in costs)
    in_period = [run for run in clipped if run]
    runs = [run for run in in_period if rehearsals or not run.rehearsal]
    attempts = [attempt for run in runs for attempt in run.attempts]
    split = Split(**total_of(runs))
    days = _group_by_day(runs, since_s, until_s)
    confirmed_usd = _sum(attempt.usd for attempt in attempts if attempt.confirmed)
    return Report(
        total_usd=split.usd,
        confirmed_usd=confirmed_usd,
        estimated_usd=round(split.usd - confirmed_usd, DIGITS),
        split=split,
        since=since,
        until=until,
        made_at=now,
        rehearsed_usd=_sum(run.usd for run in runs if run.rehearsal),
        by=by,
        groups=days if by == "day" else _group_by(by, runs),
        days=days,
        elsewhere=_compare_elsewhere(attempts),
        runs=tuple(runs),
        notes=tuple(_notes(runs, rehearsals_left_out=len(in_period) - len(runs))),
    )


def _sum(amounts: Iterable[float]) -> float:
    return round(math.fsum(amounts), DIGITS)


def _clip_run(run: RunCosts, since_s: float, until_s: float) -> RunCosts | None:
    """Cut a run's costs down to a period. It is None if the run neither began nor had an attempt in it."""
    attempts = []
    is_whole = True
    for attempt in run.attempts:
        clipped = _clip_attempt(attempt, since_s, until_s)
        if clipped is not attempt:
            is_whole = False
        if clipped:
            attempts.append(clipped)
    if not attempts and not since_s <= run.created_at.timestamp() < until_s:
        return None
    if is_whole:
        return run
    return run.but(attempts=tuple(attempts), **total_of(attempts))


def _clip_attempt(attempt: AttemptCosts, since_s: float, until_s: float) -> AttemptCosts | None:
    """Cut an attempt's costs down to a period, by time, so that periods which meet add up exactly."""
    start_s = attempt.started_at.timestamp()
    end_s = attempt.billed_until.timestamp()
    if since_s <= start_s < until_s and end_s <= until_s:
        return attempt
    if start_s >= until_s or end_s <= since_s:
        return None
    share_at_since = max(since_s - start_s, 0) / (end_s - start_s)
    share_at_until = min((until_s - start_s) / (end_s - start_s), 1)

    def clip(usd: float) -> float:
        return round(round(usd * share_at_until, DIGITS) - round(usd * share_at_since, DIGITS), DIGITS)

    elsewhere_usd = {place: clip(usd) for place, usd in attempt.elsewhere_usd.items()}
    return attempt.but(elsewhere_usd=elsewhere_usd, **split_of(clip(getattr(attempt, part)) for part in PARTS))


def _group_key(by: str, run: RunCosts, attempt: AttemptCosts) -> str:
    match by:
        case "provider":
            return attempt.provider
        case "gpu":
            return attempt.gpu
        case "job":
            return run.name
    return run.tags.get(by.removeprefix("tag:"), UNTAGGED)


def _group_by(by: str, runs: Sequence[RunCosts]) -> tuple[Group, ...]:
    """Add up the attempts of each provider, GPU, job or tag, dearest first."""
    charges: dict[str, list[Charge]] = defaultdict(list)
    for run in runs:
        for attempt in run.attempts:
            charges[_group_key(by, run, attempt)].append((run, attempt))
    groups = [_add_up(key, charges[key]) for key in charges]
    return tuple(sorted(groups, key=lambda group: (-group.usd, group.key)))


def _group_by_day(runs: Sequence[RunCosts], since_s: float, until_s: float) -> tuple[Group, ...]:
    """Add up each of this computer's days. An attempt that runs past midnight is shared out by time."""

    @cache
    def end_of(day: date) -> float:
        return midnight(day + timedelta(days=1)).timestamp()

    charges: dict[date, list[Charge]] = defaultdict(list)
    for run in runs:
        for attempt in run.attempts:
            start_s = max(attempt.started_at.timestamp(), since_s)
            end_s = min(attempt.billed_until.timestamp(), until_s)
            day = date.fromtimestamp(start_s)  # noqa: DTZ012 - the local day is meant
            rest = attempt
            while end_of(day) < end_s:
                share = (end_of(day) - start_s) / (end_s - start_s)
                piece = Split(**split_of(getattr(rest, part) * share for part in PARTS))
                charges[day].append((run, piece))
                rest = rest.but(**split_of(getattr(rest, part) - getattr(piece, part) for part in PARTS))
                start_s = end_of(day)
                day += timedelta(days=1)
            charges[day].append((run, rest))
    return tuple(_add_up(str(day), charges[day]) for day in sorted(charges))


def _add_up(key: str, charges: Sequence[Charge]) -> Group:
    return Group(key=key, runs=len({run.id for run, _ in charges}), **total_of(split for _, split in charges))


def _compare_elsewhere(attempts: Sequence[AttemptCosts]) -> tuple[Elsewhere, ...]:
    """Compare what was paid with on demand, and then with each provider."""
    priced_at: dict[str, list[AttemptCosts]] = defaultdict(list)
    for attempt in attempts:
        for place in attempt.elsewhere_usd:
            priced_at[place].append(attempt)
    comparisons = []
    for place in sorted(priced_at, key=lambda place: (place != ON_DEMAND, place)):
        priced = priced_at[place]
        usd = _sum(attempt.elsewhere_usd[place] for attempt in priced)
        paid_usd = _sum(attempt.usd for attempt in priced)
        comparisons.append(
            Elsewhere(
                where=place,
                usd=usd,
                paid_usd=paid_usd,
                saved_usd=round(usd - paid_usd, DIGITS),
                attempts=len(priced),
                bundled_usd=_sum(attempt.elsewhere_usd[place] for attempt in priced if place in attempt.bundled_prices),
            )
        )
    return tuple(comparisons)


def _notes(runs: Sequence[RunCosts], rehearsals_left_out: int) -> Iterator[str]:
    if rehearsals_left_out:
        yield f"{counted(rehearsals_left_out, 'rehearsal')} left out. --rehearsals counts them too."
    going = sum(run.state in {"pending", "running"} for run in runs)
    if going:
        yield f"{counted(going, 'run')} still going, and counted up to now."
