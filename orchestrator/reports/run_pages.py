"""Runs: a list of them, and one with its curve and its attempts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from orchestrator.base.wording import dollars, rate, span
from orchestrator.reports.cost_pages import split_table
from orchestrator.reports.page import (
    Block,
    Figure,
    Figures,
    Heading,
    Page,
    Point,
    Stretch,
    Table,
    Text,
    Timeline,
    format_score,
    run_cell,
    state_cell,
)
from orchestrator.run.attempt import Attempt
from orchestrator.run.costs import Stretches, costs_of, stretches_of
from orchestrator.run.run import Run
from orchestrator.run.scores import default_metric, scores_of
from orchestrator.run.status import status_of

MOST_POINTS = 400
LARGEST_DRAWN = 1e100
"""Far above any float32, and well below where the chart's arithmetic overflows."""
MOST_ROWS = 200

Metrics = Mapping[int, Sequence[Mapping[str, float]]]
"""By attempt."""


def runs_table(runs: Sequence[Run], now: datetime) -> Table:
    rows = [
        (
            run_cell(run.id),
            run.name,
            state_cell(each.phase or each.state),
            f"{each.step}/{each.total_steps}" if each.total_steps else str(each.step),
            dollars(each.usd) + " (rehearsal)" * run.rehearsal,
            f"{run.created_at.astimezone():%Y-%m-%d %H:%M}",
            run.latest.offer.label if run.latest else "",
        )
        for run in reversed(runs)
        for each in [status_of(run, now)]
    ]
    return Table(("run", "name", "state", "step", "cost", "started", "machine"), rows, right=(3, 4))


def run_page(run: Run, metrics: Metrics | str, now: datetime) -> Page:
    """In place of its metrics, it may be told why they can't be read."""
    status, costs, metric = status_of(run, now), costs_of(run, now), default_metric(run.job)
    page = Page(f"Run {run.id}: {run.name}", run.workload.subject)
    if run.rehearsal:
        page.blocks.append(
            Text("REHEARSAL: nothing was rented. Dollars are this computer's time at cloud prices.", "warning")
        )
    state, (before, after, _) = state_cell(status.phase or run.state), scores_of(run)
    figures = [
        Figure(
            "State", state.text, f"after {span(((run.ended_at or now) - run.created_at).total_seconds())}", state.tone
        ),
        Figure("Step", f"{status.step:,}", f"of {status.total_steps:,}" if status.total_steps else ""),
        Figure(
            "Cost", dollars(costs.usd), f"of a budget of {dollars(budget)}" if (budget := run.job.limits.budget) else ""
        ),
    ]
    if metric in after:
        base = f"{format_score(before[metric])} before training" if metric in before else ""
        figures.append(Figure(f"Held-out {metric.replace('_', ' ')}", format_score(after[metric]), base))
    page.blocks.extend([Figures(figures), *[Text(run.message, state.tone)] * bool(run.message)])
    page.blocks.extend((*run_blocks(run, metrics, now), Heading("Where the dollars went"), split_table(costs)))
    events = [(f"{event.at.astimezone():%Y-%m-%d %H:%M:%S}", str(event)) for event in run.events[-MOST_ROWS:]]
    page.blocks.extend((Heading("Events"), Table(("time", "event"), events)) if events else ())
    return page


def run_blocks(run: Run, metrics: Metrics | str, now: datetime) -> Iterator[Block]:
    timed = list(zip(run.attempts, stretches_of(run, now), strict=True))
    if held := [(attempt, times) for attempt, times in timed if sum(times[:4])]:
        yield _timeline(run, held, {} if isinstance(metrics, str) else metrics)
    if isinstance(metrics, str):
        yield Text(f"Its curve is missing: {metrics}", "dim")
    rows = [
        (
            str(attempt.number),
            attempt.offer.label,
            rate(attempt.offer.usd_per_hour),
            f"{attempt.resumed_from + 1}-{attempt.last_step}" if attempt.last_step > attempt.resumed_from else "none",
            f"{times.kept_steps:,}",
            span(sum(times[:4])),
            dollars(costs.usd),
            state_cell(attempt.end_reason or "running"),
        )
        for (attempt, times), costs in zip(timed, costs_of(run, now).attempts, strict=True)
    ]
    if rows:
        yield Table(
            ("#", "offer", "price", "steps", "kept", "time", "cost", "ended"), rows[-MOST_ROWS:], right=(2, 3, 4, 5, 6)
        )


def _timeline(run: Run, timed: Sequence[tuple[Attempt, Stretches]], metrics: Metrics) -> Timeline:
    metric = "reward" if any("reward" in entry for each in metrics.values() for entry in each) else "loss"
    stride = math.ceil(sum(map(len, metrics.values())) / MOST_POINTS) or 1
    stretches, curves, held_out = [], [], []
    for attempt, times in timed:
        at_s = (attempt.started_at - run.created_at).total_seconds()
        began_s, steps = at_s + times.starting_s, max(attempt.last_step - attempt.resumed_from, 1)
        ending = f", {attempt.end_reason.replace('_', ' ')}" if attempt.end_reason else ""
        for kind, seconds in zip(("start-up", "training", "redone", "start-up"), times, strict=False):
            if seconds > 0:
                about = f"Attempt {attempt.number} on {attempt.offer.label}{ending}: {span(seconds)} of {kind}"
                stretches.append(
                    Stretch(attempt.number, "failed" if times.is_failure else kind, at_s, at_s + seconds, about)
                )
            at_s += seconds
        # Metrics carry no time, so an attempt's steps are spread evenly over its training.
        step_s, entries = (times.kept_s + times.lost_s) / steps, metrics.get(attempt.number, ())
        found = {
            name: [
                Point(
                    began_s + step_s * min(entry["step"] - attempt.resumed_from, steps),
                    value,
                    f"Step {entry['step']:.0f}: {value:.4g}",
                )
                for entry in entries
                if abs(value := entry.get(name, math.nan)) < LARGEST_DRAWN
            ]
            for name in (metric, f"eval_{metric}")
        }
        curves.append([_mean(found[metric][n : n + stride]) for n in range(0, len(found[metric]), stride)])
        held_out += found[f"eval_{metric}"][::stride]
    return Timeline(
        f"The {metric} of run {run.id}, over its attempts", metric, stretches, list(filter(None, curves)), held_out
    )


def _mean(points: Sequence[Point]) -> Point:
    return Point(points[-1].x, sum(each.y for each in points) / len(points))
