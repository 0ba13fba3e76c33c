"""Which runs, sweeps or pipelines someone wants to see, and in which order. No I/O."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
U = TypeVar("U")

SORT_KEYS = ("date", "name", "state", "model", "provider", "cost")
TAG_PREFIX = "tag:"
NEWEST_FIRST = "-date"


class Entry(NamedTuple):
    """What a run, a sweep or a pipeline can be found by."""

    id: str
    name: str
    state: str
    standing: str
    """The word that is shown for it, such as `stopped early` for some that are `cancelled`."""
    created_at: datetime
    usd: float
    models: Sequence[str]
    providers: Sequence[str]
    """Those that it has run on, the latest last."""
    tags: Sequence[tuple[str, str]]


_TEXTS: dict[str, Callable[[Entry], Sequence[str]]] = {
    "name": lambda entry: [entry.name],
    "state": lambda entry: [entry.standing],
    "model": lambda entry: entry.models,
    "provider": lambda entry: entry.providers,
}


@dataclass(frozen=True)
class Found(Generic[T]):
    """One page of a list."""

    items: Sequence[T]
    total: int
    """On all pages."""
    page: int = 1
    limit: int | None = None

    @classmethod
    def on_page(cls, items: Sequence[T], page: int, limit: int | None) -> "Found[T]":
        """Cut a page out of a whole list. A page after the last is empty."""
        size = limit or len(items)
        return cls(items[(page - 1) * size : page * size], len(items), page, limit)

    @property
    def pages(self) -> int:
        return max(-(-self.total // self.limit), 1) if self.limit else 1

    @property
    def skipped(self) -> int:
        """How many are on the pages before this one."""
        return min((self.page - 1) * (self.limit or self.total), self.total)

    def map(self, change: Callable[[T], U]) -> "Found[U]":
        return Found([change(item) for item in self.items], self.total, self.page, self.limit)


@dataclass(frozen=True)
class Query:
    """Filters, of which all must hold, with an order and a page. Texts are plain, and match in any letter case."""

    name: str = ""
    """A part of the name, or the start of the id."""
    states: tuple[str, ...] = ()
    """Any one of them."""
    tags: tuple[tuple[str, str | None], ...] = ()
    """Each a key with its whole value, or with None for any."""
    model: str = ""
    """A part of its name."""
    provider: str = ""
    since: datetime | None = None
    until: datetime | None = None
    """The ends of the period in which it was launched."""
    sort: str = NEWEST_FIRST
    """One of `SORT_KEYS` or `tag:KEY`, after a `-` to have the greatest first."""
    page: int = 1
    limit: int | None = None
    """How many are on a page. None puts all on one."""

    def select(self, entries: Iterable[Entry]) -> Found[Entry]:
        """Filter, sort and page entries that are given oldest first."""
        matching = sorted(filter(self._matches, entries), key=lambda entry: entry.created_at)
        if self.sort != "date":
            matching.reverse()
        if self.sort.removeprefix("-") != "date":
            # Equal ones stay newest first, and those without a value come last in both directions.
            values = {entry.id: self._value(entry) for entry in matching}
            valued = [entry for entry in matching if values[entry.id] is not None]
            valued.sort(key=lambda entry: values[entry.id] or (), reverse=self.sort.startswith("-"))
            matching = valued + [entry for entry in matching if values[entry.id] is None]
        return Found.on_page(matching, self.page, self.limit)

    def _matches(self, entry: Entry) -> bool:
        if self.states and entry.state not in self.states and entry.standing not in self.states:
            return False
        if (self.since and entry.created_at < self.since) or (self.until and entry.created_at >= self.until):
            return False
        if self.name and not (_fold(self.name) in _fold(entry.name) or entry.id.startswith(_fold(self.name))):
            return False
        if self.model and not any(_fold(self.model) in _fold(model) for model in entry.models):
            return False
        if self.provider and _fold(self.provider) not in map(_fold, entry.providers):
            return False
        return all(_has_tag(entry, key, value) for key, value in self.tags)

    def _value(self, entry: Entry) -> tuple[bool, float, str] | None:
        """Give what an entry is sorted by. Numbers come first, in their order, so that a tag 9 is before a tag 10."""
        key = self.sort.removeprefix("-")
        if key == "cost":
            return False, entry.usd, ""
        if key.startswith(TAG_PREFIX):
            text = next(_tag_values(entry, key.removeprefix(TAG_PREFIX)), None)
        else:
            text = next(reversed(_TEXTS[key](entry)), None)
        if text is None:
            return None
        is_number = text.replace(".", "", 1).isdecimal()
        return not is_number, float(text) if is_number else 0, _fold(text)


def _tag_values(entry: Entry, key: str) -> Iterator[str]:
    return (value for name, value in entry.tags if _fold(name) == _fold(key))


def _has_tag(entry: Entry, key: str, value: str | None) -> bool:
    return any(value is None or _fold(found) == _fold(value) for found in _tag_values(entry, key))


@lru_cache(maxsize=4096)
def _fold(text: str) -> str:
    """Make texts equal that differ only in letter case, or in how their accents are encoded."""
    return unicodedata.normalize("NFKC", text).casefold()
