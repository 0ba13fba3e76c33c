"""What can still be read of a damaged database."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from orchestrator.base.frozen import Frozen
from orchestrator.state.database import Database, DatabaseLost

COMPANIONS = ("", "-wal", "-shm")
"""The endings of a database's files."""

F = TypeVar("F", bound=Frozen)


def is_whole(path: Path) -> bool:
    try:
        database = Database(path)
        database.all()
        return database.query("PRAGMA integrity_check") == [("ok",)]
    except DatabaseLost:
        return False


def readable_records(path: Path, table: str, kind: type[F]) -> Iterator[F]:
    """Read from a copy, since SQLite may write to a file that it opens."""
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
                            yield kind.model_validate_json(document)
                    return
