"""The pages of sweeps: a list of them, one sweep, and a comparison of any runs."""

import os
from collections.abc import Iterator, Mapping, Sequence

from orchestrator.base.masking import Masker
from orchestrator.base.wording import counted, dollars, span
from orchestrator.reports.page import Block, Cell, Heading, Page, Row, Table, Text, run_cell, state_cell
from orchestrator.reports.wording import format_interval, format_score, format_time
from orchestrator.workflows.sweeps.comparison import Averaged, ComparedRun, Comparison
from orchestrator.workflows.sweeps.record import Sweep
from orchestrator.workflows.sweeps.workflow import SweepStatus

MOST_SETTINGS_BESIDE_SCORES = 3


def comparison_page(comparison: Comparison) -> Page:
    """Lay out runs by rank, with the settings in which they differ."""
    direction = "higher" if comparison.higher_is_better else "lower"
    page = Page(f"{counted(len(comparison.runs), 'run')} by held-out {comparison.metric}, {direction} is better")
    if comparison.runs:
        page.blocks.extend(_comparison_blocks(comparison))
    return page


def sweep_page(sweep: SweepStatus) -> Page:
    """Lay out a sweep's trials by rank, and where its result is."""
    state = "is running" if sweep.state == "running" else sweep.state
    page = Page(f"Sweep {sweep.id} ({sweep.name}) {state}", sweep.summary, list(_comparison_blocks(sweep)))
    if sweep.reused:
        page.blocks.append(Text(f"An earlier sweep paid for {counted(len(sweep.reused), 'trial')}.", "dim"))
    if sweep.message:
        page.blocks.append(Text(sweep.message, "warning"))
    if sweep.delivered:
        page.blocks.append(Text(f"The result of the best, {sweep.best}, is in {sweep.output_dir}"))
    elif sweep.state == "succeeded" and sweep.output_dir and not sweep.message:
        page.blocks.append(Text(f"`orchestrate fetch {sweep.best}` gets the result of the best."))
    return page


def sweeps_table(sweeps: Sequence[Sweep], summaries: Sequence[str]) -> Table:
    """Make a table of sweeps, each with the summary of its trials."""
    rows = []
    for sweep, summary in zip(sweeps, summaries, strict=True):
        trials = f"{summary} It is a rehearsal." if sweep.rehearsal else summary
        rows.append((run_cell(sweep.id), sweep.name, state_cell(sweep.state), format_time(sweep.created_at), trials))
    return Table(("sweep", "name", "state", "started", "summary"), rows)


def _comparison_blocks(comparison: Comparison) -> Iterator[Block]:
    comparison = _without_secrets(comparison)
    runs = comparison.runs
    # A sweep has many runs and few settings that differ. Runs that were picked may have it the other way round.
    has_many_settings = len(comparison.differing) > max(MOST_SETTINGS_BESIDE_SCORES, len(runs))
    yield _ranking_table(comparison, () if has_many_settings else comparison.differing)
    if has_many_settings:
        yield Heading("Settings that differ")
        rows = [(key, *(run.settings[key] or "-" for run in runs)) for key in comparison.differing]
        yield Table(("setting", *(run.id for run in runs)), rows)
    names = list(dict.fromkeys(name for run in runs for name in run.scores))
    if set(names) - {comparison.metric}:
        yield Heading("All scores")
        scores: list[Row] = [
            [run_cell(run.id), *(format_score(run.scores.get(name)) for name in names)] for run in runs
        ]
        yield Table(("run", *names), scores, right=range(1, len(names) + 1))
    if comparison.over_seeds:
        yield Heading("Over seeds")
        yield _seeds_table(comparison.over_seeds)
    if len(comparison.runs) > 1 and not comparison.differing:
        yield Text("Their settings, data and code are the same.", "dim")
    for note in comparison.notes:
        yield Text(note, "dim")


def _without_secrets(comparison: Comparison) -> Comparison:
    mask = Masker(os.environ)

    def masked(settings: Mapping[str, str]) -> dict[str, str]:
        return {key: text and mask.setting(key, text) for key, text in settings.items()}

    return comparison.but(
        runs=tuple(run.but(settings=masked(run.settings)) for run in comparison.runs),
        over_seeds=tuple(average.but(settings=masked(average.settings)) for average in comparison.over_seeds),
    )


def _ranking_table(comparison: Comparison, keys: Sequence[str]) -> Table:
    names_differ = len({run.name for run in comparison.runs}) > 1
    header = ["rank", "run"]
    if names_differ:
        header.append("name")
    header += keys
    score_column = len(header)
    has_intervals = any(run.interval for run in comparison.runs)
    header += [comparison.metric, *(["95% interval"] if has_intervals else []), "base", "cost", "time", "state"]
    rows = []
    for run in comparison.runs:
        row: list[str | Cell] = [str(run.rank or ""), run_cell(run.id)]
        if names_differ:
            row.append(run.name)
        row += [run.settings[key] or "-" for key in keys]
        row += [
            Cell(format_score(run.score), "" if run.rank else "dim"),
            *([format_interval(run.interval)] if has_intervals else []),
            format_score(run.base_score),
            dollars(run.usd),
            span(run.machine_s) if run.machine_s else "",
            state_cell(run.standing, _describe_outcome(run, is_best=run.id == comparison.best)),
        ]
        rows.append(row)
    return Table(header, rows, right=(0, *range(score_column, len(header) - 1)))


def _seeds_table(averages: Sequence[Averaged]) -> Table:
    keys = list(averages[0].settings)
    rows = [
        (
            *average.settings.values(),
            str(len(average.runs)),
            format_score(average.mean),
            format_score(average.deviation),
            dollars(average.usd),
        )
        for average in averages
    ]
    return Table((*keys, "seeds", "mean", "deviation", "cost"), rows, right=range(len(keys), len(keys) + 4))


def _describe_outcome(run: ComparedRun, *, is_best: bool) -> str:
    if run.outcome != "succeeded":
        return f"{run.standing} at step {run.step:,}" if run.step else run.standing
    if is_best:
        return "succeeded, best"
    if run.best_value:
        return "succeeded, best for its cost"
    return run.standing
