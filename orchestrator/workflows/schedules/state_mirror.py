"""Keeps a state folder in a store, for a controller whose disk lasts for one visit.

Each visit claims a number above all others and then reads the newest state. Before a launch it writes its own and then
looks for a higher claim. So of two visits at once, either the later one knows of a launch, or the launch is not made.
"""

import gzip
import secrets
import sqlite3
import tempfile
import threading
import zlib
from contextlib import closing
from pathlib import Path

from orchestrator.state.database import Database
from orchestrator.store.base import Store, StoreUnavailable

VISITS = "visits/"
STATE = "state.db.gz"
OWNER = "owner"


class Overtaken(StoreUnavailable):
    """A later visit has begun, so this one must not go on."""

    def __init__(self) -> None:
        super().__init__("a later visit has taken the state over")


class StateMirror:
    """Copies the state folder from the store at the start of a visit, and back during it."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store = store
        self._folder = folder
        self._lock = threading.Lock()
        self._prefix = ""

    def restore(self) -> None:
        """Fill the folder, which is empty, with what the last visit left."""
        self._store.create()
        highest = max((int(key.split("/")[1].partition("-")[0]) for key in self._store.list(VISITS)), default=0)
        self._prefix = f"{VISITS}{highest + 1:010d}-{secrets.token_hex(4)}/"
        self._store.put(f"{self._prefix}claim", b"claimed")
        newest = max((key for key in self._keys() if key.endswith(STATE)), default=None)
        if newest is None:
            return
        packed = self._store.get(newest)
        owner = self._store.get(newest.removesuffix(STATE) + OWNER)
        if packed is None or owner is None:
            raise Overtaken
        try:
            (self._folder / "state.db").write_bytes(gzip.decompress(packed))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise StoreUnavailable(f"{newest} in {self._store.url} is damaged: {error}") from None
        (self._folder / OWNER).write_bytes(owner)

    def save(self, database: Database, owner: str) -> None:
        """Write the state, and delete that of earlier visits. Raises `Overtaken` if a later one has begun."""
        with self._lock, tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "copy")
            with closing(sqlite3.connect(path)) as copy:
                database.copy_to(copy)
            self._store.put(self._prefix + OWNER, owner.encode())
            self._store.put(self._prefix + STATE, gzip.compress(path.read_bytes(), 3))
            self._store.delete_many([key for key in self._keys() if key < self._prefix])

    def _keys(self) -> list[str]:
        """List the keys of all visits. Raises `Overtaken` if one is of a later visit."""
        keys = list(self._store.list(VISITS))
        if any(key > self._prefix and not key.startswith(self._prefix) for key in keys):
            raise Overtaken
        return keys
