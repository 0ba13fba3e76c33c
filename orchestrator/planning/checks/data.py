"""Checks of a job, a script or data, which rent nothing."""

import os
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Literal

import numpy as np

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.base.progress import metered
from orchestrator.data.columns import folded
from orchestrator.data.dataset import Dataset, Reason, refuse_rows
from orchestrator.data.fields import BadRow
from orchestrator.data.files import read_records
from orchestrator.data.overlap import CLEAN, find_overlap
from orchestrator.data.reading import data_files, read_other_set
from orchestrator.data.rows import parts_of
from orchestrator.data.spool import Rows, Spool
from orchestrator.job.load import JobPath, load_job
from orchestrator.job.overrides import Overrides
from orchestrator.job.spec import Data, Job
from orchestrator.job.values import Wrong
from orchestrator.planning.examine import Examined, examine
from orchestrator.rendering.examples import Example, Rendered, kept_places, within_length
from orchestrator.rendering.vocabulary import Vocabulary

EXCERPT = 200

Use = Literal["trained", "context", "cut"]


class Place(Frozen):
    file: str
    line: int
    text: str
    """The start of the row's question."""


class DroppedRow(Place):
    reason: Reason
    because_of: Place


class Span(Frozen):
    text: str
    tokens: int
    use: Use


class PreviewedRow(Place):
    sequences: tuple[tuple[Span, ...], ...]
    """The chosen and the rejected, the windows of a text, or the examples that a conversation makes."""
    is_pair: bool = False


class Side(Frozen):
    name: str
    rows: int
    overlapping: int


class Overlap(Frozen):
    a: Side
    b: Side
    pairs: tuple[tuple[Place, Place], ...]
    """For each question of `b` that overlaps, a row of `a` and that question."""


def data_dropped(job: JobPath, overrides: Overrides = ()) -> Iterator[DroppedRow]:
    """Each row of `data.train` that is not used, with the row that it repeats or overlaps."""
    _, dataset = _with_data(job, overrides)
    return (
        DroppedRow(
            **dict(_place(dataset.train.spool, row)),
            reason=drop.reason,
            because_of=_place(drop.because_of.spool, other),
        )
        for drop in dataset.drops
        for row, other in zip(drop.rows, drop.because_of.indexes, strict=True)
    )


def data_preview(job: JobPath, overrides: Overrides = (), *, rows: int = 3) -> list[PreviewedRow]:
    """The first training rows as the model will see them."""
    examined, dataset = _with_data(job, overrides)
    if examined.census is None:
        raise BadInput(
            examined.source.mistake("model", examined.no_census, "go online, or give a folder that holds it")
        )
    renderer, previewed = examined.census.renderer, []
    for index in dataset.train.indexes[:rows]:
        place = _place(dataset.train.spool, index)
        try:
            rendered = renderer.render(dataset.train.spool.row(index))
        except BadRow as bad:
            raise BadInput(Mistake(bad.problem, bad.fix, place.file, place.line, bad.field)) from None
        sequences = tuple(_spans(renderer.vocabulary, *shown) for shown in _as_trained(rendered, examined.workload.job))
        previewed.append(PreviewedRow(**dict(place), sequences=sequences, is_pair=rendered.form == "pair"))
    return previewed


def _as_trained(row: Rendered, job: Job) -> list[tuple[Example, range]]:
    """Each example, with the places in it that reach the trainer."""
    kept = within_length(row, job)
    if not kept:
        return [(example, range(0)) for example in row.examples]
    if kept is row.examples or not job.train.truncate:
        return [(example, range(len(example.ids))) for example in kept]
    return [(example, range(len(example.ids))[kept_places(job)]) for example in row.examples]


def _spans(vocabulary: Vocabulary, example: Example, kept: range) -> tuple[Span, ...]:
    def use_of(place: int) -> Use:
        if place not in kept:
            return "cut"
        return "trained" if example.trained[place] and place != kept.start else "context"

    spans = []
    for use, places in groupby(range(len(example.ids)), use_of):
        ids = [example.ids[place] for place in places]
        spans.append(Span(text=vocabulary.decode(ids), tokens=len(ids), use=use))
    return tuple(spans)


@metered()
def data_overlap(a: str | os.PathLike[str], b: str | os.PathLike[str], *, column: str | None = None) -> Overlap:
    """Which questions of `b` are found in the rows of `a`. `column` names an unusual column of questions."""
    mistakes: list[Mistake] = []
    spools, columns = [], set[str]()
    for typed, splits in ((os.fspath(a), ("train",)), (os.fspath(b), ("test", "validation"))):
        try:
            paths = data_files(typed, Path.cwd(), splits)
        except Wrong as wrong:
            raise BadInput(Mistake(wrong.problem, wrong.fix, typed)) from None
        earlier = len(mistakes)
        spools.append(
            read_other_set(paths, Data(columns={"prompt": column} if column else {}), mistakes, questions_only=True)
        )
        firsts = (record for path in paths[:1] for _, record in islice(read_records(path, [], [column or ""]), 1))
        columns |= {folded(name) for record in firsts if isinstance(record, dict) for name in record}
        if not spools[-1] and len(mistakes) == earlier:
            mistakes.append(Mistake("holds no rows" if paths else "no such file", "check the path", typed))
    if column and folded(column) not in columns and not mistakes:
        mistakes.append(Mistake(f"neither file has a column {column}", "check the spelling", "--column"))
    refuse_rows(mistakes)
    matches = find_overlap(Rows(spools[0]), Rows(spools[1]))
    first, second = (
        Side(name=os.fspath(name), rows=len(partners), overlapping=int((partners != CLEAN).sum()))
        for name, partners in zip((a, b), matches, strict=True)
    )
    (rows,) = np.nonzero(matches.questions != CLEAN)
    pairs = tuple((_place(spools[0], matches.questions[row]), _place(spools[1], row)) for row in rows.tolist())
    return Overlap(a=first, b=second, pairs=pairs)


def _with_data(job: JobPath, overrides: Overrides) -> tuple[Examined, Dataset]:
    examined = examine(load_job(job, overrides))
    if examined.dataset is None:
        raise BadInput(examined.source.mistake("command", "reads its data itself", "give a job with data.train"))
    return examined, examined.dataset


def _place(spool: Spool, index: int) -> Place:
    file, line = spool.place(index)
    return Place(file=file, line=line, text=parts_of(spool.row(index))[0][:EXCERPT])
