"""The dashboard's comparison of any runs."""

from collections.abc import Mapping
from datetime import datetime

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.reports.curves import MOST_CURVES, curve_blocks
from orchestrator.reports.documents import read_metrics
from orchestrator.reports.lists import Address
from orchestrator.reports.page import Cell, Links, Page, Text
from orchestrator.reports.sweep_pages import comparison_page
from orchestrator.state.database import Database
from orchestrator.workflows.sweeps.comparison import compare_runs, read_metric
from orchestrator.workflows.sweeps.record import Sweeps, find_runs, metric_of


def compare_page(database: Database, parameters: Mapping[str, str], now: datetime) -> Page:
    """Lay out what `orchestrate compare` shows for the `run`s of an address, with the curves of the best."""
    address = Address("/compare", parameters)
    references = address.every("run")
    if not references:
        raise BadInput(Mistake("no run is picked", "tick some on the page of runs"))
    sweeps = Sweeps(database)
    runs = find_runs(sweeps, references)
    metric = read_metric(runs, address.one("metric")) if address.one("metric") else metric_of(sweeps, references)
    comparison = compare_runs(runs, metric, now)
    page = comparison_page(comparison)

    links = [Cell("Pick other runs", link=Address("/runs", parameters).link(metric=""))]
    measured = dict.fromkeys(name for row in comparison.runs for name in row.scores)
    links += [Cell(f"Rank by {name}", link=address.link(metric=name)) for name in measured if name != comparison.metric]
    page.blocks.insert(0, Links(links))

    started = [database.get(row.id) for row in comparison.runs if row.step]
    drawn = started[:MOST_CURVES]
    page.blocks.extend(curve_blocks(drawn, read_metrics(drawn)))
    if len(started) > len(drawn):
        left_out = f"The curves are those of the first {len(drawn)}. Pick fewer runs to see the other"
        page.blocks.append(Text(f"{left_out} {len(started) - len(drawn):,}.", "dim"))
    return page
