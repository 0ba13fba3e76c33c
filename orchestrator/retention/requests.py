"""What commands ask of a controller about runs' files. Each decides anew, in the transaction that records it."""

from datetime import datetime, timedelta
from typing import ClassVar, Literal

from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.control.decisions import changes
from orchestrator.control.requests import Request, stored_run
from orchestrator.job.load import refuse
from orchestrator.retention.dependants import dependants_of
from orchestrator.retention.rules import find_obstacles, is_due, taken_over
from orchestrator.run.events import FilesDeleted
from orchestrator.run.removal import Removal
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.workflows.pipelines.requests import CancelPipeline
from orchestrator.workflows.sweeps.requests import CancelSweep


class RemoveRuns(Request):
    """Marks all these runs as removed, or none. With `force`, those that are going lose their machines at once."""

    runs: dict[str, int]
    """By id, how often each had been resumed when the user agreed."""
    cancels: tuple[CancelSweep | CancelPipeline, ...] = ()
    """For the workflows that were named, and are still going."""
    force: bool = False
    by: str | None = None

    def apply(self, database: Database, now: datetime) -> None:
        runs = [stored_run(database, run_id) for run_id in self.runs]
        for run in runs:
            if run.cause == "adopted":
                raise BadInput(taken_over(run))
            if run.resumes != self.runs[run.id]:
                raise OrchestrateError(f"Run {run.id} has been resumed meanwhile. Nothing was removed.")
            if not self.force:
                refuse(find_obstacles(run, dependants_of(database, run), self.runs))
        for cancel in self.cancels:
            cancel.apply(database, now)
        for run in runs:
            database.update(run.id, lambda stored: self._removed(stored, now))

    def _removed(self, run: Run, now: datetime) -> Run:
        if run.removed:
            return run
        run = changes.released(run, now).cancelling(now=True)
        return run.but(removed=Removal(at=now, by=self.by)).with_events(FilesDeleted(at=now, kind="removed"))


class ExpireRun(Request):
    """Marks a run's checkpoints and data as expired, if they are due."""

    run: str
    keep_for: timedelta

    def apply(self, database: Database, now: datetime) -> None:
        run = stored_run(database, self.run)
        if is_due(run, dependants_of(database, run), self.keep_for, now):
            event = FilesDeleted(at=now, kind="expired")
            database.update(run.id, lambda stored: stored.but(expired=Removal(at=now)).with_events(event))


class RecordDeletion(Request):
    """Records that the files of a run that was marked are gone."""

    can_wait: ClassVar[bool] = True

    run: str
    mark: Literal["removed", "expired"]

    def apply(self, database: Database, now: datetime) -> None:
        database.update(stored_run(database, self.run).id, self.recorded)

    def recorded(self, run: Run) -> Run:
        removal: Removal | None = getattr(run, self.mark)
        return run.but(**{self.mark: removal.but(is_done=True)}) if removal else run
