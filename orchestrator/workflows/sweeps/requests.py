"""What commands ask of a controller about sweeps."""

from datetime import datetime
from typing import ClassVar, Self

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.control.requests import Request
from orchestrator.run.missing_files import require_files
from orchestrator.run.run import Parent, Run
from orchestrator.state.database import Database
from orchestrator.workflows.sweeps.record import Sweep, Sweeps
from orchestrator.workflows.sweeps.workflow import SweepWorkflow


class EarlierRun(Frozen):
    """What a command saw of the run that an earlier sweep had for a trial's work."""

    id: str
    ended_at: datetime | None
    parent: Parent | None

    @classmethod
    def of(cls, run: Run | None) -> Self | None:
        return cls(id=run.id, ended_at=run.ended_at, parent=run.parent) if run else None


class TrialToRun(Frozen):
    """A trial that is to be trained: by `run`, or if it `resumes` by the earlier run, with the limits of `run`."""

    key: str
    run: Run
    earlier: EarlierRun | None
    resumes: bool


class AddSweep(Request):
    """Adds a sweep and queues its runs, whose bundles are in their store."""

    sweep: Sweep
    trials: tuple[TrialToRun, ...]

    def apply(self, database: Database, now: datetime) -> None:
        sweeps = Sweeps(database)
        for taken_up in self.sweep.trials:
            if database.has(taken_up.run):
                require_files(database.get(taken_up.run))
        for trial in self.trials:
            earlier = sweeps.run_for_key(trial.key)
            if EarlierRun.of(earlier) != trial.earlier:
                raise OrchestrateError("Another command has just started these trials. Run this one again.")
            run = trial.run
            if earlier and trial.resumes:
                job = earlier.job.but(limits=run.job.limits, resources=run.job.resources, tags=run.job.tags)
                resumed = earlier.resumed(earlier.workload.but(job=job), run.output_dir, run.providers, now)
                run = resumed.but(launched_by=run.launched_by, launched_on=run.launched_on)
            database.add(run.but(parent=self.sweep.as_parent, queued=True))
        sweeps.put(self.sweep.but(created_at=now))

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(trial.run for trial in self.sweep.trials if not trial.reused)

    def undo(self) -> Request:
        return CancelSweep(sweep=self.sweep.id, now=True)


class CancelSweep(Request):
    """Has a sweep's trials save and stop, or with `now` delete their machines."""

    can_wait: ClassVar[bool] = True

    sweep: str
    now: bool = False

    def apply(self, database: Database, now: datetime) -> None:
        SweepWorkflow(database, Sweeps(database).require(self.sweep)).cancel(now=self.now)
