"""A score with its 95% interval: how far it might be off because of the rows that happened to be drawn."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

from orchestrator_training.trainer.progress import Scored

Z = NormalDist().inv_cdf(0.975)
_T_FOR_FEW = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}
"""Student's quantile by degrees of freedom, where the series in `_t` is too low."""


class Estimate(NamedTuple):
    """A score, and its interval unless the rows are too few for one."""

    value: float
    interval: tuple[float, float] | None = None


def mean_of(values: Sequence[float]) -> Estimate:
    """Estimate the mean of scores of any range."""
    if all(0 <= value <= 1 for value in values):
        return share_of(values)
    return _student(values, [1] * len(values))


def share_of(values: Sequence[float]) -> Estimate:
    """Estimate a mean of scores from 0 to 1 by Wilson's interval, which stays wide when a few rows all agree."""
    share = fmean(values)
    weight = Z**2 / len(values)
    middle = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(share, (max(middle - reach, 0), min(middle + reach, 1)))


def ratio_of(losses: Sequence[float], tokens: Sequence[int]) -> Estimate:
    """Estimate a loss per token from each row's sum. It is rows that are drawn, and not tokens."""
    value, interval = _student(losses, tokens)
    return Estimate(value, interval and (max(interval[0], 0), interval[1]))


def scored_of(step: int, estimates: Mapping[str, Estimate]) -> Scored:
    return Scored(
        step=step,
        scores={name: estimate.value for name, estimate in estimates.items()},
        intervals={name: estimate.interval for name, estimate in estimates.items() if estimate.interval},
    )


def _student(totals: Sequence[float], counts: Sequence[int]) -> Estimate:
    rows = len(totals)
    ratio = sum(totals) / sum(counts)
    if rows < 2 or not math.isfinite(ratio):
        return Estimate(ratio)
    residual = math.hypot(*(total - ratio * count for total, count in zip(totals, counts, strict=True)))
    reach = _t(rows - 1) * residual * math.sqrt(rows / (rows - 1)) / sum(counts)
    return Estimate(ratio, (ratio - reach, ratio + reach))


def _t(freedom: int) -> float:
    """Give Student's quantile for 95%, by the first terms of its Cornish-Fisher series."""
    series = Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)
    return _T_FOR_FEW.get(freedom, series)
