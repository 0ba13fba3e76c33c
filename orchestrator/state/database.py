"""Runs in SQLite. Commands and the controller change a run only through `update`, so neither loses a write."""

import json
import shutil
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.formats import NewerFormat
from orchestrator.base.home import home
from orchestrator.market.accounts import owner, person
from orchestrator.planning.placement.calibration import Measurement
from orchestrator.planning.placement.shortfall import Shortfall
from orchestrator.run.costs import RunCosts, costs_of
from orchestrator.run.month import Charge, Month, month_start
from orchestrator.run.run import Run
from orchestrator.state.alerts import Alert, insert_alert
from orchestrator.state.derived import write_charges, write_costs, write_news
from orchestrator.state.index import Index
from orchestrator.state.references import find_run
from orchestrator.state.schema import SCHEMA, VERSION

MOST_MEASUREMENTS = 2000
SETTLED_KEPT = 500
"""Parsed, for the sweeps that look at their finished trials several times a second."""

_SIGNS_OF_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_IOERR_SHORT_READ")


def database_path() -> Path:
    return home() / "state.db"


class DatabaseLost(OrchestrateError):
    """The database is damaged or gone."""

    def __init__(self, path: Path, problem: str) -> None:
        way_out = "`orchestrate recover` rebuilds it from the runs' stores. Machines keep to their limits meanwhile"
        super().__init__(f"{path} {problem}. {way_out}.")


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
            write_charges(connection, run.but(attempts=()), run)
            write_costs(connection, run)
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
                write_charges(connection, before, after)
                write_news(connection, before, after)
                if before.settled or after.settled:
                    write_costs(connection, after)
            self._keep(revision + 1, after)
            if (after.binding, after.settled) != (before.binding, before.settled):
                self._index_the_binding(after)
        if self._say:
            for event in after.events[len(before.events) :]:
                with suppress(OSError):
                    self._say(f"{event.at.astimezone():%Y-%m-%d %H:%M:%S} {run_id}: {event}")
        return after

    def get(self, run_id: str) -> Run:
        (run,) = self.where("id = ?", run_id)
        return run

    def has(self, run_id: str) -> bool:
        return bool(self.where("id = ?", run_id))

    def all(self) -> list[Run]:
        return self.where("TRUE")

    def unsettled(self) -> list[Run]:
        """List the runs that are going, or that have a machine left to delete."""
        return self.where("NOT settled")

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
        return self.where("name = ?", name)

    def mentioning(self, text: str) -> list[Run]:
        """List the runs whose records hold a text, such as another run's id."""
        return self.where("instr(document, ?)", text)

    def count(self) -> int:
        return int(self.query("SELECT count(*) FROM runs")[0][0])

    def newest(self, count: int) -> list[Run]:
        return self.where(f"number IN (SELECT number FROM runs ORDER BY number DESC LIMIT {count:d})")

    def costs(self, since: float, until: float, now: datetime) -> list[RunCosts]:
        """List the costs of every run that may have cost something between those two times, oldest first."""
        return [
            RunCosts.model_validate_json(document) if document else costs_of(self.get(run_id), now)
            for run_id, document in self.stored_costs(since, until)
        ]

    def costs_of_run(self, run_id: str, now: datetime) -> RunCosts:
        """Give a run's costs. It is opened only if they still grow."""
        for (document,) in self.query("SELECT document FROM costs WHERE run = ?", run_id):
            return RunCosts.model_validate_json(document)
        return costs_of(self.get(run_id), now)

    def stored_costs(self, since: float, until: float) -> list[tuple[str, str | None]]:
        """Pair the ids of those same runs with their costs as JSON, or with None if they still grow."""
        is_within = "until >= ? AND since < ?"
        # One join would do, but over the views of two databases SQLite would copy every run's record for it.
        documents = dict(self.query(f"SELECT run, document FROM costs WHERE {is_within}", since, until))
        # The plus has SQLite read the index of ids, and not the table with its large records.
        query = f"SELECT id FROM runs WHERE id NOT IN (SELECT run FROM costs WHERE NOT ({is_within})) ORDER BY +number"
        return [(run_id, documents.get(run_id)) for (run_id,) in self.query(query, since, until)]

    def awaiting_bills(self, since: datetime) -> list[Run]:
        return self.where("id IN (SELECT run FROM costs WHERE awaits_bill AND until > ?)", since.timestamp())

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
        """Find the run that a user means, by the rules of `find_run`."""
        return find_run(self, reference, only_one_active=only_one_active, for_a_result=for_a_result)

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
            insert_alert(connection, alert)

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

    def where(self, condition: str, *values: object) -> list[Run]:
        """List the runs whose rows meet a condition in SQL, oldest first."""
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
