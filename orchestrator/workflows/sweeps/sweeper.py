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
from orchestrator.state.database import Alert, Database
from orchestrator.store.opening import open_store
from orchestrator.workflows.sweeps.comparison import compare_runs
from orchestrator.workflows.sweeps.decisions import LOSING, Drop, Start, Step, StopEarly, is_over, next_steps
from orchestrator.workflows.sweeps.record import Sweep, Sweeps
from orchestrator.workflows.sweeps.workflow import SweepWorkflow


class SweepRunner:
    def __init__(
        self, database: Database, credentials: Credentials, clock: Callable[[], datetime], pools: WorkerPools
    ) -> None:
        self._database, self._credentials, self._clock, self._pools = database, credentials, clock, pools
        self._sweeps = Sweeps(database)

    def look(self) -> bool:
        """True if anything was done."""
        return sum(guarded(partial(self._tend, sweep)) for sweep in self._sweeps.open()) > 0

    def _tend(self, sweep: Sweep) -> bool:
        trials, now = self._sweeps.runs(sweep), self._clock()
        if next_steps(sweep, trials, now):
            # Decided again under the lock, or a command could change a budget or cancel in between.
            with self._database.transaction():
                for step in next_steps(sweep := self._sweeps.get(sweep.id), self._sweeps.runs(sweep), now):
                    self._database.update(step.run.id, partial(_after, step, now))
            return True
        if is_over(sweep, trials, now) and self._credentials.for_alerts is not None:
            self._pools.start(sweep.id, "sweeps", partial(self._finish, sweep.id))
        return False

    def _finish(self, sweep_id: str) -> bool:
        if (sweep := self._sweeps.get(sweep_id)).ended_at:
            return False
        trials = self._sweeps.runs(sweep)
        compared = compare_runs([run for _, run in trials], sweep.metric, self._clock())
        delivered, message = False, ""
        if compared.best and sweep.output_dir and not sweep.cancelled:
            message = self._deliver(self._database.get(compared.best), Path(sweep.output_dir))
            delivered = not message
        elif not compared.best and any(run.state == "succeeded" for _, run in trials):
            message = f"No trial reported a held-out {sweep.metric}, so none was chosen."
        ending = {"ended_at": self._clock(), "best": compared.best, "delivered": delivered, "message": message}
        if delivered and compared.best:
            ending["output_dir"] = self._database.get(compared.best).output_dir
        with self._database.transaction():
            sweep = self._sweeps.update(sweep.id, lambda stored: stored.but(**ending))
            if sweep.output_dir and not sweep.cancelled:
                self._database.add_alert(_alert(sweep, self._sweeps, self._clock()))
        return True

    def _deliver(self, run: Run, folder: Path) -> str:
        """What went wrong."""
        environment = self._credentials.of_run(run) or {}
        try:
            with suppress(NoResult):
                store = open_store(run.store_url, environment)
                folder, _ = deliver_result(self._database, run, store, folder, may_step_aside=run.rehearsal)
        except OrchestrateError as error:
            return f"The best result is not in {folder}: {Masker(environment)(str(error))}"
        self._database.update(
            run.id, lambda stored: stored.but(delivered=True, replaced_by=None, output_dir=str(folder))
        )
        return ""


def _after(step: Step, now: datetime, run: Run) -> Run:
    match step:
        case Start(budget=budget):
            workload = run.workload.but(job=run.job.changed("limits.budget", budget))
            return run.resumed(workload, run.output_dir, run.providers, now).but(workload=workload, queued=False)
        case StopEarly(why=why):
            return run.but(cancel="after_saving", stopped_early=why, warned=(*run.warned, LOSING))
        case Drop(cause=cause, why=why):
            return changes.rested(run, EndRun("stopped", cause, why), now)


def _alert(sweep: Sweep, sweeps: Sweeps, now: datetime) -> Alert:
    status = SweepWorkflow(sweeps.database, sweep).status(now)
    lines = [status.summary, status.message]
    for best in (run for run in status.runs if run.id == status.best):
        settings = ", ".join(f"{key}={value}" for key, value in best.settings.items())
        lines.append(f"The best is {best.id}, with {status.metric} {best.score:.4g}: {settings}")
    title = f"{'Rehearsed sweep' if sweep.rehearsal else 'Sweep'} {sweep.id} ({sweep.name}) {status.state}"
    return Alert(key=sweep.id, kind=status.state, title=title, body="\n".join(filter(None, lines)))
