"""Runs in SQLite. Commands and the controller change a run only through `update`, so neither loses a write."""

import json
import shlex
import shutil
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError, quoted
from orchestrator.base.formats import NewerFormat
from orchestrator.base.frozen import Frozen
from orchestrator.base.home import home
from orchestrator.base.wording import closest, listed
from orchestrator.market.accounts import owner, person
from orchestrator.planning.placement.calibration import Measurement
from orchestrator.planning.placement.shortfall import Shortfall
from orchestrator.run.costs import RunCosts, costs_of
from orchestrator.run.events import Event
from orchestrator.run.measurements import measurement_of
from orchestrator.run.month import Charge, Month, charges_of, month_start
from orchestrator.run.run import Run
from orchestrator.state.index import Index
from orchestrator.state.schema import SCHEMA, VERSION

MOST_MEASUREMENTS = 2000
SETTLED_KEPT = 500
"""Parsed, for the sweeps that look at their finished trials several times a second."""

_SIGNS_OF_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_IOERR_SHORT_READ")
# A later launch may take up an older run, so it is the newest pipeline that counts, and not the newest run.
_STAGE_MEANT = """
SELECT run FROM (
    SELECT json_extract(document, '$.{field}') AS run, max(number) FROM pipelines WHERE ? IN (id, name) AND run NOT NULL
    GROUP BY json_extract(document, '$.rehearsal'), json_extract(document, '$.launched_on'), is_open
)
"""
_TITLES = {"budget": "nears its budget", "unconfirmed": "left a machine unconfirmed", "waiting": "is waiting"}


def database_path() -> Path:
    return home() / "state.db"


class DatabaseLost(OrchestrateError):
    """The database is damaged or gone."""

    def __init__(self, path: Path, problem: str) -> None:
        way_out = "`orchestrate recover` rebuilds it from the runs' stores. Machines keep to their limits meanwhile"
        super().__init__(f"{path} {problem}. {way_out}.")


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


class Database:
    """The runs of one state folder, with their charges, measurements and notifications."""

    def __init__(self, path: Path | None = None, say: Callable[[str], None] | None = None) -> None:
        """`say` is told each event that is added through this object."""
        # It brings asyncio, which a plan without a database can do without.
        from filelock import FileLock

        self._say = say
        self.path = path or database_path()
        self.index = Index(self.path)
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._unsettled: dict[str, tuple[int, Run]] = {}
        self._settled: dict[str, tuple[int, Run]] = {}
        self.secure: Callable[[], object] = lambda: None
        """Called before machines hear of anything. It copies the database off a disk that will not last."""
        self._measurements: list[tuple[int, float, Measurement]] = []
        self.has_stopped_a_controller = False
        """Whether opening it has ended a controller of an earlier release, in order to migrate it."""
        # SQLite does not wait for a busy database while it changes the journal mode.
        with FileLock(f"{self.path}.lock"):
            if not (self.path.exists() and self.path.stat().st_size) and not self.index.is_empty:
                raise DatabaseLost(self.path, "is missing or empty, though this computer has had runs or schedules")
            with self._connect() as connection:
                (version,) = connection.execute("PRAGMA user_version").fetchone()
                if version == 0:
                    connection.executescript(SCHEMA)
                    return
            if version > VERSION:
                raise OrchestrateError(f"{self.path} has format {version}, from a newer release. Upgrade orchestrate.")
            if version < VERSION:
                self._migrate(version)
            if not self.index.folder.exists():
                self._write_the_index()

    def _migrate(self, version: int) -> None:
        from orchestrator.state.migrations import migrate, stop_older_controller

        # A step would copy what is readable of a damaged table, and drop the rest.
        if not self.is_intact():
            raise DatabaseLost(self.path, "is damaged")
        self.has_stopped_a_controller = stop_older_controller(self.path.parent)
        with self.transaction() as connection:
            migrate(connection, version)

    def _write_the_index(self) -> None:
        for name, document in self.query("SELECT name, document FROM schedules"):
            self.index.put_schedule(name, document)
        for name, document in self.query("SELECT schedule, document FROM nights"):
            self.index.add_night(name, document)
        self.index.add_store_urls(
            url for (url,) in self.query("SELECT json_extract(document, '$.store_url') FROM runs")
        )

    def add(self, run: Run) -> None:
        """Store a run, in place of any earlier record of it."""
        with self.transaction() as connection:
            connection.execute(
                "INSERT INTO runs (id, name, settled, revision, document) VALUES (?, ?, ?, 1, ?) ON CONFLICT (id) "
                "DO UPDATE SET settled = excluded.settled, revision = revision + 1, document = excluded.document",
                (run.id, run.name, run.settled, run.model_dump_json()),
            )
            connection.execute("DELETE FROM charges WHERE run = ?", (run.id,))
            _write_charges(connection, run.but(attempts=()), run)
            _write_costs(connection, run)
        self.index.add_store_urls([run.store_url])
        self._index_the_binding(run)

    def _index_the_binding(self, run: Run) -> None:
        if run.binding:
            self.index.put_binding(run.id, None if run.settled else run.binding.model_dump_json())

    def update(self, run_id: str, change: Callable[[Run], Run], *, durable: bool = True) -> Run:
        """Apply `change` to the run as it is stored now, in one transaction. If `durable`, it outlasts a power cut."""
        with self._lock:
            with self.transaction(durable=durable) as connection:
                ((revision, before),) = self._select("id = ?", run_id)
                after = change(before)
                if after is before:
                    return after
                row = (after.settled, revision + 1, after.model_dump_json(), run_id)
                connection.execute("UPDATE runs SET settled = ?, revision = ?, document = ? WHERE id = ?", row)
                _write_charges(connection, before, after)
                _write_news(connection, before, after)
                if before.settled or after.settled:
                    _write_costs(connection, after)
            self._keep(revision + 1, after)
            if (after.binding, after.settled) != (before.binding, before.settled):
                self._index_the_binding(after)
        if self._say:
            for event in after.events[len(before.events) :]:
                with suppress(OSError):
                    self._say(f"{event.at.astimezone():%Y-%m-%d %H:%M:%S} {run_id}: {event}")
        return after

    def get(self, run_id: str) -> Run:
        (run,) = self._runs("id = ?", run_id)
        return run

    def has(self, run_id: str) -> bool:
        return bool(self._runs("id = ?", run_id))

    def all(self) -> list[Run]:
        return self._runs("TRUE")

    def unsettled(self) -> list[Run]:
        """List the runs that are going, or that have a machine left to delete."""
        return self._runs("NOT settled")

    def needs_controller(self) -> bool:
        """Whether a run, a notification or a workflow is waiting for one."""
        waiting = (
            "runs WHERE NOT settled",
            "alerts WHERE due NOT NULL",
            "sweeps WHERE is_open",
            "pipelines WHERE is_open",
            "nights WHERE is_open",
        )
        return bool(self.query("SELECT " + " OR ".join(f"EXISTS (SELECT 1 FROM {rows})" for rows in waiting))[0][0])

    def named(self, name: str) -> list[Run]:
        return self._runs("name = ?", name)

    def stages_of(self, reference: str) -> list[Run]:
        """List the runs of all pipelines with this id or name."""
        stages = "SELECT json_extract(value, '$.run') FROM pipelines AS p, json_each(p.document, '$.stages')"
        return self._runs(f"id IN ({stages} WHERE ? IN (p.id, p.name))", reference.encode(errors="replace").decode())

    def mentioning(self, text: str) -> list[Run]:
        """List the runs whose records hold a text, such as another run's id."""
        return self._runs("instr(document, ?)", text)

    def newest(self, count: int) -> list[Run]:
        return self._runs(f"number IN (SELECT number FROM runs ORDER BY number DESC LIMIT {count:d})")

    def costs(self, since: float, until: float, now: datetime) -> list[RunCosts]:
        """List the costs of every run that may have cost something between those two times, oldest first."""
        query = (
            "SELECT id, costs.document FROM runs LEFT JOIN costs ON run = id "
            "WHERE run IS NULL OR (until >= ? AND since < ?) ORDER BY number"
        )
        return [
            RunCosts.model_validate_json(document) if document else costs_of(self.get(run_id), now)
            for run_id, document in self.query(query, since, until)
        ]

    def awaiting_bills(self, since: datetime) -> list[Run]:
        return self._runs("id IN (SELECT run FROM costs WHERE awaits_bill AND until > ?)", since.timestamp())

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._connect() as connection:
            return connection.execute(statement, values).fetchall()

    def is_intact(self) -> bool:
        """Whether SQLite finds every page whole."""
        return self.query("PRAGMA integrity_check") == [("ok",)]

    def copy_to(self, other: sqlite3.Connection) -> None:
        with self._connect() as connection:
            connection.backup(other)

    def copy_from(self, other: "Database") -> None:
        """Replace all that it holds, at one moment for every process that has it open."""
        with self._connect() as connection:
            other.copy_to(connection)
        self.forget_parsed_runs()

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    @staticmethod
    def delete(path: Path) -> None:
        """Delete a database that is only a copy, with its index."""
        shutil.rmtree(Index(path).folder, ignore_errors=True)
        for suffix in ("", "-wal", "-shm"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)

    def find(self, reference: str, *, only_one_active: bool = False, for_a_result: bool = False) -> Run:
        """Find the run with this id, the newest of this job name, or the only one whose id starts like this.

        A name means a colleague's run only if this person has none of it. `for_a_result`, it means no rehearsal if a
        real run of that name has succeeded. A pipeline's id or name means the stage that it has reached, or
        `for_a_result` its last stage if it has succeeded.
        """
        reference = reference.encode(errors="replace").decode()
        stages = _STAGE_MEANT.format(field="result" if for_a_result else "current")
        named = self._runs("id = ?", reference) or self._runs(f"name = ? OR id IN ({stages})", reference, reference)
        if named:
            named = list(filter(self.is_own, named)) or named
            if for_a_result and any(run.state == "succeeded" and not run.rehearsal for run in named):
                named = [run for run in named if not run.rehearsal]
            active = [run for run in named if not run.at_rest]
            if len(active) < 2 or not only_one_active:
                return (active or named)[-1]
            matches = active
        else:
            matches = self._runs("instr(id, ?) = 1", reference.lower()) if reference else []
        if len(matches) == 1:
            return matches[0]
        if matches:
            ids = listed([run.id for run in matches[-10:]])
            raise BadInput(Mistake(f"{quoted(reference)} could mean {len(matches)} runs", f"name one: {ids}"))
        if self.stages_of(reference):
            fix = f"name the run of a stage; `orchestrate status {shlex.quote(reference)}` lists them"
            raise BadInput(Mistake(f"the pipeline {quoted(reference)} has not succeeded, so it has no result", fix))
        with self._connect() as connection:
            guess = closest(reference, (name for (name,) in connection.execute("SELECT DISTINCT name FROM runs")))
        fix = f"did you mean {guess}?" if guess else "`orchestrate status` lists the runs"
        raise BadInput(Mistake(f"no run has the id or name {quoted(reference)}", fix))

    def is_own(self, run: Run) -> bool:
        """Whether this computer's user has launched the run."""
        return not run.remote or run.launched_on == owner() or run.launched_by == person()

    def month(self, budget: float, now: datetime) -> Month:
        """Add up what is spent and reserved of the monthly budget."""
        query = "SELECT attempt, kind, usd_per_hour, since, until, is_open FROM charges WHERE is_open OR until > ?"
        with self._connect() as connection:
            return Month.of(budget, map(Charge._make, connection.execute(query, (month_start(now).timestamp(),))), now)

    def shortfalls(self, job: str, since: datetime) -> tuple[Shortfall, ...]:
        """List the times that a job has run out of memory."""
        query = "SELECT document FROM shortfalls WHERE job = ? AND at > ? ORDER BY rowid"
        with self._connect() as connection:
            rows = connection.execute(query, (job, since.timestamp()))
            return tuple(Shortfall.model_validate_json(document) for (document,) in rows)

    def measurements(self, since: datetime) -> list[Measurement]:
        """List what attempts have measured, oldest first. Every placement asks, so each is parsed once."""
        query = "SELECT rowid, at, document FROM measurements WHERE rowid > ? AND at > ? ORDER BY rowid"
        with self._connect() as connection:
            rows = connection.execute(
                query, (self._measurements[-1][0] if self._measurements else 0, since.timestamp())
            )
            for number, at, text in rows:
                measured = Measurement.model_validate_json(text).but(at=datetime.fromtimestamp(at, UTC))
                self._measurements.append((number, at, measured))
            return [measured for _, at, measured in self._measurements[-MOST_MEASUREMENTS:] if at > since.timestamp()]

    def add_alert(self, alert: Alert) -> None:
        with self._connect() as connection:
            _add_alert(connection, alert)

    def due_alerts(self, now: datetime) -> list[Alert]:
        # One that is due far ahead was put off by a clock that was wrong.
        query = "SELECT rowid, document FROM alerts WHERE due NOT NULL AND due - ? NOT BETWEEN 1e-6 AND 3600"
        with self._connect() as connection:
            rows = sorted(connection.execute(query, (now.timestamp(),)))
        return [Alert.model_validate_json(document) for _, document in rows]

    def update_alert(self, alert: Alert, due: datetime | None) -> None:
        with self._connect() as connection:
            row = (due.timestamp() if due else None, alert.model_dump_json(), alert.key)
            connection.execute("UPDATE alerts SET due = ?, document = ? WHERE key = ?", row)

    def _runs(self, condition: str, *values: object) -> list[Run]:
        return [run for _, run in self._select(condition, *values)]

    def _select(self, condition: str, *values: object) -> list[tuple[int, Run]]:
        """A controller reads its runs several times a second, so each is parsed only when it has changed."""
        found = []
        with self._connect() as connection:
            rows = connection.execute(f"SELECT id, revision FROM runs WHERE {condition} ORDER BY number", values)
            for run_id, revision in rows.fetchall():
                known = self._unsettled.get(run_id) or self._settled.get(run_id)
                if known is None or known[0] != revision:
                    query = "SELECT revision, document FROM runs WHERE id = ?"
                    ((revision, document),) = connection.execute(query, (run_id,)).fetchall()
                    try:
                        known = revision, self._parse(document)
                    except (NewerFormat, ValueError):
                        raise DatabaseLost(self.path, f"is damaged in the record of run {run_id}") from None
                    self._keep(*known)
                found.append(known)
        return found

    def _parse(self, document: str) -> Run:
        return Run.load(json.loads(document))

    def forget_parsed_runs(self) -> None:
        """Have each run parsed anew, after rows were replaced without a rise in their revisions."""
        with self._lock:
            self._unsettled, self._settled, self._measurements = {}, {}, []

    def _keep(self, revision: int, run: Run) -> None:
        self._unsettled.pop(run.id, None)
        self._settled.pop(run.id, None)
        (self._settled if run.settled else self._unsettled)[run.id] = revision, run
        if len(self._settled) > SETTLED_KEPT:
            del self._settled[next(iter(self._settled))]

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """Begin a transaction. One that is begun inside another is part of that."""
        with self._connect() as connection:
            if connection.in_transaction:
                yield connection
                return
            # A launch must be on disk before the provider hears of it.
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            connection.execute("BEGIN IMMEDIATE")
            try:
                with connection:
                    yield connection
            except BaseException:
                self._unsettled, self._settled = {}, {}
                raise

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                if self._connection is None:
                    options = {"timeout": 60, "isolation_level": None, "check_same_thread": False}
                    self._connection = sqlite3.connect(self.path, **options)  # type: ignore[call-overload]
                    # A row that is replaced must be journalled as deleted, and a deleted secret must leave no trace.
                    self._connection.executescript("PRAGMA recursive_triggers = ON; PRAGMA secure_delete = ON;")
                    weakref.finalize(self, self._connection.close).atexit = False
                yield self._connection
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(_SIGNS_OF_DAMAGE):
                raise DatabaseLost(self.path, f"is damaged: {error}") from error
            raise OrchestrateError(f"{self.path} can't be used: {error}") from error


def _write_charges(connection: sqlite3.Connection, before: Run, after: Run) -> None:
    for old, new in zip_longest(before.attempts, after.attempts):
        if new is old:
            continue
        had = charges_of(old) if old else []
        charges = charges_of(new) if new else []
        if charges != had:
            connection.execute("DELETE FROM charges WHERE run = ? AND attempt = ?", (after.id, (new or old).number))
            rows = [(after.id, *charge) for charge in charges]
            connection.executemany("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def _write_costs(connection: sqlite3.Connection, run: Run) -> None:
    """Only a settled run's are kept, since the others grow."""
    connection.execute("DELETE FROM costs WHERE run = ?", (run.id,))
    if run.settled:
        costs = costs_of(run, run.ended_at or run.created_at)
        since = min((run.created_at, *(attempt.started_at for attempt in costs.attempts)))
        awaits_bill = any(attempt.rental.awaits_bill for attempt in run.attempts)
        row = (run.id, since.timestamp(), costs.until.timestamp(), awaits_bill, costs.model_dump_json())
        connection.execute("INSERT INTO costs VALUES (?, ?, ?, ?, ?)", row)


def _write_news(connection: sqlite3.Connection, before: Run, after: Run) -> None:
    for number, event in enumerate(after.events[len(before.events) :], len(before.events)):
        # A sweep or a digest speaks for its runs, but trouble with a machine can't wait for that.
        is_urgent = event.alert in {"unconfirmed", "waiting"} or (event.kind == "run_ended" and event.hold)
        if is_urgent or (event.alert and not after.held_back):
            _add_alert(connection, Alert.of(after, number, event))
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


def _add_alert(connection: sqlite3.Connection, alert: Alert) -> None:
    connection.execute("INSERT OR IGNORE INTO alerts VALUES (?, 0, ?)", (alert.key, alert.model_dump_json()))
