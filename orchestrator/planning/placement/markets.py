"""Estimates how often each market has capacity, and what work will cost there, from a run's own history. No I/O.

A market is one offer over time. Work is measured as a share of what is left of the run, so a cost is in dollars for
all the rest.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

HOUR_S = 3600

# These are the same for every market.
PRIOR_HISTORY_S = 12 * HOUR_S
"""A market counts as having had capacity for half of this time before the run first asks."""
CAPACITY_MEMORY_S = 24 * HOUR_S
"""What was seen of a market's capacity fades by a factor of e in this time."""
LOSS_MEMORY_S = 3 * HOUR_S
"""The same, for its losses."""
FORGOTTEN_AFTER_S = 4 * CAPACITY_MEMORY_S
OUTAGE_S = 2 * HOUR_S
"""How long a market stays without capacity. With its share of time with capacity, that gives a machine's lifetime."""
PRIOR_LOSSES = 0.5
"""That guess at a machine's lifetime weighs as much as this many losses."""
CORRELATION_S = 8 * HOUR_S
"""How long a time of good or of poor capacity tends to last."""
SAME_OUTAGE_S = HOUR_S
"""A market that refuses twice within this time is taken to have had no capacity in between."""


class Option(NamedTuple):
    """An offer, reduced to the price and the times that the placement policy needs."""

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

    @property
    def predicted_s(self) -> float:
        """The time from a launch to the end of the run."""
        return self.startup_s + self.work_s

    @property
    def longest_s(self) -> float:
        """The same, if the speed is as low as it may be."""
        return self.startup_s + self.slowest_s

    @property
    def usd_to_finish(self) -> float:
        return self.usd_per_hour * self.predicted_s / HOUR_S


class Spell(NamedTuple):
    """A period in which a run held a machine of one market, or was refused one."""

    option: str
    """The id of the offer."""
    kind: Literal["held", "lost", "refused"]
    """`lost` is like `held`, but ended with the loss of the machine."""
    since_s: float
    until_s: float


class MarketEstimate(NamedTuple):
    """What a run can expect of one market."""

    option: Option
    availability: float
    """The share of the time that it has capacity."""
    lifetime_s: float
    """How long a machine lasts there."""
    work_per_s: float
    """It allows for a start-up in each lifetime."""
    usd_per_s: float
    usd: float
    """What all the rest of the work costs there."""

    def gain_usd_per_s(self, work_usd: float) -> float:
        """Give what a machine there earns beyond its price, if all the rest of the work is worth `work_usd`."""
        return work_usd * self.work_per_s - self.usd_per_s


@dataclass
class _History:
    """One market's spells added up, with less weight on the older ones."""

    held_s: float = 0.0
    refused_s: float = 0.0
    recently_held_s: float = 0.0
    """It fades as quickly as `recent_losses`."""
    recent_losses: float = 0.0


def with_refusal(spells: Sequence[Spell], option: str, now_s: float) -> list[Spell]:
    """Add to the spells that a market has just refused a launch.

    If it refused or lost a machine shortly before, it counts as having had no capacity since then.
    """
    last = next((spell for spell in reversed(spells) if spell.option == option), None)
    if last is None or last.kind == "held" or now_s - last.until_s > SAME_OUTAGE_S:
        return [*spells, Spell(option, "refused", now_s, now_s)]
    if last.kind == "lost":
        return [*spells, Spell(option, "refused", last.until_s, now_s)]
    others = [spell for spell in spells if spell is not last]
    return [*others, last._replace(until_s=now_s)]


def estimate_markets(options: Iterable[Option], spells: Iterable[Spell], now_s: float) -> list[MarketEstimate]:
    """Estimate the market of each option from the run's spells there."""
    histories = defaultdict[str, _History](_History)
    for spell in spells:
        history = histories[spell.option]
        since_s = min(spell.since_s - now_s, 0)
        until_s = min(spell.until_s - now_s, 0)
        if spell.kind == "refused":
            history.refused_s += _faded_s(since_s, until_s, CAPACITY_MEMORY_S)
            continue
        history.held_s += _faded_s(since_s, until_s, CAPACITY_MEMORY_S)
        history.recently_held_s += _faded_s(since_s, until_s, LOSS_MEMORY_S)
        if spell.kind == "lost":
            history.recent_losses += math.exp(until_s / LOSS_MEMORY_S)
    return [_estimate_market(option, histories[option.id]) for option in options]


def deferred_cost_usd(markets: Sequence[MarketEstimate], most_usd: float, within_s: float) -> float:
    """Estimate what the work will cost if it is put off now, and must be done within that time.

    That is the cheapest market's cost, plus each step up in cost times the chance that all markets below the step
    will not get the work done. For `most_usd` it is sure to get done.
    """
    costs = sorted({market.usd for market in markets if market.usd < most_usd} | {most_usd})
    expected_steps = (
        (high - low) * _chance_of_falling_short(markets, (low + high) / 2, within_s) for low, high in pairwise(costs)
    )
    return costs[0] + sum(expected_steps)


def _estimate_market(option: Option, history: _History) -> MarketEstimate:
    up_s = history.held_s + PRIOR_HISTORY_S / 2
    down_s = history.refused_s
    lifetime_s = math.inf
    if option.is_spot:
        down_s += PRIOR_HISTORY_S / 2
        prior_lifetime_s = OUTAGE_S * up_s / down_s
        losses = PRIOR_LOSSES + history.recent_losses
        lifetime_s = (PRIOR_LOSSES * prior_lifetime_s + history.recently_held_s) / losses
    availability = up_s / (up_s + down_s)
    work_per_s = 1 / option.work_s / (1 + option.startup_s / lifetime_s)
    usd_per_s = option.usd_per_hour / HOUR_S
    return MarketEstimate(option, availability, lifetime_s, work_per_s, usd_per_s, usd=usd_per_s / work_per_s)


def _chance_of_falling_short(markets: Sequence[MarketEstimate], work_usd: float, within_s: float) -> float:
    """Estimate the chance that the markets which cost less than `work_usd` don't get the work done in that time.

    The run is taken always to use the market with the highest gain among those that have capacity.
    """
    if within_s <= 0:
        return 1
    cheaper = [market for market in markets if market.usd < work_usd]
    cheaper.sort(key=lambda market: (-market.gain_usd_per_s(work_usd), market.availability, market.work_per_s))
    # The mean and the mean square of the run's speed.
    mean = mean_square = 0.0
    idle_share = 1.0
    for market in cheaper:
        used_share = idle_share * market.availability
        mean += used_share * market.work_per_s
        mean_square += used_share * market.work_per_s**2
        idle_share *= 1 - market.availability
    # The variance of a mean over time, for a speed whose correlation fades exponentially.
    periods = within_s / CORRELATION_S
    variance = (mean_square - mean**2) * 2 * (periods + math.expm1(-periods)) / periods**2
    needed_per_s = 1 / within_s
    return math.erfc((mean - needed_per_s) / math.sqrt(2 * max(variance, 1e-30))) / 2


def _faded_s(since_s: float, until_s: float, memory_s: float) -> float:
    """Measure a past period, whose times count from now, with a weight that fades exponentially with age."""
    return memory_s * (math.exp(until_s / memory_s) - math.exp(since_s / memory_s))
