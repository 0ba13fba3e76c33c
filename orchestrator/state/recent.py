"""A few facts of the runs that have lately ended, read without opening their records."""

import json
from datetime import datetime
from typing import NamedTuple

from orchestrator.run.run import Cause, Run, State
from orchestrator.state.database import Database

OPEN_OR_ENDED_SINCE = "is_open OR julianday(json_extract(document, '$.ended_at')) >= julianday(?)"
"""A condition on sweeps or pipelines."""
_FORMAT = Run.model_fields["format"].default
_PATHS = """
    '$.format', '$.created_at', '$.ended_at', '$.state', '$.cause', '$.parent.name', '$.parent.kind',
    '$.attempts_before_resume', '$.rehearsal', '$.job_file', '$.launched_by', '$.workload.evaluates', '$.removed',
    '$.verdict', '$.delivered', '$.held_back', '$.remote'
"""
_RECENT = f"""
SELECT id, name, json_extract(document, {_PATHS})
FROM runs WHERE NOT settled OR id IN (SELECT run FROM costs WHERE until >= ?)
"""


class RecentRun(NamedTuple):
    """What tells whether a run is worth opening."""

    id: str
    name: str
    created_at: datetime
    ended_at: datetime | None
    state: State
    cause: Cause | None
    parent: str | None
    """The id of its sweep or its pipeline, or the name of its schedule."""
    parent_kind: str | None
    attempts_before_resume: int
    rehearsal: bool
    job_file: str
    launched_by: str | None
    evaluates: str | None
    is_removed: bool
    has_loose_ends: bool
    """For one that has succeeded: whether its result may not have got to where it belongs."""


def recent_runs(database: Database, since: datetime) -> list[RecentRun]:
    """List the runs that are going or have ended since then, in the order of their launches."""
    runs = []
    for run_id, name, fields in database.query(_RECENT, since.timestamp()):
        values = json.loads(fields)
        if values[0] != _FORMAT:  # An earlier release's record is migrated only when it is opened.
            ((fields,),) = database.query(f"SELECT json_extract(?, {_PATHS})", database.get(run_id).model_dump_json())
            values = json.loads(fields)
        _, created, ended, *copied, removed, verdict, delivered, held_back, remote = values
        ended_at = datetime.fromisoformat(ended) if ended else None
        if ended_at is None or ended_at >= since:
            has_loose_ends = bool(verdict) or not (delivered or held_back or remote)
            facts = (datetime.fromisoformat(created), ended_at, *copied, bool(removed), has_loose_ends)
            runs.append(RecentRun._make((run_id, name, *facts)))
    return sorted(runs, key=lambda run: run.created_at)
