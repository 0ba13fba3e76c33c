"""The pages of pipelines: a list of them, and one with its stages."""

from collections.abc import Sequence

from orchestrator.base.wording import dollars
from orchestrator.reports.page import Heading, Page, Table, Text, run_cell, state_cell
from orchestrator.reports.wording import (
    SCORE_HEADER,
    format_cost,
    format_progress,
    format_stage_cost,
    format_time,
    score_rows,
)
from orchestrator.workflows.pipelines.workflow import PipelineStatus


def pipelines_table(pipelines: Sequence[PipelineStatus]) -> Table:
    """Make a table of pipelines."""
    rows = [
        (
            run_cell(pipeline.id),
            pipeline.name,
            state_cell(pipeline.state),
            format_cost(pipeline),
            format_time(pipeline.created_at),
            ", ".join(stage.name for stage in pipeline.stages),
        )
        for pipeline in pipelines
    ]
    return Table(("pipeline", "name", "state", "cost", "started", "stages"), rows, right=(3,))


def pipeline_page(pipeline: PipelineStatus) -> Page:
    """Lay out a pipeline's stages, with their costs and scores."""
    state = "is running" if pipeline.state == "running" else pipeline.state
    cost = f"It has cost {format_cost(pipeline)}"
    if pipeline.budget:
        cost += f" of a budget of {dollars(pipeline.budget)}"
    page = Page(f"Pipeline {pipeline.id} ({pipeline.name}) {state}", f"{cost}.")
    if pipeline.message:
        page.blocks.append(Text(pipeline.message, "warning"))
    stages = [
        (
            stage.name,
            run_cell(stage.id),
            state_cell(stage.standing),
            format_progress(stage),
            format_stage_cost(stage),
        )
        for stage in pipeline.stages
    ]
    page.blocks.append(Table(("stage", "run", "state", "step", "cost"), stages, right=(3, 4)))
    scores = [(stage.name, *row) for stage in pipeline.stages for row in score_rows(stage.scores)]
    if scores:
        page.blocks.extend((Heading("Scores"), Table(("stage", *SCORE_HEADER), scores, right=range(2, 6))))
    if pipeline.delivered:
        page.blocks.append(Text(f"The result is in {pipeline.output_dir}"))
    return page
