"""Whether a trial is so far behind the others that the rest of it is not worth paying for. No I/O."""

import statistics
from collections.abc import Sequence

from orchestrator.run.run import Run
from orchestrator.run.scores import scores_of, sign_of, yardstick

EVALUATIONS = 5
"""In a trial whose job asks for none during training."""
FEWEST_RIVALS = 2
TIMES_BEHIND = 2
EARLIEST, LATEST = 0.3, 0.85
"""Shares of its steps. Before the first, a slow start says little, and after the second there is little to save."""
SHARE_OF_THE_GAIN = 0.5


def reason_to_stop_early(run: Run, others: Sequence[Run], metric: str) -> str | None:
    """At its last two evaluations it is below its rivals' median, with under half of the best one's gain."""
    curve, before, sign = _curve(run, metric), scores_of(run).before.get(metric), sign_of(metric)
    if len(curve) < TIMES_BEHIND or before is None or curve[-1][0] < EARLIEST or _share_done(run) > LATEST:
        return None
    rivals = [_curve(each, metric) for each in others if each.id != run.id and _race(each) == _race(run)]
    for share, score in curve[-TIMES_BEHIND:]:
        theirs = [found for rival in rivals if (found := _as_far(rival, share)) is not None]
        if len(theirs) < FEWEST_RIVALS:
            return None
        gain, gains = sign * (score - before), [sign * (each - before) for each in theirs]
        if max(gains) <= 0 or gain >= min(statistics.median(gains), SHARE_OF_THE_GAIN * max(gains)):
            return None
    best = before + sign * max(gains)
    return f"stopped early: after {share:.0%} of its steps, its {metric} was {score:.4g}, and the best was {best:.4g}"


def _race(run: Run) -> tuple[str, str]:
    """Gains are alike only on the same rows, and from the same model."""
    return yardstick(run), run.workload.subject


def _total_steps(run: Run) -> int:
    beats = (each.heartbeat for each in run.attempts if each.heartbeat)
    return run.workload.total_steps or max((beat.total_steps or 0 for beat in beats), default=0)


def _share_done(run: Run) -> float:
    return run.latest.last_step / _total_steps(run) if run.latest else 0


def _curve(run: Run, metric: str) -> list[tuple[float, float]]:
    """The share of its steps, and the score there."""
    steps = _total_steps(run)
    return [(step / steps, each[metric]) for step, each in scores_of(run).by_step.items() if steps and metric in each]


def _as_far(curve: list[tuple[float, float]], share: float) -> float | None:
    """Its score when it had come no further than that. None if it has not come so far."""
    earlier = [score for at, score in curve if at <= share]
    return earlier[-1] if earlier and curve[-1][0] >= share else None
