"""What the dashboard's lists share: a form that filters them, headings that sort them, and links to their pages."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

from orchestrator.base.masking import Masker
from orchestrator.base.wording import counted
from orchestrator.reports.page import Cell, Field, Links
from orchestrator.state.query import NEWEST_FIRST, TAG_PREFIX, Entry, Found

MOST_SUGGESTIONS = 200
_ORDERS = {
    NEWEST_FIRST: "newest first",
    "date": "oldest first",
    "-cost": "dearest first",
    "cost": "cheapest first",
}


class Address(NamedTuple):
    """A page of the dashboard, with its parameters. Those that are repeated have a value on each line."""

    path: str
    parameters: Mapping[str, str]

    def one(self, name: str) -> str:
        return self.parameters.get(name, "")

    def every(self, name: str) -> list[str]:
        return list(dict.fromkeys(filter(None, self.one(name).split("\n"))))

    def link(self, **changes: object) -> str:
        """Write it with some parameters changed. An empty one is left out."""
        changed = Address(self.path, {**self.parameters, **{name: str(value) for name, value in changes.items()}})
        query = urlencode([(name, value) for name in changed.parameters for value in changed.every(name)])
        return f"{self.path}?{query}" if query else self.path


def pager(found: Found[Any], noun: str, address: Address) -> Links:
    """Say which part of a list this is, and link to the other parts."""
    if found.pages == 1 and found.page == 1:
        return Links([Cell(counted(found.total, noun), "dim")])
    where = f"{found.skipped + 1:,} to {found.skipped + len(found.items):,}" if found.items else "None"
    steps: dict[str, int] = {}
    if found.page > 1:
        steps |= {"First": 1, "Previous": min(found.page - 1, found.pages)}
    if found.page < found.pages:
        steps |= {"Next": found.page + 1, "Last": found.pages}
    links = [Cell(text, link=address.link(page=page if page > 1 else "")) for text, page in steps.items()]
    return Links([Cell(f"{where} of {counted(found.total, noun)}", "dim"), *links])


def sorting_header(header: Iterable[str | Cell], keys: Sequence[str], address: Address) -> list[str | Cell]:
    """Make links of the headings that a list can be sorted by. That of the present order reverses it."""
    present = address.one("sort") or NEWEST_FIRST
    headings: list[str | Cell] = []
    for heading in header:
        key = "date" if heading == "started" else str(heading)
        if key not in keys:
            headings.append(heading)
        elif present.removeprefix("-") == key:
            reverse, arrow = (f"-{key}", "↑") if present == key else (key, "↓")
            headings.append(Cell(str(heading), link=address.link(sort=reverse, page=""), hint=arrow))
        else:
            first = f"-{key}" if key in {"date", "cost"} else key
            headings.append(Cell(str(heading), link=address.link(sort=first, page="")))
    return headings


def filter_fields(
    address: Address, entries: Sequence[Entry], states: Sequence[str], sort_keys: Sequence[str]
) -> list[Field]:
    """Give the fields of a list's form, filled in as the address has them. They suggest what the entries have."""
    newest = entries[::-1]
    mask = Masker(os.environ)
    tags = _distinct(tag for entry in newest for tag in entry.tags)
    tag_texts = [f"{key}={value}" for key, value in tags if mask.setting(key, value) == value]
    models = _distinct(model for entry in newest for model in entry.models)
    providers = _distinct(provider for entry in newest for provider in entry.providers)
    orders = {sort: words for sort, words in _ORDERS.items() if sort.removeprefix("-") in sort_keys}
    orders |= {key: key for key in sort_keys if key not in orders}
    orders |= {f"{TAG_PREFIX}{key}": f"tag {key}" for key, _ in tags}

    def text(name: str, example: str, suggestions: Sequence[str] = ()) -> Field:
        return Field(name, address.one(name), example, suggestions)

    def choice(name: str, choices: Mapping[str, str]) -> Field:
        # An address may hold more than the form offers, such as two states, and a search must not drop that.
        value = ",".join(address.every(name))
        return Field(name, value, choices={**choices, value: choices.get(value, value)} if value else choices)

    return [
        text("name", "or id", _distinct(entry.name for entry in newest)),
        choice("state", {"": "any"} | {state: state for state in states}),
        *(Field("tag", tag, "key=value", tag_texts) for tag in (*address.every("tag"), "")),
        text("model", "any part", [model for model in models if mask.setting("model", model) == model]),
        choice("provider", {"": "any"} | {provider: provider for provider in providers}),
        text("since", "7d, 2026-11-01"),
        text("until", "yesterday"),
        choice("sort", orders),
    ]


def _distinct(values: Iterable[Any]) -> list[Any]:
    return sorted(list(dict.fromkeys(values))[:MOST_SUGGESTIONS])
