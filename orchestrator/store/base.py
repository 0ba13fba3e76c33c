"""What a store must do."""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.errors import OrchestrateError

Value = bytes | Path

PART_BYTES = 16 * 2**20
"""A larger file takes one request for each part of this size."""
TOKEN_EXPIRES_AT = "ORCHESTRATE_S3_EXPIRES_AT"
"""The variable of a grant that says when it ends, if it does."""
TOKEN_FILE = "ORCHESTRATE_S3_TOKEN_FILE"
"""On a machine whose token is renewed, this variable names the file with the newest."""


class StoreError(OrchestrateError):
    """Something is wrong with a store. `fix` is what the user can do about it, if that is known."""

    def __init__(self, problem: str = "", fix: str = "") -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix


class StoreUnavailable(StoreError):
    """The store could not be read or written. This never means that a key is absent."""


class NoStoreAccess(StoreError):
    """A rented machine can't be given access to the store."""


class Unlisted(NamedTuple):
    """What takes room in a store though no listing shows it: earlier versions, and uploads that were cut off."""

    sizes: dict[str, int]
    unknown: tuple[str, ...] = ()
    """The kinds of it that this login may not list."""


class Store(ABC):
    """Holds values under `/`-separated keys.

    A reader sees a whole value or none, and a write is durable once it returns.
    """

    url: str
    poll_s: float
    """How often it is reasonable to read one key."""
    slowest_report_s = 0.0
    """The longest time between a machine's reports. It is set by a store that bills for each write."""

    @abstractmethod
    def create(self) -> None:
        """Make the store ready for its first write. A bucket that this creates is private."""

    @abstractmethod
    def put_many(self, values: Mapping[str, Value]) -> None:
        """Write values, in as few requests as the store allows. If it fails, any part may have been written.

        A store that bills for each write makes them in their order.
        """

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """Read a value. Returns None if the key is absent."""

    @abstractmethod
    def get_file(self, key: str, path: Path) -> bool:
        """Copy a value to `path`. Returns False if the key is absent."""

    @abstractmethod
    def list(self, prefix: str) -> dict[str, int]:
        """List the size of each key under `prefix`, which is empty or ends in `/`, in the order of the keys."""

    @abstractmethod
    def delete_many(self, keys: Iterable[str]) -> None:
        """Delete keys. One that is absent is no error."""

    @abstractmethod
    def grant(self, seconds: float, attempt: int) -> dict[str, str]:
        """Make the narrowest variables that let an attempt use this store for that long. Raises `NoStoreAccess`."""

    def unlisted(self) -> Unlisted:
        return Unlisted({})

    def delete_unlisted(self, keys: Collection[str]) -> None:
        """Delete what is `unlisted` of keys that have been deleted, as far as this login may."""
        self.delete_many(keys)

    def was_deleted(self) -> bool:
        """Whether it is known to be gone as a whole, where every other call would take it for unreachable."""
        return False

    def can_copy_from(self, source: "Store") -> bool:
        """Whether `copy_from` keeps the values within the service, and off this computer."""
        return False

    def copy_from(self, source: "Store", keys: Mapping[str, str]) -> None:
        """Copy the value of each of the keys in `source` to the key that it maps to. An absent one is an error."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "value")
            for source_key, key in keys.items():
                if not source.get_file(source_key, path):
                    raise StoreUnavailable(f"{source_key} is missing from the store")
                self.put(key, path)

    @property
    def grants_one_run(self) -> bool:
        """Whether what `grant` gives opens only this folder. If not, a machine can reach every run in the store."""
        return False

    @property
    def longest_grant_s(self) -> float:
        """The longest time for which one `grant` can give access."""
        return math.inf

    def report_s(self, age_s: float) -> float:
        """Choose the time between a machine's reports. They come fastest at the start, which is when people watch."""
        return max(self.poll_s, min(age_s / 10, self.slowest_report_s))

    def put(self, key: str, value: Value) -> None:
        self.put_many({key: value})

    def delete(self, key: str) -> None:
        self.delete_many([key])
