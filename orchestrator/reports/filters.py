"""Reads a list's filters, order and page, as people type them in options, in arguments and in an address."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import get_args

from orchestrator.base.errors import quoted
from orchestrator.job.values import InvalidValue, option, pick, read_line, read_whole
from orchestrator.reports.period import When, read_period
from orchestrator.run.run import State
from orchestrator.state.query import NEWEST_FIRST, SORT_KEYS, TAG_PREFIX, Query

RUN_STATES = (*get_args(State), "queued", "stopped early", "not started")
Texts = str | Iterable[str]


def read_query(
    now: datetime,
    *,
    name: str | None = None,
    state: Texts = (),
    tag: Texts = (),
    model: str | None = None,
    provider: str | None = None,
    since: When = None,
    until: When = None,
    sort: str | None = None,
    page: int | str | None = None,
    limit: int | str | None = None,
    states: Sequence[str] = RUN_STATES,
    sort_keys: Sequence[str] = SORT_KEYS,
) -> Query:
    """Make a query, or raise `BadInput` that names the option. An empty text is no filter, as in a form."""
    start, end = read_period(since or None, until or None, now)
    typed_states = [word for text in _each(state) for word in text.split(",") if word.strip()]
    return Query(
        name=option("--name", _read_text, name),
        states=tuple(option("--state", lambda word: pick(word, states), word) for word in typed_states),
        tags=tuple(option("--tag", _read_tag, text) for text in _each(tag)),
        model=option("--model", _read_text, model),
        provider=option("--provider", _read_text, provider),
        since=start,
        until=end,
        sort=option("--sort", lambda text: _read_sort(text, sort_keys), sort) if sort else NEWEST_FIRST,
        page=read_count("--page", page) or 1,
        limit=read_count("--limit", limit),
    )


def read_count(flag: str, typed: int | str | None) -> int | None:
    """Read a whole number from 1, if one is given."""
    return None if typed in {None, ""} else option(flag, _read_count, typed)


def _read_count(typed: int | str) -> int:
    count = read_whole(typed)
    if count < 1:
        raise InvalidValue(f"{count} is too small", "give a whole number from 1")
    return count


def _each(texts: Texts) -> list[str]:
    return [text for text in ([texts] if isinstance(texts, str) else texts) if text.strip()]


def _read_text(typed: str | None) -> str:
    return read_line(typed) if typed and typed.strip() else ""


def _read_tag(typed: str) -> tuple[str, str | None]:
    key, equals, value = read_line(typed).partition("=")
    if not key:
        raise InvalidValue(f"{quoted(typed)} names no tag", "write it like team=search, or team for any value")
    return key.strip(), value.strip() if equals else None


def _read_sort(typed: str, keys: Sequence[str]) -> str:
    text = read_line(typed)
    sign = "-" if text.startswith("-") else ""
    key = text.removeprefix("-")
    if not key.lower().startswith("tag"):
        return sign + pick(key, (*keys, f"{TAG_PREFIX}KEY"))
    if not key.lower().startswith(TAG_PREFIX) or not key[len(TAG_PREFIX) :].strip():
        raise InvalidValue(f"{quoted(typed)} names no tag", "write it like tag:team")
    return f"{sign}{TAG_PREFIX}{key[len(TAG_PREFIX) :].strip()}"
