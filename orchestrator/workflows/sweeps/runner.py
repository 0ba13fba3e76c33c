"""The controller's work on sweeps. Each step changes one record, so it may be killed between any two."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.masking import Masker
from orchestrator.control.decisions import changes
from orchestrator.control.decisions.actions import EndRun
from orchestrator.control.process.credentials import Credentials
from orchestrator.control.process.worker_pools import WorkerPools, guarded
from orchestrator.results.delivery import NoResult, deliver_result
from orchestrator.run.run import Run
from orchestrator.state.alerts import Alert
from orchestrator.state.database import Database
from orchestrator.store.opening import open_store
from orchestrator.workflows.sweeps.decisions import (
    LOSING,
    Drop,
    OfferMachine,
    ReleaseMachine,
    SetAside,
    Start,
    Step,
    StopEarly,
    is_over,
    next_steps,
)
from orchestrator.workflows.sweeps.record import Sweep, Sweeps
from orchestrator.workflows.sweeps.workflow import SweepWorkflow


class _NotDelivered(Exception):
    """The best trial's result could not be delivered. The message holds no secret."""


class SweepRunner:
    """Starts and stops the trials of the open sweeps, and delivers the best result of each that is over."""

    def __init__(
        self, database: Database, credentials: Credentials, clock: Callable[[], datetime], pools: WorkerPools
    ) -> None:
        self._database = database
        self._credentials = credentials
        self._clock = clock
        self._pools = pools
        self._sweeps = Sweeps(database)

    def look(self) -> bool:
        """Take the next steps of every open sweep. Returns whether anything was done."""
        did_something = False
        for sweep in self._sweeps.open():
            did_something |= guarded(partial(self._advance, sweep))
        return did_something

    def _advance(self, sweep: Sweep) -> bool:
        trials = self._sweeps.runs(sweep)
        now = self._clock()
        if next_steps(sweep, trials, now):
            # Decided again under the lock, or a command could change a budget or cancel in between.
            with self._database.transaction():
                stored = self._sweeps.get(sweep.id)
                for step in next_steps(stored, self._sweeps.runs(stored), now):
                    self._database.update(step.run.id, partial(_apply, step, now))
            return True
        if is_over(sweep, trials, now) and self._credentials.for_alerts is not None:
            self._pools.start(sweep.id, "sweeps", partial(self._finish, sweep.id))
        return False

    def _finish(self, sweep_id: str) -> bool:
        """Choose the best trial, deliver its result, and end the sweep with an alert."""
        sweep = self._sweeps.get(sweep_id)
        if sweep.ended_at:
            return False
        runs = [run for _, run in self._sweeps.runs(sweep)]
        best = SweepWorkflow(self._database, sweep).status(self._clock()).best
        ending: dict[str, object] = {"best": best, "delivered": False, "message": ""}
        if best and sweep.output_dir and not (sweep.cancelled or sweep.remote):
            try:
                folder = self._deliver(self._database.get(best), Path(sweep.output_dir))
            except _NotDelivered as error:
                ending["message"] = str(error)
            else:
                ending |= {"delivered": True, "output_dir": str(folder)}
        elif not best and any(run.state == "succeeded" and not run.removed for run in runs):
            ending["message"] = f"No trial reported a held-out {sweep.metric}, so none was chosen."
        elif not best and any(run.state == "succeeded" for run in runs):
            ending["message"] = "The trials that succeeded were removed, so none was chosen."
        ending["ended_at"] = self._clock()
        with self._database.transaction():
            sweep = self._sweeps.update(sweep.id, lambda stored: stored.but(**ending))
            if sweep.output_dir and not sweep.cancelled:
                self._database.add_alert(_make_alert(sweep, self._database, self._clock()))
        return True

    def _deliver(self, run: Run, folder: Path) -> Path:
        """Deliver a trial's result, and return the folder that it is in. Raises `_NotDelivered`."""
        environment = self._credentials.of_run(run) or {}
        try:
            with suppress(NoResult):
                store = open_store(run.store_url, environment)
                folder = deliver_result(self._database, run, store, folder, may_step_aside=run.rehearsal).folder
        except OrchestrateError as error:
            raise _NotDelivered(f"The best result is not in {folder}: {Masker(environment)(str(error))}") from None
        self._database.update(
            run.id, lambda stored: stored.but(delivered=True, replaced_by=None, output_dir=str(folder))
        )
        return folder


def _apply(step: Step, now: datetime, run: Run) -> Run:
    match step:
        case Start(budget=budget):
            workload = run.workload.but(job=run.job.changed("limits.budget", budget))
            run = run.resumed(workload, run.output_dir, run.providers, now)
            return run.but(workload=workload, queued=False, offered=None)
        case OfferMachine(machine=machine):
            return run.but(offered=machine)
        case ReleaseMachine():
            return changes.released(run, now)
        case StopEarly(why=why):
            return run.but(cancel="after_saving", stopped_early=why, warned=(*run.warned, LOSING))
        case SetAside():
            return run.but(cancel="for_other_trials")
        case Drop(cause=cause, why=why):
            return changes.rested(run, EndRun("stopped", cause, why), now)


def _make_alert(sweep: Sweep, database: Database, now: datetime) -> Alert:
    status = SweepWorkflow(database, sweep).status(now)
    lines = [status.summary]
    if status.message:
        lines.append(status.message)
    best = next((run for run in status.runs if run.id == status.best), None)
    if best:
        settings = ", ".join(f"{key}={value}" for key, value in best.settings.items())
        lines.append(f"The best is {best.id}, with {status.metric} {best.score:.4g}: {settings}")
    subject = "Rehearsed sweep" if sweep.rehearsal else "Sweep"
    title = f"{subject} {sweep.id} ({sweep.name}) {status.state}"
    return Alert(key=sweep.id, kind=status.state, title=title, body="\n".join(lines))
