"""The values that a sweep tries. Each is kept as the text that `--set` would take, so its own key gets to judge it."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from orchestrator.base.errors import quoted
from orchestrator.job.document import with_yaml_types
from orchestrator.job.values import SWITCH_WORDS, InvalidValue, read_number

MOST_TRIALS = 200

_RANGE = "{min: 1e-5, max: 1e-3, log: true}"


class Range(NamedTuple):
    """The ends between which a sweep draws values, on a linear or a logarithmic scale."""

    min: float
    max: float
    """Whole numbers are drawn if both ends are written as such."""
    log: bool = False


def as_text(value: Any) -> str:
    """Spell a value as `--set` would take it."""
    if isinstance(value, str):
        return str(value)
    return json.dumps(with_yaml_types(value), ensure_ascii=False)


def _by_dotted_key(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise InvalidValue("takes job keys with their values", "write it like {lora.rank: [8, 16]}")
    for key, inner in value.items():
        if isinstance(inner, dict) and not inner.keys() & {"min", "max"}:
            yield from _by_dotted_key(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", inner


def _read_choices(key: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        raise InvalidValue(f"{quoted(key)} has a range, and a grid takes lists", "move it to sweep.random")
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    if value is None or (isinstance(value, list | tuple) and not value):
        raise InvalidValue(f"{quoted(key)} has no values", "write them like [a, b]")
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(map(as_text, values)))


def _read_range(key: str, value: dict[str, Any]) -> Range:
    log = str(value.get("log", False)).lower()
    if value.keys() - {"log"} != {"min", "max"} or log not in SWITCH_WORDS:
        raise InvalidValue(f"{quoted(key)} is no range", f"write it like {_RANGE}")
    low = read_number(value["min"])
    high = read_number(value["max"])
    if all(re.fullmatch(r"-?\d+", str(value[end])) for end in ("min", "max")):
        low, high = int(low), int(high)
    found = Range(low, high, SWITCH_WORDS[log])
    if low >= high or (found.log and low <= 0):
        raise InvalidValue(f"the range of {quoted(key)} holds nothing", "keep min below max, and with log above 0")
    return found


def read_grid(value: Any) -> dict[str, tuple[str, ...]]:
    """Read `sweep.grid` into the values to try for each dotted key."""
    return {key: _read_choices(key, inner) for key, inner in _by_dotted_key(value)}


def _read_draws(value: Any) -> dict[str, tuple[str, ...] | Range]:
    draws: dict[str, tuple[str, ...] | Range] = {}
    for key, inner in _by_dotted_key(value):
        read = _read_range if isinstance(inner, dict) else _read_choices
        draws[key] = read(key, inner)
    return draws


def _as_written(draws: dict[str, tuple[str, ...] | Range]) -> dict[str, Any]:
    return {key: values._asdict() if isinstance(values, Range) else list(values) for key, values in draws.items()}


_WRITTEN = PlainSerializer(_as_written)
_OBJECT = WithJsonSchema({"type": "object"})
Grid = Annotated[dict[str, tuple[str, ...]], PlainValidator(lambda value: read_grid(value)), _WRITTEN, _OBJECT]
Draws = Annotated[
    dict[str, tuple[str, ...] | Range], PlainValidator(lambda value: _read_draws(value)), _WRITTEN, _OBJECT
]
