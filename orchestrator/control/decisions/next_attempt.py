"""Where a run's next attempt goes, or why it waits or stops. No I/O."""

from collections import Counter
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
from orchestrator.control.decisions.refusals import FRUITLESS_LIMIT, bars, coolest, fruitless, pauses, was_never_sent
from orchestrator.job.spec import Limits
from orchestrator.market.provider import Fault
from orchestrator.planning.placement.options import guard_s, nets
from orchestrator.planning.placement.plan import nearest_miss
from orchestrator.planning.placement.policy import ASK_AGAIN_S, lately
from orchestrator.planning.placement.rank import SOLD_OUT, Candidate, Progress, Rejected, rank
from orchestrator.planning.placement.shortfall import LARGER
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.attempt import Attempt
from orchestrator.run.month import Month
from orchestrator.run.run import WAITING_FOR_SPOT, Cause, Run
from orchestrator.store.records import OUT_OF_MEMORY, EndReason

REFUSALS_BEFORE_GIVING_UP = 6
"""A run that has never had a machine may be refused for a reason that no wait mends. This takes an hour."""
DEAREST_FALLBACK = 4
"""With no limit of the user's, a run waits sooner than pay more than this many times its best offer's cost."""
COMMAND_LEAST_SHARE = 0.25
"""A command's cost is that of an hour, and this much of it must be left to start one."""

_LIMITS: dict[str | None, Cause] = {"limits.budget": EndReason.BUDGET, "limits.deadline": EndReason.DEADLINE}


def next_attempt(run: Run, choices: MarketView, now: datetime) -> Attempt | EndRun | str:
    """The attempt to launch, the reason to stop, or what to wait for."""
    offers = [offer for offer in choices.offers.offers if run.rehearsal or not offer.needs]
    done = run.progress(choices.resume[0].step if choices.resume else 0, now)
    ranking = rank(run.workload, offers, done)
    if not (candidates := ranking.candidates):
        return _without_an_offer(run, choices.offers, ranking.rejected, done)
    is_paced = bool(run.job.limits.deadline and run.workload.shape and candidates[0].rented)
    if is_paced and run.spells and run.job.resources.objective == "cost":
        candidates = [each for each in at_any_pace(run, offers, done) if each.rented]
    if not isinstance(eligible := _eligible(run, candidates, choices.month), list):
        return eligible
    # What is affordable is settled first, or each refusal would raise the bar for the next.
    wait_left = _wait_left(run, now)
    is_waited_out = wait_left is not None and wait_left <= timedelta(0)
    if not (within := affordable(run, eligible, done, is_waited_out=is_waited_out)):
        rest = _unrepaired(run, f"{eligible[0].label} would fit, and is far dearer; it needs a limits.budget")
        return replace(rest, usd_to_finish=eligible[0].needed_usd)
    dearer = " Far dearer offers are tried only within a limits.budget." if len(within) < len(eligible) else ""
    waits_for_spot = wait_left is not None and not is_waited_out
    if not isinstance(open_ := _not_refused(run, within, choices, now, dearer, is_paced or waits_for_spot), list):
        only_spot = all(each.market == "spot" for each in eligible)
        if isinstance(open_, str) and is_waited_out and only_spot:
            return EndRun("stopped", "max_wait", "there was no spot capacity within limits.max_wait")
        return open_
    chosen: Candidate | str | None = None
    if is_paced:
        chosen = _in_time(run, open_, done, now)
    elif waits_for_spot and (limit := run.job.limits.max_wait):
        waiting = f"{WAITING_FOR_SPOT}, for up to {span(limit.total_seconds())}."
        chosen = _best_spot(run, _no_larger(run, open_), now) or waiting
    # A rehearsal's machines are always to be had.
    if chosen is None or (isinstance(chosen, str) and run.rehearsal):
        hours_left = done.left_s(run.job.limits) / 3600
        chosen = coolest(run, _no_larger(run, [each for each in open_ if each.hours <= hours_left] or open_), now)
    if isinstance(chosen, str):
        return chosen
    try:
        attempt = attempt_on(run, chosen, choices, now)
    except NoOffer as error:
        return _unrepaired(run, str(error))
    # limits.max_wait counts from the first refusal of each wait, so that one keeps its record.
    refused = run.recent_attempts if is_paced else _refused_since_a_machine(run) if waits_for_spot else ()
    return attempt.but(is_tentative=any(each.refusal and each.offer.id == chosen.id for each in refused))


def _in_time(run: Run, candidates: list[Candidate], done: Progress, now: datetime) -> Candidate | str | None:
    if (picked := pick(run, candidates, done, now)) is None:
        return None
    if picked.offers:
        return _no_larger(run, picked.offers)[0]
    if picked.choice.is_forced:
        return "Waiting for capacity. Every offer that would meet the deadline has refused."
    return f"{WAITING_FOR_SPOT}. On-demand takes over in time for the deadline."


def _refused_since_a_machine(run: Run) -> list[Attempt]:
    """The newest first."""
    return list(takewhile(lambda each: each.refusal, reversed(run.recent_attempts)))


def _eligible(run: Run, candidates: list[Candidate], month: Month | None) -> list[Candidate] | EndRun | str:
    """Those that the month can pay for, and that can end a streak of losses."""
    if month:
        if not (within := [each for each in candidates if least_usd(run.workload, each) <= month.free]):
            if any(least_usd(run.workload, each) <= month.budget - month.spent for each in candidates):
                return f"Waiting for other runs to end: {month}."
            return EndRun("stopped", "monthly_budget", f"{month}, and the rest of the run would pass it")
        candidates = within
    if len(streak := fruitless(run)) < FRUITLESS_LIMIT:
        return candidates
    candidates = [each for each in candidates if each.market == "on_demand"]
    # On-demand cures preemption, and not a machine that can't boot. A deadline is worth finding out which it was.
    last = streak[-1]
    was_preempted = last.end_reason is EndReason.PREEMPTED or (run.job.limits.deadline and last.offer.market == "spot")
    if candidates and was_preempted and any(each.offer.market == "spot" for each in streak[-FRUITLESS_LIMIT:]):
        return candidates
    said = f"{len(streak)} attempts in a row ended without a new checkpoint"
    return EndRun("stopped", "no_progress", f"{said}, the last because {last.evidence}")


def _not_refused(
    run: Run, candidates: list[Candidate], choices: MarketView, now: datetime, dearer: str, is_patient: bool
) -> list[Candidate] | EndRun | str:
    """A patient run keeps asking for capacity, at a pace that its spells set."""
    refused = [each for each in run.recent_attempts if each.refusal and not was_never_sent(each)]
    if is_patient:
        refused = [each for each in refused if each.refusal is not Fault.NO_CAPACITY or each.existed]
    served = {each.offer.provider for each in run.recent_attempts if each.existed}
    allowed = [each for each in candidates if not any(bars(attempt, each, served) for attempt in refused)]
    times = Counter(attempt.offer.id for attempt in refused if attempt.refusal is not Fault.BUSY)
    if not allowed or (not served and all(times[each.id] >= REFUSALS_BEFORE_GIVING_UP for each in allowed)):
        if choices.offers.unreachable and served:
            return f"Waiting for {choices.offers.unreachable[0]} to answer."
        message = f"every offer that fits was refused, the last because {refused[-1].evidence}.{dearer}"
        return EndRun("stopped", "refused", message)
    available = [each for each in allowed if not any(pauses(attempt, each, times, now) for attempt in refused)]
    return available or f"Waiting for capacity. The last refusal: {refused[-1].evidence}.{dearer}"


def _wait_left(run: Run, now: datetime) -> timedelta | None:
    """Of limits.max_wait, which counts from the first refusal since the run last had a machine."""
    if (limit := run.job.limits.max_wait) is None or run.job.limits.deadline:
        return None
    refused = _refused_since_a_machine(run)
    return limit - (now - refused[-1].started_at) if refused else limit


def _best_spot(run: Run, candidates: list[Candidate], now: datetime) -> Candidate | None:
    """Of those that rank above on-demand, and have not just refused. If none ranks above it, on-demand itself."""
    refused = lately("refused", run.spells, now.timestamp(), ASK_AGAIN_S)
    first = next((n for n, each in enumerate(candidates) if each.market != "spot" and each.id not in refused), None)
    better = [each for each in candidates[:first] if each.market == "spot"]
    if first is not None and not better:
        return candidates[first]
    askable = [each for each in better if each.id not in refused]
    return coolest(run, askable, now) if askable else None


def least_usd(workload: Workload, offer: Candidate) -> float:
    """What must be left of a budget for a launch to be worth it."""
    if workload.shape:
        return offer.needed_usd
    return COMMAND_LEAST_SHARE * offer.held_usd_per_hour * offer.hours + offer.transfer_usd + offer.reserve_usd


def _without_an_offer(run: Run, offers: Offers, rejected: Sequence[Rejected], done: Progress) -> EndRun | str:
    nearest = nearest_miss(rejected)
    if done.left_s(run.job.limits) <= 0:
        return EndRun("stopped", EndReason.DEADLINE, "limits.deadline has passed")
    if nearest is None or offers.unreachable or any(each.key == SOLD_OUT for each in rejected):
        needs = sorted({f"{each.provider}: {each.needs}." for each in offers.offers if each.needs})
        return " ".join(("Waiting for an offer that fits and can be launched.", *needs))
    which = "fastest" if nearest.hours else "nearest"
    message = f"no offer can finish the run; the {which} is {nearest.label}: {nearest.reason}"
    if nearest.key not in _LIMITS:
        return _unrepaired(run, message)
    unlimited = rank(
        run.workload.but(job=run.job.but(limits=Limits())), [Offer(**nearest.offer_keys())], done
    ).candidates
    return EndRun("stopped", _LIMITS[nearest.key], message, unlimited[0].needed_usd if unlimited else 0)


def _unrepaired(run: Run, message: str) -> EndRun:
    last = next(reversed(run.served_attempts), None)
    if last and last.end_reason in OUT_OF_MEMORY:
        return EndRun("failed", last.end_reason, f"{message}\n{last.evidence}")
    return EndRun("stopped", "no_offer", message)


def _no_larger(run: Run, candidates: list[Candidate]) -> list[Candidate]:
    """After a GPU has run out of memory, leaner settings come before a larger one."""
    last = next(reversed(run.served_attempts), None)
    if last is None or last.end_reason is not EndReason.CUDA_OUT_OF_MEMORY:
        return candidates
    return [each for each in candidates if each.vram_gib < LARGER * last.offer.vram_gib] or candidates


def affordable(
    run: Run, candidates: list[Candidate], done: Progress, *, is_waited_out: bool = False
) -> list[Candidate]:
    rented = [each for each in candidates if each.rented]
    if not rented or run.job.limits.budget or run.job.limits.max_hourly:
        return candidates
    measures = rented[:1]
    # A deadline, and the end of limits.max_wait, are the user's word that on-demand is to be paid for.
    if run.job.limits.deadline or is_waited_out:
        left_s = done.left_s(run.job.limits)
        in_time = [each for each in rented if 3600 * each.hours <= left_s]
        steps, planned_s = run.workload.total_steps - done.steps, left_s - guard_s(rented)
        safe = nets(run.workload, in_time, steps, planned_s, 1)
        measures += in_time[:1] + (safe or [each for each in in_time if each.market == "on_demand"])[:1]
    # Or a job that leaks memory would climb, repair by repair, to the dearest GPU.
    failed = [each.offer for each in run.recent_attempts if each.end_reason in OUT_OF_MEMORY and each.offer.rented]
    most_usd = DEAREST_FALLBACK * max(each.usd_to_finish for each in measures)
    return [each for each in candidates if each.usd_to_finish <= most_usd and not (failed and _climbs(failed[0], each))]


def _climbs(failed: Offer, offer: Offer) -> bool:
    """The same size of machine on demand is no climb, whatever it costs."""
    sizes = [(each.vram_gib * each.gpu_count, each.ram_gib or 0) for each in (failed, offer)]
    is_larger = any(new >= LARGER * old > 0 for old, new in zip(*sizes, strict=True))
    return is_larger and offer.usd_per_hour > DEAREST_FALLBACK * failed.usd_per_hour
