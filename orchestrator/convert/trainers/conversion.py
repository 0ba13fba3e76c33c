"""A job that is being made from another trainer's config, and the account of what became of each key.

A setting is carried over, left with a reason, or refused. It is refused if the job would have another objective, other
rows, other trained weights or another kind of result. It is left if only the way there differs: kernels, sharding, the
optimizer, an adapter's first weights, logging.
"""

import math
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from orchestrator.base.errors import Mistake
from orchestrator.convert.converted import NotCarried
from orchestrator.job.conflicts import find_conflicts
from orchestrator.job.document import Key, dotted, with_yaml_types
from orchestrator.job.explain import explain
from orchestrator.job.load import refuse
from orchestrator.job.spec import Job
from orchestrator.job.values import SWITCH_WORDS, InvalidValue, read_line, read_number, read_whole

T = TypeVar("T")

Reasons = Mapping[str, str]
"""A text for each group of keys. A group is patterns such as `wandb_*`, with spaces between them."""

WITHOUT_IT = "to train without it, remove it from a copy of the config"


class Conversion:
    """Collects the job, the files beside it, and what was left or refused."""

    def __init__(self, file: Path, lines: dict[Key, int], job_file: Path) -> None:
        self.file = file
        self.job_file = job_file
        self.files: dict[Path, str] = {}
        self.not_carried: list[NotCarried] = []
        self.todo: list[str] = []
        self._lines = lines
        self._values: dict[str, Any] = {}
        self._origins: dict[str, Key] = {}
        self._mistakes: list[Mistake] = []

    @property
    def is_refused(self) -> bool:
        return bool(self._mistakes)

    def config(self, keys: dict[str, Any]) -> "Config":
        return Config(self, keys, ())

    def get(self, job_key: str) -> Any:
        """Return what the job has so far under a dotted key."""
        return self._values.get(job_key)

    def put(self, origin: Key, job_key: str, value: Any) -> None:
        """Set a dotted key of the job because of the config's key `origin`. None takes it out."""
        self._values[job_key] = value
        self._origins[job_key] = origin

    def leave(self, key: Key, reason: str) -> None:
        setting = NotCarried(key=dotted(key), reason=reason)
        if setting not in self.not_carried:
            self.not_carried.append(setting)

    def refuse(self, key: Key, problem: str, fix: str) -> None:
        holders = (key[:end] for end in range(len(key), 0, -1))
        line = next((self._lines[holder] for holder in holders if holder in self._lines), None)
        self._mistakes.append(Mistake(problem, fix, str(self.file), line, dotted(key)))

    def finish(self) -> dict[str, Any]:
        """Return the keys of a valid job. Raises `BadInput` with all that was refused, at the config's lines."""
        refuse(dict.fromkeys(self._mistakes))
        job: dict[str, Any] = {}
        order = list(Job.model_fields)
        for key in sorted(self._values, key=lambda key: (order.index(key.partition(".")[0]), key.count("."))):
            if self._values[key] is not None:
                *sections, name = key.split(".")
                holder = job
                for section in sections:
                    holder = holder.setdefault(section, {})
                holder[name] = self._values[key]
        try:
            wrong = [conflict[:3] for conflict in find_conflicts(Job.model_validate(job))]
        except ValidationError as error:
            wrong = list(explain(error))
        for job_key, problem, fix in wrong:
            origin = self._origins.get(dotted(job_key)) or self._origins.get(dotted(job_key[:2]), ())
            self.refuse(origin, f"as {dotted(job_key)}, {problem}", fix)
        refuse(self._mistakes)
        return job


class Config:
    """A mapping of the config. Keys are taken out as they are dealt with, so what remains was not."""

    def __init__(self, conversion: Conversion, keys: dict[str, Any], place: Key) -> None:
        self.conversion = conversion
        self._keys = {key: value for key, value in keys.items() if value not in (None, "", [], {})}
        self._place = place

    @property
    def remaining(self) -> list[str]:
        """The keys that have not been dealt with."""
        return list(self._keys)

    def has(self, key: str) -> bool:
        """Whether the key is there, and not switched off."""
        value = self._keys.get(key, False)
        return SWITCH_WORDS.get(str(value).lower(), with_yaml_types(value) != 0)

    def peek(self, key: str) -> Any:
        return self._keys.get(key)

    def take(self, key: str, default: Any = None) -> Any:
        return with_yaml_types(self._keys.pop(key, default))

    def text(self, key: str, default: str = "") -> str:
        return self._read(key, read_line, default)

    def number(self, key: str, default: float = 0) -> float:
        return self._read(key, read_number, default)

    def whole(self, key: str, default: int = 0) -> int:
        return self._read(key, read_whole, default)

    def switch(self, key: str, *, default: bool = False) -> bool:
        is_on = self.has(key) if key in self._keys else default
        self._keys.pop(key, None)
        return is_on

    def names(self, key: str) -> list[str]:
        """Take a list, which may be written as `a,b`."""
        value = self._keys.pop(key, [])
        parts = value if isinstance(value, list) else str(value).split(",")
        return [str(part).strip() for part in parts if part is not None and str(part).strip()]

    def section(self, key: str) -> "Config":
        value = self._keys.pop(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "is not a set of keys", "write it like {name: value}")
            value = {}
        return self.within(key, value)

    def within(self, key: str, keys: dict[str, Any]) -> "Config":
        """Make a config of keys that `key` stands for, such as those of another file."""
        return Config(self.conversion, keys, (*self._place, key))

    def entries(self, key: str) -> list["Config"]:
        """Take a list of mappings. A text among them is a `path`."""
        value = self._keys.pop(key, [])
        entries = value if isinstance(value, list) else [value]
        return [
            Config(self.conversion, entry if isinstance(entry, dict) else {"path": entry}, (*self._place, key, number))
            for number, entry in enumerate(entries)
        ]

    def put(self, key: str, job_key: str, value: Any) -> None:
        """Set a key of the job because of `key`."""
        self.conversion.put((*self._place, key), job_key, value)

    def carry(self, key: str, job_key: str, default: Any = None) -> None:
        """Move a value into the job as it is. `default` is the other trainer's."""
        value = self.take(key, default)
        if value is not None:
            self.put(key, job_key, value)

    def carry_number(self, key: str, job_key: str, default: float | None = None) -> None:
        if key in self._keys or default is not None:
            number = self.number(key, default or 0)
            self.put(key, job_key, int(number) if number == math.floor(number) else number)

    def leave(self, key: str, reason: str) -> None:
        self._keys.pop(key, None)
        self.conversion.leave((*self._place, key), reason)

    def refuse(self, key: str, problem: str, fix: str = WITHOUT_IT) -> None:
        self._keys.pop(key, None)
        self.conversion.refuse((*self._place, key), problem, fix)

    def refuse_all(self, methods: Reasons) -> None:
        """Refuse each key that switches on one of the methods."""
        for key in self.remaining:
            method = _look_up(key, methods)
            if method and self.has(key):
                self.refuse(key, f"asks for {method}, which orchestrate does not have")

    def leave_the_rest(self, reasons: Reasons) -> None:
        """List each key that remains and is not switched off."""
        for key in self.remaining:
            if self.has(key):
                self.leave(key, _look_up(key, reasons) or "a job has no such setting")

    def _read(self, key: str, read: Callable[[Any], T], default: T) -> T:
        if key not in self._keys:
            return default
        try:
            return read(self._keys.pop(key))
        except InvalidValue as wrong:
            self.refuse(key, wrong.problem, wrong.fix)
            return default


def _look_up(key: str, reasons: Reasons) -> str | None:
    for patterns, reason in reasons.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return reason
    return None
