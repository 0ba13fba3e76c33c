"""Where a run's dollars went. No I/O. The keys of these models are part of `report --json`."""

import math
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Market
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run, State
from orchestrator.store.records import MACHINES_FAULT, EndReason

DIGITS = 6
"""Every amount is rounded to millionths of a dollar before it is added to another, so sums are exact."""
PARTS = ("training_usd", "startup_usd", "redone_usd", "failed_usd", "storage_usd")

_INTERRUPTIONS = {*MACHINES_FAULT, EndReason.MOVED}
_NO_FAILURE = {
    *(None, EndReason.SUCCEEDED, EndReason.PREEMPTED, EndReason.MOVED, EndReason.CANCELLED),
    *(EndReason.BUDGET, EndReason.DEADLINE, EndReason.TIME_LIMIT),
}


class Split(Frozen):
    usd: float
    """The sum of the five parts."""
    training_usd: float
    """Steps that were kept."""
    startup_usd: float
    """A machine's time before its first step, and after its attempt."""
    redone_usd: float
    """Steps that were lost."""
    failed_usd: float
    """Failed runs, attempts that failed with nothing kept, and machines that could not be deleted in time."""
    storage_usd: float
    """The machine's disk, address and traffic, and requests to the store."""


class AttemptCosts(Split):
    number: int
    provider: str
    instance: str
    gpu: str
    gpu_count: int
    region: str | None
    market: Market
    usd_per_hour: float
    started_at: datetime
    billed_until: datetime
    resumed_from: int
    last_step: int
    kept_steps: int
    end_reason: EndReason | None
    confirmed: bool
    """Whether the amount is from the provider's bill. Otherwise it is price times time."""
    elsewhere_usd: dict[str, float]
    """The same work on each other provider, and under `on_demand` on this machine without spot."""
    bundled_prices: tuple[str, ...]
    """Those of them for which only the snapshot's price was known."""


class RunCosts(Split):
    id: str
    name: str
    tags: dict[str, str]
    model: str
    state: State
    rehearsal: bool
    created_at: datetime
    attempts: tuple[AttemptCosts, ...]

    @property
    def until(self) -> datetime:
        return max((self.created_at, *(each.billed_until for each in self.attempts)))


class Stretches(NamedTuple):
    """The seconds of an attempt, in their order."""

    starting_s: float
    kept_s: float
    lost_s: float
    ending_s: float
    kept_steps: int
    is_failure: bool


def split_of(parts: Iterable[float]) -> dict[str, Any]:
    """The fields of a `Split`."""
    rounded = [round(each, DIGITS) for each in parts]
    return {"usd": round(sum(rounded), DIGITS), **dict(zip(PARTS, rounded, strict=True))}


def total_of(splits: Iterable[Split]) -> dict[str, Any]:
    rows = [vars(each) for each in splits]
    return split_of(math.fsum([row[part] for row in rows]) for part in PARTS)


def costs_of(run: Run, now: datetime) -> RunCosts:
    attempts, needs_a_start = [], True
    for attempt, times in zip(run.attempts, stretches_of(run, now), strict=True):
        # Elsewhere too, the job would have started once, and again after each failure or stop of its own.
        is_own = attempt.end_reason not in _INTERRUPTIONS and attempt.existed and not attempt.is_standby
        starts = needs_a_start and (is_own or times.kept_s + times.lost_s > 0)
        needs_a_start = is_own or (needs_a_start and not starts)
        overhead_s = times.starting_s * starts + times.ending_s * is_own * (not attempt.overrun_usd(now))
        attempts.append(_attempt_costs(attempt, times, overhead_s, times.kept_s + times.lost_s * is_own, now))
    return RunCosts(
        **total_of(attempts),
        id=run.id,
        name=run.name,
        tags=run.job.tags,
        model=run.workload.subject,
        state=run.state,
        rehearsal=run.rehearsal,
        created_at=run.created_at,
        attempts=tuple(attempts),
    )


def stretches_of(run: Run, now: datetime) -> Iterator[Stretches]:
    for attempt, kept_until in zip(run.attempts, _kept_until(run), strict=True):
        paid_until = max(attempt.billed_until or now, attempt.started_at)
        ended_at = max(min(attempt.ended_at or now, paid_until), attempt.started_at)
        began_at = max(min(attempt.began_at or ended_at, ended_at), attempt.started_at)
        steps = attempt.last_step - attempt.resumed_from
        kept = min(max(kept_until - attempt.resumed_from, 0), steps)
        # A command of the user's may count no steps.
        share = kept / steps if steps else attempt.end_reason in {None, EndReason.SUCCEEDED}
        working_s = (ended_at - began_at).total_seconds()
        yield Stretches(
            starting_s=(began_at - attempt.started_at).total_seconds(),
            kept_s=working_s * share,
            lost_s=working_s * (1 - share),
            ending_s=(paid_until - ended_at).total_seconds(),
            kept_steps=int(kept),
            is_failure=run.state == "failed" or (attempt.end_reason not in _NO_FAILURE and not kept),
        )


def _kept_until(run: Run) -> list[float]:
    """For each attempt, the last step that no later one has had to do again."""
    found, least = [], math.inf
    for attempt in reversed(run.attempts):
        is_whole = attempt.end_reason in {None, EndReason.SUCCEEDED}
        found.append(least if is_whole or least < math.inf else attempt.saved_step)
        if attempt.heartbeat and attempt.heartbeat.resumed_from is not None:
            least = min(least, attempt.resumed_from)
    return found[::-1]


def _attempt_costs(attempt: Attempt, times: Stretches, overhead_s: float, work_s: float, now: datetime) -> AttemptCosts:
    offer, held_s = attempt.offer, sum(times[:4])
    overrun_s = min(3600 * attempt.overrun_usd(now) / (attempt.usd_per_hour or 1), times.ending_s)
    seconds = (times.kept_s, times.starting_s + times.ending_s - overrun_s, times.lost_s, overrun_s)
    parts = [each * offer.usd_per_hour / 3600 for each in ((0, 0, 0, held_s) if times.is_failure else seconds)]
    parts.append(held_s * attempt.disk_usd_per_hour / 3600)
    if (billed := attempt.confirmed_usd) is not None:
        parts = [each * billed / sum(parts) for each in parts] if sum(parts) else [0, 0, 0, billed, 0]
    parts[-1] = attempt.usd(now) - sum(parts[:-1])
    return AttemptCosts(
        **split_of(parts),
        **{key: getattr(offer, key) for key in ("provider", "instance", "gpu", "gpu_count", "region", "market")},
        number=attempt.number,
        usd_per_hour=offer.usd_per_hour,
        started_at=attempt.started_at,
        billed_until=max(attempt.billed_until or now, attempt.started_at),
        resumed_from=attempt.resumed_from,
        last_step=attempt.last_step,
        kept_steps=times.kept_steps,
        end_reason=attempt.end_reason,
        confirmed=billed is not None,
        elsewhere_usd={
            name: round((overhead_s + work_s * quote.slowdown) * quote.usd_per_hour / 3600, DIGITS)
            for name, quote in attempt.quotes.items()
        },
        bundled_prices=tuple(name for name, quote in attempt.quotes.items() if quote.price_source == "snapshot"),
    )
