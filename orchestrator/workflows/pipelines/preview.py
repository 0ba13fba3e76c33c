"""`plan` and `check` for a job with stages. Neither needs an account."""

from functools import partial
from typing import Any

from orchestrator.base.errors import NoOffer
from orchestrator.control.clients import Clients
from orchestrator.job.load import JobFile
from orchestrator.model.lookup import Model
from orchestrator.planning.checks.finding import error
from orchestrator.planning.checks.job import Check
from orchestrator.planning.examine import examine
from orchestrator.run.run import Run
from orchestrator.store.records import utc_now
from orchestrator.submit.checking import check_examined
from orchestrator.submit.earlier_runs import find_earlier_result
from orchestrator.submit.prepare import CheckedJob
from orchestrator.submit.pricing import plan_job, trains_here
from orchestrator.workflows.pipelines.plan import PipelinePlan, plan_pipeline
from orchestrator.workflows.pipelines.record import Pipelines
from orchestrator.workflows.pipelines.stages import CheckedStage, check_stages


def preview_pipeline(source: JobFile) -> PipelinePlan:
    """Price the stages on all offers, whether or not they could be launched now."""
    return _plan(source, examine_stages(source))


def check_pipeline(source: JobFile) -> Check:
    """Find what would stop, waste or degrade any stage, and whether all fit the limits together."""
    stages = examine_stages(source)
    checks = {stage.name: check_examined(stage.checked.examined, held_back=True) for stage in stages}
    findings = [finding for check in checks.values() for finding in check.findings]
    try:
        _plan(source, stages)
    except NoOffer as no_offer:
        findings.append(
            error(source.mistake("stages", no_offer.problem, no_offer.fix or "`orchestrate plan` says why"))
        )
    return Check(
        findings=tuple(sorted(dict.fromkeys(findings), key=lambda finding: finding.severity)),
        notes=tuple(dict.fromkeys(note for check in checks.values() for note in check.notes)),
        stages={name: check.but(findings=(), notes=()) for name, check in checks.items()},
    )


def examine_stages(source: JobFile) -> list[CheckedStage]:
    """Open each stage's model, data and code, without the checks of a launch."""
    cache: dict[str, Any] = {}

    def examine_stage(stage: JobFile, model: Model | None) -> CheckedJob:
        return CheckedJob(examine(stage, cache=cache, model=model or find_earlier_result(stage)), Check(findings=()))

    return check_stages(source, examine_stage, partial(_real_runs, source))


def pipeline_trains_here(source: JobFile, *, rehearsal: bool = False) -> bool:
    """Whether any stage may train on its controller's computer."""
    return any(trains_here(stage.job, rehearsal=rehearsal) for stage in source.stages or [source])


def _real_runs(source: JobFile, key: str) -> list[Run]:
    client = Clients().choose(trains_here=pipeline_trains_here(source))
    runs = Pipelines(client.database).runs_for_key(key) if client.has_database else []
    return [run for run in runs if not run.rehearsal and run.cause != "adopted"]


def _plan(source: JobFile, stages: list[CheckedStage]) -> PipelinePlan:
    return plan_pipeline(source, stages, lambda stage, examined: plan_job(examined, stage.saved_step), utc_now())
