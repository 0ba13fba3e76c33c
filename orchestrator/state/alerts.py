"""Notifications, which wait in the database until they are sent."""

import sqlite3

from orchestrator.base.frozen import Frozen
from orchestrator.run.events import Event
from orchestrator.run.run import Run

_TITLES = {"budget": "nears its budget", "unconfirmed": "left a machine unconfirmed", "waiting": "is waiting"}


class Alert(Frozen):
    """A notification, which waits in the database until it is sent."""

    key: str
    """No two are sent with one key."""
    kind: str
    title: str
    body: str
    tries: int = 0
    reached: tuple[int, ...] = ()

    @classmethod
    def of(cls, run: Run, number: int, event: Event) -> "Alert":
        """Make the notification of a run's event, which has that place among its events."""
        kind = event.alert or ""
        what = "Rehearsal" if run.rehearsal else "Run"
        title = f"{what} {run.id} ({run.name}) {_TITLES.get(kind, kind)}"
        return cls(key=f"{run.id} {run.term} {number}", kind=kind, title=title, body=str(event))


def insert_alert(connection: sqlite3.Connection, alert: Alert) -> None:
    connection.execute("INSERT OR IGNORE INTO alerts VALUES (?, 0, ?)", (alert.key, alert.model_dump_json()))
