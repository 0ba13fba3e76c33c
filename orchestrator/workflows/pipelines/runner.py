"""The controller's work on pipelines. Each step can be repeated, so it may be killed at any line."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.masking import Masker
from orchestrator.base.wording import dollars, listed
from orchestrator.control.decisions import changes
from orchestrator.control.decisions.actions import EndRun
from orchestrator.control.process.credentials import Credentials
from orchestrator.control.process.worker_pools import WorkerPools, guarded
from orchestrator.control.requests import RecordPublication
from orchestrator.market.binding import Environment
from orchestrator.results.inheritance import NotInherited, inherit_weights
from orchestrator.results.publication import publish_run
from orchestrator.run.events import LONG_WAIT
from orchestrator.run.run import Run
from orchestrator.state.alerts import Alert
from orchestrator.state.database import Database
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.opening import open_store, variables_of_store
from orchestrator.store.records import EndReason
from orchestrator.workflows.pipelines.decisions import CopyWeights, Deliver, End, Start, next_step
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines
from orchestrator.workflows.pipelines.workflow import PipelineWorkflow

RETRY_AFTER = timedelta(seconds=30)


class PipelineRunner:
    """Starts each stage of the open pipelines in its turn, and delivers the result of the last."""

    def __init__(
        self, database: Database, credentials: Credentials, clock: Callable[[], datetime], pools: WorkerPools
    ) -> None:
        self._database = database
        self._credentials = credentials
        self._clock = clock
        self._pools = pools
        self._pipelines = Pipelines(database)
        self._tried_at: dict[str, datetime] = {}
        self._waiting_since: dict[str, datetime] = {}

    def look(self) -> bool:
        """Take the next step of every open pipeline. Returns whether anything was done."""
        steps_taken = [guarded(partial(self._advance, pipeline)) for pipeline in self._pipelines.open()]
        return any(steps_taken)

    def _advance(self, pipeline: Pipeline) -> bool:
        if self._pools.is_busy(pipeline.id):
            return False
        step = next_step(pipeline, self._pipelines.runs(pipeline), self._clock())
        if step is None:
            return False
        if isinstance(step, CopyWeights | Deliver):
            return self._hand_to_worker(pipeline, step)
        # Decided again under the lock, or a command could cancel in between.
        with self._database.transaction():
            pipeline = self._pipelines.get(pipeline.id)
            step = None if pipeline.ended_at else next_step(pipeline, self._pipelines.runs(pipeline), self._clock())
            if isinstance(step, Start):
                self._database.update(step.run.id, partial(_started, step))
                self._pipelines.put(pipeline.but(current=step.run.id, message=""))
            elif isinstance(step, End):
                self._end(pipeline.id, step)
        return True

    def _hand_to_worker(self, pipeline: Pipeline, step: CopyWeights | Deliver) -> bool:
        """Have the store's part done in the background, once the accounts of the launch are at hand."""
        now = self._clock()
        tried_at = self._tried_at.get(pipeline.id)
        environment = self._credentials.of_workflow(pipeline.id, pipeline.binding, step.run)
        if environment is None or (tried_at and abs(now - tried_at) < RETRY_AFTER):
            return False
        lacking = self._credentials.lacking(pipeline.id, pipeline.binding, environment)
        if isinstance(step, CopyWeights):
            lacking = tuple(name for name in lacking if name.startswith(variables_of_store(step.run.store_url)))
        if lacking:
            way_out = "cancel it and launch it again"
            if not pipeline.remote:
                way_out = f"run `orchestrate status` in a shell that has the same, or {way_out}"
            self._wait(pipeline, f"Waiting for the {listed(lacking, 'and')} that it was launched with: {way_out}.")
            return False
        self._tried_at[pipeline.id] = now
        self._pools.start(pipeline.id, "pipelines", partial(self._work, pipeline.id, step, environment))
        return True

    def _work(self, pipeline_id: str, step: CopyWeights | Deliver, environment: Environment) -> bool:
        pipeline = self._pipelines.get(pipeline_id)
        if pipeline.ended_at:
            return False
        mask = Masker(environment)
        try:
            if isinstance(step, CopyWeights):
                self._copy_weights(step, environment)
            else:
                problems = self._deliver(pipeline, step.run, environment)
                self._end(pipeline.id, End("succeeded", mask(" ".join(problems))), result=step.run.id)
        except NotInherited as error:
            self._end(pipeline.id, End("failed", mask(f"Stage {step.run.stage} can't start: {error}.")))
        except StoreUnavailable as error:
            self._wait(pipeline, mask(f"Waiting for the store: {error}"))
            return False
        self._tried_at.pop(pipeline.id, None)
        self._waiting_since.pop(pipeline.id, None)
        return True

    def _copy_weights(self, step: CopyWeights, environment: Environment) -> None:
        store = open_store(step.run.store_url, environment)
        inherit_weights(step.run, store, step.earlier, open_store(step.earlier.store_url, environment))
        self._database.update(step.run.id, lambda stored: stored.but(awaits_weights=False))

    def _deliver(self, pipeline: Pipeline, run: Run, environment: Environment) -> list[str]:
        """Deliver the result and push it, as far as that is the pipeline's to do. Returns what has gone wrong."""
        if pipeline.output_dir is None:
            return []
        problems = []
        undelivered = "" if pipeline.remote else PipelineWorkflow(self._database, pipeline).deliver(environment)
        if undelivered:
            problems.append(f"It is trained, but {undelivered.rstrip('.')}.")
        if pipeline.hub_repo and not pipeline.rehearsal:
            job = run.job.changed("output.hub_repo", pipeline.hub_repo).changed("output.private", pipeline.private)
            try:
                publication = publish_run(run.but(workload=run.workload.but(job=job)), environment=environment)
            except OrchestrateError as error:
                problems.append(f"{error} `orchestrate publish {run.id} --repo {pipeline.hub_repo}` repeats that.")
            else:
                RecordPublication(run=run.id, publication=publication).apply(self._database, self._clock())
        return problems

    def _wait(self, pipeline: Pipeline, why: str) -> None:
        """Record what holds a pipeline up, and send word of it once that has lasted."""
        now = self._clock()
        if pipeline.message != why:
            self._pipelines.update(pipeline.id, lambda stored: stored.but(message=why))
        if now - self._waiting_since.setdefault(pipeline.id, now) >= LONG_WAIT:
            title = f"Pipeline {pipeline.id} ({pipeline.name}) is waiting"
            self._database.add_alert(Alert(key=f"{title} {pipeline.current}", kind="waiting", title=title, body=why))

    def _end(self, pipeline_id: str, end: End, result: str | None = None) -> None:
        now = self._clock()
        not_started = EndRun("cancelled", EndReason.CANCELLED, "its pipeline ended before this stage")
        with self._database.transaction():
            pipeline = self._pipelines.get(pipeline_id).but(state=end.state, message=end.why, ended_at=now)
            if result:
                pipeline = pipeline.but(result=result, current=result)
            self._pipelines.put(pipeline)
            for run in self._pipelines.runs(pipeline):
                if run.queued and not run.at_rest:
                    self._database.update(run.id, lambda stored: changes.rested(stored, not_started, now))
            if pipeline.output_dir and end.state != "cancelled":
                self._database.add_alert(_make_alert(pipeline, self._database, now))


def _started(step: Start, run: Run) -> Run:
    job = run.job.changed("limits.budget", step.budget).changed("limits.deadline", step.deadline)
    return run.but(workload=run.workload.but(job=job), queued=False)


def _make_alert(pipeline: Pipeline, database: Database, now: datetime) -> Alert:
    status = PipelineWorkflow(database, pipeline).status(now)
    lines = [status.message, *(f"{stage.name}: run {stage.id} {stage.standing}" for stage in status.stages)]
    lines.append(f"It cost {dollars(status.usd)}.")
    subject = "Rehearsed pipeline" if pipeline.rehearsal else "Pipeline"
    title = f"{subject} {pipeline.id} ({pipeline.name}) {status.state}"
    return Alert(key=pipeline.id, kind=status.state, title=title, body="\n".join(filter(None, lines)))
