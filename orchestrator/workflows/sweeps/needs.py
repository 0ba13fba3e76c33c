"""What the rest of a trial will cost, by its plan or by the pace that the sweep's trials have shown. No I/O."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from orchestrator.control.decisions.next_attempt import COMMAND_LEAST_SHARE
from orchestrator.run.measurements import measured_step_s
from orchestrator.run.run import Run
from orchestrator.workflows.sweeps.record import Trial


class Pace(NamedTuple):
    """What a trial's start and each of its steps have cost."""

    start_usd: float
    step_usd: float

    def usd_for(self, steps: int) -> float:
        """Give the cost of that many steps on a new machine."""
        return self.start_usd + steps * self.step_usd


def measure_pace(run: Run) -> Pace | None:
    """Give the pace of the latest attempt that has been timed, if the run's length is known."""
    for attempt in reversed(run.attempts):
        step_s = measured_step_s(attempt)
        if step_s and attempt.first_step_at and run.workload.total_steps:
            start_s = max((attempt.first_step_at - attempt.started_at).total_seconds(), 0)
            usd_per_s = attempt.rental.usd_per_hour / 3600
            return Pace(start_s * usd_per_s, step_s * usd_per_s)
    return None


def measure_overrun(trials: Sequence[tuple[Trial, Run]]) -> float:
    """Give how many times their predicted cost the timed trials take. It is at least 1."""
    ratios = []
    for trial, run in trials:
        pace = measure_pace(run)
        if pace and trial.predicted_usd:
            ratios.append(pace.usd_for(run.workload.total_steps) / trial.predicted_usd)
    return max(median(ratios or [1]), 1)


def predict_need_usd(trial: Trial, run: Run, overrun: float = 1) -> float:
    """Predict what a trial costs from its last checkpoint on. It is never zero, since budgets are shared by it."""
    total_steps = run.workload.total_steps
    pace = measure_pace(run)
    if pace:
        need_usd = pace.usd_for(total_steps - run.saved_step)
    else:
        share_left = 1 - run.saved_step / total_steps if total_steps else COMMAND_LEAST_SHARE
        need_usd = overrun * trial.predicted_usd * share_left
    return max(need_usd, run.usd_to_finish, 1e-6)


def predict_rest_usd(run: Run, share_left_usd: float) -> float | None:
    """Predict what a trial that is going will yet cost, once it is timed. To outlast its share takes a new start."""
    pace = measure_pace(run)
    if pace is None:
        return None
    steps_usd = pace.step_usd * (run.workload.total_steps - run.last_step)
    return steps_usd if steps_usd <= share_left_usd else steps_usd + pace.start_usd
