"""The values in a record, and the error for one that can't be used."""

import json
from typing import Any

Record = dict[str, Any]


class BadRow(ValueError):
    """A row that can't be trained on as it was meant. `field` is where the trouble is, if that is known."""

    def __init__(self, field: str | None, problem: str, fix: str) -> None:
        super().__init__(f"{field}: {problem}; {fix}" if field else f"{problem}; {fix}")
        self.field = field
        self.problem = problem
        self.fix = fix


class Number(str):
    """A JSON number, kept as it was written: a completion of 1.50 must not become 1.5."""


def is_blank(value: Any) -> bool:
    """Whether a value says nothing. In a CSV cell, an empty list is text."""
    if isinstance(value, str):
        return value.strip() in {"", "[]", "{}"}
    return value is None or value in ([], {})


def as_text(value: Any, field: str) -> str:
    """Return a value as text. Raises `BadRow` for a list, an object, nothing, or text that is not valid Unicode."""
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str):
        found = {type(None): "empty", list: "a list"}.get(type(value), "an object")
        raise BadRow(field, f"is {found}, where text is needed", "write it as a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRow(field, "holds half of a surrogate pair", "mend the \\ud... escape, or remove it") from None
    return str(value)


def filled_text(record: Record, field: str) -> str:
    """Return a field's text. Raises `BadRow` if it is empty."""
    text = as_text(record[field], field)
    if not text.strip():
        raise BadRow(field, "is empty", "fill it in, or remove the row")
    return text


def text_or_json(value: Any, field: str) -> str:
    """Return text as it is, and a list or an object as JSON."""
    if isinstance(value, list | dict):
        value = json.dumps(with_numbers(value), ensure_ascii=False)
    return as_text(value, field)


def structured(value: Any, field: str, example: str) -> Any:
    """Read a list or an object, which a CSV cell and many exports hold as JSON text."""
    if not isinstance(value, str):
        return with_numbers(value)
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        raise BadRow(field, "is not valid JSON", f"write it like {example}") from None


def with_numbers(value: Any) -> Any:
    """Turn the numbers that the reader kept as text back into numbers, at any depth."""
    if isinstance(value, dict):
        return {key: with_numbers(child) for key, child in value.items()}
    if isinstance(value, list):
        return [with_numbers(child) for child in value]
    return json.loads(value) if isinstance(value, Number) else value
