"""Renders a job's rows on this computer, so that nothing about them is first found out on a rented machine."""

import math
from dataclasses import dataclass

import numpy as np

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.progress import progress_scope, report
from orchestrator.data.dataset import Dataset
from orchestrator.data.fields import BadRow
from orchestrator.data.row_file import Rows
from orchestrator.data.sets import MISTAKES_SHOWN
from orchestrator.job.load import JobFile
from orchestrator.model.lookup import Model
from orchestrator.rendering.examples import Rendered
from orchestrator.rendering.renderer import Renderer
from orchestrator.rendering.sources import load_renderer

SAMPLE_ROWS = 10_000
SAMPLE_BYTES = 2**24
LONGEST_ROWS = 100


@dataclass(frozen=True)
class TokenSample:
    """A dataset as tokens. Of a large one it holds a sample."""

    renderer: Renderer
    rows: Rows
    """All training rows, or an even sample of them."""
    rendered: list[Rendered]
    other_lengths: list[int]
    """The lengths of the held-out rows, and of those rendered for being long or unusual. Plain text is left out."""
    has_every_length: bool
    """Whether `rendered` and `other_lengths` cover all the rows."""


@progress_scope()
def sample_tokens(source: JobFile, model: Model, dataset: Dataset, borrowed: dict[str, str] | None) -> TokenSample:
    """Render a sample of the dataset, and its longest and most unusual rows.

    Raises `BadInput` that names the rows that can't be rendered, and `NoTokenizer`.
    """
    layouts = [row for rows in dataset.splits.values() for row in _one_of_each_layout(rows)]
    renderer = load_renderer(source, model, borrowed, layouts)
    mistakes: list[Mistake] = []
    sample = _even_sample(dataset.train, SAMPLE_ROWS)
    rendered = _render_rows(renderer, sample, mistakes)
    others = _render_rows(renderer, _outliers(dataset.train, sample), mistakes)
    for rows in filter(None, (dataset.eval, dataset.regression)):
        held_out = _even_sample(rows, SAMPLE_ROWS // 10)
        others += _render_rows(renderer, held_out, mistakes)
        others += _render_rows(renderer, _outliers(rows, held_out), mistakes)
    if mistakes:
        raise BadInput(mistakes)
    other_lengths = [row.length for row in others if row.form != "text"]
    has_every_length = len(rendered) + len(other_lengths) == sum(map(len, dataset.splits.values()))
    return TokenSample(renderer, sample, rendered, other_lengths, has_every_length)


def _even_sample(rows: Rows, most: int) -> Rows:
    mean_bytes = rows.row_file.sizes()[rows.indexes].mean()
    return rows.spread(min(most, math.ceil(SAMPLE_BYTES / mean_bytes)))


def _outliers(rows: Rows, sample: Rows) -> Rows:
    """Pick rows beyond the sample: the longest, and one of each layout, which decides if a template can show it."""
    longest = rows.indexes[np.argsort(rows.row_file.sizes()[rows.indexes])[-LONGEST_ROWS:]]
    return Rows(rows.row_file, np.setdiff1d(np.union1d(longest, _one_of_each_layout(rows).indexes), sample.indexes))


def _one_of_each_layout(rows: Rows) -> Rows:
    _, firsts = np.unique(rows.row_file.layout_keys[rows.indexes], return_index=True)
    return Rows(rows.row_file, rows.indexes[np.sort(firsts)])


def _render_rows(renderer: Renderer, rows: Rows, mistakes: list[Mistake]) -> list[Rendered]:
    rendered = []
    for number, row in enumerate(rows):
        if len(mistakes) >= MISTAKES_SHOWN:
            break
        report("Counting tokens", number / len(rows))
        try:
            rendered.append(renderer.render(row))
        except BadRow as bad:
            mistakes.append(Mistake(bad.problem, bad.fix, *rows.row_file.place(rows.indexes[number]), bad.field))
    return rendered
