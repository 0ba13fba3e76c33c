"""Reads files into a spool of normalised rows, and collects what is wrong with them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.base.errors import Mistake
from orchestrator.base.progress import metered
from orchestrator.data.columns import flatten, folded, is_part_of_the_question, is_read_by_value
from orchestrator.data.fields import BadRow, Record
from orchestrator.data.files import ENOUGH_MISTAKES, read_records
from orchestrator.data.hub import hub_files
from orchestrator.data.messages import holds_turns
from orchestrator.data.rows import Row, as_problem, kind_of, normalise
from orchestrator.data.spool import Spool
from orchestrator.job.load import JobFile
from orchestrator.job.paths import matching_files
from orchestrator.job.rewards import NEED_ANSWERS
from orchestrator.job.spec import Data
from orchestrator.job.values import Wrong

MAX_CACHED_LAYOUTS = 100

_SURROGATE = re.compile("[\ud800-\udfff]")
_KIND_NAMES = {
    "chosen": "a preference pair",
    "messages": "a conversation",
    "completion": "a prompt and a completion",
    "text": "plain text",
    "prompt": "a prompt",
}


def data_files(typed: str, folder: Path, splits: tuple[str, ...]) -> list[Path]:
    return hub_files(typed, splits) if "://" in typed else matching_files(typed, folder)


class RowReader:
    """Reads files whose rows must all have one shape."""

    def __init__(self, data: Data, rewards: tuple[str, ...] | None = None, *, is_trained: bool = True) -> None:
        """With `rewards`, rows are read as GRPO's problems. Unless `is_trained`, only their questions matter."""
        self.mistakes: list[Mistake] = []
        self.ignored_columns: set[str] = set()
        self._data, self._columns = data, data.columns
        self._rewards, self._is_trained = rewards, is_trained
        self._kind: str | None = None
        self._layouts: dict[tuple[str, ...], dict[str, str]] = {}

    def read(self, paths: Iterable[Path], group: str | None = None) -> Spool:
        spool = Spool()
        for path in paths:
            for line, record in read_records(path, self.mistakes, self._columns.values(), self._data.encoding):
                try:
                    spool.add(self._to_row(record), path, line, _group_of(record, group) if group else "")
                except BadRow as bad:
                    self.mistakes.append(Mistake(bad.problem, bad.fix, str(path), line, bad.field))
                if len(self.mistakes) >= ENOUGH_MISTAKES:
                    return spool
        self.ignored_columns = {name for name in self.ignored_columns if folded(name) != folded(group or "")}
        return spool

    def _to_row(self, record: Any) -> Row:
        record = _without_columns(record, self._data.ignore)
        if self._rewards is not None:
            row = as_problem(record, self._columns, is_trained=self._is_trained)
            if row["answer"] is None and (needy := [each for each in self._rewards if each in NEED_ANSWERS]):
                fix = "add it, or name its column under data.columns.completion"
                raise BadRow("answer", f"is missing, and the reward {needy[0]} needs it", fix)
            return row
        # Among records of plain text alone, the columns decide the row, so they are worked out once.
        columns = tuple(record) if isinstance(record, dict) and all(map(_is_plain, record.values())) else ()
        if layout := self._layouts.get(columns):
            return {ours: record[theirs] for ours, theirs in layout.items()}
        row, ignored = normalise(record, self._columns)
        self._kind = self._kind or kind_of(row)
        if kind_of(row) != self._kind:
            problem = f"this row is {_KIND_NAMES[kind_of(row)]}, but the first is {_KIND_NAMES[self._kind]}"
            raise BadRow(None, problem, "give every row the same shape")
        self.ignored_columns |= ignored
        sources = {ours: [key for key in columns if record[key] == value] for ours, value in row.items()}
        is_simple = all(len(keys) == 1 for keys in sources.values()) and not any(map(is_read_by_value, columns))
        is_simple = is_simple and not any(map(is_part_of_the_question, ignored))
        if is_simple and len(self._layouts) < MAX_CACHED_LAYOUTS:
            self._layouts[columns] = {ours: keys[0] for ours, keys in sources.items()}
        return row


def first_kind(source: JobFile) -> str | None:
    """The shape of the first training row. None if there is none that can be read."""
    data = source.job.data
    with suppress(Wrong, BadRow), metered():
        for path in data_files(data.train or "", source.folder, ("train",)):
            for _, record in read_records(path, [], data.columns.values(), data.encoding):
                return kind_of(normalise(_without_columns(record, data.ignore), data.columns)[0])
    return None


def read_other_set(paths: list[Path], data: Data, mistakes: list[Mistake], *, questions_only: bool) -> Spool:
    """A set that may have the training data's columns, or any shape of its own."""
    asked = {ours: theirs for ours, theirs in data.columns.items() if ours in {"prompt", "messages", "text"}}
    for named in (asked if questions_only else data.columns, {}):
        reader = RowReader(data.but(columns=named), () if questions_only else None, is_trained=not questions_only)
        spool = reader.read(paths)
        if not (reader.mistakes and named):
            break
    mistakes += reader.mistakes
    return spool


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
    value = record.get(column) or next((each for key, each in record.items() if folded(key) == folded(column)), None)
    if value is None or not str(value).strip():
        raise BadRow(column, "is missing", "fill it in, or correct data.group")
    return str(value).strip()
