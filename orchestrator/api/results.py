"""What a run has produced."""

import os
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.control.clients import Clients
from orchestrator.control.requests import RecordPublication
from orchestrator.job.paths import resolve
from orchestrator.results.delivery import Fetched, fetch_result, fetch_step
from orchestrator.results.logs import metrics_by_step
from orchestrator.results.publication import publish_run
from orchestrator.results.tensorboard import write_board
from orchestrator.store.records import Publication


def fetch(
    run: str, to: str | os.PathLike[str] | None = None, *, step: int | None = None, best: bool = False
) -> Fetched:
    """Copy the result to `to`, or to the job's `output.dir`. An unfinished run gives its newest checkpoint.

    With `step` or `best` it copies those weights instead, by default to a folder beside `output.dir`.
    """
    client, found = Clients().find(run, for_a_result=True)
    if best and step is not None:
        raise BadInput(Mistake("is given as well as --step", "keep one of them", "--best"))
    if best or step is not None:
        return fetch_step(client.database, found, step, resolve(os.fspath(to), Path.cwd()) if to else None)
    return fetch_result(client.database, found, resolve(os.fspath(to or found.output_dir), Path.cwd()))


def metrics(run: str) -> list[dict[str, float]]:
    """List one entry for each step, with `step`, `loss`, `tokens`, `padding_tokens`, `step_s` and TRL's figures.

    A redone step appears once.
    """
    return metrics_by_step(Clients().view().find(run))


def write_tensorboard(run: str, folder: str | os.PathLike[str]) -> Path:
    """Write the metrics so far to a folder of the run's own below `folder`, which is returned."""
    found = Clients().view().find(run)
    path = resolve(os.fspath(folder), Path.cwd()) / found.id
    write_board(path, metrics_by_step(found))
    return path


def publish(run: str, repo: str | None = None, *, public: bool = False) -> Publication:
    """Push a run's result to `repo`, or to its `output.hub_repo`. What is missing of it is made first."""
    client, found = Clients().find(run, for_a_result=True)
    publication = publish_run(found, repo, public=public)
    client.submit(RecordPublication(run=found.id, publication=publication))
    return publication
