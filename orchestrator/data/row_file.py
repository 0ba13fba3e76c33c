"""Normalised rows in a temporary file. What stays in memory is a few numbers for each."""

import json
import os
import re
import tempfile
import unicodedata
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from json.encoder import encode_basestring
from pathlib import Path
from typing import Any, overload

import numpy as np

from orchestrator.data.rows import Row, as_conversation, layout_of, parts_of
from orchestrator.data.words import Grams, Indexes, WordHashes

SHORT_CHARACTERS = 40
"""An answer up to this length is a label, which duplicates must share."""
SHORT_QUESTION_CHARACTERS = 150
"""A question up to this length may have too few words for a gram, so its punctuation is ignored instead."""
_NO_SIGNS = bytes(code for code in range(256) if code not in b"+*/^<>=%")
_PUNCTUATION = re.compile(r"[,;:\"'\u2018-\u201f]")
_ENCODER = json.JSONEncoder(ensure_ascii=False)


class RowFile:
    """An append-only file of rows, with the hashes by which they are compared."""

    def __init__(self, *, mixes_shapes: bool = False) -> None:
        """With `mixes_shapes`, rows are compared as conversations."""
        self._mixes_shapes = mixes_shapes
        self.words = WordHashes()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        self._ends = array("q", [0])
        self._lines = array("q")
        self._path_starts = array("q")
        self._paths: list[Path] = []
        self._keys = array("q")

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, row: Row, path: Path, line: int, group: str = "") -> None:
        """Append a row that came from that line of a file. `group` is its value of `data.group`."""
        encoded = _as_json(row).encode(errors="backslashreplace")
        self._ends.append(self._ends[-1] + self._file.write(encoded))
        if not self._paths or self._paths[-1] is not path:
            self._paths.append(path)
            self._path_starts.append(len(self._lines))
        self._lines.append(line)
        layout = layout_of(row)
        layout_key = hash((layout, b"think>" in encoded))
        if self._mixes_shapes:
            row = as_conversation(row)
            encoded = _ENCODER.encode(row).encode(errors="backslashreplace")
            layout = layout_of(row)
        parts = [part if part.isascii() else unicodedata.normalize("NFKC", part) for part in parts_of(row)]
        self.words.add(*parts)
        label: tuple[Any, ...] = (encoded.translate(None, _NO_SIGNS), parts[-1])
        label += tuple([_fold_text(answer) for answer in parts[1:-1] if len(answer) <= SHORT_CHARACTERS])
        if len(parts[0]) <= SHORT_CHARACTERS or "tools" in row or "columns" in row:
            label += (parts[0].count("-"), str(row.get("tools")), str(row.get("columns")))
        if b'"weight": 0' in encoded or "options" in row:
            label += (layout, str(row.get("options")))
        question = parts[0]
        if len(question) <= SHORT_QUESTION_CHARACTERS:
            question = _PUNCTUATION.sub("", question)
        question = _fold_text(question)
        group_key = 0
        if group:
            # Only groups are put in order by their keys, so only theirs must be the same in every process.
            group_key = int.from_bytes(blake2b(group.encode(errors="replace"), digest_size=7).digest())
        self._keys.extend((hash(encoded), hash(question), hash(label), group_key, layout_key))

    @property
    def row_keys(self) -> Grams:
        """A hash for each row, which is equal for exact duplicates."""
        return self._key_column(0)

    @property
    def question_keys(self) -> Grams:
        """A hash of each row's question, whatever its letter case and spacing."""
        return self._key_column(1)

    @property
    def label_keys(self) -> Grams:
        """A hash of what duplicates share: signs, short answers, system prompt, weights, tools and GRPO's columns."""
        return self._key_column(2)

    @property
    def group_keys(self) -> Grams:
        """A hash of each row's group."""
        return self._key_column(3)

    @property
    def layout_keys(self) -> Grams:
        """A hash that is equal for rows that take the same way through a chat template."""
        return self._key_column(4)

    def sizes(self) -> Indexes:
        """Return each row's size in bytes."""
        return np.diff(self._ends)

    def place(self, index: int) -> tuple[str, int]:
        """Return the file and the line that a row came from."""
        return str(self._paths[bisect_right(self._path_starts, index) - 1]), self._lines[index]

    def encoded(self, first: int, end: int) -> bytes:
        """Read the rows from `first` to before `end` as JSON lines."""
        self._file.flush()
        return os.pread(self._file.fileno(), self._ends[end] - self._ends[first], self._ends[first])

    def row(self, index: int) -> Row:
        return dict(json.loads(self.encoded(index, index + 1)))

    def compared_parts(self, index: int) -> list[str]:
        """List the texts by which a row is compared with others."""
        row = self.row(index)
        return parts_of(as_conversation(row) if self._mixes_shapes else row)

    def _key_column(self, number: int) -> Grams:
        return np.frombuffer(self._keys, np.uint64)[number::5]


class Rows(Sequence[Row]):
    """Some of a row file's rows."""

    def __init__(self, row_file: RowFile, indexes: Indexes | None = None) -> None:
        self.row_file = row_file
        self.indexes = np.arange(len(row_file)) if indexes is None else indexes

    def __len__(self) -> int:
        return len(self.indexes)

    @overload
    def __getitem__(self, place: int) -> Row: ...
    @overload
    def __getitem__(self, place: slice) -> "Rows": ...
    def __getitem__(self, place: int | slice) -> "Row | Rows":
        if isinstance(place, slice):
            return Rows(self.row_file, self.indexes[place])
        return self.row_file.row(int(self.indexes[place]))

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def spread(self, most: int) -> "Rows":
        """Take an even sample of at most that many rows."""
        places = np.linspace(0, len(self), min(most, len(self)), endpoint=False).astype(np.int64)
        return Rows(self.row_file, self.indexes[places])

    def as_jsonl(self) -> Iterator[bytes]:
        """Yield the rows as JSON lines, in pieces that are each a run of neighbouring rows."""
        indexes = self.indexes
        (breaks,) = np.nonzero((np.diff(indexes, prepend=-2) != 1) | (indexes % 64 == 0))
        lasts = indexes[np.append(breaks[1:], len(indexes))[: len(breaks)] - 1]
        for first, last in zip(indexes[breaks].tolist(), lasts.tolist(), strict=True):
            yield self.row_file.encoded(first, last + 1)


def _as_json(row: Row) -> str:
    """Write a line as `json.dumps` would. Most rows are flat, and for those this takes a third of the time."""
    try:
        return "{" + ", ".join([f'"{key}": {encode_basestring(text)}' for key, text in row.items()]) + "}\n"
    except TypeError:
        return _ENCODER.encode(row) + "\n"


def _fold_text(text: str) -> str:
    text = text.casefold().strip()
    if not text.isprintable() or "  " in text:
        text = " ".join(text.split())
    return text.rstrip(" .?!")
