"""What a name, an id or the start of one means. Commands, the API and the dashboard's addresses all go by this."""

import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.wording import closest, listed
from orchestrator.run.run import Run

if TYPE_CHECKING:
    from orchestrator.state.database import Database

Kind = Literal["run", "sweep", "pipeline"]
CHOICES_NAMED = 10

# A later launch may take up an older run, so it is the newest pipeline that counts, and not the newest run.
_STAGE_MEANT = """
SELECT run FROM (
    SELECT json_extract(document, '$.{field}') AS run, max(number) FROM pipelines WHERE ? IN (id, name) AND run NOT NULL
    GROUP BY json_extract(document, '$.rehearsal'), json_extract(document, '$.launched_on'), is_open
)
"""
_STAGES = """
SELECT DISTINCT json_extract(value, '$.run')
FROM pipelines AS p, json_each(p.document, '$.stages') WHERE ? IN (p.id, p.name)
"""


class Unknown(BadInput):
    """Nothing has that name or id."""


class Ambiguous(BadInput):
    """What was typed could mean any of `ids`, which are oldest first."""

    def __init__(self, reference: str, kind: Kind, ids: Sequence[str]) -> None:
        self.kind, self.ids = kind, ids
        fix = f"name one: {listed(ids[-CHOICES_NAMED:])}"
        if len(ids) > CHOICES_NAMED:
            fix += f". Those are the newest {CHOICES_NAMED}; for another, type more of its id"
        super().__init__(Mistake(f"{quoted(reference)} could mean {len(ids):,} {kind}s", fix))


def find_run(database: "Database", reference: str, *, only_one_active: bool = False, for_a_result: bool = False) -> Run:
    """Find the run with this id, the newest of this job name, or the only one whose id starts like this.

    A name means a colleague's run only if this person has none of it. `for_a_result`, it means no rehearsal if a
    real run of that name has succeeded. A pipeline's id or name means the stage that it has reached, or
    `for_a_result` its last stage if it has succeeded.
    """
    reference = storable(reference)
    if database.has(reference):
        return database.get(reference)
    reference = complete_workflow_id(database, "pipeline", reference) or reference
    stages = _column(database, _STAGE_MEANT.format(field="result" if for_a_result else "current"), reference)
    named = _column(database, _ids_where(f"name = ? OR id IN ({_marks(stages)})"), reference, *stages)
    if not named:
        run_id = complete_id(database, "run", reference)
        if run_id is None:
            raise _no_such_run(database, reference)
        return database.get(run_id)

    def newest_first() -> Iterator[Run]:
        """A job may have thousands of runs, and the answer is nearly always among the first that are read."""
        return map(database.get, reversed(named))

    has_own = any(map(database.is_own, newest_first()))

    def is_theirs(run: Run) -> bool:
        return database.is_own(run) or not has_own

    has_real_result = for_a_result and any(
        run.state == "succeeded" and not run.rehearsal for run in filter(is_theirs, newest_first())
    )

    def is_meant(run: Run) -> bool:
        return is_theirs(run) and not (has_real_result and run.rehearsal)

    active = [run for run in database.unsettled() if run.id in named and not run.at_rest and is_meant(run)]
    if only_one_active and len(active) > 1:
        raise Ambiguous(reference, "run", [run.id for run in active])
    return active[-1] if active else next(filter(is_meant, newest_first()))


def complete_id(database: "Database", kind: Kind, start: str) -> str | None:
    """Find the only id that starts like this, in any letter case. Raises `Ambiguous` if several do."""
    query = f"SELECT id FROM {kind}s WHERE instr(id, ?) = 1 ORDER BY number"
    ids = _column(database, query, storable(start).lower()) if start else []
    if start.lower() in ids:
        return start.lower()
    if len(ids) > 1:
        raise Ambiguous(start, kind, ids)
    return ids[0] if ids else None


def complete_workflow_id(database: "Database", kind: Kind, reference: str) -> str | None:
    """Complete the likes of `sweep-k3` where a run might be meant too. A job's name goes before the start of an id."""
    prefix, _, rest = reference.lower().partition("-")
    if prefix != kind or not rest:
        return None
    if database.query(f"SELECT 1 FROM {kind}s WHERE id = ?", storable(reference).lower()):
        return reference.lower()
    if database.query(_ids_where("name = ?"), storable(reference)):
        return None
    return complete_id(database, kind, reference)


def stages_of(database: "Database", reference: str) -> list[Run]:
    """List the runs of all pipelines with this name, or of the one with this id."""
    reference = complete_workflow_id(database, "pipeline", reference) or reference
    stages = _column(database, _STAGES, storable(reference))
    return database.where(f"id IN ({_marks(stages)})", *stages) if stages else []


def storable(typed: str) -> str:
    """Replace the bytes of a command line that are no text, which SQLite refuses."""
    return typed.encode(errors="replace").decode()


def _column(database: "Database", query: str, *values: str) -> list[str]:
    return [value for (value,) in database.query(query, *values)]


def _marks(values: Sequence[str]) -> str:
    """Over the views of two databases, SQLite uses an index for a list of values, and none for a subquery."""
    return ", ".join("?" * len(values))


def _ids_where(condition: str) -> str:
    return f"SELECT id FROM runs WHERE {condition} ORDER BY number"


def _no_such_run(database: "Database", reference: str) -> BadInput:
    if stages_of(database, reference):
        fix = f"name the run of a stage; `orchestrate status {shlex.quote(reference)}` lists them"
        return BadInput(Mistake(f"the pipeline {quoted(reference)} has not succeeded, so it has no result", fix))
    guess = closest(reference, _column(database, "SELECT DISTINCT name FROM runs"))
    fix = f"did you mean {guess}?" if guess else "`orchestrate status` lists the runs"
    return Unknown(Mistake(f"no run has the id or name {quoted(reference)}", fix))
