"""What a pipeline does next. No I/O.

One stage trains at a time, and its own limits are what the earlier ones have left, less what the later ones are
predicted to need. So the pipeline's budget and deadline hold as a run's do, also while no controller is alive.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from orchestrator.base.wording import dollars, first_line
from orchestrator.job.evaluations import split_source
from orchestrator.job.spec import Gate
from orchestrator.run.run import Run
from orchestrator.run.scores import paired_scores, sign_of
from orchestrator.store.records import EndReason, ScorePair
from orchestrator.workflows.pipelines.record import Pipeline, PipelineState, Stage

USUAL_TOLERANCE = 0.02


@dataclass(frozen=True)
class CopyWeights:
    """Give a stage the result of the one before it."""

    run: Run
    earlier: Run


@dataclass(frozen=True)
class Start:
    """Let a stage have machines, within these limits."""

    run: Run
    budget: float | None
    deadline: datetime | None


@dataclass(frozen=True)
class Deliver:
    """Deliver the last stage's result, and end the pipeline with it."""

    run: Run


@dataclass(frozen=True)
class End:
    """End the pipeline without a result, and with it the stages that have not started."""

    state: PipelineState
    why: str


Step = CopyWeights | Start | Deliver | End


def next_step(pipeline: Pipeline, runs: Sequence[Run], now: datetime) -> Step | None:
    """Decide the next step of an open pipeline, whose stages have these runs. None means to wait."""
    if pipeline.cancelled:
        return End("cancelled", "") if all(run.at_rest for run in runs) else None
    for index, (stage, run) in enumerate(zip(pipeline.stages, runs, strict=True)):
        if not run.at_rest:
            return _start(pipeline, runs, index, now) if run.queued and not run.cancel else None
        if run.state != "succeeded":
            return _end_with(stage, run)
        worse = why_worse(stage.gate, run)
        if worse:
            return End("stopped", f"Stage {stage.name} {worse}.")
    return Deliver(runs[-1])


def why_worse(gate: Gate, run: Run) -> str | None:
    """Say which of the gate's scores a stage has made worse than the model that it started from, if any."""
    # What `eval` measures later must not take back a pass while the next stage is training.
    pairs = paired_scores(run.but(later_scores={}))
    for metric in gate.metrics:
        pair = pairs.get(metric)
        if pair is None or pair.base is None or pair.tuned is None:
            return f"reported no {metric} from before and after it, so it can't pass the gate"
        if sign_of(metric) * (pair.base - pair.tuned) > _allowed_change(gate, metric, pair.base, pair):
            return f"made {metric} worse: it went from {pair.base:.4g} to {pair.tuned:.4g}"
    return None


def _allowed_change(gate: Gate, metric: str, before: float, pair: ScorePair) -> float:
    """Work out by how much a score may get worse. By default, the two values must leave each other's interval."""
    if gate.tolerance is not None:
        return gate.tolerance * abs(before)
    # A loss's interval is mostly of how the rows differ from each other, which the same rows cancel out.
    is_a_loss = split_source(metric)[1] in {"loss", "regression_loss"}
    if is_a_loss or not (pair.base_interval and pair.tuned_interval) or pair.tuned is None:
        return USUAL_TOLERANCE * abs(before)
    worse_end, better_end = (0, 1) if sign_of(metric) > 0 else (1, 0)
    return max(abs(before - pair.base_interval[worse_end]), abs(pair.tuned_interval[better_end] - pair.tuned))


def _start(pipeline: Pipeline, runs: Sequence[Run], index: int, now: datetime) -> Step | None:
    stage, run = pipeline.stages[index], runs[index]
    limits_usd = [stage.most_usd] if stage.most_usd else []
    if pipeline.budget is not None:
        earlier = [(stage, run) for stage, run in zip(pipeline.stages[:index], runs, strict=False) if not stage.reused]
        # What is left is known only once their machines are gone.
        if not all(run.settled for _, run in earlier):
            return None
        paid = (attempt for stage, run in earlier for attempt in run.attempts[stage.attempts_before :])
        left_usd = pipeline.budget - stage.later_stages_usd - sum(attempt.held_usd(now) for attempt in paid)
        if left_usd <= 0:
            return End("stopped", f"The budget of {dollars(pipeline.budget)} leaves too little for stage {stage.name}.")
        limits_usd.append(left_usd)
    if run.awaits_weights:
        return CopyWeights(run, runs[index - 1])
    # A run's budget counts what earlier launches have paid for it, and the pipeline's limits don't.
    budget = run.held_usd(now) + min(limits_usd) if limits_usd else None
    deadline = pipeline.deadline - timedelta(seconds=stage.later_stages_s) if pipeline.deadline else None
    return Start(run, budget, deadline)


def _end_with(stage: Stage, run: Run) -> End:
    if run.state == "cancelled":
        return End("cancelled", f"Stage {stage.name} was cancelled.")
    state: PipelineState = "failed" if run.state == "failed" else "stopped"
    why = first_line(run.message).rstrip(".")
    if run.cause in {EndReason.BUDGET, EndReason.DEADLINE}:
        # The run's own words are of its share, and advise resuming it alone.
        why = f"limits.{run.cause} does not cover the rest"
    return End(state, f"Stage {stage.name} {state}: {why}.")
