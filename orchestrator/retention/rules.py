"""Whether a run's files may go, as far as the records can tell. No I/O."""

import shlex
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta

from orchestrator.base.errors import Mistake
from orchestrator.retention.dependants import Dependant
from orchestrator.run.run import Run


def find_obstacles(run: Run, dependants: Iterable[Dependant], going_too: Collection[str]) -> Iterator[Mistake]:
    """Yield what keeps a run from being removed without force. `going_too` are the runs that go with it."""
    if run.removed:
        return
    if not run.at_rest:
        fix = f"run `orchestrate cancel {run.id}` first, or pass --force, which deletes its machine"
        yield Mistake(f"run {run.id} is still going", fix)
    elif not run.settled:
        fix = "try again once it is gone, or pass --force, which waits for that"
        yield Mistake(f"run {run.id} still has a machine", fix)
    for dependant in dependants:
        if dependant.name not in going_too:
            yield obstacle_of(run, dependant)


def obstacle_of(run: Run, dependant: Dependant) -> Mistake:
    match dependant.tie:
        case "starts_from" | "evaluates":
            way = f"remove {dependant.name} with it"
        case "champion":
            way = "keep it until a later night has passed"
        case "baseline":
            way = "give the schedule's job another model"
        case _:
            way = "wait for that"
    return Mistake(f"run {run.id} is needed: {dependant}", f"{way}, or pass --force")


def taken_over(run: Run) -> Mistake:
    """Say that the files are another computer's, which no force changes."""
    fix = f"remove it there, or take it back with `orchestrate resume {shlex.quote(run.store_url)}`"
    return Mistake(f"another computer has taken run {run.id} over", fix)


def expires_at(run: Run, keep_for: timedelta | None) -> datetime | None:
    """Tell from when a run's checkpoints and data may go by themselves. None if they don't, or have."""
    if keep_for is None or run.state != "succeeded" or not run.settled or run.removed or run.expired:
        return None
    if not (run.has_result or run.workload.evaluates):
        # Its checkpoints are all that it has made.
        return None
    return run.kept_since + keep_for if run.kept_since else None


def is_due(run: Run, dependants: Iterable[Dependant], keep_for: timedelta | None, now: datetime) -> bool:
    """Tell whether a run's checkpoints and data are to go now."""
    due_at = expires_at(run, keep_for)
    return due_at is not None and due_at <= now and not any(dependant.is_unfinished for dependant in dependants)
