"""What a run has produced."""

import json
import os
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.control.client import fresh_database
from orchestrator.job.paths import resolve
from orchestrator.results.delivery import Fetched, deliver_result
from orchestrator.results.publication import publish_run
from orchestrator.results.tensorboard import Board
from orchestrator.store.opening import open_store
from orchestrator.store.records import Publication
from orchestrator.store.streams import StreamReader


def fetch(run: str, to: str | os.PathLike[str] | None = None) -> Fetched:
    """Copy the result to `to`, or to the job's `output.dir`. An unfinished run gives its newest checkpoint."""
    database = fresh_database()
    found = database.find(run, for_a_result=True)
    folder = resolve(os.fspath(to or found.output_dir), Path.cwd())
    _, step = deliver_result(database, found, open_store(found.store_url), folder, may_step_aside=False)
    finished = found.state == "succeeded"
    if finished and (found.replaced_by or not found.delivered):
        whereabouts = {"delivered": True, "replaced_by": None, "output_dir": str(folder), "message": ""}
        database.update(found.id, lambda stored: stored.but(**whereabouts))
    return Fetched(id=found.id, dir=str(folder), step=step, finished=finished)


def metrics(run: str) -> list[dict[str, float]]:
    """One entry for each step, with `step`, `loss` and TRL's other figures. A redone step appears once."""
    found = fresh_database().find(run)
    store = open_store(found.store_url)
    by_step: dict[int, dict[str, float]] = {}
    for attempt in found.attempts:
        for entry in map(json.loads, StreamReader(store, attempt.number, "metrics").new_lines()):
            by_step.setdefault(entry["step"], {}).update(entry)
    return [by_step[step] for step in sorted(by_step)]


def write_tensorboard(run: str, folder: str | os.PathLike[str]) -> Path:
    """Write the metrics so far to a folder of the run's own below `folder`, which is returned."""
    found = fresh_database().find(run)
    path = resolve(os.fspath(folder), Path.cwd()) / found.id
    entries = metrics(found.id)
    try:
        with Board(path) as board:
            board.write(entries)
    except OSError as error:
        raise BadInput(Mistake(f"can't be written: {error.strerror}", "choose another folder", str(path))) from None
    return path


def publish(run: str, repo: str | None = None, *, public: bool = False) -> Publication:
    """Push a run's result to `repo`, or to its `output.hub_repo`. A merge that is missing is done first."""
    database = fresh_database()
    return publish_run(database, database.find(run, for_a_result=True), repo, public=public)
