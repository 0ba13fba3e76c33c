"""Whether a night's result is fit to publish. No I/O."""

from typing import NamedTuple

from orchestrator.run.run import Run
from orchestrator.run.scores import default_metric, is_dpo_loss, scores_of, sign_of, yardstick
from orchestrator.workflows.schedules.record import NightScore, Rules

REGRESSION = "regression_loss"


class Verdict(NamedTuple):
    """What the gate says of a result."""

    passes: bool
    reason: str
    score: NightScore | None


class _Check(NamedTuple):
    """One comparison that a result has to pass."""

    passes: bool
    text: str


def judge(rules: Rules, run: Run, metric: str | None, last_good: NightScore | None) -> Verdict:
    """Decide whether a run's result may be published.

    It must beat the base model, and be within the tolerance of the last good run and of the regression set.
    """
    metric = metric or default_metric(run.job)
    scored = scores_of(run)
    if metric not in scored.after:
        if rules.gate:
            return Verdict(False, f"it reported no held-out {metric}", None)
        return Verdict(True, "there is no gate", None)
    result = NightScore(
        run=run.id,
        metric=metric,
        score=scored.after[metric],
        base_score=scored.before.get(metric),
        model=run.workload.subject,
        yardstick=yardstick(run),
        is_dpo_loss=is_dpo_loss(run, metric),
    )
    headline = f"{metric} {result.score:.4g}"
    if not rules.gate:
        return Verdict(True, f"{headline}; there is no gate", result)

    checks = []
    if result.base_score is not None:
        checks.append(_check_against_base(result, result.base_score, rules.tolerance))
    if last_good and last_good.metric == metric:
        checks.append(_check_against_last_good(result, last_good, rules.tolerance))
    if metric != REGRESSION and REGRESSION in scored.before and REGRESSION in scored.after:
        checks.append(_check_regression(scored.before[REGRESSION], scored.after[REGRESSION], rules.tolerance))
    failed = [check for check in checks if not check.passes]
    texts = [check.text for check in failed or checks]
    return Verdict(not failed, "; ".join((headline, *texts)), result)


def _check_against_base(result: NightScore, base_score: float, tolerance: float) -> _Check:
    gain = sign_of(result.metric) * (result.score - base_score)
    # A regression set is what the training is not about, so there a tie is a success.
    least_gain = -tolerance * abs(base_score) if result.metric == REGRESSION else 0
    comparison = "better" if gain > 0 else "no better"
    return _Check(gain > least_gain, f"{comparison} than the base model's {base_score:.4g}")


def _check_against_last_good(result: NightScore, last: NightScore, tolerance: float) -> _Check:
    if last.yardstick == result.yardstick:
        target = last.score
        target_text = f"the last good run's {target:.4g}"
    elif last.is_dpo_loss != result.is_dpo_loss:
        return _Check(True, "DPO's loss measures something else than SFT's, so the last good run was not compared")
    elif last.model == result.model and result.base_score is not None and last.base_score is not None:
        # Other rows are harder or easier, and the base model, which was scored on both, shows by how much.
        target = last.score + result.base_score - last.base_score
        target_text = f"{target:.4g}, which the last good run's gain over the base would give on these rows"
    else:
        return _Check(True, "the last good run had another model and other held-out rows, so it was not compared")
    gain = sign_of(result.metric) * (result.score - target)
    if gain > 0:
        return _Check(True, f"better than {target_text}")
    if gain >= -tolerance * abs(target):
        return _Check(True, f"within {100 * tolerance:g}% of {target_text}")
    return _Check(False, f"worse than {target_text}")


def _check_regression(before: float, after: float, tolerance: float) -> _Check:
    return _Check(after <= before * (1 + tolerance), f"the regression loss went from {before:.4g} to {after:.4g}")
