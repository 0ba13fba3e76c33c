"""Where a run's dollars went. No I/O. The keys of these models are part of `report --json`."""

import math
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Literal, NamedTuple

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Market
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run, State
from orchestrator.run.status import standing_of
from orchestrator.store.records import MACHINES_FAULT, EndReason

DIGITS = 6
"""Every amount is rounded to millionths of a dollar before it is added to another, so sums are exact."""
PARTS = ("training_usd", "startup_usd", "redone_usd", "failed_usd", "storage_usd")

_INTERRUPTIONS = {*MACHINES_FAULT, EndReason.MOVED, EndReason.TOKEN_EXPIRED}
_NO_FAILURE = {
    *(None, EndReason.SUCCEEDED, EndReason.PREEMPTED, EndReason.MOVED, EndReason.CANCELLED),
    *(EndReason.BUDGET, EndReason.DEADLINE, EndReason.TIME_LIMIT, EndReason.TOKEN_EXPIRED),
}


class Split(Frozen):
    """An amount, parted by what it paid for."""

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
    """What one attempt has cost, and what its work would have cost elsewhere."""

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


class TokenCost(Frozen):
    """What a run has trained on, and at what price. It covers the whole run, whatever a report's period."""

    tokens: int
    """In the steps that were kept, with prompts and without padding."""
    usd_per_million_tokens: float
    """With all that the run has cost."""
    estimate: Literal["measured", "predicted"]
    """Measured if the trainer has counted the tokens of every attempt that kept a step."""


class RunCosts(Split):
    """What a run has cost, attempt by attempt."""

    id: str
    name: str
    tags: dict[str, str]
    model: str
    state: State
    standing: str | None = None
    """As in a run's status. Null if an earlier release has worked out its costs."""
    rehearsal: bool
    created_at: datetime
    attempts: tuple[AttemptCosts, ...]
    token_cost: TokenCost | None = None
    """Null for a user's own command, and until a step is kept."""

    @property
    def until(self) -> datetime:
        return max((self.created_at, *(attempt.billed_until for attempt in self.attempts)))


class Stretches(NamedTuple):
    """The seconds of an attempt, in their order."""

    starting_s: float
    kept_s: float
    lost_s: float
    ending_s: float
    kept_steps: int
    is_failure: bool


def split_of(parts: Iterable[float]) -> dict[str, Any]:
    """Give the fields of a `Split`, from amounts in the order of `PARTS`."""
    rounded = [round(usd, DIGITS) for usd in parts]
    return {"usd": round(sum(rounded), DIGITS), **dict(zip(PARTS, rounded, strict=True))}


def total_of(splits: Iterable[Split]) -> dict[str, Any]:
    """Give the fields of the `Split` that is the sum of these."""
    rows = [vars(split) for split in splits]
    return split_of(math.fsum([row[part] for row in rows]) for part in PARTS)


def costs_of(run: Run, now: datetime) -> RunCosts:
    """Work out where a run's dollars went, and what the same work would have cost elsewhere."""
    attempts = []
    # Elsewhere too, the job would have started once, and again after each failure or stop of its own.
    needs_a_start = True
    for attempt, times in zip(run.attempts, stretches_of(run, now), strict=True):
        ended_by_itself = attempt.end_reason not in _INTERRUPTIONS and attempt.existed and not attempt.is_standby
        overhead_s = 0.0
        work_s = times.kept_s
        if needs_a_start and (ended_by_itself or times.kept_s + times.lost_s > 0):
            overhead_s += times.starting_s
            needs_a_start = False
        if ended_by_itself:
            work_s += times.lost_s
            needs_a_start = True
            if not attempt.overrun_usd(now):
                overhead_s += times.ending_s
        attempts.append(_attempt_costs(attempt, times, overhead_s, work_s, now))
    total = total_of(attempts)
    return RunCosts(
        **total,
        token_cost=_token_cost(run, attempts, total["usd"]),
        id=run.id,
        name=run.name,
        tags=run.job.tags,
        model=run.workload.subject,
        state=run.state,
        standing=standing_of(run),
        rehearsal=run.rehearsal,
        created_at=run.created_at,
        attempts=tuple(attempts),
    )


def _token_cost(run: Run, attempt_costs: list[AttemptCosts], usd: float) -> TokenCost | None:
    """Price the kept steps' tokens. An attempt that lost some steps counts the kept ones at its average."""
    if run.job.command:
        return None
    tokens = 0.0
    is_measured = True
    for attempt, costs in zip(run.attempts, attempt_costs, strict=True):
        if not costs.kept_steps:
            continue
        if attempt.heartbeat and attempt.heartbeat.tokens:
            tokens += attempt.heartbeat.tokens * costs.kept_steps / (attempt.last_step - attempt.resumed_from)
        else:
            tokens += run.workload.tokens_per_step * costs.kept_steps
            is_measured = False
    if not tokens:
        return None
    return TokenCost(
        tokens=round(tokens),
        usd_per_million_tokens=round(1e6 * usd / tokens, DIGITS),
        estimate="measured" if is_measured else "predicted",
    )


def stretches_of(run: Run, now: datetime) -> Iterator[Stretches]:
    """Part each attempt's time into start-up, work that was kept, work that was lost, and the wait for its end."""
    for attempt, kept_until in zip(run.attempts, _kept_until(run), strict=True):
        paid_until = max(attempt.rental.billed_until or now, attempt.started_at)
        ended_at = max(min(attempt.ended_at or now, paid_until), attempt.started_at)
        began_at = max(min(attempt.began_at or ended_at, ended_at), attempt.started_at)
        steps = attempt.last_step - attempt.resumed_from
        kept = min(max(kept_until - attempt.resumed_from, 0), steps)
        # A command of the user's may count no steps.
        share = kept / steps if steps else float(_is_unbroken(attempt))
        working_s = (ended_at - began_at).total_seconds()
        yield Stretches(
            starting_s=(began_at - attempt.started_at).total_seconds(),
            kept_s=working_s * share,
            lost_s=working_s * (1 - share),
            ending_s=(paid_until - ended_at).total_seconds(),
            kept_steps=int(kept),
            is_failure=run.state == "failed" or (attempt.end_reason not in _NO_FAILURE and not kept),
        )


def _is_unbroken(attempt: Attempt) -> bool:
    return attempt.end_reason in {None, EndReason.SUCCEEDED}


def _kept_until(run: Run) -> list[float]:
    """For each attempt, the last step that no later one has had to do again."""
    kept_until = []
    earliest_restart = math.inf
    for attempt in reversed(run.attempts):
        if _is_unbroken(attempt) or earliest_restart < math.inf:
            kept_until.append(earliest_restart)
        else:
            kept_until.append(attempt.saved_step)
        if attempt.has_restored:
            earliest_restart = min(earliest_restart, attempt.resumed_from)
    return kept_until[::-1]


def _parts_usd(attempt: Attempt, times: Stretches, now: datetime) -> list[float]:
    """In the order of `PARTS`. They add up to the attempt's cost."""
    rental = attempt.rental
    held_s = times.starting_s + times.kept_s + times.lost_s + times.ending_s
    overrun_s = min(3600 * attempt.overrun_usd(now) / (rental.usd_per_hour or 1), times.ending_s)
    if times.is_failure:
        parts_s = (0.0, 0.0, 0.0, held_s)
    else:
        parts_s = (times.kept_s, times.starting_s + times.ending_s - overrun_s, times.lost_s, overrun_s)
    machine_parts = [seconds * rental.offer.usd_per_hour / 3600 for seconds in parts_s]
    if rental.confirmed_usd is not None:
        estimated_usd = sum(machine_parts) + held_s * rental.disk_usd_per_hour / 3600
        if estimated_usd:
            machine_parts = [usd * rental.confirmed_usd / estimated_usd for usd in machine_parts]
        else:
            machine_parts = [0, 0, 0, rental.confirmed_usd]
    return [*machine_parts, attempt.usd(now) - sum(machine_parts)]


def _attempt_costs(attempt: Attempt, times: Stretches, overhead_s: float, work_s: float, now: datetime) -> AttemptCosts:
    offer = attempt.offer
    return AttemptCosts(
        **split_of(_parts_usd(attempt, times, now)),
        **{key: getattr(offer, key) for key in ("provider", "instance", "gpu", "gpu_count", "region", "market")},
        number=attempt.number,
        usd_per_hour=offer.usd_per_hour,
        started_at=attempt.started_at,
        billed_until=max(attempt.rental.billed_until or now, attempt.started_at),
        resumed_from=attempt.resumed_from,
        last_step=attempt.last_step,
        kept_steps=times.kept_steps,
        end_reason=attempt.end_reason,
        confirmed=attempt.rental.confirmed_usd is not None,
        elsewhere_usd={
            name: round((overhead_s + work_s * quote.slowdown) * quote.usd_per_hour / 3600, DIGITS)
            for name, quote in attempt.quotes.items()
        },
        bundled_prices=tuple(name for name, quote in attempt.quotes.items() if quote.price_source == "snapshot"),
    )
