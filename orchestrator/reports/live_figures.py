"""The figures of a run that is going. Its page and the terminal both show these, so that they can't disagree."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from orchestrator.base.wording import dollars, span
from orchestrator.reports.page import Figure, Tone
from orchestrator.reports.wording import format_time
from orchestrator.run.status import RunStatus
from orchestrator.store.readings import Readings

NEARLY_FULL = 0.9
"""Of the host's memory. A GPU's is often full by design, since PyTorch and vLLM keep what they have had."""
OLD_AFTER = timedelta(minutes=2)


class Series(NamedTuple):
    """One of the three readings of an attempt's machine."""

    kind: Literal["gpu_use", "gpu_memory", "host_memory"]
    label: str
    values: Sequence[float | None]
    """Over time."""
    limit: float | None
    latest: float | None


def training_figures(run: RunStatus) -> Iterator[Figure]:
    """Give the latest loss and speed."""
    if run.reward is not None:
        yield Figure("Training reward", f"{run.reward:.3f}", "in the latest step")
    if run.loss is not None:
        yield Figure("Training loss", format_loss(run.loss), "in the latest step")
    if run.tokens_per_second:
        yield Figure("Tokens a second", f"{run.tokens_per_second:,.0f}", "over the latest steps")


def format_loss(loss: float) -> str:
    return f"{loss:.2e}" if 0 < abs(loss) < 0.001 else f"{loss:.3f}"


def outlook_figures(run: RunStatus, now: datetime) -> Iterator[Figure]:
    """Give the time and the dollars that a run still needs, and what its limits leave it."""
    if run.at_rest:
        return
    if run.no_step_for_s:
        yield Figure("No step for", span(run.no_step_for_s), "its log may say why", "warning")
    if run.seconds_left:
        hint = "once it has a machine"
        if run.usd_to_finish is not None:
            ends_at = (now + timedelta(seconds=run.seconds_left)).astimezone()
            day = "" if ends_at.date() == now.astimezone().date() else f" on {ends_at:%Y-%m-%d}"
            hint = f"until about {ends_at:%H:%M}{day}"
        yield Figure("Time left", span(run.seconds_left), hint)
    if run.usd_to_finish:
        yield Figure(
            "Cost to finish", dollars(run.usd_to_finish), f"about {dollars(run.usd + run.usd_to_finish)} in all"
        )
    if run.budget is not None and run.budget_left_usd is not None:
        is_short = (run.usd_to_finish or 0) > run.budget_left_usd
        hint = f"of {dollars(run.budget)}{', too little to finish' if is_short else ''}"
        yield Figure("Budget left", dollars(run.budget_left_usd), hint, "warning" if is_short else "")
    if run.deadline:
        yield _deadline_figure(run.deadline, run.seconds_left, now)


def _deadline_figure(deadline: datetime, seconds_left: float | None, now: datetime) -> Figure:
    due_in_s = (deadline - now).total_seconds()
    if due_in_s <= 0:
        return Figure("Deadline", "passed", format_time(deadline), "warning")
    if seconds_left and seconds_left > due_in_s:
        return Figure("Deadline", f"in {span(due_in_s)}", f"{format_time(deadline)}, too soon at this pace", "warning")
    return Figure("Deadline", f"in {span(due_in_s)}", format_time(deadline))


def series_of(readings: Readings) -> list[Series]:
    """List the readings that a machine has given. One without a GPU has host memory alone."""
    latest, history = readings.latest, readings.history
    all_series = (
        Series("gpu_use", "GPU use", history.gpu_percent, 100, latest.gpu_percent),
        Series("gpu_memory", "GPU memory", history.gpu_gib, readings.gpu_total_gib, latest.fullest_gpu.used_gib),
        Series("host_memory", "Host memory", history.host_gib, latest.host_total_gib, latest.host_gib),
    )
    return [series for series in all_series if series.values]


def machine_figures(run: RunStatus, now: datetime) -> Iterator[tuple[Figure, Series]]:
    """Give each reading of the run's present machine: the latest as a figure, and all as a series."""
    readings = next((attempt.readings for attempt in run.attempts if not (attempt.ended_at or attempt.standby)), None)
    if readings is None:
        return
    age = now - readings.history.ends_at
    for series in series_of(readings):
        figure = _reading_figure(series, readings)
        if age > OLD_AFTER:
            figure = figure._replace(hint=f"as of {span(age.total_seconds())} ago", tone="dim")
        yield figure, series


def _reading_figure(series: Series, readings: Readings) -> Figure:
    gpus = readings.latest.gpus
    if series.latest is None:
        return Figure(series.label, "unknown", "the latest reading failed", "dim")
    if series.kind == "gpu_use":
        by_gpu = ", ".join("?" if gpu.percent is None else f"{gpu.percent:.0f}" for gpu in gpus)
        hint = f"by GPU: {by_gpu}" if len(gpus) > 1 else "of the last half minute"
        return Figure(series.label, f"{series.latest:.0f}%", hint)
    hint = f"of {series.limit:.1f} GiB" if series.limit else ""
    tone: Tone = ""
    if series.kind == "gpu_memory" and len(gpus) > 1:
        hint += " on the fullest"
    elif series.kind == "host_memory" and series.limit and series.latest > NEARLY_FULL * series.limit:
        hint += ", nearly full"
        tone = "warning"
    return Figure(series.label, f"{series.latest:.1f} GiB", hint, tone)
