"""The page of one run, with its curve and its attempts."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from orchestrator.base.masking import Masker
from orchestrator.base.wording import dollars, rate, span
from orchestrator.reports.cost_pages import split_table
from orchestrator.reports.job_settings import settings_blocks, tag_blocks
from orchestrator.reports.live_figures import machine_figures, outlook_figures, training_figures
from orchestrator.reports.page import (
    Block,
    Figure,
    Figures,
    Heading,
    Page,
    Point,
    Stretch,
    StretchKind,
    Table,
    Text,
    Timeline,
    state_cell,
)
from orchestrator.reports.reading_pages import reading_blocks
from orchestrator.reports.wording import (
    SCORE_HEADER,
    format_score,
    format_steps,
    score_label,
    score_rows,
)
from orchestrator.run.attempt import Attempt
from orchestrator.run.costs import RunCosts, Stretches, costs_of, stretches_of
from orchestrator.run.run import Run
from orchestrator.run.scores import default_metric
from orchestrator.run.status import RunStatus, status_of

MOST_POINTS = 400
LARGEST_DRAWN = 1e100
"""Far above any float32, and well below where the chart's arithmetic overflows."""
MOST_ROWS = 200

Metrics = Mapping[int, Sequence[Mapping[str, float]]]
"""For each attempt's number, an entry for each step that it logged."""
StepValue = tuple[float, float]


class RunMetrics(NamedTuple):
    """What was read of a run's metrics."""

    by_attempt: Metrics
    error: str | None = None
    """Why its store could not be read to the end."""

    @property
    def shortfall(self) -> str:
        return "incomplete" if any(self.by_attempt.values()) else "missing"


def run_page(run: Run, metrics: RunMetrics, now: datetime) -> Page:
    """Lay out one run: its figures, curve, attempts, machine, costs, settings and events."""
    status = status_of(run, now)
    costs = costs_of(run, now)
    subject = Masker(os.environ, run.job.secrets).setting("model", run.workload.subject)
    page = Page(f"Run {run.id}: {run.name}", subject, list(tag_blocks(run.job)))
    if run.rehearsal:
        notice = "REHEARSAL: nothing was rented. Dollars are this computer's time at cloud prices."
        page.blocks.append(Text(notice, "warning"))
    if run.removed:
        page.blocks.append(Text(f"It was removed {run.removed.when}. Only its record and costs are kept.", "warning"))
    elif run.expired:
        page.blocks.append(Text(f"Its checkpoints and data expired {run.expired.when}. Its result is kept.", "dim"))
    if run.message:
        page.blocks.append(Text(run.message, state_cell(status.standing).tone))
    if status.idle_gpu:
        page.blocks.append(Text(status.idle_gpu.text, "warning"))
    page.blocks.append(Figures(list(_figures(run, status, costs, now))))
    if run.launched_by:
        page.blocks.append(Text(f"Launched by {run.launched_by}, through the remote controller.", "dim"))
    page.blocks.extend(run_blocks(run, metrics, now))
    page.blocks.extend((Heading("Where the dollars went"), split_table(costs)))
    page.blocks.extend(settings_blocks(run.job))
    if run.events:
        rows = [(f"{event.at.astimezone():%Y-%m-%d %H:%M:%S}", str(event)) for event in run.events[-MOST_ROWS:]]
        page.blocks.extend((Heading("Events"), *_last_rows(len(run.events)), Table(("time", "event"), rows)))
    return page


def _figures(run: Run, status: RunStatus, costs: RunCosts, now: datetime) -> Iterator[Figure]:
    state = state_cell(status.standing)
    took = (run.ended_at or now) - run.created_at
    yield Figure("State", state.text, f"after {span(took.total_seconds())}", state.tone)
    yield Figure("Step", f"{status.step:,}", f"of {status.total_steps:,}" if status.total_steps else "")
    yield from training_figures(status)
    yield Figure("Cost", dollars(costs.usd), f"of a budget of {dollars(status.budget)}" if status.budget else "")
    yield from outlook_figures(status, now)
    yield from (figure for figure, _ in machine_figures(status, now))
    if costs.token_cost and costs.usd:
        price = costs.token_cost
        hint = f"for {price.tokens:,} tokens, {price.estimate}"
        yield Figure("A million trained tokens", dollars(price.usd_per_million_tokens), hint)
    metric = default_metric(run.job)
    pair = status.scores.get(metric)
    if pair and pair.tuned is not None:
        hint = "" if pair.base is None else f"{format_score(pair.base)} before training"
        yield Figure(score_label(metric, pair), format_score(pair.tuned), hint)


def _last_rows(count: int) -> Iterator[Text]:
    if count > MOST_ROWS:
        yield Text(f"The last {MOST_ROWS} of {count:,}. `orchestrate status RUN --json` has them all.", "dim")


def run_blocks(run: Run, metrics: RunMetrics, now: datetime) -> Iterator[Block]:
    """Give a run's timeline, the table of its attempts, its machine's readings, its scores and its sample answers."""
    timed = list(zip(run.attempts, stretches_of(run, now), strict=True))
    drawn = [(attempt, times) for attempt, times in timed if _total_s(times)]
    if drawn:
        yield _timeline(run, drawn, metrics.by_attempt)
    if metrics.error is not None:
        yield Text(f"Its curve is {metrics.shortfall}: {metrics.error}", "dim")
    rows = [
        (
            str(attempt.number),
            attempt.offer.label,
            rate(attempt.offer.usd_per_hour),
            format_steps(attempt.resumed_from, attempt.last_step),
            f"{times.kept_steps:,}",
            span(_total_s(times)),
            dollars(costs.usd),
            state_cell(attempt.end_reason or "running"),
        )
        for (attempt, times), costs in zip(timed, costs_of(run, now).attempts, strict=True)
    ]
    if rows:
        header = ("#", "offer", "price", "steps", "steps kept", "time", "cost", "outcome")
        yield from _last_rows(len(rows))
        yield Table(header, rows[-MOST_ROWS:], right=(2, 3, 4, 5, 6))
    status = status_of(run, now)
    yield from reading_blocks(status, now)
    yield from _judgement_blocks(status)


def _judgement_blocks(status: RunStatus) -> Iterator[Block]:
    """Give the scores and the sample answers of a run's base and of its result."""
    if status.scores:
        yield Heading("Scores")
        yield Table(SCORE_HEADER, score_rows(status.scores), right=(1, 3))
    if status.best_step and status.best_step != status.step:
        yield Text(f"The best step is {status.best_step}, and not the last.")
    if status.answers:
        yield Heading("Sample answers")
        rows = [(answer.prompt, answer.base, answer.tuned, answer.expected or "") for answer in status.answers]
        yield Table(("prompt", "base", "tuned", "expected"), rows)


def _total_s(times: Stretches) -> float:
    return times.starting_s + times.kept_s + times.lost_s + times.ending_s


def _timeline(run: Run, timed: Sequence[tuple[Attempt, Stretches]], metrics: Metrics) -> Timeline:
    has_reward = any("reward" in entry for entries in metrics.values() for entry in entries)
    metric = "reward" if has_reward else "loss"
    stride = math.ceil(sum(map(len, metrics.values())) / MOST_POINTS) or 1
    stretches: list[Stretch] = []
    curves = []
    held_out = []
    for attempt, times in timed:
        start_s = (attempt.started_at - run.created_at).total_seconds()
        stretches += _stretches(attempt, times, start_s)
        entries = metrics.get(attempt.number, ())
        values = _values(entries, metric)
        means = [_mean(values[index : index + stride]) for index in range(0, len(values), stride)]
        if means:
            curves.append(_points(attempt, times, start_s, means))
        held_out += _points(attempt, times, start_s, _values(entries, f"eval_{metric}"))
    held_out = held_out[:: -(math.ceil(len(held_out) / MOST_POINTS) or 1)][::-1]
    return Timeline(f"The {metric} of run {run.id}, over its attempts", metric, stretches, curves, held_out)


def _stretches(attempt: Attempt, times: Stretches, start_s: float) -> Iterator[Stretch]:
    """Lay the parts of an attempt's time end to end, from `start_s` after the launch."""
    subject = f"Attempt {attempt.number} on {attempt.offer.label}"
    if attempt.end_reason:
        subject += f", {attempt.end_reason.replace('_', ' ')}"
    parts: list[tuple[StretchKind, float]] = [
        ("start-up", times.starting_s),
        ("training", times.kept_s),
        ("redone", times.lost_s),
        ("start-up", times.ending_s),
    ]
    at_s = start_s
    for kind, seconds in parts:
        if seconds > 0:
            description = f"{subject}: {span(seconds)} of {kind}"
            yield Stretch(attempt.number, "failed" if times.is_failure else kind, at_s, at_s + seconds, description)
        at_s += seconds


def _values(entries: Sequence[Mapping[str, float]], metric: str) -> list[StepValue]:
    return [(entry["step"], entry[metric]) for entry in entries if abs(entry.get(metric, math.nan)) < LARGEST_DRAWN]


def _mean(values: Sequence[StepValue]) -> StepValue:
    last_step, _ = values[-1]
    return last_step, sum(value for _, value in values) / len(values)


def _points(attempt: Attempt, times: Stretches, start_s: float, values: Sequence[StepValue]) -> list[Point]:
    """Place a metric's values in time. Entries carry none, so the steps are spread evenly over the training."""
    steps = max(attempt.last_step - attempt.resumed_from, 1)
    step_s = (times.kept_s + times.lost_s) / steps
    training_from_s = start_s + times.starting_s
    points = []
    for step, value in values:
        at_s = training_from_s + step_s * min(step - attempt.resumed_from, steps)
        points.append(Point(at_s, value, f"Step {step:.0f}: {value:.4g}"))
    return points
