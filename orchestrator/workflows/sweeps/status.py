"""A sweep as the API and `--json` show it."""

from datetime import datetime
from typing import Literal

from orchestrator.base.wording import counted, dollars
from orchestrator.workflows.sweeps.comparison import Comparison, compare_runs
from orchestrator.workflows.sweeps.decisions import Trials
from orchestrator.workflows.sweeps.record import Sweep


class SweepStatus(Comparison):
    id: str
    name: str
    state: Literal["running", "succeeded", "failed", "cancelled"]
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

    @property
    def summary(self) -> str:
        outcomes = [run.outcome for run in self.runs]
        tally = ", ".join(f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes))
        of_the_budget = f" of {dollars(self.budget)}" if self.budget else ""
        return f"{counted(len(outcomes), 'trial')}: {tally}. They cost {dollars(self.usd)}{of_the_budget}."


def sweep_status_of(sweep: Sweep, trials: Trials, now: datetime) -> SweepStatus:
    compared = compare_runs([run for _, run in trials], sweep.metric, now)
    ending = "cancelled" if sweep.cancelled else "succeeded" if sweep.best else "failed"
    own = ("id", "name", "message", "budget", "parallel", "rehearsal", "created_at", "ended_at", "output_dir")
    return SweepStatus(
        **dict(compared),
        **{key: getattr(sweep, key) for key in own},
        state=ending if sweep.ended_at else "running",
        usd=sum(_usd(sweep, trials, now)),
        reused=tuple(trial.run for trial in sweep.trials if trial.reused),
        delivered=sweep.delivered,
    )


def _usd(sweep: Sweep, trials: Trials, now: datetime) -> list[float]:
    attempts = (
        attempt for trial, run in trials if not trial.reused for attempt in run.attempts[trial.attempts_before :]
    )
    return [each.usd(now) for each in attempts if each.started_at < (sweep.ended_at or now)]
