"""Whether a trial is so far behind the others that the rest of it is not worth paying for. No I/O."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.run.run import Run
from orchestrator.run.scores import scores_of, sign_of, yardstick

EVALUATIONS = 5
"""How often a trial is evaluated if its job asks for no evaluation during training."""
FEWEST_RIVALS = 2
TIMES_BEHIND = 2
EARLIEST = 0.3
"""Before this share of a trial's steps, a slow start says little."""
LATEST = 0.85
"""After this share of them, there is little to save."""
SHARE_OF_THE_GAIN = 0.5


class _Evaluation(NamedTuple):
    progress: float
    """The share of the run's steps that were done."""
    score: float


def reason_to_stop_early(run: Run, others: Sequence[Run], metric: str) -> str | None:
    """Say how a trial is losing, or return None if it should go on.

    It loses if at its last two evaluations it is below its rivals' median, with under half of the best one's gain.
    """
    curve = _curve(run, metric)
    base_score = scores_of(run).before.get(metric)
    if len(curve) < TIMES_BEHIND or base_score is None:
        return None
    latest = curve[-1]
    if latest.progress < EARLIEST or run.last_step / _total_steps(run) > LATEST:
        return None
    sign = sign_of(metric)
    rival_curves = [_curve(other, metric) for other in others if _is_rival(other, run)]
    for evaluation in curve[-TIMES_BEHIND:]:
        rival_gains = [sign * (score - base_score) for score in _scores_at(rival_curves, evaluation.progress)]
        if len(rival_gains) < FEWEST_RIVALS:
            return None
        best_gain = max(rival_gains)
        enough_gain = min(statistics.median(rival_gains), SHARE_OF_THE_GAIN * best_gain)
        if best_gain <= 0 or sign * (evaluation.score - base_score) >= enough_gain:
            return None
    best_score = base_score + sign * best_gain
    return (
        f"stopped early: after {latest.progress:.0%} of its steps, "
        f"its {metric} was {latest.score:.4g}, and the best was {best_score:.4g}"
    )


def _is_rival(other: Run, run: Run) -> bool:
    """Gains can be compared only on the same rows, and from the same model."""
    return other.id != run.id and yardstick(other) == yardstick(run) and other.workload.subject == run.workload.subject


def _total_steps(run: Run) -> int:
    reported = (attempt.heartbeat.total_steps or 0 for attempt in run.attempts if attempt.heartbeat)
    return run.workload.total_steps or max(reported, default=0)


def _curve(run: Run, metric: str) -> list[_Evaluation]:
    total_steps = _total_steps(run)
    if not total_steps:
        return []
    by_step = scores_of(run).by_step
    return [_Evaluation(step / total_steps, scores[metric]) for step, scores in by_step.items() if metric in scores]


def _scores_at(curves: Sequence[list[_Evaluation]], progress: float) -> list[float]:
    """List each curve's last score up to that progress. The curves that have not come so far are left out."""
    scores = []
    for curve in curves:
        earlier = [evaluation for evaluation in curve if evaluation.progress <= progress]
        if earlier and curve[-1].progress >= progress:
            scores.append(earlier[-1].score)
    return scores
