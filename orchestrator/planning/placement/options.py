"""Ranked offers as the policy sees them, with the margins that a real run needs. No I/O."""

from collections.abc import Sequence
from itertools import islice

from orchestrator.planning.placement.duration import STARTUP_SPREAD, save_terms
from orchestrator.planning.placement.outlook import Option
from orchestrator.planning.placement.policy import is_a_net
from orchestrator.planning.placement.rank import Candidate
from orchestrator.planning.placement.workload import Workload

SHORTLIST, NETS = 24, 8
"""The policy is shown this many of the best offers, and of the best on-demand ones."""
NOTICING_S = 360
"""The longest that the controller takes to give up a machine that has gone silent."""
GUARD_S = 300
"""Kept before a deadline, for the controller's own delays, the last evaluation and the upload."""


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
