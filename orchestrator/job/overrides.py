"""Applies `--set KEY=VALUE` to the data of a job file."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.job.document import Key, PlainScalar, parse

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
        section = data
        for part in path[:-1]:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[path[-1]] = value
        other = ALTERNATIVES.get(name)
        if other and value is not None and (path[0], other) not in keys:
            section.pop(other, None)
        keys.append(tuple(path))
    return keys, mistakes


def _value(text: str) -> Any:
    """Read a value. Brackets and quotes are YAML. Anything else is taken as typed, `#` and `: ` included."""
    if text in {"", "null", "~"}:
        return None
    return parse(text, "--set").data if text[0] in "[{'\"" else PlainScalar(text)
