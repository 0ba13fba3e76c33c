"""Plays a scenario's runs. The policy learns of a market only by launching there, as the controller does."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from orchestrator.base.frozen import Frozen
from orchestrator.planning.placement.outlook import FORGOTTEN_AFTER_S, HOUR_S, Option, Spell, with_refusal
from orchestrator.planning.placement.policy import ASK_AGAIN_S, Situation, choose
from orchestrator.planning.replay.scenario import EXAMPLE, Market, Scenario, load_scenario


class Lease(Frozen):
    market: str
    start_s: float
    end_s: float
    usd: float
    ended: Literal["finished", "lost", "moved"]


class SimulatedRun(Frozen):
    start_s: float
    """Its offset in the traces. The times of its leases count from there."""
    leases: tuple[Lease, ...]
    usd: float
    refusals: int
    finished_s: float | None
    """Null if its capacity never came."""
    late: bool


class Simulation(Frozen):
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
    runs = tuple(_Player(scenario, start_s).play() for start_s in scenario.starts_s)
    times = ((each, scenario.startup_s + scenario.work_s / each.speed) for each in scenario.markets)
    sure = [each.usd_per_hour * s / HOUR_S for each, s in times if each.changes_s is None and s <= scenario.deadline_s]
    return Simulation(
        scenario=name,
        deadline_s=scenario.deadline_s,
        runs=runs,
        mean_usd=sum(run.usd for run in runs) / len(runs),
        on_demand_usd=min(sure, default=None),
        late=sum(run.late for run in runs),
    )


class _Player:
    """Times count from the run's start."""

    def __init__(self, scenario: Scenario, start_s: float) -> None:
        self._scenario, self._start_s = scenario, start_s
        self._markets = {each.name: each for each in scenario.markets}
        self._now_s, self._work_s, self._refusals = 0.0, scenario.work_s, 0
        self._leases: list[Lease] = []
        self._spells: list[Spell] = []
        self._here: Market | None = None
        self._since_s = self._lost_s = 0.0

    def play(self) -> SimulatedRun:
        last_s = max(each.changes_s[-1] if each.changes_s else 0 for each in self._scenario.markets) - self._start_s
        is_sure = any(each.changes_s is None for each in self._scenario.markets)
        while self._work_s and (is_sure or self._now_s < last_s):
            choice = choose(self._situation())
            moved = any(self._launch(self._markets[each.id]) for each in choice.tries)
            holds_s = choose(self._situation()).holds_s if moved else choice.holds_s
            self._live(self._now_s + min(ASK_AGAIN_S, max(holds_s, 1)))
        finished_s = None if self._work_s else self._now_s
        return SimulatedRun(
            start_s=self._start_s,
            leases=tuple(self._leases),
            usd=sum(each.usd for each in self._leases),
            refusals=self._refusals,
            finished_s=finished_s,
            late=finished_s is None or finished_s > self._scenario.deadline_s + 1e-6,
        )

    def _situation(self) -> Situation:
        now_s, startup_s = self._now_s, self._scenario.startup_s
        options = sorted(self._options(), key=lambda each: each.usd_per_hour * (each.startup_s + each.work_s))
        spells = [each for each in self._spells if each.until_s > now_s - FORGOTTEN_AFTER_S]
        here = next((each for each in options if self._here and each.id == self._here.name), None)
        if here:
            here = here._replace(startup_s=max(self._since_s + startup_s - now_s, 0))
            spells.append(Spell(here.id, "held", self._since_s, now_s))
        # A run that can't be in time any more is finished all the same, so that it shows by how much it is late.
        left_s = self._scenario.deadline_s - now_s
        can_be_in_time = any(each.startup_s + each.work_s <= left_s + 1e-6 for each in (*options, here) if each)
        return Situation(options, spells, now_s, left_s if can_be_in_time else math.inf, here)

    def _options(self) -> Iterator[Option]:
        for each in self._scenario.markets:
            work_s = self._work_s / each.speed
            yield Option(
                each.name, each.usd_per_hour, each.changes_s is not None, self._scenario.startup_s, work_s, work_s
            )

    def _launch(self, market: Market) -> bool:
        if (until_s := market.has_capacity_until(self._start_s + self._now_s)) is None:
            self._spells, self._refusals = with_refusal(self._spells, market.name, self._now_s), self._refusals + 1
            return False
        self._end("moved")
        self._here, self._since_s, self._lost_s = market, self._now_s, until_s - self._start_s
        return True

    def _live(self, until_s: float) -> None:
        if (here := self._here) is None:
            self._now_s = until_s
            return
        working_s = max(self._now_s, self._since_s + self._scenario.startup_s)
        done_s = working_s + self._work_s / here.speed
        self._now_s = min(until_s, done_s, self._lost_s)
        self._work_s -= max(self._now_s - working_s, 0) * here.speed
        if self._now_s == done_s or self._work_s < 1e-6:
            self._work_s = 0
            self._end("finished")
        elif self._now_s == self._lost_s:
            self._end("lost")

    def _end(self, how: Literal["finished", "lost", "moved"]) -> None:
        if here := self._here:
            since_s, now_s, self._here = self._since_s, self._now_s, None
            usd = here.usd_per_hour * (now_s - since_s) / HOUR_S
            self._leases.append(Lease(market=here.name, start_s=since_s, end_s=now_s, usd=usd, ended=how))
            self._spells.append(Spell(here.name, "lost" if how == "lost" else "held", since_s, now_s))
