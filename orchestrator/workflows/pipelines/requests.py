"""What commands ask of a controller about pipelines."""

from datetime import datetime
from typing import ClassVar

from orchestrator.base.errors import OrchestrateError
from orchestrator.control.requests import Request
from orchestrator.run.missing_files import require_files
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines
from orchestrator.workflows.pipelines.workflow import PipelineWorkflow


class AddPipeline(Request):
    """Adds a pipeline and queues its runs, whose bundles are in their store."""

    pipeline: Pipeline
    runs: tuple[Run, ...]
    """Those of the stages that are to be trained. One that the database has is resumed, with this one's limits."""

    def apply(self, database: Database, now: datetime) -> None:
        pipelines = Pipelines(database)
        for stage in self.pipeline.stages:
            if database.has(stage.run):
                require_files(database.get(stage.run))
        for run in self.runs:
            earlier = database.get(run.id) if database.has(run.id) else None
            has_a_twin = any(
                not other.at_rest and other.rehearsal == run.rehearsal
                for other in pipelines.runs_for_key(run.work_key or "")
            )
            if has_a_twin or (earlier and earlier.cause in {"succeeded", "adopted"}):
                raise OrchestrateError("Another command has just started these stages. Run this one again.")
            queued = _resumed(earlier, run, now) if earlier else run.but(created_at=now)
            database.add(queued.but(parent=self.pipeline.as_parent, queued=True))
        pipelines.put(self.pipeline.but(created_at=now))

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.pipeline.id, *(run.id for run in self.runs))

    def undo(self) -> Request:
        return CancelPipeline(pipeline=self.pipeline.id, now=True)


class CancelPipeline(Request):
    """Has a pipeline's stage save and stop, or with `now` delete its machine."""

    can_wait: ClassVar[bool] = True

    pipeline: str
    now: bool = False

    def apply(self, database: Database, now: datetime) -> None:
        PipelineWorkflow(database, Pipelines(database).require(self.pipeline)).cancel(now=self.now)


def _resumed(earlier: Run, wanted: Run, now: datetime) -> Run:
    """Copy the run of an earlier launch as pending, with all that this launch may say anew."""
    job = earlier.job.but(**{key: wanted.job.get(key) for key in ("limits", "resources", "tags", "image", "gate")})
    for key in ("train.micro_batch", "checkpoint.every", "checkpoint.keep"):
        job = job.changed(key, wanted.job.get(key))
    run = earlier.resumed(earlier.workload.but(job=job), wanted.output_dir, wanted.providers, now)
    copied = ("job_file", "overrides", "stage", "drills", "binding", "launched_by", "launched_on", "held_back")
    return run.but(**{field: getattr(wanted, field) for field in copied})
