"""What a run can expect of each market, from nothing but its own launches and losses. No I/O.

Work is a share of what is left of the run, so a cost is dollars for all the rest.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

HOUR_S = 3600

# These are the same for every market.
PRIOR_HISTORY_S = 12 * HOUR_S
"""A market counts as having had capacity for half of this time before the run first asks."""
CAPACITY_MEMORY_S, LOSS_MEMORY_S = 24 * HOUR_S, 3 * HOUR_S
FORGOTTEN_AFTER_S = 4 * CAPACITY_MEMORY_S
OUTAGE_S = 2 * HOUR_S
"""How long a market stays without capacity. With its share of time with capacity, that gives a machine's life."""
PRIOR_LOSSES = 0.5
"""How many losses that guess at a machine's life is worth."""
CORRELATION_S = 8 * HOUR_S
"""How long luck lasts."""
SAME_OUTAGE_S = HOUR_S
"""A market that refuses twice within this time is taken to have had no capacity in between."""


class Option(NamedTuple):
    id: str
    usd_per_hour: float
    is_spot: bool
    startup_s: float
    work_s: float
    """For the rest of the run."""
    slowest_s: float
    """The same, if the speed is as low as it may be."""
    loss_s: float = 0
    """The time that a loss costs before the next start-up: to notice it, and to redo what was not saved."""
    pool: str = ""
    """Shared by the options that tend to be lost together."""


class Spell(NamedTuple):
    option: str
    kind: Literal["held", "lost", "refused"]
    since_s: float
    until_s: float


class MarketEstimate(NamedTuple):
    option: Option
    share: float
    """Of the time that it has capacity."""
    life_s: float
    pace: float
    """Work in a second, with a start-up for each life."""
    usd_per_s: float
    usd: float

    def gain(self, deferred_cost_usd: float) -> float:
        """Dollars a second, if the work is worth that."""
        return deferred_cost_usd * self.pace - self.usd_per_s


def with_refusal(spells: Sequence[Spell], option: str, now_s: float) -> list[Spell]:
    last = next((each for each in reversed(spells) if each.option == option), None)
    if last is None or last.kind == "held" or now_s - last.until_s > SAME_OUTAGE_S:
        return [*spells, Spell(option, "refused", now_s, now_s)]
    if last.kind == "lost":
        return [*spells, Spell(option, "refused", last.until_s, now_s)]
    return [*(each for each in spells if each is not last), last._replace(until_s=now_s)]


def estimate_markets(options: Iterable[Option], spells: Iterable[Spell], now_s: float) -> list[MarketEstimate]:
    held_s, refused_s, lately_held_s, losses = (defaultdict[str, float](float) for _ in range(4))
    for name, kind, began_s, ended_s in spells:
        since_s, until_s = min(began_s - now_s, 0), min(ended_s - now_s, 0)
        (refused_s if kind == "refused" else held_s)[name] += _faded(since_s, until_s, CAPACITY_MEMORY_S)
        if kind != "refused":
            lately_held_s[name] += _faded(since_s, until_s, LOSS_MEMORY_S)
            losses[name] += (kind == "lost") * math.exp(until_s / LOSS_MEMORY_S)
    found = []
    for option in options:
        name, life_s = option.id, math.inf
        up_s, down_s = held_s[name] + PRIOR_HISTORY_S / 2, refused_s[name] + PRIOR_HISTORY_S / 2 * option.is_spot
        share = up_s / (up_s + down_s)
        if option.is_spot:
            guess_s = OUTAGE_S * up_s / down_s
            life_s = (PRIOR_LOSSES * guess_s + lately_held_s[name]) / (PRIOR_LOSSES + losses[name])
        pace, usd_per_s = 1 / option.work_s / (1 + option.startup_s / life_s), option.usd_per_hour / HOUR_S
        found.append(MarketEstimate(option, share, life_s, pace, usd_per_s, usd_per_s / pace))
    return found


def deferred_cost_usd(markets: Sequence[MarketEstimate], most_usd: float, within_s: float) -> float:
    """What work that is put off now is expected to cost later, when it must be done within that time.

    That is the cheapest market's cost, plus each step up in cost times the chance that all markets below the step
    will not get the work done.
    """
    costs = sorted({each.usd for each in markets if each.usd < most_usd} | {most_usd})
    steps = (
        (high - low) * _chance_of_falling_short(markets, (low + high) / 2, within_s) for low, high in pairwise(costs)
    )
    return costs[0] + sum(steps)


def _chance_of_falling_short(markets: Sequence[MarketEstimate], worth: float, within_s: float) -> float:
    """For a run that always takes the market with the highest gain among those that have capacity."""
    if within_s <= 0:
        return 1
    idle, mean, square = 1.0, 0.0, 0.0
    for _, share, pace in sorted((-each.gain(worth), each.share, each.pace) for each in markets if each.usd < worth):
        mean, square, idle = mean + idle * share * pace, square + idle * share * pace**2, idle * (1 - share)
    # The variance of a mean over time, for a pace whose correlation fades exponentially.
    regimes = within_s / CORRELATION_S
    variance = (square - mean**2) * 2 * (regimes + math.expm1(-regimes)) / regimes**2
    return math.erfc((mean - 1 / within_s) / math.sqrt(2 * max(variance, 1e-30))) / 2


def _faded(since_s: float, until_s: float, memory_s: float) -> float:
    return memory_s * (math.exp(until_s / memory_s) - math.exp(since_s / memory_s))
