"""When to wait, what to launch and when to move, for the controller and for `simulate` alike. No I/O.

A run with a deadline keeps a net under it: an on-demand machine that could still finish in time. Above the net, it
takes any machine whose work costs less than that work is expected to cost later.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.planning.placement.outlook import (
    HOUR_S,
    SAME_OUTAGE_S,
    MarketEstimate,
    Option,
    Spell,
    deferred_cost_usd,
    estimate_markets,
)

ASK_AGAIN_S = 180.0
"""After a refusal."""
COOL_DOWN_S = 600.0
"""After a loss, for its whole pool."""
MIN_SAVING_USD = 0.10
"""No run waits to save less."""
MAX_FALLBACK_COST_RATIO = 2
"""A faster on-demand machine is counted on only up to this many times the cost of the cheapest that is in time."""
MOVE_SHARE = 0.6
"""A move is charged this share of its start-up, since staying has start-ups of its own ahead."""


class Situation(NamedTuple):
    options: Sequence[Option]
    """Best first."""
    spells: Sequence[Spell] = ()
    now_s: float = 0
    """On the spells' clock."""
    left_s: float = math.inf
    """Until the deadline."""
    here: Option | None = None
    """The machine that the run has, with what is left of its start-up."""
    thrifty: bool = True
    """Whether to wait and to move for a lower cost."""
    guard_s: float = 0
    """How much earlier than the deadline a net must hold."""


class Choice(NamedTuple):
    tries: list[Option]
    """To launch now, in this order, until one is accepted."""
    holds_s: float = math.inf
    """When the deadline calls for another look, if nothing else has changed by then."""
    is_forced: bool = False
    """Whether it is for the deadline's sake."""


class Fallback(NamedTuple):
    anchor: Option
    """The cheapest on-demand machine that is in time."""
    spare_s: float
    """How long the run can stand still before it needs the anchor."""
    slack_s: float
    """How long until no net is left."""

    def admits(self, option: Option, left_s: float) -> bool:
        """Whether a launch there leaves the deadline safe."""
        if is_a_net(option, left_s):
            return True
        lead_s = option.startup_s + option.loss_s
        return lead_s <= (self.slack_s if option.slowest_s <= self.anchor.slowest_s else self.spare_s)


def find_fallback(options: Sequence[Option], left_s: float) -> Fallback | None:
    if not (safe := [each for each in options if is_a_net(each, left_s)]):
        return None
    anchor = min(safe, key=_usd)
    slack_s = max(left_s - _longest_s(each) for each in safe if _usd(each) <= MAX_FALLBACK_COST_RATIO * _usd(anchor))
    return Fallback(anchor, left_s - _longest_s(anchor) - reserve_s(anchor), slack_s)


def reserve_s(anchor: Option) -> float:
    """A run that has used up all its slack can never go back to spot, so it keeps a start-up for each hour of work."""
    return max(anchor.startup_s * (1 + anchor.work_s / HOUR_S), ASK_AGAIN_S)


def is_a_net(option: Option, left_s: float) -> bool:
    return not option.is_spot and _longest_s(option) <= left_s


def likely_spare_s(options: Sequence[Option], left_s: float) -> float:
    """Where there is no net: what on-demand would leave to spare at its predicted speed. Infinite if it can't."""
    spares = (left_s - each.startup_s - each.work_s for each in options if not each.is_spot)
    return max((each for each in spares if each >= 0), default=math.inf)


def is_risky(option: Option, spare_s: float) -> bool:
    return option.is_spot and option.startup_s + option.loss_s > spare_s


def choose(now: Situation) -> Choice:
    if math.isinf(now.left_s):
        return _without_a_deadline(now)
    left_s = now.left_s - now.guard_s
    refusing = sold_out(now.spells, now.now_s)
    if (net := find_fallback([each for each in now.options if each.id not in refusing], left_s)) is None:
        return _without_a_net(now)
    here, anchor, is_tight = now.here, net.anchor, net.spare_s <= 0
    stays = here is not None and _may_stay(here, net, left_s)
    is_forced = not stays and (is_tight or here is not None)
    admitted = [each for each in now.options if net.admits(each, left_s) and (not here or each.id != here.id)]
    holds_s = _holds_s(here, net) if stays and here else math.inf if is_forced else net.spare_s
    if not now.thrifty:
        tries = [] if stays else [each for each in admitted if each.startup_s + each.work_s <= left_s]
    else:
        markets = {each.option.id: each for each in estimate_markets(_with_here(now), now.spells, now.now_s)}
        most_usd = markets[anchor.id].usd
        within_s = left_s - anchor.startup_s - reserve_s(anchor)
        worth = most_usd if is_tight else deferred_cost_usd(list(markets.values()), most_usd, within_s)
        ranked = sorted((markets[each.id] for each in admitted), key=lambda each: -each.gain(worth))
        if stays and here:
            tries = [each.option for each in ranked if _pays(markets[here.id], each, worth, here)]
        elif is_forced:
            # If the anchor refuses, any other net will do.
            tries = [each.option for each in ranked if each.usd <= worth or is_a_net(each.option, left_s)]
        else:
            tries = [each.option for each in ranked if each.usd <= worth + MIN_SAVING_USD]
        # A run starts where its plan says.
        if not now.spells and not here and (first := _first(admitted, left_s)):
            tries = [first, *(each for each in tries if each is not first)]
    return Choice(_askable(tries, now), holds_s, is_forced)


def _without_a_deadline(now: Situation) -> Choice:
    if now.here is None:
        return Choice(_askable(now.options, now, must=True))
    options = [now.here, *(each for each in now.options if each.id != now.here.id)]
    here, *others = estimate_markets(options, now.spells, now.now_s)
    worth = here.usd_per_s * now.here.work_s
    paying = [each for each in others if now.thrifty and _pays(here, each, worth, now.here)]
    return Choice(_askable([each.option for each in sorted(paying, key=lambda each: each.usd)], now))


def _without_a_net(now: Situation) -> Choice:
    """Nothing is sure to be in time, so nothing is waited for, and a machine is left only if it will be late."""
    here = now.here
    if here and here.startup_s + here.work_s <= now.left_s:
        return Choice([], now.left_s)
    likely = [each for each in now.options if each.startup_s + each.work_s <= now.left_s]
    spare_s = likely_spare_s(likely, now.left_s)
    others = [each for each in likely if not here or each.id != here.id]
    sound = [each for each in others if not is_risky(each, spare_s)]
    rash = [each for each in others if is_risky(each, spare_s)]
    # A cool-down does not bring a rash launch forward.
    return Choice(_askable(sound, now, must=True) + _askable(rash, now, must=True), is_forced=True)


def sold_out(spells: Sequence[Spell], now_s: float) -> set[str]:
    """The options that have lately refused, and so are not counted on."""
    latest = {each.option: each for each in spells if now_s - each.until_s <= SAME_OUTAGE_S}
    return {name for name, spell in latest.items() if spell.kind == "refused"}


def lately(kind: str, spells: Sequence[Spell], now_s: float, within_s: float) -> set[str]:
    """The options with such a spell. One that ends in the future, after a clock was set back, does not count."""
    return {each.option for each in spells if each.kind == kind and 0 <= now_s - each.until_s + 1e-6 < within_s}


def _may_stay(here: Option, net: Fallback, left_s: float) -> bool:
    if is_a_net(here, left_s):
        return True
    if here.slowest_s > net.anchor.slowest_s:
        return net.spare_s > here.loss_s
    return net.slack_s >= here.loss_s


def _holds_s(here: Option, net: Fallback) -> float:
    """A slow machine uses up the spare time, though less quickly than standing still does."""
    if (not here.is_spot and here.id == net.anchor.id) or here.slowest_s <= net.anchor.slowest_s:
        return math.inf
    return net.spare_s - here.loss_s if net.spare_s > here.loss_s else math.inf


def _pays(old: MarketEstimate, new: MarketEstimate, worth: float, here: Option) -> bool:
    """Whether the new machine gains more, until either would be lost, than the move and the way back cost.

    Both are taken at their slowest, so that no run leaves a measured speed for a hoped-for one.
    """
    there = new.option
    if here.startup_s > 0 or new.usd > worth:
        return False
    old_usd, new_usd = worth / here.slowest_s, worth / there.slowest_s
    gain = (new_usd - new.usd_per_s) - (old_usd - old.usd_per_s)
    losses_per_s = 1 / old.life_s + 1 / new.life_s
    lasts_s = -math.expm1(-there.work_s * losses_per_s) / losses_per_s if losses_per_s else there.work_s
    chance_of_loss = -math.expm1(-there.work_s / new.life_s)
    return gain * lasts_s > there.startup_s * (MOVE_SHARE * new_usd + chance_of_loss * old_usd)


def _askable(tries: Sequence[Option], now: Situation, *, must: bool = False) -> list[Option]:
    """A pool that has just lost a machine is left out, or with `must` put last."""
    refused = lately("refused", now.spells, now.now_s, ASK_AGAIN_S)
    lost = lately("lost", now.spells, now.now_s, COOL_DOWN_S)
    cooling = {each.pool or each.id for each in now.options if each.id in lost}
    open_ = [each for each in tries if each.id not in refused]
    cool = [each for each in open_ if (each.pool or each.id) not in cooling]
    return cool + [each for each in open_ if (must or not now.thrifty) and each not in cool]


def _with_here(now: Situation) -> list[Option]:
    """The machine's own offer may have gone from the list, or have another price by now."""
    options = {each.id: each for each in now.options}
    if here := now.here:
        options[here.id] = here._replace(startup_s=options.get(here.id, here).startup_s)
    return list(options.values())


def _first(options: Sequence[Option], left_s: float) -> Option | None:
    return next((each for each in options if each.startup_s + each.work_s <= left_s), None)


def _longest_s(option: Option) -> float:
    return option.startup_s + option.slowest_s


def _usd(option: Option) -> float:
    return option.usd_per_hour * (option.startup_s + option.work_s) / HOUR_S
