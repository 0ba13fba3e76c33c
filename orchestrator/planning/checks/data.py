"""Looks into data: the rows that are dropped, rows as the model will see them, and the overlap of two files."""

import os
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Literal

import numpy as np

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.base.progress import progress_scope
from orchestrator.data.columns import folded
from orchestrator.data.dataset import Dataset, Reason
from orchestrator.data.fields import BadRow
from orchestrator.data.files import read_records
from orchestrator.data.overlap import CLEAN, find_overlap
from orchestrator.data.reading import data_files, read_other_set
from orchestrator.data.row_file import RowFile, Rows
from orchestrator.data.rows import parts_of
from orchestrator.data.sets import refuse_rows
from orchestrator.data.words import Indexes
from orchestrator.job.spec import Data, Job
from orchestrator.job.values import InvalidValue
from orchestrator.planning.examine import ExaminedJob
from orchestrator.rendering.examples import Example, Rendered, truncation_slice, within_length
from orchestrator.rendering.vocabulary import Vocabulary

EXCERPT_CHARACTERS = 200

Use = Literal["trained", "context", "cut"]


class Place(Frozen):
    """Where a row is, and how it begins."""

    file: str
    line: int
    text: str
    """The start of the row's question."""


class DroppedRow(Place):
    """A row that is not trained on, and the row that it repeats or overlaps."""

    reason: Reason
    because_of: Place


class Span(Frozen):
    """Consecutive tokens that are all trained on, all context, or all cut off."""

    text: str
    tokens: int
    use: Use


class PreviewedRow(Place):
    """A training row as the model will see it."""

    sequences: tuple[tuple[Span, ...], ...]
    """The chosen and the rejected, the windows of a text, or the examples that a conversation makes."""
    is_pair: bool = False


class Side(Frozen):
    """One of two files that are compared, and how many of its rows overlap the other."""

    name: str
    rows: int
    overlapping: int


class Overlap(Frozen):
    """Which rows two files have in common."""

    a: Side
    b: Side
    pairs: tuple[tuple[Place, Place], ...]
    """For each question of `b` that overlaps, a row of `a` and that question."""


def dropped_rows(examined: ExaminedJob) -> Iterator[DroppedRow]:
    """Yield each row of `data.train` that is not used, with the row that it repeats or overlaps."""
    dataset = _require_data(examined)
    return (
        DroppedRow(
            **dict(_place(dataset.train.row_file, index)),
            reason=drop.reason,
            because_of=_place(drop.because_of.row_file, other_index),
        )
        for drop in dataset.drops
        for index, other_index in zip(drop.rows, drop.because_of.indexes, strict=True)
    )


def preview_rows(examined: ExaminedJob, rows: int) -> list[PreviewedRow]:
    """Show the first training rows of each source as the model will see them."""
    dataset = _require_data(examined)
    if examined.token_sample is None:
        fix = "go online, or give a folder that holds it"
        raise BadInput(examined.source.mistake("model", examined.why_no_token_sample, fix))
    renderer = examined.token_sample.renderer
    previewed = []
    for index in np.concatenate([part.train.indexes[:rows] for part in dataset.parts]):
        place = _place(dataset.train.row_file, index)
        try:
            rendered = renderer.render(dataset.train.row_file.row(index))
        except BadRow as bad:
            raise BadInput(Mistake(bad.problem, bad.fix, place.file, place.line, bad.field)) from None
        examples = _kept_positions(rendered, examined.workload.job)
        sequences = tuple(_spans(renderer.vocabulary, example, kept) for example, kept in examples)
        previewed.append(PreviewedRow(**dict(place), sequences=sequences, is_pair=rendered.form == "pair"))
    return previewed


def _kept_positions(row: Rendered, job: Job) -> list[tuple[Example, range]]:
    """Give each example of a row, with the positions in it that reach the trainer."""
    kept = within_length(row, job)
    if not kept:
        return [(example, range(0)) for example in row.examples]
    if kept is row.examples or not job.train.truncate:
        return [(example, range(len(example.ids))) for example in kept]
    return [(example, range(len(example.ids))[truncation_slice(job)]) for example in row.examples]


def _spans(vocabulary: Vocabulary, example: Example, kept: range) -> tuple[Span, ...]:
    def use_of(position: int) -> Use:
        if position not in kept:
            return "cut"
        # Nothing comes before the first token to predict it from.
        if example.trained[position] and position != kept.start:
            return "trained"
        return "context"

    spans = []
    for use, positions in groupby(range(len(example.ids)), use_of):
        ids = [example.ids[position] for position in positions]
        spans.append(Span(text=vocabulary.decode(ids), tokens=len(ids), use=use))
    return tuple(spans)


@progress_scope()
def data_overlap(a: str | os.PathLike[str], b: str | os.PathLike[str], *, column: str | None = None) -> Overlap:
    """Find which questions of `b` are in the rows of `a`. `column` names an unusual column of questions."""
    settings = Data(columns={"prompt": column} if column else {})
    mistakes: list[Mistake] = []
    row_files = []
    columns: set[str] = set()
    for given, splits in ((os.fspath(a), ("train",)), (os.fspath(b), ("test", "validation"))):
        try:
            paths = data_files(given, Path.cwd(), splits)
        except InvalidValue as wrong:
            raise BadInput(Mistake(wrong.problem, wrong.fix, given)) from None
        earlier_mistakes = len(mistakes)
        row_file = read_other_set(paths, settings, mistakes, questions_only=True)
        row_files.append(row_file)
        if paths:
            columns |= _first_columns(paths[0], column)
        if not row_file and len(mistakes) == earlier_mistakes:
            mistakes.append(Mistake("holds no rows" if paths else "no such file", "check the path", given))
    if column and folded(column) not in columns and not mistakes:
        mistakes.append(Mistake(f"neither file has a column {column}", "check the spelling", "--column"))
    refuse_rows(mistakes)

    a_spool, b_spool = row_files
    a_partners, b_partners = find_overlap(Rows(a_spool), Rows(b_spool))
    b_indexes = np.flatnonzero(b_partners != CLEAN).tolist()
    pairs = tuple((_place(a_spool, b_partners[index]), _place(b_spool, index)) for index in b_indexes)
    return Overlap(a=_side(a, a_partners), b=_side(b, b_partners), pairs=pairs)


def _first_columns(path: Path, column: str | None) -> set[str]:
    """Give the folded names of the columns in a file's first record."""
    for _, record in islice(read_records(path, [], [column or ""]), 1):
        if isinstance(record, dict):
            return {folded(name) for name in record}
    return set()


def _side(path: str | os.PathLike[str], partners: Indexes) -> Side:
    return Side(name=os.fspath(path), rows=len(partners), overlapping=int((partners != CLEAN).sum()))


def _require_data(examined: ExaminedJob) -> Dataset:
    if examined.dataset is None:
        raise BadInput(examined.source.mistake("command", "reads its data itself", "give a job with data.train"))
    return examined.dataset


def _place(row_file: RowFile, index: int) -> Place:
    file, line = row_file.place(index)
    question = parts_of(row_file.row(index))[0]
    return Place(file=file, line=line, text=question[:EXCERPT_CHARACTERS])
