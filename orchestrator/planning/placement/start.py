"""The ranking without the offers that a run with a deadline would not dare to start on. No I/O."""

import math
from collections.abc import Iterable
from datetime import timedelta

from orchestrator.base.wording import dollars, span
from orchestrator.catalog.offer import Offer
from orchestrator.planning.placement.options import guard_s, option_of, shortlist
from orchestrator.planning.placement.policy import is_rash, likely_spare_s, net_under
from orchestrator.planning.placement.rank import Progress, Ranking, Rejected, rank
from orchestrator.planning.placement.workload import Workload

RISKY = "if it were lost or slow, no time would be left to meet limits.deadline on demand"


def rank_for_a_start(workload: Workload, offers: Iterable[Offer], done: Progress) -> tuple[Ranking, list[str]]:
    """Also what the user is told of how the deadline is to be met."""
    candidates, rejected = ranking = rank(workload, offers, done)
    left_s, steps = done.left_s(workload.job.limits), workload.total_steps - done.steps
    planned_s = left_s - guard_s(candidates)
    if math.isinf(left_s) or not (options := shortlist(workload, candidates, steps, planned_s)):
        return ranking, []
    net, spare_s = net_under(options, planned_s), likely_spare_s(options, left_s)
    dared = Ranking([], rejected)
    for each in candidates:
        option = option_of(workload, each, steps)
        is_in_time = option.startup_s + option.work_s <= planned_s
        if is_in_time and net.admits(option, planned_s) if net else not is_rash(option, spare_s):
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
