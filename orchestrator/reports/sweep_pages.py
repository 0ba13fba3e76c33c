"""Comparisons of runs, and sweeps."""

from collections.abc import Iterator, Sequence

from orchestrator.base.wording import counted, dollars
from orchestrator.reports.page import Block, Cell, Heading, Page, Row, Table, Text, format_score, run_cell, state_cell
from orchestrator.workflows.sweeps.comparison import Comparison
from orchestrator.workflows.sweeps.workflow import SweepStatus


def comparison_page(comparison: Comparison) -> Page:
    direction = "higher" if comparison.higher_is_better else "lower"
    title = f"{counted(len(comparison.runs), 'run')} by held-out {comparison.metric}, {direction} is better"
    return Page(title, blocks=list(_comparison(comparison)) if comparison.runs else [])


def sweep_page(sweep: SweepStatus) -> Page:
    state = "is running" if sweep.state == "running" else sweep.state
    page = Page(f"Sweep {sweep.id} ({sweep.name}) {state}", sweep.summary, list(_comparison(sweep)))
    if sweep.reused:
        page.blocks.append(Text(f"An earlier sweep paid for {counted(len(sweep.reused), 'trial')}.", "dim"))
    if sweep.message:
        page.blocks.append(Text(sweep.message, "warning"))
    if sweep.delivered:
        page.blocks.append(Text(f"The result of the best, {sweep.best}, is in {sweep.output_dir}"))
    return page


def sweeps_table(sweeps: Sequence[SweepStatus]) -> Table:
    rows = [
        (
            run_cell(each.id),
            each.name,
            state_cell(each.state),
            f"{each.created_at.astimezone():%Y-%m-%d %H:%M}",
            each.summary + " It is a rehearsal." * each.rehearsal,
        )
        for each in reversed(sweeps)
    ]
    return Table(("sweep", "name", "state", "started", "trials"), rows)


def _comparison(compared: Comparison) -> Iterator[Block]:
    is_named = len({run.name for run in compared.runs}) > 1
    rows: list[Row] = [
        (
            str(run.rank or ""),
            run_cell(run.id),
            *[run.name] * is_named,
            *(value or "-" for value in run.settings.values()),
            Cell(format_score(run.score), "" if run.rank else "dim"),
            format_score(run.base_score),
            dollars(run.usd),
            state_cell(run.outcome, _outcome(run.outcome, run.step, run.id == compared.best, run.best_value)),
        )
        for run in compared.runs
    ]
    header = ("#", "run", *["name"] * is_named, *compared.differing, compared.metric, "base", "cost", "")
    yield Table(header, rows, right=(0, *range(len(header) - 4, len(header) - 1)))
    if compared.over_seeds:
        keys = list(compared.over_seeds[0].settings)
        means = [
            (
                *each.settings.values(),
                str(len(each.runs)),
                format_score(each.mean),
                format_score(each.deviation),
                dollars(each.usd),
            )
            for each in compared.over_seeds
        ]
        yield Heading("Over seeds")
        yield Table((*keys, "seeds", "mean", "deviation", "cost"), means, right=range(len(keys), len(keys) + 4))
    if len(compared.runs) > 1 and not compared.differing:
        yield Text("Their settings, data and code are the same.", "dim")
    yield from (Text(note, "dim") for note in compared.notes)


def _outcome(outcome: str, step: int, is_best: bool, best_value: bool) -> str:
    if outcome == "succeeded":
        return "best" if is_best else "best for its cost" if best_value else outcome
    return f"{outcome} at step {step:,}" if step else outcome
