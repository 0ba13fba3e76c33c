"""Held-out scores for each source of a mix."""

from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.job.evaluations import source_metric
from orchestrator_training.trainer.intervals import Estimate, mean_of


def by_source(
    metric: str, estimate: Callable[..., Estimate], sources: Sequence[str], *columns: Sequence[Any]
) -> dict[str, Estimate]:
    """Estimate a score from columns of figures: over all rows, and over those of each source that has a name."""
    estimates = {metric: estimate(*columns)}
    for source in sorted(set(sources) - {""}):
        places = [place for place, name in enumerate(sources) if name == source]
        estimates[source_metric(source, metric)] = estimate(
            *([column[place] for place in places] for column in columns)
        )
    return estimates


def means_by_source(metric: str, sources: Sequence[str], scores: Sequence[float | None]) -> dict[str, Estimate]:
    """Estimate the mean of the scores, without the rows that have none."""
    given = [(source, score) for source, score in zip(sources, scores, strict=True) if score is not None]
    return by_source(metric, mean_of, *zip(*given, strict=True)) if given else {}
