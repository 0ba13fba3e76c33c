"""Ranked offers as the policy sees them, with the margins that a real run needs. No I/O."""

import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import islice

from orchestrator.base.wording import dollars, span
from orchestrator.catalog.offer import Offer
from orchestrator.planning.placement.duration import STARTUP_SPREAD, save_terms
from orchestrator.planning.placement.outlook import Option
from orchestrator.planning.placement.policy import find_fallback, is_a_net, is_risky, likely_spare_s
from orchestrator.planning.placement.rank import Candidate, Progress, Ranking, Rejected, rank
from orchestrator.planning.placement.workload import Workload

SHORTLIST, NETS = 24, 8
"""The policy is shown this many of the best offers, and of the best on-demand ones."""
NOTICING_S = 360
"""The longest that the controller takes to give up a machine that has gone silent."""
GUARD_S = 300
"""Kept before a deadline, for the controller's own delays, the last evaluation and the upload."""
RISKY = "if it were lost or slow, no time would be left to meet limits.deadline on demand"


def rank_for_launch(workload: Workload, offers: Iterable[Offer], done: Progress) -> tuple[Ranking, list[str]]:
    """Also what the user is told of how the deadline is to be met."""
    candidates, rejected = ranking = rank(workload, offers, done)
    left_s, steps = done.left_s(workload.job.limits), workload.total_steps - done.steps
    planned_s = left_s - guard_s(candidates)
    if math.isinf(left_s) or not (options := shortlist(workload, candidates, steps, planned_s)):
        return ranking, []
    net, spare_s = find_fallback(options, planned_s), likely_spare_s(options, left_s)
    dared = Ranking([], rejected)
    for each in candidates:
        option = option_of(workload, each, steps)
        is_in_time = option.startup_s + option.work_s <= planned_s
        if is_in_time and net.admits(option, planned_s) if net else not is_risky(option, spare_s):
            dared.candidates.append(each)
        else:
            dared.rejected.append(Rejected(**each.offer_keys(), key="limits.deadline", reason=RISKY))
    at = (done.now + timedelta(seconds=left_s)).astimezone()
    note = f"The deadline is {at:%a %Y-%m-%d %H:%M %Z}, in {span(left_s)}."
    if net is None:
        note += " No on-demand offer is sure to meet it, so a loss or a slow GPU can miss it."
    elif (anchor := next(each for each in candidates if each.id == net.anchor.id)) is not dared.candidates[0]:
        note += f" If need be, the run moves to {anchor.label}, where all of it costs {dollars(anchor.usd_to_finish)}."
    return dared, [note]


def option_of(workload: Workload, offer: Candidate, steps: int) -> Option:
    work_s, every = max(steps, 1) * offer.step_s, workload.job.checkpoint.every
    loss_s = 0.0
    if offer.market == "spot":
        interval_s = every.steps * offer.step_s if every.steps else every.seconds
        loss_s = NOTICING_S + min(interval_s or save_terms(workload, offer).interval_s(), work_s)
    return Option(
        id=offer.id,
        usd_per_hour=offer.average_usd_per_hour,
        is_spot=offer.market == "spot",
        startup_s=offer.startup_s,
        work_s=work_s,
        slowest_s=work_s * _margin(offer),
        loss_s=loss_s,
        pool=repr(offer.pool),
    )


def shortlist(workload: Workload, candidates: Sequence[Candidate], steps: int, left_s: float) -> list[Option]:
    """Empty if the policy has nothing to say: for a command, whose speed is unknown, or if this computer is best."""
    if not (workload.shape and candidates and candidates[0].rented):
        return []
    rented = [each for each in candidates if each.rented]
    in_time = [each for each in rented if each.hours * 3600 <= left_s]
    groups = (
        rented[:NETS],
        in_time[:SHORTLIST],
        [min(rented, key=lambda each: each.hours)],
        [each for each in in_time if each.market == "on_demand"][:NETS],
        nets(workload, rented, steps, left_s, NETS),
    )
    chosen = {each.id for group in groups for each in group}
    return [option_of(workload, each, steps) for each in rented if each.id in chosen]


def guard_s(candidates: Sequence[Candidate]) -> float:
    """A start-up that takes longer than predicted must not cost the deadline either."""
    return GUARD_S + (STARTUP_SPREAD - 1) * max((each.startup_s for each in candidates[:SHORTLIST]), default=0)


def nets(workload: Workload, candidates: Sequence[Candidate], steps: int, left_s: float, most: int) -> list[Candidate]:
    """The first of those that the policy would count on to finish in time."""
    on_demand = (each for each in candidates if each.market == "on_demand")
    return list(islice((each for each in on_demand if is_a_net(option_of(workload, each, steps), left_s)), most))


def _margin(offer: Candidate) -> float:
    """A deadline is planned for twice the error that the plan's range allows for."""
    return 2 * offer.spread - 1
