"""The charts of a run's GPU use, GPU memory and host memory, over all its attempts."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from orchestrator.reports.live_figures import Series, series_of
from orchestrator.reports.page import Block, Heading, Point, Text, Usage
from orchestrator.run.status import RunStatus
from orchestrator.store.readings import History


def reading_blocks(run: RunStatus, now: datetime) -> Iterator[Block]:
    """Give a chart for each reading that any of the run's machines has given, on the axis of its timeline."""
    measured: dict[str, list[tuple[float, History, Series]]] = defaultdict(list)
    end_s = 1.0
    is_gpu_silent = False
    for attempt in run.attempts:
        end_s = max(end_s, ((attempt.ended_at or now) - run.created_at).total_seconds())
        if attempt.readings:
            history = attempt.readings.history
            # A machine's clock may be behind the controller's.
            start_s = (max(history.began_at, attempt.started_at) - run.created_at).total_seconds()
            is_gpu_silent = bool(attempt.readings.latest.gpus) and not history.gpu_percent
            for series in series_of(attempt.readings):
                measured[series.kind].append((start_s, history, series))
    if measured:
        yield Heading("The machine")
    if is_gpu_silent:
        yield Text("nvidia-smi gives no figure for this GPU's use. It has none for a GPU that is split by MIG.", "dim")
    for _, attempts in sorted(measured.items(), key=lambda item: item[0] != "gpu_use"):
        yield _chart(attempts, end_s)


def _chart(attempts: list[tuple[float, History, Series]], end_s: float) -> Usage:
    curves, limits = [], []
    for start_s, history, series in attempts:
        curves += _curves(series, start_s, history.every_s, end_s)
        if series.limit and series.kind != "gpu_use":
            until_s = min(start_s + len(series.values) * history.every_s, end_s)
            limits.append([Point(min(start_s, end_s), series.limit), Point(until_s, series.limit)])
    values = [point.y for curve in curves for point in curve]
    label = series.label
    if series.kind == "gpu_use":
        return Usage(f"{label} over time", f"{label}, in percent of the time", curves, limits, end_s, top=100)
    top = max((*values, *(limit[0].y for limit in limits)))
    return Usage(f"{label} over time", f"{label} in GiB, at most {max(values):.1f}", curves, limits, end_s, top)


def _curves(series: Series, start_s: float, every_s: float, end_s: float) -> list[list[Point]]:
    """Give a curve for each unbroken stretch of readings. It reaches to both ends, so that a lone reading shows."""
    curves: list[list[Point]] = [[]]
    for place, value in enumerate(series.values):
        if value is None:
            curves.append([])
            continue
        start, middle, end = (Point(min(start_s + (place + part) * every_s, end_s), value) for part in (0, 0.5, 1))
        curves[-1][-1:] = [middle, end] if curves[-1] else [start, middle, end]
    return [curve for curve in curves if curve]
