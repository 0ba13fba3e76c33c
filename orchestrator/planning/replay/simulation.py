"""Simulates a scenario's runs. The policy learns of a market only by launching there, as the controller does."""

import math
import os
from pathlib import Path
from typing import Literal, NamedTuple

from orchestrator.base.frozen import Frozen
from orchestrator.planning.placement.markets import FORGOTTEN_AFTER_S, HOUR_S, Option, Spell, with_refusal
from orchestrator.planning.placement.policy import ASK_AGAIN_S, Situation, choose
from orchestrator.planning.replay.scenario import EXAMPLE, Market, Scenario, load_scenario

ROUNDING_S = 1e-6
"""Times that are closer than this count as equal."""

Ending = Literal["finished", "lost", "moved"]


class Lease(Frozen):
    """One machine that a simulated run has held."""

    market: str
    start_s: float
    end_s: float
    usd: float
    ended: Ending


class SimulatedRun(Frozen):
    """The machines that one run of a scenario has held, what they cost, and whether it was in time."""

    start_s: float
    """Its offset in the traces. The times of its leases count from there."""
    leases: tuple[Lease, ...]
    usd: float
    refusals: int
    finished_s: float | None
    """Null if its capacity never came."""
    late: bool


class Simulation(Frozen):
    """How the placement policy did on all runs of a scenario."""

    scenario: str
    deadline_s: float
    runs: tuple[SimulatedRun, ...]
    mean_usd: float
    on_demand_usd: float | None
    """The cheapest on-demand machine that is in time by itself, if there is one."""
    late: int


def simulate(scenario: str | os.PathLike[str] | None = None) -> Simulation:
    """Replay recorded spot availability through the placement policy. Without a file, a made-up example is played."""
    return simulate_scenario(load_scenario(Path(scenario or EXAMPLE)), os.fspath(scenario or "the synthetic example"))


def simulate_scenario(scenario: Scenario, name: str) -> Simulation:
    """Simulate one run for each of the scenario's start times."""
    runs = tuple(_RunSimulator(scenario, start_s).run() for start_s in scenario.starts_s)
    return Simulation(
        scenario=name,
        deadline_s=scenario.deadline_s,
        runs=runs,
        mean_usd=sum(run.usd for run in runs) / len(runs),
        on_demand_usd=_cheapest_on_demand_usd(scenario),
        late=sum(run.late for run in runs),
    )


def _cheapest_on_demand_usd(scenario: Scenario) -> float | None:
    costs_usd = []
    for market in scenario.markets:
        held_s = scenario.startup_s + scenario.work_s / market.speed
        if not market.is_spot and held_s <= scenario.deadline_s:
            costs_usd.append(market.usd_per_hour * held_s / HOUR_S)
    return min(costs_usd, default=None)


class _Machine(NamedTuple):
    market: Market
    launched_s: float
    lost_s: float
    """When its market's capacity ends. The policy is not told."""


class _RunSimulator:
    """Steps one run through time, and does what the policy chooses. Times count from the run's start."""

    def __init__(self, scenario: Scenario, start_s: float) -> None:
        self._scenario = scenario
        self._start_s = start_s
        self._markets = {market.name: market for market in scenario.markets}
        self._now_s = 0.0
        self._work_left_s = scenario.work_s
        self._refusals = 0
        self._leases: list[Lease] = []
        self._spells: list[Spell] = []
        self._machine: _Machine | None = None

    def run(self) -> SimulatedRun:
        """Go on until the work is done, or no market will have capacity again."""
        give_up_s = self._last_capacity_s()
        while self._work_left_s and self._now_s < give_up_s:
            choice = choose(self._situation())
            for option in choice.tries:
                if self._try_launch(self._markets[option.id]):
                    choice = choose(self._situation())  # to learn how long the new machine may be left alone
                    break
            self._advance_to(self._now_s + min(ASK_AGAIN_S, max(choice.review_after_s, 1)))
        finished_s = None if self._work_left_s else self._now_s
        return SimulatedRun(
            start_s=self._start_s,
            leases=tuple(self._leases),
            usd=sum(lease.usd for lease in self._leases),
            refusals=self._refusals,
            finished_s=finished_s,
            late=finished_s is None or finished_s > self._scenario.deadline_s + ROUNDING_S,
        )

    def _last_capacity_s(self) -> float:
        markets = self._scenario.markets
        if not all(market.is_spot for market in markets):
            return math.inf
        return max((market.changes_s[-1] for market in markets if market.changes_s), default=0) - self._start_s

    def _situation(self) -> Situation:
        now_s = self._now_s
        options = [self._option_of(market) for market in self._scenario.markets]
        options.sort(key=lambda option: option.usd_per_hour * option.predicted_s)
        spells = [spell for spell in self._spells if spell.until_s > now_s - FORGOTTEN_AFTER_S]
        current = None
        if self._machine:
            startup_left_s = max(self._machine.launched_s + self._scenario.startup_s - now_s, 0)
            current = self._option_of(self._machine.market)._replace(startup_s=startup_left_s)
            spells.append(Spell(current.id, "held", self._machine.launched_s, now_s))
        left_s = self._scenario.deadline_s - now_s
        quickest_s = min(option.predicted_s for option in (*options, current) if option)
        if quickest_s > left_s + ROUNDING_S:
            # A run that can't be in time any more is finished all the same, so that it shows by how much it is late.
            left_s = math.inf
        return Situation(options, spells, now_s, left_s, current)

    def _option_of(self, market: Market) -> Option:
        work_s = self._work_left_s / market.speed
        startup_s = self._scenario.startup_s
        return Option(market.name, market.usd_per_hour, market.is_spot, startup_s, work_s, slowest_s=work_s)

    def _try_launch(self, market: Market) -> bool:
        """Move the run to a market if that has capacity now, and say whether it has."""
        capacity_ends_s = market.capacity_ends_s(self._start_s + self._now_s)
        if capacity_ends_s is None:
            self._spells = with_refusal(self._spells, market.name, self._now_s)
            self._refusals += 1
            return False
        self._end_lease("moved")
        self._machine = _Machine(market, launched_s=self._now_s, lost_s=capacity_ends_s - self._start_s)
        return True

    def _advance_to(self, until_s: float) -> None:
        """Let time pass until then, or until the work is done or the machine is lost."""
        machine = self._machine
        if machine is None:
            self._now_s = until_s
            return
        speed = machine.market.speed
        working_since_s = max(self._now_s, machine.launched_s + self._scenario.startup_s)
        done_s = working_since_s + self._work_left_s / speed
        self._now_s = min(until_s, done_s, machine.lost_s)
        self._work_left_s -= max(self._now_s - working_since_s, 0) * speed
        if self._now_s == done_s or self._work_left_s < ROUNDING_S:
            self._work_left_s = 0
            self._end_lease("finished")
        elif self._now_s == machine.lost_s:
            self._end_lease("lost")

    def _end_lease(self, ending: Ending) -> None:
        if self._machine is None:
            return
        market = self._machine.market
        launched_s = self._machine.launched_s
        usd = market.usd_per_hour * (self._now_s - launched_s) / HOUR_S
        self._leases.append(Lease(market=market.name, start_s=launched_s, end_s=self._now_s, usd=usd, ended=ending))
        self._spells.append(Spell(market.name, "lost" if ending == "lost" else "held", launched_s, self._now_s))
        self._machine = None
