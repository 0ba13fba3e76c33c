"""The tables that repeat what runs hold, so that nothing has to open every run. They change with the run."""

import sqlite3
from itertools import zip_longest

from orchestrator.run.costs import costs_of
from orchestrator.run.measurements import measurement_of
from orchestrator.run.month import charges_of
from orchestrator.run.run import Run
from orchestrator.state.alerts import Alert, insert_alert


def write_charges(connection: sqlite3.Connection, before: Run, after: Run) -> None:
    """Store what the attempts that have changed count against the monthly budget."""
    for old, new in zip_longest(before.attempts, after.attempts):
        if new is old:
            continue
        had = charges_of(old) if old else []
        charges = charges_of(new) if new else []
        if charges != had:
            connection.execute("DELETE FROM charges WHERE run = ? AND attempt = ?", (after.id, (new or old).number))
            rows = [(after.id, *charge) for charge in charges]
            connection.executemany("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def write_costs(connection: sqlite3.Connection, run: Run) -> None:
    """Store a run's costs if it is settled. Those of the others still grow."""
    connection.execute("DELETE FROM costs WHERE run = ?", (run.id,))
    if run.settled:
        costs = costs_of(run, run.ended_at or run.created_at)
        since = min((run.created_at, *(attempt.started_at for attempt in costs.attempts)))
        awaits_bill = any(attempt.rental.awaits_bill for attempt in run.attempts)
        # A run may end long after its last machine, and the home page finds it by this time.
        until = max(costs.until, run.ended_at or costs.until)
        row = (run.id, since.timestamp(), until.timestamp(), awaits_bill, costs.model_dump_json())
        connection.execute("INSERT INTO costs VALUES (?, ?, ?, ?, ?)", row)


def write_news(connection: sqlite3.Connection, before: Run, after: Run) -> None:
    """Store the notifications, measurements and shortfalls that a change has brought."""
    for number, event in enumerate(after.events[len(before.events) :], len(before.events)):
        # A sweep or a digest speaks for its runs, but trouble with a machine can't wait for that.
        is_urgent = event.alert in {"unconfirmed", "waiting"} or (event.kind == "run_ended" and event.hold)
        if is_urgent or (event.alert and not after.held_back):
            insert_alert(connection, Alert.of(after, number, event))
    for old, new in zip(before.attempts, after.attempts, strict=False):
        if new.given_up_at and not old.given_up_at:
            measured = measurement_of(after, new, new.given_up_at)
            if measured:
                document = measured.model_dump_json()
                connection.execute("INSERT INTO measurements VALUES (?, ?)", (new.given_up_at.timestamp(), document))
    if before.current and not after.current:
        for shortfall in after.workload.shortfalls[len(before.workload.shortfalls) :]:
            row = (after.workload.memory_key, after.events[-1].at.timestamp(), shortfall.model_dump_json())
            connection.execute("INSERT INTO shortfalls VALUES (?, ?, ?)", row)
