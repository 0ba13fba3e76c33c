"""This computer's copy of a remote controller's database, alone and joined with its own."""

import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

from orchestrator.base.frozen import Frozen
from orchestrator.base.home import home
from orchestrator.job.paths import output_folder
from orchestrator.market.accounts import owner
from orchestrator.run.run import Run
from orchestrator.state.database import Database

# A run that has been taken over is on both sides, and the higher term holds.
_IS_LEFT_BEHIND = """EXISTS (
    SELECT 1 FROM {other}.runs AS theirs CROSS JOIN {side}.runs AS ours USING (id)
    WHERE theirs.id = listed.{id} AND json_extract(ours.document, '$.term') < json_extract(theirs.document, '$.term')
)"""
_BY_TIME = "json_extract(document, '$.created_at')"
# A run's costs have the same time, in a document that is a small part of the size.
_RUNS_BY_TIME = f"coalesce((SELECT {_BY_TIME} FROM {{side}}.costs WHERE run = id), {_BY_TIME})"
_VIEWS = {
    "runs": f"SELECT {_RUNS_BY_TIME} AS number, id, name, settled, revision, document FROM {{side}}.runs AS listed "
    f"WHERE NOT {_IS_LEFT_BEHIND.replace('{id}', 'id')}",
    "costs": f"SELECT * FROM {{side}}.costs AS listed WHERE NOT {_IS_LEFT_BEHIND.replace('{id}', 'run')}",
    "sweeps": f"SELECT {_BY_TIME} AS number, id, is_open, document FROM {{side}}.sweeps",
    "pipelines": f"SELECT {_BY_TIME} AS number, id, name, is_open, document FROM {{side}}.pipelines",
    "schedules": f"SELECT {_BY_TIME} AS rowid, * FROM {{side}}.schedules",
    "nights": "SELECT * FROM {side}.nights",
}


def replica_path(store_url: str) -> Path:
    """Give the place of this computer's copy of the database that is published in a store."""
    name = hashlib.sha256(store_url.partition("?")[0].encode(errors="replace")).hexdigest()[:16]
    return home() / "remote" / name / "state.db"


class _Delivery(Frozen):
    """Where a run's result is on this computer."""

    output_dir: str
    delivered: bool
    replaced_by: str | None


class Replica(Database):
    """Shows the team's runs with this computer's paths.

    What `update` changes is never sent. It lasts until the controller's row arrives again, but for a delivery, which
    concerns this computer alone and is kept.
    """

    def update(self, run_id: str, change: Callable[[Run], Run], *, durable: bool = True) -> Run:
        run = super().update(run_id, change, durable=durable)
        if run.delivered:
            delivery = _Delivery(output_dir=run.output_dir, delivered=True, replaced_by=run.replaced_by)
            partial = self._delivery_path(run_id).with_suffix(".partial")
            partial.write_text(delivery.model_dump_json(), "utf-8")
            partial.replace(self._delivery_path(run_id))
        return run

    def _parse(self, document: str) -> Run:
        run = super()._parse(document)
        if not run.remote:
            return run
        if run.launched_on != owner():
            run = _as_a_colleague_sees_it(run)
        path = self._delivery_path(run.id)
        return run.but(**dict(_Delivery.model_validate_json(path.read_bytes()))) if path.exists() else run

    def _delivery_path(self, run_id: str) -> Path:
        return self.path.with_name(f"delivery-{run_id}.json")


class JoinedDatabase(Replica):
    """A replica together with this computer's own runs, sweeps and schedules. It can only be read."""

    def __init__(self, replica: Path, own: Path) -> None:
        super().__init__(replica)
        with self._connect() as connection:
            _join(connection, own)


def _join(connection: sqlite3.Connection, own: Path) -> None:
    """A temporary view hides the table of the same name."""
    connection.execute("ATTACH ? AS own", (str(own),))
    for table, select in _VIEWS.items():
        sides = select.format(side="main", other="own"), select.format(side="own", other="main")
        connection.execute(f"CREATE TEMP VIEW {table} AS {' UNION ALL '.join(sides)}")


def _as_a_colleague_sees_it(run: Run) -> Run:
    """The job's files are on another computer. The store's copies are used, and paths count from here."""
    here = Path.cwd()
    job = run.job
    if not output_folder(job, here).is_relative_to(here):
        job = job.changed("output.dir", None)
    return run.but(
        workload=run.workload.but(job=job),
        job_file=str(here / Path(run.job_file).name),
        overrides=None,
        output_dir=str(output_folder(job, here)),
    )
