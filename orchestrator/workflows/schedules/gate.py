"""Whether a night's result is fit to publish. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.run.run import Run
from orchestrator.run.scores import default_metric, scores_of, sign_of, yardstick
from orchestrator.workflows.schedules.record import NightScore, Rules

REGRESSION = "regression_loss"


class Verdict(NamedTuple):
    passes: bool
    reason: str
    mark: NightScore | None


def judge(rules: Rules, run: Run, metric: str | None, last_good: NightScore | None) -> Verdict:
    """It must beat the base model, and be within the tolerance of the last good run and of the regression set."""
    metric, (before, after, _) = metric or default_metric(run.job), scores_of(run)
    if metric not in after:
        return Verdict(not rules.gate, f"it reported no held-out {metric}" if rules.gate else "there is no gate", None)
    mark = NightScore(
        run=run.id,
        metric=metric,
        score=after[metric],
        base_score=before.get(metric),
        model=run.workload.subject,
        yardstick=yardstick(run),
    )
    if not rules.gate:
        return Verdict(True, f"{metric} {mark.score:.4g}; there is no gate", mark)
    tests = list(_tests(mark, last_good, rules.tolerance))
    if metric != REGRESSION and REGRESSION in before and REGRESSION in after:
        is_kept = after[REGRESSION] <= before[REGRESSION] * (1 + rules.tolerance)
        tests.append((is_kept, f"the regression loss went from {before[REGRESSION]:.4g} to {after[REGRESSION]:.4g}"))
    said = [text for passes, text in tests if not passes] or [text for _, text in tests]
    return Verdict(all(passes for passes, _ in tests), "; ".join((f"{metric} {mark.score:.4g}", *said)), mark)


def _tests(mark: NightScore, last: NightScore | None, tolerance: float) -> Iterator[tuple[bool, str]]:
    sign, base = sign_of(mark.metric), mark.base_score
    if base is not None:
        # A regression set is what the training is not about, so there a tie is a success.
        passes = sign * (mark.score - base) > (-tolerance * abs(base) if mark.metric == REGRESSION else 0)
        yield passes, f"{'better' if sign * (mark.score - base) > 0 else 'no better'} than the base model's {base:.4g}"
    if last is None or last.metric != mark.metric:
        return
    bar, whose = last.score, f"the last good run's {last.score:.4g}"
    if last.yardstick != mark.yardstick:
        if last.model != mark.model or base is None or last.base_score is None:
            yield True, "the last good run had another model and other held-out rows, so it was not compared"
            return
        # Other rows are harder or easier, and the base model, which was scored on both, shows by how much.
        bar = last.score + base - last.base_score
        whose = f"{bar:.4g}, which the last good run's gain over the base would give on these rows"
    passes = sign * (mark.score - bar) >= -tolerance * abs(bar)
    better = "better than" if sign * (mark.score - bar) > 0 else f"within {100 * tolerance:g}% of"
    yield passes, f"{better if passes else 'worse than'} {whose}"
