"""A job's rows: normalised, freed of duplicates, decontaminated, split and mixed. The trainer gets exactly these."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.base.errors import BadInput
from orchestrator.base.progress import progress_scope
from orchestrator.data.contamination import Contamination, Kind
from orchestrator.data.duplicates import UNIQUE, exact_duplicates, near_duplicates
from orchestrator.data.holdout import choose_holdout
from orchestrator.data.mixing import draw, draw_source, rows_on_offer, rows_to_draw
from orchestrator.data.overlap import CLEAN, find_overlap
from orchestrator.data.row_file import RowFile, Rows
from orchestrator.data.sets import EvaluationSet, ReadSource, read_sets
from orchestrator.data.words import Indexes
from orchestrator.job.load import JobFile

HOLDOUT_SAMPLE = 5000
"""The most held-out rows whose overlap with the training rows is measured."""

Reason = Literal["duplicate", "near_duplicate", "contaminated"]


class Drop(NamedTuple):
    """The rows that were dropped for one reason."""

    reason: Reason
    rows: Indexes
    because_of: Rows
    """For each row, the one that it repeats or overlaps."""


class Part(NamedTuple):
    """What one source gives to a dataset."""

    read: ReadSource
    train: Rows
    held_out: Rows
    on_offer: int
    """The different training rows that it would give if it had no weight."""

    @property
    def name(self) -> str:
        return str(self.read.source.name)

    def holds(self, indexes: Indexes) -> NDArray[np.bool_]:
        """Say for each row of the training data whether it is of this source."""
        return (indexes >= self.read.span.start) & (indexes < self.read.span.stop)


@dataclass(frozen=True)
class Dataset:
    """The rows that a job trains and evaluates on, and what was dropped on the way."""

    train: Rows
    eval: Rows
    regression: Rows
    parts: tuple[Part, ...]
    eval_sources: dict[str, int]
    """How many rows of `eval` each source has, in their order. Empty if there is only one."""
    ignored_columns: tuple[str, ...]
    drops: tuple[Drop, ...]
    contamination: tuple[Contamination, ...]

    @property
    def kind(self) -> str:
        """The shape of the rows, as `kind_of` names it. Of a mix it is the one that the defaults must allow for."""
        kinds = [part.read.kind for part in self.parts]
        return next(kind for kind in ("text", "messages", kinds[0]) if kind in kinds)

    @property
    def is_text(self) -> NDArray[np.bool_]:
        """For each training row, whether it is plain text."""
        return np.concatenate([np.full(len(part.train), part.read.kind == "text") for part in self.parts])

    @property
    def splits(self) -> dict[str, Rows]:
        """The sets of rows by name. The regression set is there only if the job has one."""
        splits = {"train": self.train, "eval": self.eval}
        if self.regression:
            splits["regression"] = self.regression
        return splits

    @property
    def dropped(self) -> dict[str, int]:
        """How many rows were dropped for each reason."""
        reasons = ("duplicate", "near_duplicate", "contaminated")
        return {reason: sum(len(drop.rows) for drop in self.drops if drop.reason == reason) for reason in reasons}

    @cached_property
    def fingerprint(self) -> str:
        """The hash of all splits. It is the same for the same rows, however their file was saved."""
        digest = hashlib.sha256()
        for number, rows in enumerate(self.splits.values()):
            if number > 0:
                digest.update(b"\0")
            for piece in rows.as_jsonl():
                digest.update(piece)
        return digest.hexdigest()

    @cached_property
    def eval_fingerprint(self) -> str:
        """The hash of the rows that are evaluated on."""
        digest = hashlib.sha256()
        for piece in self.eval.as_jsonl():
            digest.update(piece)
        return digest.hexdigest()


def dataset_cache_key(source: JobFile) -> str:
    """Make a cache key that is equal for jobs that get the same dataset."""
    job = source.job
    return repr((source.folder, job.data, job.train.seed, job.evaluation.regression, job.method, job.grpo.rewards))


@progress_scope()
def load_dataset(source: JobFile) -> Dataset:
    """Read, deduplicate, decontaminate, split and mix a job's rows. Raises `BadInput` naming each unusable row."""
    data = source.job.data
    row_file, read_sources, others = read_sets(source)
    kept = np.ones(len(row_file), bool)
    drops = []
    contamination = []

    def drop(reason: Reason, partners: Indexes, their_spool: RowFile) -> None:
        (rows,) = np.nonzero(partners != UNIQUE)
        kept[rows] = False
        drops.append(Drop(reason, rows, Rows(their_spool, partners[rows])))

    if data.dedupe != "none":
        drop("duplicate", exact_duplicates(row_file), row_file)
    if data.dedupe == "near":
        drop("near_duplicate", near_duplicates(row_file, kept), row_file)
    unique = Rows(row_file, np.nonzero(kept)[0])
    for other in others:
        matches = find_overlap(unique, Rows(other.row_file))
        contamination.append(
            _count_contamination(other.name, other.kind, len(other.row_file), matches.questions, data.decontaminate)
        )
        if data.decontaminate:
            drop("contaminated", np.where(kept, matches.searched, CLEAN), other.row_file)
    parts = _mix(source, read_sources, row_file, kept, drops)
    train = Rows(row_file, np.concatenate([part.train.indexes for part in parts]))
    scored = {part.name: part.held_out for part in parts}
    held_out = _joined(scored)
    if held_out:
        sample = held_out.spread(HOLDOUT_SAMPLE)
        partners = find_overlap(train, sample).questions
        contamination.append(_count_contamination("the holdout", "holdout", len(sample), partners, removed=False))
    given = {other.kind: other for other in others}
    if "eval" in given:
        scored = _draw_eval(given["eval"], source.job.train.seed)
        read_sources = [*read_sources, *given["eval"].sources]
    return Dataset(
        train=train,
        eval=_joined(scored),
        regression=Rows(given["regression"].row_file) if "regression" in given else train[:0],
        parts=tuple(parts),
        eval_sources={name: len(scored[name]) for name in data.scored_sources},
        ignored_columns=tuple(sorted({name for read in read_sources for name in read.ignored_columns})),
        drops=tuple(drops),
        contamination=tuple(contamination),
    )


def _count_contamination(name: str, kind: Kind, rows: int, partners: Indexes, removed: bool) -> Contamination:
    return Contamination(name=name, kind=kind, rows=rows, contaminated=int((partners != CLEAN).sum()), removed=removed)


def _mix(
    source: JobFile, read_sources: list[ReadSource], row_file: RowFile, kept: NDArray[np.bool_], drops: list[Drop]
) -> list[Part]:
    """Split each source's `kept` rows, and draw its share of both sides."""
    job = source.job
    usable = []
    for read in read_sources:
        indexes = read.span.start + np.flatnonzero(kept[read.span.start : read.span.stop])
        if not len(indexes):
            raise BadInput(source.mistake(read.key, *_why_none_is_left(read, drops)))
        usable.append(Rows(row_file, indexes))
    held = choose_holdout(source, usable)
    counts = rows_to_draw(job.data.sources, [int((~is_held).sum()) for is_held in held])
    parts = []
    for read, rows, is_held, count in zip(read_sources, usable, held, counts, strict=True):
        pool = rows.indexes[~is_held]
        train, held_out = draw_source(read.source, pool, rows.indexes[is_held], count, job.train.seed)
        parts.append(Part(read, Rows(row_file, train), Rows(row_file, held_out), rows_on_offer(read.source, len(pool))))
    return parts


def _why_none_is_left(read: ReadSource, drops: list[Drop]) -> tuple[str, str]:
    if any(drop.reason == "contaminated" and np.isin(drop.rows, read.span).any() for drop in drops):
        return (
            "every row overlaps a set that is evaluated on",
            "evaluate on other rows, or set data.decontaminate: false",
        )
    problem = f"every row of {read.source.name} repeats one of an earlier source"
    return problem, "remove it or list it first; to train on rows more often, give their source repeat: N"


def _draw_eval(given: EvaluationSet, seed: int) -> dict[str, Rows]:
    drawn = {}
    for read in given.sources:
        indexes = draw(np.asarray(read.span), rows_on_offer(read.source, len(read.span)), seed)
        drawn[str(read.source.name)] = Rows(given.row_file, indexes)
    return drawn


def _joined(rows_by_source: dict[str, Rows]) -> Rows:
    first, *_ = rows_by_source.values()
    return Rows(first.row_file, np.concatenate([rows.indexes for rows in rows_by_source.values()]))
