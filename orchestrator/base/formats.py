"""Stored models that carry the number of their format, and are migrated when they are read."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from orchestrator.base.frozen import Frozen

Fields = dict[str, Any]
"""A model as JSON has it."""


class NewerFormat(Exception):
    """A later release has written it."""

    def __init__(self, format: int) -> None:
        super().__init__(f"format {format}")
        self.format = format


class Versioned(Frozen):
    """A stored model. Its field names are its format.

    A new field with a default needs nothing more. To rename or move one, raise the default of `format`, add a step to
    `migrations`, and keep a sample of the old format in tests/formats.
    """

    format: int = 1
    migrations: ClassVar[Mapping[int, Callable[[Fields], Fields]]] = {}
    """By format, the step that gives the next one."""

    @classmethod
    def migrated(cls, fields: Fields) -> Fields:
        """Bring stored fields to the current format. Those without a number have the first."""
        stored, current = fields.get("format", 1), cls.model_fields["format"].default
        if stored > current:
            raise NewerFormat(stored)
        for format in range(stored, current):
            fields = cls.migrations[format](fields) | {"format": format + 1}
        return fields

    @classmethod
    def load(cls, fields: Any) -> Self:
        """Read any format up to the current one. Raises `NewerFormat`, or `ValueError` if it is damaged."""
        try:
            return cls.model_validate(cls.migrated(fields))
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"this is no {cls.__name__}") from error
