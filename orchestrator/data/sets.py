"""Reads all the sets that a job names: the sources that it trains on, and what it is evaluated on."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.wording import counted
from orchestrator.data.contamination import Kind
from orchestrator.data.files import ENOUGH_MISTAKES
from orchestrator.data.hub import Unreachable
from orchestrator.data.reading import KIND_NAMES, RowReader, data_files, read_other_set
from orchestrator.data.row_file import RowFile
from orchestrator.data.rows import kind_of
from orchestrator.job.document import Key
from orchestrator.job.load import JobFile
from orchestrator.job.paths import data_paths
from orchestrator.job.spec import Source
from orchestrator.job.values import InvalidValue

MISTAKES_SHOWN = 20
_HUB_SPLITS = {"train": ("train",), "benchmarks": ("test", "validation")}
"""The splits that a key means in a dataset on the Hub. The other keys mean validation, or else test."""


class NotDownloaded(BadInput):
    """The data may well exist, but can't be fetched now."""


class ReadSource(NamedTuple):
    """A source, and where its rows are in a row file."""

    source: Source
    key: Key
    span: range
    kind: str
    """The shape of its rows, as `kind_of` names it."""
    ignored_columns: frozenset[str]


class EvaluationSet(NamedTuple):
    """A set beside the training data. Only `data.eval` has `sources`."""

    name: str
    kind: Kind
    row_file: RowFile
    sources: tuple[ReadSource, ...] = ()


class AllSets(NamedTuple):
    train: RowFile
    sources: list[ReadSource]
    others: list[EvaluationSet]


def read_sets(job_file: JobFile) -> AllSets:
    """Read a job's data. Raises `BadInput` naming each unusable row."""
    return _SetReader(job_file).read()


def refuse_rows(mistakes: list[Mistake]) -> None:
    """Raise `BadInput` if there are any mistakes, with the first few and a count of the others."""
    if len(mistakes) > MISTAKES_SHOWN:
        more = counted(len(mistakes) - MISTAKES_SHOWN, "more row")
        if len(mistakes) >= ENOUGH_MISTAKES:
            more = f"at least {more}"
        mistakes[MISTAKES_SHOWN:] = [Mistake(f"{more} can't be used", "mend those above, and try again")]
    if mistakes:
        raise BadInput(mistakes)


class _SetReader:
    def __init__(self, job_file: JobFile) -> None:
        job = job_file.job
        self._job_file = job_file
        self._data = job.data
        for_rewards = job.method == "grpo" or (job.method == "auto" and bool(job.grpo.rewards))
        self._rewards = job.grpo.rewards if for_rewards else None
        self._typed = dict(data_paths(job))
        self._paths = {key: self._find_files(key, typed) for key, typed in self._typed.items()}
        self._mistakes: list[Mistake] = []

    def read(self) -> AllSets:
        # A glob must not bring what is evaluated on into training.
        kept_out = {path for key, paths in self._paths.items() if key[1] != "train" for path in paths}
        train = RowFile(mixes_shapes=len(self._data.sources) > 1)
        sources = []
        for key, source in zip(self._keys("train"), self._data.sources, strict=True):
            paths = [path for path in self._paths[key] if path not in kept_out]
            if paths:
                sources.append(self._read_source(source, key, paths, train))
            else:
                problem = "names no file but those that are evaluated on"
                self._add_mistake(key, problem, "give it examples of its own, one on each line")
        others = list(self._read_others(sources))
        refuse_rows(self._mistakes)
        self._refuse_stray_pairs([*sources, *(source for other in others for source in other.sources)])
        return AllSets(train, sources, others)

    def _read_others(self, trained: list[ReadSource]) -> Iterator[EvaluationSet]:
        for key in self._keys("benchmarks"):
            yield self._read_other(key, "benchmark")
        if self._data.eval:
            row_file = RowFile()
            # One file beside one file that is trained on has the same shape. Sources may each have their own.
            is_plain = isinstance(self._data.eval, str) and len(self._data.sources) == 1
            kind = trained[0].kind if is_plain and trained else None
            keyed = zip(self._keys("eval"), self._data.eval_sources, strict=True)
            sources = tuple(self._read_source(source, key, self._paths[key], row_file, kind) for key, source in keyed)
            name = self._data.eval if isinstance(self._data.eval, str) else "data.eval"
            yield EvaluationSet(name, "eval", row_file, sources)
        for key in self._keys("regression"):
            yield self._read_other(key, "regression")

    def _read_source(
        self, source: Source, key: Key, paths: list[Path], row_file: RowFile, kind: str | None = None
    ) -> ReadSource:
        first = len(row_file)
        reader = RowReader(self._data.but(columns=source.columns), self._rewards, kind=kind)
        reader.read(paths, source.group, row_file)
        span = range(first, len(row_file))
        self._mistakes += reader.mistakes
        if not (span or reader.mistakes):
            examples = "examples of its own" if key[1] == "train" else "examples"
            self._add_mistake(key, "holds no rows", f"give it {examples}, one on each line")
        kind = kind_of(row_file.row(first)) if span else ""
        return ReadSource(source, key, span, kind, frozenset(reader.ignored_columns))

    def _read_other(self, key: Key, kind: Kind) -> EvaluationSet:
        earlier_mistakes = len(self._mistakes)
        row_file = read_other_set(self._paths[key], self._data, self._mistakes, questions_only=kind == "benchmark")
        if not row_file and len(self._mistakes) == earlier_mistakes:
            self._add_mistake(key, "holds no rows", "give it examples, one on each line")
        return EvaluationSet(self._typed[key], kind, row_file)

    def _refuse_stray_pairs(self, sources: list[ReadSource]) -> None:
        """Refuse pairs beside other shapes, since no method trains on both."""
        first = sources[0]
        for other in sources:
            if (other.kind == "chosen") != (first.kind == "chosen"):
                problem = (
                    f"a row of {other.source.name} is {KIND_NAMES[other.kind]}, "
                    f"but one of {first.source.name} is {KIND_NAMES[first.kind]}, and no method trains on both"
                )
                fix = "to learn only the chosen answers, give the source of the pairs columns: {completion: chosen}"
                self._add_mistake(other.key, problem, fix)
        refuse_rows(self._mistakes)

    def _keys(self, name: str) -> list[Key]:
        return [key for key in self._paths if key[1] == name]

    def _add_mistake(self, key: Key, problem: str, fix: str) -> None:
        self._mistakes.append(self._job_file.mistake(key, problem, fix))

    def _find_files(self, key: Key, typed: str) -> list[Path]:
        try:
            return data_files(typed, self._job_file.folder, _HUB_SPLITS.get(str(key[1]), ("validation", "test")))
        except InvalidValue as wrong:
            kind = NotDownloaded if isinstance(wrong, Unreachable) else BadInput
            raise kind(self._job_file.mistake(key, wrong.problem, wrong.fix)) from None
