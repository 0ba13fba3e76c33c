"""Applies `--set KEY=VALUE` to the data of a job file."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.wording import listed
from orchestrator.job.document import Key, PlainScalar, parse
from orchestrator.job.source_names import source_names
from orchestrator.job.values import InvalidValue

Overrides = Iterable[str] | Mapping[str, Any]
"""Texts such as `train.steps=10`, or a mapping such as `{"train.steps": 10}`."""

# Setting one of a pair replaces the file's choice of the other.
ALTERNATIVES = {
    "train.steps": "epochs",
    "train.epochs": "steps",
    "data.eval": "holdout",
    "data.holdout": "eval",
}


def as_texts(overrides: Overrides) -> tuple[str, ...]:
    """Spell the overrides as `KEY=VALUE` texts."""
    if isinstance(overrides, Mapping):
        return tuple(f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items())
    return (overrides,) if isinstance(overrides, str) else tuple(overrides)


def apply_overrides(data: dict[str, Any], overrides: Overrides) -> tuple[list[Key], list[Mistake]]:
    """Apply the overrides to `data` in place. Returns the keys that were set, and the mistakes in the others."""
    keys: list[Key] = []
    mistakes: list[Mistake] = []
    for override in as_texts(overrides):
        name, equals, text = (part.strip() for part in override.partition("="))
        path = name.split(".")
        if not equals or not all(path) or not name.isprintable():
            mistakes.append(Mistake(f"{quoted(name)} is not KEY=VALUE", "write it like train.steps=10", "--set"))
            continue
        try:
            value = _value(text)
        except BadInput as error:
            fix = "close its brackets and quotes"
            mistakes += [Mistake(mistake.problem, fix, "--set", key=name) for mistake in error.mistakes]
            continue
        try:
            section, key = _section_of(data, path)
        except InvalidValue as wrong:
            mistakes.append(Mistake(wrong.problem, wrong.fix, "--set", key=name))
            continue
        section[path[-1]] = value
        other = ALTERNATIVES.get(name)
        if other and value is not None and (path[0], other) not in keys:
            section.pop(other, None)
        keys.append(key)
    return keys, mistakes


def _section_of(data: dict[str, Any], path: list[str]) -> tuple[dict[str, Any], Key]:
    """Find or make the section that holds a key. Returns it, and the key with a source's number for its name."""
    section = data
    key: list[str | int] = []
    parts = iter(path[:-1])
    for part in parts:
        key.append(part)
        if key in (["data", "train"], ["data", "eval"]) and section.get(part):
            sources = section[part] = _as_sources(section[part])
            number = _number_of(next(parts, None), sources, ".".join(path[:2]))
            key.append(number)
            section = sources[number]
            continue
        if not isinstance(section.get(part), dict):
            section[part] = {}
        section = section[part]
    return section, (*key, path[-1])


def _as_sources(value: Any) -> list[dict[str, Any]]:
    entries = value if isinstance(value, list) else [value]
    return [entry if isinstance(entry, dict) else {"path": entry} for entry in entries]


def _number_of(name: str | None, sources: list[dict[str, Any]], key: str) -> int:
    names = source_names((str(source.get("name") or ""), str(source.get("path"))) for source in sources)
    if name is None or name not in names:
        raise InvalidValue("names no key of a source", f"write {key}.NAME.KEY, where NAME is {listed(names)}")
    return names.index(name)


def _value(text: str) -> Any:
    """Read a value. Brackets and quotes are YAML. Anything else is taken as typed, `#` and `: ` included."""
    if text in {"", "null", "~"}:
        return None
    return parse(text, "--set").data if text[0] in "[{'\"" else PlainScalar(text)
