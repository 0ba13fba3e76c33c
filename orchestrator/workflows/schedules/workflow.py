"""A night as a workflow, and as the API and `--json` show it. Times are in the schedule's zone."""

from datetime import datetime

from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import first_line
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.workflows.pipelines.record import Pipelines
from orchestrator.workflows.pipelines.workflow import PipelineWorkflow
from orchestrator.workflows.schedules.record import Night, NightState, Schedule, Schedules
from orchestrator.workflows.sweeps.record import Sweeps
from orchestrator.workflows.sweeps.workflow import SweepWorkflow
from orchestrator.workflows.workflow import Failed, Succeeded, Workflow


class NightStatus(Frozen):
    """What has become of one due time of a schedule."""

    due: datetime
    state: NightState
    """`held` is a result that the gate did not pass."""
    reason: str
    by_hand: bool
    run: str | None
    """Of a sweep the best, and of a pipeline the last."""
    runs: tuple[str, ...]
    sweep: str | None
    pipeline: str | None = None
    metric: str | None
    score: float | None
    base_score: float | None
    usd: float
    published: bool
    url: str | None
    ended_at: datetime | None


class NightWorkflow(Workflow[NightStatus]):
    """The run of one night, the trials of its sweep, or the stages of its pipeline."""

    def __init__(self, database: Database, schedule: Schedule, night: Night) -> None:
        super().__init__(database)
        self._schedule = schedule
        self._night = night

    def runs(self) -> list[Run]:
        return Schedules(self.database).runs(self._night)

    def budget(self, now: datetime) -> float | None:
        """Give what the other nights of its month have left of the schedule's budget."""
        if not self._schedule.monthly_budget:
            return None
        month_usd = Schedules(self.database).month_usd(self._schedule, self._night.due, now)
        return self._schedule.monthly_budget - month_usd + sum(run.held_usd(now) for run in self.runs())

    def outcome(self) -> Succeeded | Failed | None:
        inner = self._inner_workflow()
        if inner:
            return inner.outcome()
        run = self.runs()[0]
        if not run.at_rest:
            return None
        if run.state == "succeeded":
            return Succeeded(run, metric=None)
        ended = "the run was cancelled" if run.state == "cancelled" else f"the run {run.state}"
        why = first_line(run.message)
        return Failed(f"{ended}: {why}" if why else ended)

    def status(self, now: datetime) -> NightStatus:
        night = self._night
        mark = night.mark
        only_run = night.runs[0] if night.runs and not (night.sweep or night.pipeline) else None
        return NightStatus(
            **{key: getattr(night, key) for key in ("state", "reason", "by_hand", "runs", "sweep", "published", "url")},
            due=self._schedule.local(night.due),
            run=night.result or only_run,
            pipeline=night.pipeline,
            metric=mark.metric if mark else None,
            score=mark.score if mark else None,
            base_score=mark.base_score if mark else None,
            usd=sum(run.usd(now) for run in self.runs()),
            ended_at=self._schedule.local(night.ended_at) if night.ended_at else None,
        )

    def cancel(self, *, now: bool = False) -> None:
        inner = self._inner_workflow()
        if inner:
            inner.cancel(now=now)
        else:
            self.database.update(self._night.runs[0], lambda stored: stored.cancelling(now=now))

    def _inner_workflow(self) -> SweepWorkflow | PipelineWorkflow | None:
        if self._night.pipeline:
            return PipelineWorkflow(self.database, Pipelines(self.database).get(self._night.pipeline))
        if self._night.sweep is None:
            return None
        return SweepWorkflow(self.database, Sweeps(self.database).get(self._night.sweep))
