"""Reads files into a row file of normalised rows, and collects what is wrong with them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.base.errors import Mistake
from orchestrator.base.progress import progress_scope
from orchestrator.data.columns import flatten, folded, is_part_of_the_question, is_read_by_value
from orchestrator.data.fields import BadRow, Record
from orchestrator.data.files import ENOUGH_MISTAKES, read_records
from orchestrator.data.hub import hub_files
from orchestrator.data.messages import holds_turns
from orchestrator.data.row_file import RowFile
from orchestrator.data.rows import Row, as_problem, kind_of, normalise
from orchestrator.job.load import JobFile
from orchestrator.job.paths import matching_files
from orchestrator.job.rewards import NEED_ANSWERS
from orchestrator.job.spec import Data
from orchestrator.job.values import InvalidValue

MAX_CACHED_LAYOUTS = 100

_SURROGATE = re.compile("[\ud800-\udfff]")
KIND_NAMES = {
    "chosen": "a preference pair",
    "messages": "a conversation",
    "completion": "a prompt and a completion",
    "text": "plain text",
    "prompt": "a prompt",
}


def data_files(typed: str, folder: Path, splits: tuple[str, ...]) -> list[Path]:
    """List the files that a path, a glob or a Hub address names. Those on the Hub are downloaded."""
    return hub_files(typed, splits) if "://" in typed else matching_files(typed, folder)


class RowReader:
    """Reads files whose rows must all have one shape."""

    def __init__(
        self, data: Data, rewards: tuple[str, ...] | None = None, *, is_trained: bool = True, kind: str | None = None
    ) -> None:
        """With `rewards`, rows are read as GRPO's problems. Unless `is_trained`, only their questions matter.

        `kind` is the shape that the rows must have. By default it is that of the first.
        """
        self.mistakes: list[Mistake] = []
        self.ignored_columns: set[str] = set()
        self._data = data
        self._columns = data.columns
        self._rewards = rewards
        self._is_trained = is_trained
        self._kind = kind
        self._layouts: dict[tuple[str, ...], dict[str, str]] = {}

    def read(self, paths: Iterable[Path], group: str | None = None, row_file: RowFile | None = None) -> RowFile:
        """Read the files into `row_file` or a new one, adding bad rows to `mistakes`. `group` is as `data.group`."""
        if row_file is None:
            row_file = RowFile()
        for path in paths:
            for line, record in read_records(path, self.mistakes, self._columns.values(), self._data.encoding):
                try:
                    row = self._to_row(record)
                    row_file.add(row, path, line, _group_of(record, group) if group else "")
                except BadRow as bad:
                    self.mistakes.append(Mistake(bad.problem, bad.fix, str(path), line, bad.field))
                if len(self.mistakes) >= ENOUGH_MISTAKES:
                    return row_file
        self.ignored_columns = {name for name in self.ignored_columns if folded(name) != folded(group or "")}
        return row_file

    def _to_row(self, record: Any) -> Row:
        record = _without_columns(record, self._data.ignore)
        if self._rewards is not None:
            return self._to_problem(record, self._rewards)
        # Among records of plain text alone, the keys decide the row, so their layout is worked out once.
        is_plain = isinstance(record, dict) and all(map(_is_plain, record.values()))
        keys = tuple(record) if is_plain else ()
        layout = self._layouts.get(keys)
        if layout:
            return {column: record[key] for column, key in layout.items()}
        row, ignored = normalise(record, self._columns)
        self._kind = self._kind or kind_of(row)
        if kind_of(row) != self._kind:
            problem = f"this row is {KIND_NAMES[kind_of(row)]}, but the first is {KIND_NAMES[self._kind]}"
            raise BadRow(None, problem, "give every row the same shape")
        self.ignored_columns |= ignored
        if is_plain and len(self._layouts) < MAX_CACHED_LAYOUTS:
            self._cache_layout(record, row, ignored)
        return row

    def _to_problem(self, record: Any, rewards: tuple[str, ...]) -> Row:
        row = as_problem(record, self._columns, is_trained=self._is_trained)
        for reward in rewards:
            if reward in NEED_ANSWERS and row["answer"] is None:
                fix = "add it, or name its column under data.columns.completion"
                raise BadRow("answer", f"is missing, and the reward {reward} needs it", fix)
        return row

    def _cache_layout(self, record: Record, row: Row, ignored: set[str]) -> None:
        """Remember which key each column of the row was copied from, if that holds for any record with these keys."""
        if any(map(is_read_by_value, record)) or any(map(is_part_of_the_question, ignored)):
            return
        sources = {column: [key for key in record if record[key] == value] for column, value in row.items()}
        if all(len(keys) == 1 for keys in sources.values()):
            self._layouts[tuple(record)] = {column: keys[0] for column, keys in sources.items()}


def first_row_kind(source: JobFile) -> str | None:
    """Return the shape of the first training row. None if there is none that can be read."""
    data = source.job.data
    with suppress(InvalidValue, BadRow), progress_scope():
        first = data.sources[0]
        columns = first.columns or {}
        for path in data_files(first.path, source.folder, ("train",)):
            for _, record in read_records(path, [], columns.values(), data.encoding):
                row, _ = normalise(_without_columns(record, data.ignore), columns)
                return kind_of(row)
    return None


def read_other_set(paths: list[Path], data: Data, mistakes: list[Mistake], *, questions_only: bool) -> RowFile:
    """Read a set that may have the training data's columns, or any shape of its own."""
    columns = data.columns
    rewards = None
    if questions_only:
        columns = {column: name for column, name in columns.items() if column in {"prompt", "messages", "text"}}
        rewards = ()
    for named in (columns, {}):
        reader = RowReader(data.but(columns=named), rewards, is_trained=not questions_only)
        row_file = reader.read(paths)
        if not (reader.mistakes and named):
            break
    mistakes += reader.mistakes
    return row_file


def _without_columns(record: Any, columns: tuple[str, ...]) -> Any:
    if not (columns and isinstance(record, dict)):
        return record
    unwanted = set(map(folded, columns))
    return {key: value for key, value in record.items() if folded(key) not in unwanted}


def _is_plain(value: Any) -> bool:
    is_text = isinstance(value, str) and value != "" and not value.isspace() and not holds_turns(value)
    return is_text and (value.isascii() or not _SURROGATE.search(value))


def _group_of(record: Record, column: str) -> str:
    record = flatten(record, {"group": column})
    value = record.get(column)
    if not value:
        value = next((record[key] for key in record if folded(key) == folded(column)), None)
    if value is None or not str(value).strip():
        raise BadRow(column, "is missing", "fill it in, or correct data.group")
    return str(value).strip()
