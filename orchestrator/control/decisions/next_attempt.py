"""Where a run's next attempt goes, or why it waits or stops. No I/O."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import takewhile

from orchestrator.base.errors import NoOffer
from orchestrator.base.wording import span
from orchestrator.catalog.offer import Offer, Offers
from orchestrator.control.decisions.actions import EndRun
from orchestrator.control.decisions.assignment import MarketView, attempt_on
from orchestrator.control.decisions.deadline import at_any_pace, pick
from orchestrator.control.decisions.refusals import (
    FRUITLESS_LIMIT,
    Refusals,
    coolest,
    fruitless,
)
from orchestrator.job.spec import Limits
from orchestrator.planning.placement.options import deadline_margin_s, first_fallbacks
from orchestrator.planning.placement.plan import nearest_miss
from orchestrator.planning.placement.policy import ASK_AGAIN_S, ids_with_recent
from orchestrator.planning.placement.rank import SOLD_OUT, Candidate, Progress, Rejected, rank
from orchestrator.planning.placement.shortfall import LARGER_MEMORY_RATIO
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.attempt import Attempt
from orchestrator.run.events import WaitReason
from orchestrator.run.month import Month
from orchestrator.run.run import Cause, Run
from orchestrator.store.records import OUT_OF_MEMORY, EndReason

DEAREST_FALLBACK = 4
"""With no limit of the user's, a run waits sooner than pay more than this many times its best offer's cost."""
COMMAND_LEAST_SHARE = 0.25
"""A command's cost is that of an hour, and this much of it must be left to start one."""

_LIMITS: dict[str | None, Cause] = {"limits.budget": EndReason.BUDGET, "limits.deadline": EndReason.DEADLINE}


def choose_next_attempt(run: Run, market: MarketView, now: datetime) -> Attempt | WaitReason | EndRun:
    """Draw up a run's next attempt, or say why the run waits or ends.

    The ranking is narrowed step by step, and the step that leaves nothing gives the reason.
    """
    offers = [offer for offer in market.offers.offers if run.rehearsal or not offer.needs]
    done = run.progress(market.resume[0].step if market.resume else 0, now)
    candidates, rejected = rank(run.workload, offers, done)
    if not candidates:
        return _without_an_offer(run, market.offers, rejected, done)
    has_deadline = bool(run.job.limits.deadline and run.workload.shape and candidates[0].rented)
    if has_deadline and run.spells and run.job.resources.objective == "cost":
        candidates = [candidate for candidate in at_any_pace(run, offers, done) if candidate.rented]

    if market.month:
        paid_for = _costing_at_most(market.month.free, run, candidates)
        if not paid_for:
            return _without_money(run, candidates, market.month)
        candidates = paid_for

    eligible = _likely_to_progress(run, candidates)
    if not eligible:
        return _without_progress(run)

    # What is affordable is settled first, or each refusal would raise the bar for the next.
    wait_left = _wait_left(run, now)
    is_waited_out = wait_left is not None and wait_left <= timedelta(0)
    waits_for_spot = wait_left is not None and not is_waited_out
    within = affordable(run, eligible, done, is_waited_out=is_waited_out)
    if not within:
        end = _unrepaired(run, f"{eligible[0].label} would fit, and is far dearer; it needs a limits.budget")
        return replace(end, usd_to_finish=eligible[0].needed_usd)

    refusals = Refusals(run, is_patient=has_deadline or waits_for_spot)
    available = refusals.available(within, now)
    if not available:
        outcome = _after_refusals(refusals, within, market, leaves_out_dearer=len(within) < len(eligible))
        only_spot = all(candidate.market == "spot" for candidate in eligible)
        if isinstance(outcome, WaitReason) and is_waited_out and only_spot:
            return EndRun("stopped", "max_wait", "there was no spot capacity within limits.max_wait")
        return outcome

    if has_deadline:
        chosen = _in_time(run, available, done, now)
        refused_before = run.recent_attempts
    elif waits_for_spot:
        chosen = _spot_first(run, available, now)
        # limits.max_wait counts from the first refusal of each wait, so that one keeps its record.
        refused_before = _refused_since_a_machine(run)
    else:
        chosen = _best(run, available, done, now)
        refused_before = ()
    if isinstance(chosen, WaitReason):
        if not run.rehearsal:
            return chosen
        # A rehearsal's machines are always to be had.
        chosen = _best(run, available, done, now)

    try:
        attempt = attempt_on(run, chosen, market, now)
    except NoOffer as error:
        return _unrepaired(run, str(error))
    is_tentative = any(earlier.refusal and earlier.offer.id == chosen.id for earlier in refused_before)
    return attempt.but(is_tentative=is_tentative)


def least_usd(workload: Workload, offer: Candidate) -> float:
    """Work out what must be left of a budget for a launch to be worth it."""
    if workload.shape:
        return offer.needed_usd
    return COMMAND_LEAST_SHARE * offer.held_usd_per_hour * offer.hours + offer.transfer_usd + offer.reserve_usd


def affordable(
    run: Run, candidates: list[Candidate], done: Progress, *, is_waited_out: bool = False
) -> list[Candidate]:
    """Leave out the offers that are far dearer than the best, unless the user has set a limit of their own."""
    limits = run.job.limits
    rented = [candidate for candidate in candidates if candidate.rented]
    if not rented or limits.budget or limits.max_hourly:
        return candidates
    measures = rented[:1]
    # A deadline, and the end of limits.max_wait, are the user's word that on-demand is to be paid for.
    if limits.deadline or is_waited_out:
        left_s = done.left_s(limits)
        in_time = [candidate for candidate in rented if 3600 * candidate.hours <= left_s]
        on_demand = [candidate for candidate in in_time if candidate.market == "on_demand"]
        safe = first_fallbacks(
            run.workload, in_time, run.workload.total_steps - done.steps, left_s - deadline_margin_s(rented), 1
        )
        measures += in_time[:1] + (safe or on_demand)[:1]
    most_usd = DEAREST_FALLBACK * max(candidate.usd_to_finish for candidate in measures)
    within = [candidate for candidate in candidates if candidate.usd_to_finish <= most_usd]
    # Or a job that leaks memory would climb, repair by repair, to the dearest GPU.
    for attempt in run.recent_attempts:
        if attempt.end_reason in OUT_OF_MEMORY and attempt.offer.rented:
            return [candidate for candidate in within if not _climbs(attempt.offer, candidate)]
    return within


def _climbs(failed: Offer, offer: Offer) -> bool:
    """Whether an offer is both larger and far dearer. The same size on demand is no climb, whatever it costs."""
    sizes = [(machine.vram_gib * machine.gpu_count, machine.ram_gib or 0) for machine in (failed, offer)]
    is_larger = any(new >= LARGER_MEMORY_RATIO * old > 0 for old, new in zip(*sizes, strict=True))
    return is_larger and offer.usd_per_hour > DEAREST_FALLBACK * failed.usd_per_hour


def _costing_at_most(usd: float, run: Run, candidates: list[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if least_usd(run.workload, candidate) <= usd]


def _likely_to_progress(run: Run, candidates: list[Candidate]) -> list[Candidate]:
    """After a streak of losses, keep only the offers that can end it."""
    streak = fruitless(run)
    if len(streak) < FRUITLESS_LIMIT:
        return candidates
    # On-demand cures preemption, and not a machine that can't boot. A deadline is worth finding out which it was.
    last = streak[-1]
    was_preempted = last.end_reason is EndReason.PREEMPTED or (run.job.limits.deadline and last.offer.market == "spot")
    if was_preempted and any(attempt.offer.market == "spot" for attempt in streak[-FRUITLESS_LIMIT:]):
        return [candidate for candidate in candidates if candidate.market == "on_demand"]
    return []


def _wait_left(run: Run, now: datetime) -> timedelta | None:
    """What is left of limits.max_wait, which counts from the first refusal since the run last had a machine."""
    limits = run.job.limits
    if limits.max_wait is None or limits.deadline:
        return None
    refused = _refused_since_a_machine(run)
    return limits.max_wait - (now - refused[-1].started_at) if refused else limits.max_wait


def _refused_since_a_machine(run: Run) -> tuple[Attempt, ...]:
    """The newest first."""
    return tuple(takewhile(lambda attempt: attempt.refusal, reversed(run.recent_attempts)))


def _best(run: Run, candidates: list[Candidate], done: Progress, now: datetime) -> Candidate:
    hours_left = done.left_s(run.job.limits) / 3600
    in_time = [candidate for candidate in candidates if candidate.hours <= hours_left]
    return coolest(run, _no_larger(run, in_time or candidates), now)


def _in_time(run: Run, candidates: list[Candidate], done: Progress, now: datetime) -> Candidate | WaitReason:
    """Choose by the deadline's policy."""
    picked = pick(run, candidates, done, now)
    if picked is None:
        return _best(run, candidates, done, now)
    if picked.offers:
        return _no_larger(run, picked.offers)[0]
    if picked.choice.is_forced:
        text = "Waiting for capacity. Every offer that would meet the deadline has refused."
        return WaitReason(kind="capacity_in_time", text=text)
    text = "Waiting for spot capacity. On-demand takes over in time for the deadline."
    return WaitReason(kind="spot_capacity", text=text)


def _spot_first(run: Run, candidates: list[Candidate], now: datetime) -> Candidate | WaitReason:
    """Choose a spot offer that ranks above on-demand and has not just refused. If none ranks above it, on-demand."""
    assert run.job.limits.max_wait is not None, "only a run with a limits.max_wait waits for spot"
    refused = ids_with_recent("refused", run.spells, now.timestamp(), ASK_AGAIN_S)
    better = []
    for candidate in _no_larger(run, candidates):
        if candidate.market == "spot":
            better.append(candidate)
        elif candidate.id not in refused:
            if not better:
                return candidate
            break
    askable = [candidate for candidate in better if candidate.id not in refused]
    if askable:
        return coolest(run, askable, now)
    text = f"Waiting for spot capacity, for up to {span(run.job.limits.max_wait.total_seconds())}."
    return WaitReason(kind="spot_capacity", text=text)


def _no_larger(run: Run, candidates: list[Candidate]) -> list[Candidate]:
    """After a GPU has run out of memory, put leaner settings before a larger one."""
    last = next(reversed(run.served_attempts), None)
    if last is None or last.end_reason is not EndReason.CUDA_OUT_OF_MEMORY:
        return candidates
    return [
        candidate for candidate in candidates if candidate.vram_gib < LARGER_MEMORY_RATIO * last.offer.vram_gib
    ] or candidates


def _without_an_offer(run: Run, offers: Offers, rejected: Sequence[Rejected], done: Progress) -> WaitReason | EndRun:
    if done.left_s(run.job.limits) <= 0:
        return EndRun("stopped", EndReason.DEADLINE, "limits.deadline has passed")
    nearest = nearest_miss(rejected)
    if nearest is None or offers.unreachable or any(offer.key == SOLD_OUT for offer in rejected):
        needs = sorted({f"{offer.provider}: {offer.needs}." for offer in offers.offers if offer.needs})
        text = " ".join(("Waiting for an offer that fits and can be launched.", *needs))
        lacking = sorted({offer.provider for offer in offers.offers if offer.needs})
        return WaitReason(kind="offer", text=text, subjects=tuple(lacking))
    which = "fastest" if nearest.hours else "nearest"
    message = f"no offer can finish the run; the {which} is {nearest.label}: {nearest.reason}"
    if nearest.key not in _LIMITS:
        return _unrepaired(run, message)
    unlimited = run.workload.but(job=run.job.but(limits=Limits()))
    priced = rank(unlimited, [Offer(**nearest.offer_fields())], done).candidates
    return EndRun("stopped", _LIMITS[nearest.key], message, priced[0].needed_usd if priced else 0)


def _without_money(run: Run, candidates: list[Candidate], month: Month) -> WaitReason | EndRun:
    if _costing_at_most(month.budget - month.spent, run, candidates):
        return WaitReason(kind="month", text=f"Waiting for other runs to end: {month}.")
    return EndRun("stopped", "monthly_budget", f"{month}, and the rest of the run would pass it")


def _without_progress(run: Run) -> EndRun:
    streak = fruitless(run)
    said = f"{len(streak)} attempts in a row ended without a new checkpoint"
    return EndRun("stopped", "no_progress", f"{said}, the last because {streak[-1].evidence}")


def _after_refusals(
    refusals: Refusals, candidates: list[Candidate], market: MarketView, *, leaves_out_dearer: bool
) -> WaitReason | EndRun:
    last = f"{refusals.attempts[-1].evidence}."
    if leaves_out_dearer:
        last += " Far dearer offers are tried only within a limits.budget."
    if refusals.worth_waiting_for(candidates):
        return WaitReason(kind="capacity", text=f"Waiting for capacity. The last refusal: {last}")
    if market.offers.unreachable and refusals.served:
        provider = market.offers.unreachable[0]
        return WaitReason(kind="provider", text=f"Waiting for {provider} to answer.", subjects=(provider,))
    return EndRun("stopped", "refused", f"every offer that fits was refused, the last because {last}")


def _unrepaired(run: Run, message: str) -> EndRun:
    """End a run that has no offer. It has failed if that is because it ran out of memory."""
    last = next(reversed(run.served_attempts), None)
    if last and last.end_reason in OUT_OF_MEMORY:
        return EndRun("failed", last.end_reason, f"{message}\n{last.evidence}")
    return EndRun("stopped", "no_offer", message)
