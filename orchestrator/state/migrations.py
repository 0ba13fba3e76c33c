"""Brings the database of an earlier release to the current version. A released step never changes."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator.base.errors import OrchestrateError
from orchestrator.state.schema import VERSION

CONTROLLER_ENDS_WITHIN_S = 20

_ADD_STANDINGS = """
UPDATE costs SET document = json_set(document, '$.standing', (
    SELECT CASE
        WHEN state = 'cancelled' AND stopped_early != '' THEN 'stopped early'
        WHEN state = 'stopped' AND cause = 'cancelled' AND NOT attempts THEN 'not started'
        ELSE state
    END
    FROM (
        SELECT json_extract(runs.document, '$.state') AS state, json_extract(runs.document, '$.cause') AS cause,
            json_extract(runs.document, '$.stopped_early') AS stopped_early,
            json_array_length(runs.document, '$.attempts') AS attempts
        FROM runs WHERE id = costs.run
    )
))
WHERE json_valid(document) AND (SELECT json_valid(runs.document) FROM runs WHERE id = costs.run)
"""


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """Apply each step from `version` on, within the caller's transaction, so that all of them count or none."""
    for step in range(version, VERSION):
        _STEPS[step](connection)
    connection.execute(f"PRAGMA user_version = {VERSION}")


def stop_older_controller(folder: Path) -> bool:
    """End the controller of that state folder, which would go on writing the old format. False if none runs.

    A controller may be killed at any moment. Machines train on meanwhile.
    """
    pid_file = folder / "controller.pid"
    lock = (folder / "controller.lock").resolve()
    was_running = False
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int(pid_file.read_text()))
        # A controller that was killed leaves its file, and the id may since have gone to another program.
        if process.pid == os.getpid() or lock not in {Path(file.path) for file in process.open_files()}:
            return False
        process.kill()
        was_running = True
        give_up_at = time.monotonic() + CONTROLLER_ENDS_WITHIN_S
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > give_up_at:
                raise OrchestrateError(f"An older controller is stuck. End the process named in {pid_file}.")
            time.sleep(0.05)
    return was_running


def _from_version_1(connection: sqlite3.Connection) -> None:
    """Give charges a kind. Those that are not billed by time stood under the negative of their attempt's number."""
    connection.execute("ALTER TABLE charges RENAME TO old_charges")
    connection.execute(
        "CREATE TABLE charges (run TEXT NOT NULL, attempt INTEGER NOT NULL, kind TEXT NOT NULL, "
        "usd_per_hour REAL NOT NULL, since REAL NOT NULL, until REAL NOT NULL, is_open INTEGER NOT NULL, "
        "PRIMARY KEY (run, attempt, kind))"
    )
    connection.execute(
        "INSERT INTO charges SELECT run, abs(attempt), CASE WHEN attempt < 0 THEN 'untimed' ELSE 'time' END, "
        "usd_per_hour, since, until, is_open FROM old_charges"
    )
    connection.execute("DROP TABLE old_charges")


def _from_version_2(connection: sqlite3.Connection) -> None:
    """Add the pipelines, an index of the runs' names, and to a run's costs the word for its state."""
    connection.execute("CREATE INDEX run_names ON runs (name)")
    connection.execute(_ADD_STANDINGS)
    connection.execute(
        "CREATE TABLE pipelines (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL, "
        "is_open INTEGER NOT NULL, document TEXT NOT NULL)"
    )
    connection.execute("CREATE INDEX open_pipelines ON pipelines (number) WHERE is_open")


_STEPS: dict[int, Callable[[sqlite3.Connection], None]] = {1: _from_version_1, 2: _from_version_2}
"""By version, the step that gives the next one. A run's record is migrated when it is read."""
