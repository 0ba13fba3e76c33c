"""A job's rows: normalised, freed of duplicates, decontaminated, and then split. The trainer gets exactly these."""

import hashlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.progress import metered
from orchestrator.base.wording import counted
from orchestrator.data.contamination import Contamination, Kind
from orchestrator.data.duplicates import UNIQUE, exact_duplicates, near_duplicates
from orchestrator.data.files import ENOUGH_MISTAKES
from orchestrator.data.hub import Unreachable
from orchestrator.data.overlap import CLEAN, find_overlap
from orchestrator.data.reading import RowReader, data_files, read_other_set
from orchestrator.data.rows import kind_of
from orchestrator.data.spool import Rows, Spool
from orchestrator.data.words import Indexes
from orchestrator.job.load import JobFile
from orchestrator.job.values import Wrong

MISTAKES_SHOWN = 20
HOLDOUT_SAMPLE = 5000
"""The most held-out rows whose overlap with the training rows is measured."""

Reason = Literal["duplicate", "near_duplicate", "contaminated"]


class NotDownloaded(BadInput):
    """The data may well exist, but can't be fetched now."""


class Drop(NamedTuple):
    reason: Reason
    rows: Indexes
    because_of: Rows
    """For each row, the one that it repeats or overlaps."""


@dataclass(frozen=True)
class Dataset:
    train: Rows
    eval: Rows
    regression: Rows
    ignored_columns: tuple[str, ...]
    drops: tuple[Drop, ...]
    contamination: tuple[Contamination, ...]

    @property
    def kind(self) -> str:
        return kind_of(self.train[0])

    @property
    def splits(self) -> dict[str, Rows]:
        return {"train": self.train, "eval": self.eval} | ({"regression": self.regression} if self.regression else {})

    @property
    def dropped(self) -> dict[str, int]:
        reasons = ("duplicate", "near_duplicate", "contaminated")
        return {reason: sum(len(drop.rows) for drop in self.drops if drop.reason == reason) for reason in reasons}

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same rows, however their file was saved."""
        digest = hashlib.sha256()
        for number, rows in enumerate(self.splits.values()):
            digest.update(b"\0" * bool(number))
            for piece in rows.as_jsonl():
                digest.update(piece)
        return digest.hexdigest()

    @cached_property
    def eval_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for piece in self.eval.as_jsonl():
            digest.update(piece)
        return digest.hexdigest()


class _EvaluationSet(NamedTuple):
    name: str
    kind: Kind
    spool: Spool


def deciding_keys(source: JobFile) -> str:
    """Equal for jobs that get the same dataset."""
    job = source.job
    return repr((source.folder, job.data, job.train.seed, job.evaluation.regression, job.method, job.grpo.rewards))


@metered()
def load_dataset(source: JobFile) -> Dataset:
    """Raises `BadInput` that names each row that can't be used."""
    data = source.job.data
    spool, others, ignored = _read_sets(source)
    kept, drops, contamination = np.ones(len(spool), bool), [], []

    def drop(reason: Reason, partners: Indexes, their_spool: Spool) -> None:
        (rows,) = np.nonzero(partners != UNIQUE)
        kept[rows] = False
        drops.append(Drop(reason, rows, Rows(their_spool, partners[rows])))

    if data.dedupe != "none":
        drop("duplicate", exact_duplicates(spool), spool)
    if data.dedupe == "near":
        drop("near_duplicate", near_duplicates(spool, kept), spool)
    unique = Rows(spool, np.nonzero(kept)[0])
    for other in others:
        matches = find_overlap(unique, Rows(other.spool))
        contamination.append(
            _count_contamination(other.name, other.kind, len(other.spool), matches.questions, data.decontaminate)
        )
        if data.decontaminate:
            drop("contaminated", np.where(kept, matches.searched, CLEAN), other.spool)
    if not kept.any():
        fix = "evaluate on other rows, or set data.decontaminate: false"
        raise BadInput(source.mistake("data.train", "every row overlaps a set that is evaluated on", fix))
    given = {other.kind: Rows(other.spool) for other in others}
    train, held_out = _split_holdout(source, Rows(spool, np.nonzero(kept)[0]))
    if held_out:
        sample = held_out.spread(HOLDOUT_SAMPLE)
        contamination.append(
            _count_contamination("the holdout", "holdout", len(sample), find_overlap(train, sample).questions, False)
        )
    regression = given.get("regression", train[:0])
    return Dataset(train, given.get("eval", held_out), regression, ignored, tuple(drops), tuple(contamination))


def _count_contamination(name: str, kind: Kind, rows: int, partners: Indexes, removed: bool) -> Contamination:
    return Contamination(name=name, kind=kind, rows=rows, contaminated=int((partners != CLEAN).sum()), removed=removed)


def _read_sets(source: JobFile) -> tuple[Spool, list[_EvaluationSet], tuple[str, ...]]:
    job, data = source.job, source.job.data
    for_rewards = job.method == "grpo" or (job.method == "auto" and bool(job.grpo.rewards))
    reader = RowReader(data, job.grpo.rewards if for_rewards else None)
    mistakes = reader.mistakes
    named = [
        (key, kind, typed, _find_files(source, key, typed, splits))
        for key, kind, typed, splits in _evaluation_sources(source)
    ]
    # A glob must not bring what is evaluated on into training.
    kept_out = {path for *_, paths in named for path in paths}
    paths = [path for path in _find_files(source, "data.train", data.train or "", ("train",)) if path not in kept_out]
    spool, others = reader.read(paths, data.group), []
    if not spool and not mistakes:
        problem = "holds no rows" if paths else "names no file but those that are evaluated on"
        mistakes.append(source.mistake("data.train", problem, "give it examples of its own, one on each line"))
    for key, kind, typed, paths in named:
        earlier = len(mistakes)
        if kind == "eval":
            others.append(_EvaluationSet(typed, kind, reader.read(paths)))
        else:
            found = read_other_set(paths, data, mistakes, questions_only=kind == "benchmark")
            others.append(_EvaluationSet(typed, kind, found))
        if not others[-1].spool and len(mistakes) == earlier:
            mistakes.append(source.mistake(key, "holds no rows", "give it examples, one on each line"))
    refuse_rows(mistakes)
    return spool, others, tuple(sorted(reader.ignored_columns))


def refuse_rows(mistakes: list[Mistake]) -> None:
    if len(mistakes) > MISTAKES_SHOWN:
        more = "at least " * (len(mistakes) >= ENOUGH_MISTAKES) + counted(len(mistakes) - MISTAKES_SHOWN, "more row")
        mistakes[MISTAKES_SHOWN:] = [Mistake(f"{more} can't be used", "mend those above, and try again")]
    if mistakes:
        raise BadInput(mistakes)


def _evaluation_sources(source: JobFile) -> Iterator[tuple[str, Kind, str, tuple[str, ...]]]:
    """Each set beside the training data, with the splits that it means in a dataset on the Hub."""
    job = source.job
    for typed in job.data.benchmarks:
        yield "data.benchmarks", "benchmark", typed, ("test", "validation")
    if job.data.eval:
        yield "data.eval", "eval", job.data.eval, ("validation", "test")
    if job.evaluation.regression:
        yield "evaluation.regression", "regression", job.evaluation.regression, ("validation", "test")


def _find_files(source: JobFile, key: str, typed: str, splits: tuple[str, ...]) -> list[Path]:
    try:
        return data_files(typed, source.folder, splits)
    except Wrong as wrong:
        kind = NotDownloaded if isinstance(wrong, Unreachable) else BadInput
        raise kind(source.mistake(key, wrong.problem, wrong.fix)) from None


def _split_holdout(source: JobFile, rows: Rows) -> tuple[Rows, Rows]:
    data, rng = source.job.data, random.Random(source.job.train.seed)
    count, held = min(round(len(rows) * source.job.holdout), len(rows) - 1), np.zeros(len(rows), bool)
    if data.group and count:
        _, which, sizes = np.unique(rows.spool.group_keys[rows.indexes], return_inverse=True, return_counts=True)
        if len(sizes) == 1:
            fix = "choose another column, or set data.holdout: 0"
            raise BadInput(source.mistake("data.group", "all rows are in one group, so none can be held out", fix))
        chosen, room = np.zeros(len(sizes), bool), count
        for group in rng.sample(range(len(sizes)), len(sizes)):
            # A group is taken if that brings the holdout nearer to its size.
            if sizes[group] < 2 * room and sizes[group] + count - room < len(rows):
                chosen[group], room = True, room - sizes[group]
        chosen[np.argmin(sizes)] |= not chosen.any()
        held = chosen[which]
    else:
        held[rng.sample(range(len(rows)), count)] = True
    return Rows(rows.spool, rows.indexes[~held]), Rows(rows.spool, rows.indexes[held])
