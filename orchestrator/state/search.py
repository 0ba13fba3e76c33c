"""Finds runs among many. Only those that are going and those that are asked for are opened."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pydantic_core import from_json

from orchestrator.run.run import Run
from orchestrator.run.status import standing_of
from orchestrator.state.database import Database
from orchestrator.state.query import Entry, Found, Query


class Group(NamedTuple):
    """A sweep or a pipeline. It has the models, providers and tags of all its runs."""

    id: str
    name: str
    state: str
    created_at: datetime
    runs: Sequence[str]


def search_runs(database: Database, query: Query, now: datetime) -> Found[Run]:
    """Read the runs on the page that a query asks for."""
    return query.select(run_entries(database, now, query.since)).map(lambda entry: database.get(entry.id))


def run_entries(database: Database, now: datetime, since: datetime | None = None) -> list[Entry]:
    """List what each run can be found by, oldest first. `since` leaves out those that were over before it."""
    return [
        _entry_in_costs(from_json(document)) if document else _entry_of(database.get(run_id), now)
        for run_id, document in database.stored_costs(since.timestamp() if since else 0, math.inf)
    ]


def group_entries(database: Database, groups: Iterable[Group], now: datetime) -> list[Entry]:
    """List what sweeps or pipelines can be found by. Their costs are not known here, so they can't be sorted by."""
    runs = {entry.id: entry for entry in run_entries(database, now)}
    entries = []
    for group_id, name, state, created_at, run_ids in groups:
        members = [runs[run_id] for run_id in run_ids if run_id in runs]
        models = [model for run in members for model in run.models]
        providers = [provider for run in members for provider in run.providers]
        tags = [tag for run in members for tag in run.tags]
        entries.append(Entry(group_id, name, state, state, created_at, 0, models, providers, tags))
    return entries


def _entry_in_costs(costs: dict[str, Any]) -> Entry:
    """A settled run's costs have all that it can be found by, in a small part of the size of its record."""
    return Entry(
        id=costs["id"],
        name=costs["name"],
        state=costs["state"],
        standing=costs.get("standing") or costs["state"],
        created_at=datetime.fromisoformat(costs["created_at"]),
        usd=costs["usd"],
        models=[costs["model"]],
        providers=_providers([(attempt["provider"], attempt["usd"]) for attempt in costs["attempts"]]),
        tags=[*costs["tags"].items()],
    )


def _entry_of(run: Run, now: datetime) -> Entry:
    usds = [attempt.usd(now) for attempt in run.attempts]
    providers = _providers([(attempt.offer.provider, usd) for attempt, usd in zip(run.attempts, usds, strict=True)])
    model, tags = run.workload.subject, [*run.job.tags.items()]
    return Entry(run.id, run.name, run.state, standing_of(run), run.created_at, sum(usds), [model], providers, tags)


def _providers(attempts: list[tuple[str, float]]) -> list[str]:
    """Leave out those that only refused a launch, unless that is where the run has got to."""
    return [provider for number, (provider, usd) in enumerate(attempts, 1) if usd or number == len(attempts)]
