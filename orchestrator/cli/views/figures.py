"""A run's present figures as rows of a table, with its machine's readings over time as lines of blocks."""

import math
from datetime import UTC, datetime
from statistics import fmean

from rich.console import Console

from orchestrator.cli.views.tables import Fact
from orchestrator.reports.live_figures import Series, machine_figures, outlook_figures, training_figures
from orchestrator.reports.page import Figure
from orchestrator.run.status import RunStatus

SPARK_WIDTH = 30
_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.-=+*#@"


def training_facts(run: RunStatus) -> list[Fact]:
    return [Fact(figure.label, f"{figure.value} {figure.hint}") for figure in training_figures(run)]


def outlook_facts(run: RunStatus) -> list[Fact]:
    return [Fact(figure.label, _describe(figure)) for figure in outlook_figures(run, datetime.now(UTC))]


def machine_facts(screen: Console, run: RunStatus) -> list[Fact]:
    """Give each reading since the machine's start, where a full block is all there is, and then the latest."""
    blocks = _BLOCKS if screen.encoding.startswith("utf") else _ASCII_BLOCKS
    return [
        Fact(figure.label, f"{sparkline(series, blocks)}  {_describe(figure)}")
        for figure, series in machine_figures(run, datetime.now(UTC))
    ]


def sparkline(series: Series, blocks: str = _BLOCKS) -> str:
    """Draw a series in at most `SPARK_WIDTH` characters: the mean of the use, and the most of a memory."""
    combine = fmean if series.kind == "gpu_use" else max
    top = series.limit or max(value or 0 for value in series.values) or 1
    stride = math.ceil(len(series.values) / SPARK_WIDTH)
    line = ""
    for first in range(0, len(series.values), stride):
        known = [value for value in series.values[first : first + stride] if value is not None]
        line += blocks[min(int(combine(known) / top * len(blocks)), len(blocks) - 1)] if known else "?"
    return line


def _describe(figure: Figure) -> str:
    separator = " " if figure.hint.startswith("of ") else ", "
    return separator.join(filter(None, (figure.value, figure.hint)))
