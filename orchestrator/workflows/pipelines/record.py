"""Pipelines in the database. What becomes of a stage is kept with its run."""

from collections.abc import Callable
from datetime import datetime
from typing import Literal

from orchestrator.base.errors import Mistake, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.job.spec import Gate
from orchestrator.market.binding import Binding
from orchestrator.run.run import Parent, Run
from orchestrator.state.database import Database
from orchestrator.state.query import Entry
from orchestrator.state.recent import OPEN_OR_ENDED_SINCE
from orchestrator.state.references import Unknown, complete_id, complete_workflow_id, storable
from orchestrator.state.search import Group, group_entries

PREFIX = "pipeline-"

PipelineState = Literal["running", "succeeded", "failed", "stopped", "cancelled"]


class Stage(Frozen):
    """One stage of a pipeline, and the run that trains it."""

    name: str
    run: str
    gate: Gate
    reused: bool = False
    """Whether an earlier launch has finished it."""
    attempts_before: int = 0
    """How many attempts its run had when this pipeline took it up."""
    most_usd: float | None = None
    """The stage's own budget."""
    later_stages_usd: float = 0
    later_stages_s: float = 0
    """The predicted cost and time of the stages after it, which it must leave of the pipeline's limits."""


class Pipeline(Frozen):
    """A pipeline as it is stored."""

    id: str
    name: str
    job_file: str
    overrides: tuple[str, ...]
    stages: tuple[Stage, ...]
    budget: float | None
    deadline: datetime | None
    rehearsal: bool
    output_dir: str | None
    """Null if a schedule's gate decides what becomes of the result."""
    hub_repo: str | None = None
    private: bool = True
    created_at: datetime
    ended_at: datetime | None = None
    state: PipelineState = "running"
    cancelled: bool = False
    """Whether that has been asked for."""
    message: str = ""
    current: str
    """The run of the latest stage that has been reached, which the pipeline's name stands for in other commands."""
    result: str | None = None
    """The run of its last stage, once it has succeeded."""
    binding: Binding | None = None
    """The accounts with which weights are copied and the result is pushed."""
    remote: bool = False
    launched_on: str | None = None
    """For a remote controller's, the mark of the computer on which `job_file` and `output_dir` mean something."""

    @property
    def as_parent(self) -> Parent:
        return Parent(kind="pipeline", name=self.id)


class Pipelines:
    """Reads and writes the pipelines in the database."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def put(self, pipeline: Pipeline) -> None:
        """Store a pipeline, with a copy in the index that a recovery reads."""
        with self.database.transaction() as connection:
            connection.execute(
                "INSERT INTO pipelines (id, name, is_open, document) VALUES (?, ?, ?, ?) ON CONFLICT (id) "
                "DO UPDATE SET is_open = excluded.is_open, document = excluded.document",
                (pipeline.id, pipeline.name, pipeline.ended_at is None, pipeline.model_dump_json()),
            )
            self.database.index.put_pipeline(pipeline.id, pipeline.model_dump_json())

    def update(self, pipeline_id: str, change: Callable[[Pipeline], Pipeline]) -> Pipeline:
        """Apply `change` to the pipeline as it is stored now, in one transaction."""
        with self.database.transaction():
            pipeline = change(self.get(pipeline_id))
            self.put(pipeline)
        return pipeline

    def get(self, pipeline_id: str) -> Pipeline:
        (pipeline,) = self._select("id = ?", pipeline_id)
        return pipeline

    def open(self) -> list[Pipeline]:
        """List the pipelines that have not ended, oldest first."""
        return self._select("is_open")

    def since(self, moment: datetime) -> list[Pipeline]:
        """List the pipelines that are open or have ended since then, oldest first."""
        return self._select(OPEN_OR_ENDED_SINCE, moment.isoformat())

    def find(self, reference: str) -> Pipeline | None:
        """Find a pipeline by its id or the start of it, or by its job's name unless that means a single run now."""
        pipeline_id = complete_workflow_id(self.database, "pipeline", reference)
        if pipeline_id:
            return self.get(pipeline_id)
        named = self._select("name = ?", storable(reference))
        meant = self.database.find(reference).id if named else None
        return next((pipeline for pipeline in reversed(named) if pipeline.current == meant), None)

    def require(self, reference: str) -> Pipeline:
        """Find a pipeline as `find` does, also without the word that its id starts with, or raise `BadInput`."""
        found = self.find(reference)
        if found:
            return found
        pipeline_id = complete_id(self.database, "pipeline", PREFIX + reference) if reference else None
        if pipeline_id:
            return self.get(pipeline_id)
        fix = "`orchestrate status RUN` names the pipeline of a stage"
        raise Unknown(Mistake(f"no pipeline has the id or name {quoted(reference)}", fix))

    def entries(self, now: datetime) -> list[Entry]:
        """List what each pipeline can be found by, oldest first."""
        groups = (
            Group(
                pipeline.id,
                pipeline.name,
                pipeline.state,
                pipeline.created_at,
                [stage.run for stage in pipeline.stages],
            )
            for pipeline in self._select("TRUE")
        )
        return group_entries(self.database, groups, now)

    def runs(self, pipeline: Pipeline) -> list[Run]:
        """Read the runs of its stages as they are now."""
        return [self.database.get(stage.run) for stage in pipeline.stages]

    def runs_for_key(self, work_key: str) -> list[Run]:
        """List the runs that have done the work of a stage, or some of it, oldest first."""
        return [run for run in self.database.mentioning(work_key) if run.work_key == work_key]

    def _select(self, condition: str, *values: str) -> list[Pipeline]:
        rows = self.database.query(f"SELECT document FROM pipelines WHERE {condition} ORDER BY number", *values)
        return [Pipeline.model_validate_json(document) for (document,) in rows]
