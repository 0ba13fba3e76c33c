"""The base of the models that are stored or printed as JSON."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    # Validators are built on first use, so a command pays only for the models that it touches.
    model_config = ConfigDict(frozen=True, defer_build=True)

    def but(self, **changes: Any) -> Self:
        """Copy the model with some fields changed. Raises `TypeError` for a name that is not a field."""
        if not changes.keys() <= self.__pydantic_fields__.keys():
            unknown = sorted(changes.keys() - self.__pydantic_fields__.keys())
            raise TypeError(f"{type(self).__name__} has no field {', '.join(unknown)}")
        return self.model_copy(update=changes)

    @classmethod
    def trusted(cls, rows: Iterable[dict[str, Any]]) -> list[Self]:
        """Each row has a value of the right type for every field. It is several times faster than `model_construct`."""
        models, put, none_set = [], object.__setattr__, set[str]()
        for fields in rows:
            models.append(model := object.__new__(cls))
            put(model, "__dict__", fields)
            put(model, "__pydantic_fields_set__", none_set)
            put(model, "__pydantic_extra__", None)
            put(model, "__pydantic_private__", None)
        return models
