"""What mends a stage, where that depends on the rest of its pipeline."""

import math
from datetime import datetime

from orchestrator.run.explanation import Explanation, explain, relaunch
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.records import EndReason
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines


def explain_any_run(database: Database, run: Run, now: datetime) -> Explanation:
    """Explain a run, which may be a stage."""
    pipeline = Pipelines(database).find(run.pipeline) if run.pipeline else None
    return explain_stage(pipeline, run, now) if pipeline else explain(run, now)


def explain_stage(pipeline: Pipeline, run: Run, now: datetime) -> Explanation:
    """Explain a stage. One that the pipeline's budget has stopped is given half as much again as the rest needs."""
    why = explain(run, now)
    if run.cause is not EndReason.BUDGET or not run.usd_to_finish or run.removed or why.undeleted:
        return why
    later_usd = sum(stage.later_stages_usd for stage in pipeline.stages if stage.run == run.id)
    needed_usd = math.ceil(150 * (run.usd_to_finish + later_usd)) / 100
    if not pipeline.budget or needed_usd <= pipeline.budget:
        return why
    advice = "Launch its pipeline again with a budget that covers the rest. No saved step is paid for twice."
    return why.but(advice=advice, command=relaunch(run, f"limits.budget={needed_usd}"))
