"""Checks the stages of a job, and matches each with what earlier launches have done of its work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.spec import Gate, Job
from orchestrator.model.lookup import Model
from orchestrator.run.run import Run
from orchestrator.submit.bundle import work_key
from orchestrator.submit.earlier_runs import result_of
from orchestrator.submit.prepare import CheckedJob, new_id
from orchestrator.workflows.sweeps.draft import choose_metric

Work = Literal["new", "resumed", "finished", "running"]
CheckStage = Callable[[JobFile, Model | None], CheckedJob]
"""Checks a stage that starts from that model, or else from the job's."""
FindRuns = Callable[[str], list[Run]]
"""Lists the runs with a work key that could be taken up, oldest first."""

_DESTINATIONS = {"dir", "hub_repo", "private"}


@dataclass(frozen=True)
class CheckedStage:
    """A stage that has no errors."""

    name: str
    checked: CheckedJob
    gate: Gate
    key: str
    work: Work
    run_id: str
    earlier: Run | None
    """The run that it takes up, unless its work is new."""

    @property
    def job(self) -> Job:
        return self.checked.examined.workload.job

    @property
    def saved_step(self) -> int:
        return self.earlier.saved_step if self.earlier else 0


def check_stages(
    source: JobFile, check: CheckStage, find_runs: FindRuns = lambda _: [], *, repeats_last: bool = False
) -> list[CheckedStage]:
    """Check each stage on the model that the one before will leave. Raises `BadInput` with the mistakes of all.

    A stage's key holds the id of the run that it starts from, so all stages after a changed one are new too.
    """
    stages = []
    mistakes: list[Mistake] = []
    model = None
    for stage_source in source.stages:
        is_last = stage_source is source.stages[-1]
        job = stage_source.job
        if not is_last:
            # The next stage goes on from the adapter, which nobody else has to load.
            job = job.changed("output.merge", job.output.merge)
        try:
            checked = check(stage_source.with_job(job), model)
            gate = job.gate.but(metrics=tuple(_gate_metrics(checked)))
        except BadInput as bad:
            mistakes += bad.mistakes
            continue
        examined = checked.examined
        key = work_key(examined.workload, examined.code, source.path)
        candidates = [] if is_last and repeats_last else find_runs(key)
        work, earlier = _choose_earlier_run(examined.workload.job, candidates)
        stage = CheckedStage(
            stage_source.stage or "", checked, gate, key, work, earlier.id if earlier else new_id(), earlier
        )
        stages.append(stage)
        model = result_of(stage.run_id, examined.workload, has_base=False)
    refuse(dict.fromkeys(mistakes))
    return stages


def _gate_metrics(checked: CheckedJob) -> Iterator[str]:
    source, workload = checked.examined.source, checked.examined.workload
    for metric in workload.job.gate.metrics:
        try:
            yield choose_metric(source, workload, metric, "gate.metrics")
        except BadInput as bad:
            (mistake,) = bad.mistakes
            fix = f"{mistake.fix}, or give stage {source.stage} a gate of its own"
            raise BadInput(Mistake(mistake.problem, fix, mistake.file, mistake.line, mistake.key)) from None


def _choose_earlier_run(job: Job, runs: list[Run]) -> tuple[Work, Run | None]:
    usable = [run for run in reversed(runs) if _makes_the_outputs(run.job, job)]
    for run in usable:
        if run.state == "succeeded":
            return "finished", run
    for run in runs:
        if not run.at_rest:
            return "running", run
    for run in usable:
        if run.saved_step:
            return "resumed", run
    return "new", None


def _makes_the_outputs(earlier: Job, wanted: Job) -> bool:
    """Tell whether an earlier run's machine makes all that is wanted of the result, such as a merge."""
    made = earlier.output.model_dump()
    asked_for = wanted.output.model_dump(exclude=_DESTINATIONS, exclude_defaults=True)
    return all(made.get(name) == value for name, value in asked_for.items())
