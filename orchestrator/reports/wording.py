"""How the figures of a run are written, on pages and on the terminal alike."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING

from orchestrator.base.wording import counted, dollars
from orchestrator.job.evaluations import split_source
from orchestrator.run.status import RunStatus
from orchestrator.store.records import ScorePair

if TYPE_CHECKING:
    from orchestrator.workflows.pipelines.workflow import PipelineStatus, StageStatus

SMALLEST_TERM_GIB = 0.005
"""A term of the ledger that is smaller would be shown as 0.00 GiB."""
SCORE_HEADER = ("score", "base", "95% interval", "tuned", "95% interval")


def format_time(moment: datetime) -> str:
    """Write a moment to the minute, in this computer's zone."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def format_age(moment: datetime, now: datetime) -> str:
    """Write how long ago something was, such as `3 hours ago`."""
    seconds = (now - moment).total_seconds()
    for unit, unit_s, least in (("day", 86400, 2), ("hour", 3600, 2), ("minute", 60, 1)):
        if seconds >= least * unit_s:
            return f"{counted(int(seconds // unit_s), unit)} ago"
    return "just now"


def format_cause(cause: str | None) -> str:
    return (cause or "").replace("_", " ")


def format_score(score: float | None) -> str:
    return "" if score is None else f"{score:.4g}"


def score_label(name: str, pair: ScorePair | None) -> str:
    """Name a score for a reader, with what it is measured on."""
    source, metric = split_source(name)
    if source:
        return f"{score_label(metric, None)} on {source}"
    if pair and pair.is_benchmark:
        return f"Benchmark {name}"
    if name == "regression_loss":
        return "Regression loss"
    return name if "/" in name else f"Held-out {name.replace('_', ' ')}"


def format_interval(interval: tuple[float, float] | None) -> str:
    return "" if interval is None else f"{interval[0]:.3g} to {interval[1]:.3g}"


def score_rows(scores: Mapping[str, ScorePair]) -> list[tuple[str, ...]]:
    """Give the rows that go under `SCORE_HEADER`."""
    return [
        (
            name,
            format_score(pair.base),
            format_interval(pair.base_interval),
            format_score(pair.tuned),
            format_interval(pair.tuned_interval),
        )
        for name, pair in scores.items()
    ]


def format_progress(run: RunStatus) -> str:
    """Write a run's step, such as `40/100`, or `40` if its total is not known."""
    return f"{run.step}/{run.total_steps}" if run.total_steps else str(run.step)


def format_cost(run: "RunStatus | PipelineStatus") -> str:
    """Write a run's or a pipeline's dollars, with a mark if they were only rehearsed."""
    return format_usd(run.usd, run.rehearsal)


def format_usd(usd: float, rehearsal: bool) -> str:
    return f"{dollars(usd)} (rehearsal)" if rehearsal else dollars(usd)


def cut_to(text: str, length: int) -> str:
    """Shorten a text to that many characters, of which the last marks the cut."""
    return text if len(text) <= length else f"{text[: length - 1]}…"


def format_stage_cost(stage: "StageStatus") -> str:
    return "paid before" if stage.reused else dollars(stage.usd)


def format_steps(resumed_from: int, last_step: int) -> str:
    """Write the steps that an attempt trained, such as `21-40`."""
    return f"{resumed_from + 1}-{last_step}" if last_step > resumed_from else "none"
