"""The curves of several runs, over their steps."""

import math
from collections.abc import Iterator, Sequence

from orchestrator.reports.page import Block, Curves, Heading, Point, Text
from orchestrator.reports.run_pages import LARGEST_DRAWN, Metrics, RunMetrics
from orchestrator.run.run import Run

MOST_CURVES = 6
"""page.css has that many colours."""
POINTS_IN_A_CURVE = 150
_TITLES = {"loss": "Training loss", "eval_loss": "Held-out loss", "reward": "Training reward"}


def curve_blocks(runs: Sequence[Run], metrics: Sequence[RunMetrics]) -> Iterator[Block]:
    """Give a chart for each metric that any of the runs has logged. A run has the same colour in all of them."""
    for metric, title in _TITLES.items():
        series = {
            f"{run.id} {run.name}": _curve(read.by_attempt, metric) for run, read in zip(runs, metrics, strict=True)
        }
        if any(len(points) > 1 for points in series.values()):
            yield Heading(title)
            yield Curves(f"{title} of each run, by step", series)
    for run, read in zip(runs, metrics, strict=True):
        if read.error is not None:
            yield Text(f"The curve of {run.id} is {read.shortfall}: {read.error}", "dim")
        elif not any(read.by_attempt.values()):
            yield Text(f"The store has no curve of {run.id}.", "dim")


def _curve(metrics: Metrics, metric: str) -> list[Point]:
    """Average neighbouring steps down to what a chart can show. For a step that was done again, the later holds."""
    by_step = {
        entry["step"]: entry[metric]
        for entries in metrics.values()
        for entry in entries
        if abs(entry.get(metric, math.nan)) < LARGEST_DRAWN
    }
    steps = sorted(by_step)
    stride = math.ceil(len(steps) / POINTS_IN_A_CURVE) or 1
    groups = (steps[start : start + stride] for start in range(0, len(steps), stride))
    return [Point(group[-1], sum(map(by_step.__getitem__, group)) / len(group)) for group in groups]
