"""A job's rows: normalised, freed of duplicates, decontaminated, and then split. The trainer gets exactly these."""

import hashlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.progress import progress_scope
from orchestrator.base.wording import counted
from orchestrator.data.contamination import Contamination, Kind
from orchestrator.data.duplicates import UNIQUE, exact_duplicates, near_duplicates
from orchestrator.data.files import ENOUGH_MISTAKES
from orchestrator.data.hub import Unreachable
from orchestrator.data.overlap import CLEAN, find_overlap
from orchestrator.data.reading import RowReader, data_files, read_other_set
from orchestrator.data.row_file import RowFile, Rows
from orchestrator.data.rows import kind_of
from orchestrator.data.words import Indexes
from orchestrator.job.load import JobFile
from orchestrator.job.values import InvalidValue

MISTAKES_SHOWN = 20
HOLDOUT_SAMPLE = 5000
"""The most held-out rows whose overlap with the training rows is measured."""

Reason = Literal["duplicate", "near_duplicate", "contaminated"]


class NotDownloaded(BadInput):
    """The data may well exist, but can't be fetched now."""


class Drop(NamedTuple):
    """The rows that were dropped for one reason."""

    reason: Reason
    rows: Indexes
    because_of: Rows
    """For each row, the one that it repeats or overlaps."""


@dataclass(frozen=True)
class Dataset:
    """The rows that a job trains and evaluates on, and what was dropped on the way."""

    train: Rows
    eval: Rows
    regression: Rows
    ignored_columns: tuple[str, ...]
    drops: tuple[Drop, ...]
    contamination: tuple[Contamination, ...]

    @property
    def kind(self) -> str:
        """The shape of the rows, as `kind_of` names it."""
        return kind_of(self.train[0])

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


class _EvaluationSet(NamedTuple):
    name: str
    kind: Kind
    row_file: RowFile


class _EvaluationSource(NamedTuple):
    """A set beside the training data, as the job names it."""

    key: str
    kind: Kind
    typed: str
    splits: tuple[str, ...]
    """The splits that it means in a dataset on the Hub."""


class _AllSets(NamedTuple):
    train: RowFile
    others: list[_EvaluationSet]
    ignored_columns: tuple[str, ...]


def dataset_cache_key(source: JobFile) -> str:
    """Make a cache key that is equal for jobs that get the same dataset."""
    job = source.job
    return repr((source.folder, job.data, job.train.seed, job.evaluation.regression, job.method, job.grpo.rewards))


@progress_scope()
def load_dataset(source: JobFile) -> Dataset:
    """Read, deduplicate, decontaminate and split a job's rows. Raises `BadInput` naming each unusable row."""
    data = source.job.data
    row_file, others, ignored = _read_sets(source)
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
    if not kept.any():
        fix = "evaluate on other rows, or set data.decontaminate: false"
        raise BadInput(source.mistake("data.train", "every row overlaps a set that is evaluated on", fix))
    given = {other.kind: Rows(other.row_file) for other in others}
    train, held_out = _split_holdout(source, Rows(row_file, np.nonzero(kept)[0]))
    if held_out:
        sample = held_out.spread(HOLDOUT_SAMPLE)
        partners = find_overlap(train, sample).questions
        contamination.append(_count_contamination("the holdout", "holdout", len(sample), partners, removed=False))
    return Dataset(
        train=train,
        eval=given.get("eval", held_out),
        regression=given.get("regression", train[:0]),
        ignored_columns=ignored,
        drops=tuple(drops),
        contamination=tuple(contamination),
    )


def _count_contamination(name: str, kind: Kind, rows: int, partners: Indexes, removed: bool) -> Contamination:
    return Contamination(name=name, kind=kind, rows=rows, contaminated=int((partners != CLEAN).sum()), removed=removed)


def _read_sets(source: JobFile) -> _AllSets:
    job = source.job
    data = job.data
    for_rewards = job.method == "grpo" or (job.method == "auto" and bool(job.grpo.rewards))
    reader = RowReader(data, job.grpo.rewards if for_rewards else None)
    mistakes = reader.mistakes
    evaluation_files = [
        (named, _find_files(source, named.key, named.typed, named.splits)) for named in _evaluation_sources(source)
    ]
    # A glob must not bring what is evaluated on into training.
    kept_out = {path for _, paths in evaluation_files for path in paths}
    matched = _find_files(source, "data.train", data.train or "", ("train",))
    train_paths = [path for path in matched if path not in kept_out]
    train = reader.read(train_paths, data.group)
    if not train and not mistakes:
        problem = "holds no rows" if train_paths else "names no file but those that are evaluated on"
        mistakes.append(source.mistake("data.train", problem, "give it examples of its own, one on each line"))
    others = []
    for named, paths in evaluation_files:
        earlier_mistakes = len(mistakes)
        if named.kind == "eval":
            row_file = reader.read(paths)
        else:
            row_file = read_other_set(paths, data, mistakes, questions_only=named.kind == "benchmark")
        others.append(_EvaluationSet(named.typed, named.kind, row_file))
        if not row_file and len(mistakes) == earlier_mistakes:
            mistakes.append(source.mistake(named.key, "holds no rows", "give it examples, one on each line"))
    refuse_rows(mistakes)
    return _AllSets(train, others, tuple(sorted(reader.ignored_columns)))


def refuse_rows(mistakes: list[Mistake]) -> None:
    """Raise `BadInput` if there are any mistakes, with the first few and a count of the others."""
    if len(mistakes) > MISTAKES_SHOWN:
        more = counted(len(mistakes) - MISTAKES_SHOWN, "more row")
        if len(mistakes) >= ENOUGH_MISTAKES:
            more = f"at least {more}"
        mistakes[MISTAKES_SHOWN:] = [Mistake(f"{more} can't be used", "mend those above, and try again")]
    if mistakes:
        raise BadInput(mistakes)


def _evaluation_sources(source: JobFile) -> Iterator[_EvaluationSource]:
    job = source.job
    for typed in job.data.benchmarks:
        yield _EvaluationSource("data.benchmarks", "benchmark", typed, ("test", "validation"))
    splits = ("validation", "test")
    if job.data.eval:
        yield _EvaluationSource("data.eval", "eval", job.data.eval, splits)
    if job.evaluation.regression:
        yield _EvaluationSource("evaluation.regression", "regression", job.evaluation.regression, splits)


def _find_files(source: JobFile, key: str, typed: str, splits: tuple[str, ...]) -> list[Path]:
    try:
        return data_files(typed, source.folder, splits)
    except InvalidValue as wrong:
        kind = NotDownloaded if isinstance(wrong, Unreachable) else BadInput
        raise kind(source.mistake(key, wrong.problem, wrong.fix)) from None


def _split_holdout(source: JobFile, rows: Rows) -> tuple[Rows, Rows]:
    """Split the rows into those that are trained on and those that are held out."""
    job = source.job
    rng = random.Random(job.train.seed)
    count = min(round(len(rows) * job.holdout), len(rows) - 1)
    if job.data.group and count:
        held = _hold_out_groups(source, rows, count, rng)
    else:
        held = np.zeros(len(rows), bool)
        held[rng.sample(range(len(rows)), count)] = True
    return Rows(rows.row_file, rows.indexes[~held]), Rows(rows.row_file, rows.indexes[held])


def _hold_out_groups(source: JobFile, rows: Rows, count: int, rng: random.Random) -> NDArray[np.bool_]:
    """Choose whole groups that have about `count` rows together, and return for each row whether it is in one."""
    _, group_of_row, sizes = np.unique(rows.row_file.group_keys[rows.indexes], return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        fix = "choose another column, or set data.holdout: 0"
        raise BadInput(source.mistake("data.group", "all rows are in one group, so none can be held out", fix))
    chosen = np.zeros(len(sizes), bool)
    room = count
    for group in rng.sample(range(len(sizes)), len(sizes)):
        # A group is taken if that brings the holdout nearer to its size.
        if sizes[group] < 2 * room and sizes[group] + count - room < len(rows):
            chosen[group] = True
            room -= sizes[group]
    if not chosen.any():
        chosen[np.argmin(sizes)] = True
    return chosen[group_of_row]
