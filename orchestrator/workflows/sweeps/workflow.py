"""A sweep as a workflow, and as the API and `--json` show it."""

from collections.abc import Sequence
from datetime import datetime

from pydantic import Field

from orchestrator.base.wording import counted, dollars, first_line
from orchestrator.run.run import Run
from orchestrator.run.status import HoldStatus, hold_of
from orchestrator.state.database import Database
from orchestrator.workflows.sweeps.comparison import Comparison, compare_runs
from orchestrator.workflows.sweeps.record import Sweep, Sweeps, SweepState
from orchestrator.workflows.workflow import Failed, Succeeded, Workflow


class SweepStatus(Comparison):
    """A sweep's state and cost, with its trials ranked."""

    id: str
    name: str
    state: SweepState
    """It has succeeded if one trial has, with a score."""
    message: str
    usd: float
    """Without what earlier sweeps paid for its trials."""
    budget: float | None
    parallel: int
    reused: tuple[str, ...]
    rehearsal: bool
    created_at: datetime
    ended_at: datetime | None
    output_dir: str | None
    delivered: bool
    holds: dict[str, HoldStatus] = Field(default_factory=dict)
    """By run, the machines of failed trials that limits.hold_on_failure keeps."""

    @property
    def summary(self) -> str:
        """Its trials' outcomes and their cost, in one line."""
        return _summarize([run.standing for run in self.runs], self.usd, self.budget)


class SweepWorkflow(Workflow[SweepStatus]):
    """The trials of one sweep."""

    def __init__(self, database: Database, sweep: Sweep) -> None:
        super().__init__(database)
        self._sweep = sweep

    def runs(self) -> list[Run]:
        return [self.database.get(trial.run) for trial in self._sweep.trials]

    def budget(self, now: datetime) -> float | None:
        return self._sweep.budget

    def outcome(self) -> Succeeded | Failed | None:
        sweep = self._sweep
        if not sweep.ended_at:
            return None
        if sweep.cancelled:
            return Failed("the sweep was cancelled")
        if sweep.best:
            return Succeeded(self.database.get(sweep.best), sweep.metric)
        first = self.runs()[0]
        none_did = f"no trial succeeded; for {first.id}: {first.message or first.state}"
        return Failed(sweep.message or first_line(none_did))

    def status(self, now: datetime) -> SweepStatus:
        sweep = self._sweep
        runs = self.runs()
        copied = ("id", "name", "message", "parallel", "rehearsal", "created_at", "ended_at", "output_dir", "delivered")
        best = next((run for run in runs if run.id == sweep.best), None)
        if sweep.remote and sweep.output_dir and best:
            # Each computer has its own copy of the result, or none.
            sweep = sweep.but(output_dir=best.output_dir, delivered=best.delivered and not best.replaced_by)
        # A trial that was removed before the choice has no result to deliver.
        removed = [run.id for run in runs if run.removed and run is not best]
        return SweepStatus(
            **dict(compare_runs(runs, sweep.metric, now, never_best=removed)),
            **{key: getattr(sweep, key) for key in copied},
            state=sweep.state,
            usd=self._own_usd(
                [[(attempt.started_at, attempt.usd(now)) for attempt in run.attempts] for run in runs], now
            ),
            budget=self.budget(now),
            holds={run.id: hold for run in runs if (hold := hold_of(run, now))},
            reused=tuple(trial.run for trial in sweep.trials if trial.reused),
        )

    def summary(self, now: datetime) -> str:
        """Give its status's summary from its trials' costs, since a list of sweeps can't open thousands of runs."""
        trials = [self.database.costs_of_run(trial.run, now) for trial in self._sweep.trials]
        usd = self._own_usd([[(attempt.started_at, attempt.usd) for attempt in run.attempts] for run in trials], now)
        standings = sorted((run.standing or run.state for run in trials), key=lambda standing: standing != "succeeded")
        return _summarize(standings, usd, self._sweep.budget)

    def cancel(self, *, now: bool = False) -> None:
        with self.database.transaction():
            Sweeps(self.database).update(
                self._sweep.id, lambda stored: stored if stored.ended_at else stored.but(cancelled=True)
            )
            for run in self.runs():
                if run.parent == self._sweep.as_parent:
                    self.database.update(run.id, lambda stored: stored.cancelling(now=now))

    def _own_usd(self, charges: Sequence[Sequence[tuple[datetime, float]]], now: datetime) -> float:
        """Add up each trial's attempts, by their starts and dollars, without those that other sweeps paid for."""
        until = self._sweep.ended_at or now
        return sum(
            usd
            for trial, attempts in zip(self._sweep.trials, charges, strict=True)
            if not trial.reused
            for started_at, usd in attempts[trial.attempts_before :]
            if started_at < until
        )


def _summarize(standings: list[str], usd: float, budget: float | None) -> str:
    tally = ", ".join(f"{standings.count(standing)} {standing}" for standing in dict.fromkeys(standings))
    of_the_budget = f" of {dollars(budget)}" if budget else ""
    return f"{counted(len(standings), 'trial')}: {tally}. They cost {dollars(usd)}{of_the_budget}."
