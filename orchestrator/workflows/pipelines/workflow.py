"""A pipeline as a workflow, and as the API and `--json` show it."""

import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Literal

from orchestrator.base.frozen import Frozen
from orchestrator.results.delivery import collect_result
from orchestrator.run.run import Run
from orchestrator.run.status import RunStatus, status_of
from orchestrator.state.database import Database
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines, PipelineState
from orchestrator.workflows.workflow import Failed, Succeeded, Workflow


class StageStatus(RunStatus):
    """The run of one stage, under the stage's name."""

    reused: bool = False
    """Whether an earlier launch has finished it, and paid for it."""


class PipelineStatus(Frozen):
    """A pipeline's state and cost, with its stages in their order."""

    id: str
    name: str
    state: PipelineState
    """It is `stopped` by its gate or by a limit."""
    message: str
    usd: float
    """Without what earlier launches paid for its stages."""
    budget: float | None
    deadline: datetime | None
    stages: tuple[StageStatus, ...]
    rehearsal: bool
    created_at: datetime
    ended_at: datetime | None
    result: str | None
    """The run of its last stage, once it has succeeded."""
    output_dir: str | None
    delivered: bool
    url: str | None
    """Of the result on the Hub."""
    controller: Literal["here", "remote"]


class PipelineWorkflow(Workflow[PipelineStatus]):
    """The stages of one pipeline."""

    def __init__(self, database: Database, pipeline: Pipeline) -> None:
        super().__init__(database)
        self._pipeline = pipeline

    def runs(self) -> list[Run]:
        return Pipelines(self.database).runs(self._pipeline)

    def budget(self, now: datetime) -> float | None:
        return self._pipeline.budget

    def outcome(self) -> Succeeded | Failed | None:
        pipeline = self._pipeline
        if not pipeline.ended_at:
            return None
        if pipeline.result:
            return Succeeded(self.database.get(pipeline.result), metric=None)
        return Failed(pipeline.message.rstrip(".") or "the pipeline was cancelled")

    def status(self, now: datetime) -> PipelineStatus:
        pipeline = self._pipeline
        runs = self.runs()
        stages = tuple(
            StageStatus(**dict(status_of(run, now).but(name=stage.name)), reused=stage.reused)
            for stage, run in zip(pipeline.stages, runs, strict=True)
        )
        last = stages[-1]
        delivered = bool(pipeline.result) and last.delivered
        copied = ("id", "name", "state", "message", "deadline", "rehearsal", "created_at", "ended_at", "result")
        return PipelineStatus(
            **{key: getattr(pipeline, key) for key in copied},
            usd=self._own_usd(runs, now),
            budget=self.budget(now),
            stages=stages,
            output_dir=last.output_dir if delivered else pipeline.output_dir,
            delivered=delivered,
            url=last.publication.url if pipeline.result and last.publication else None,
            controller="remote" if pipeline.remote else "here",
        )

    def cancel(self, *, now: bool = False) -> None:
        pipelines = Pipelines(self.database)
        with self.database.transaction():
            # The runs of one that has ended may be going again, for a later launch.
            if pipelines.get(self._pipeline.id).ended_at:
                for run in self.runs():
                    if run.at_rest and run.pipeline == self._pipeline.id:
                        self.database.update(run.id, Run.without_hold)
                return
            pipelines.update(self._pipeline.id, lambda stored: stored.but(cancelled=True))
            for stage in self._pipeline.stages:
                self.database.update(stage.run, lambda stored: stored.cancelling(now=now))

    def deliver(self, environment: Mapping[str, str] = os.environ) -> str:
        """Bring the last stage's result into the pipeline's folder. Returns why it is not there, if it is not."""
        pipeline = self._pipeline
        assert pipeline.output_dir, "a schedule delivers its own results"
        # An old run that this launch has taken up outranks whatever earlier launches have left in the folder.
        last = self.runs()[-1].but(created_at=pipeline.created_at)
        folder = Path(pipeline.output_dir)
        return collect_result(self.database, last, folder, may_step_aside=True, environment=environment).verdict

    def _own_usd(self, runs: list[Run], now: datetime) -> float:
        """Leave out what earlier launches paid for its stages, and what later ones did."""
        until = self._pipeline.ended_at or now
        own = (run.attempts[stage.attempts_before :] for stage, run in zip(self._pipeline.stages, runs, strict=True))
        return sum(attempt.usd(now) for attempts in own for attempt in attempts if attempt.started_at < until)
