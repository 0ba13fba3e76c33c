"""What can still be read of a damaged database."""

import json
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.base.frozen import Frozen
from orchestrator.state.database import Database, DatabaseLost

COMPANIONS = ("", "-wal", "-shm")
"""The endings of a database's files."""

F = TypeVar("F", bound=Frozen)


def is_whole(path: Path) -> bool:
    """Whether a database opens, passes SQLite's check and gives all its runs."""
    try:
        database = Database(path)
        if not database.is_intact():
            return False
        database.all()
        return True
    except DatabaseLost:
        return False


def readable_records(path: Path, table: str, load: Callable[[Any], F]) -> Iterator[F]:
    """Yield the records of a table that can still be read. It works on a copy, since SQLite may write."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        for ending in COMPANIONS[:2]:
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path}{ending}", f"{folder}/copy{ending}")
        with closing(sqlite3.connect(f"{folder}/copy")) as copy:
            copy.text_factory = bytes
            # From both ends, up to the first damaged page.
            for order in ("ASC", "DESC"):
                with suppress(sqlite3.Error):
                    for (document,) in copy.execute(f"SELECT document FROM {table} ORDER BY rowid {order}"):
                        with suppress(ValueError):
                            yield load(json.loads(document))
                    return
