"""A pipeline's plan and status."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer
from rich.console import Console

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.wording import counted, dollars, span
from orchestrator.cli.output import console, print_json
from orchestrator.cli.views.runs import show_hold
from orchestrator.cli.views.tables import print_notes, print_table, print_text, print_warnings
from orchestrator.reports.wording import SCORE_HEADER, format_progress, format_stage_cost, format_time, score_rows

if TYPE_CHECKING:
    from orchestrator.workflows.pipelines.plan import PipelinePlan, PlannedStage
    from orchestrator.workflows.pipelines.workflow import PipelineStatus, StageStatus

_EARLIER_WORK = {"new": "", "resumed": "resumes {}", "finished": "done by {}", "running": "{} is running"}
_STYLES = {"succeeded": "bold green", "failed": "bold red", "stopped": "bold yellow"}


def show_pipeline_plan(screen: Console, plan: "PipelinePlan") -> None:
    """Show the stages that a launch would run, each with its offer, time and cost."""
    total = f"about {dollars(plan.total_usd)} in all ({dollars(plan.usd_low)} to {dollars(plan.usd_high)})"
    print_text(screen, f"{plan.name}: {counted(len(plan.stages), 'stage')}, {total}", "bold")
    limits = f"a budget of {dollars(plan.budget)}" if plan.budget else "no budget"
    if plan.deadline:
        limits += f", and a deadline of {format_time(plan.deadline)}"
    print_text(screen, f"About {span(plan.hours * 3600)}, with {limits}")
    if plan.rehearsal:
        print_text(screen, "REHEARSAL: the stages train on this machine, and nothing is rented.", "yellow")
    screen.print()
    earlier = "earlier work" if any(stage.work != "new" for stage in plan.stages) else ""
    header = ("stage", "method", "steps", "offer", "time", "cost", "gate", earlier)
    print_table(screen, map(_planned_row, plan.stages), header, right=(2, 4, 5))
    print_notes(screen, plan.notes)
    print_warnings(screen, plan.warnings)


def _planned_row(stage: "PlannedStage") -> tuple[str, ...]:
    prediction = (stage.offer, span(stage.hours * 3600), dollars(stage.usd)) if stage.plan else ("", "", "")
    recipe = f"{stage.method.upper()} {stage.settings.tuning}"
    earlier = _EARLIER_WORK[stage.work].format(stage.run)
    return stage.name, recipe, f"{stage.total_steps:,}", *prediction, ", ".join(stage.gate), earlier


def show_pipeline(screen: Console, pipeline: "PipelineStatus") -> None:
    """Show a pipeline's stages, their scores and its cost, and what to type next."""
    for stage in pipeline.stages:
        print_warnings(screen, stage.undeleted)
    state = "is running" if pipeline.state == "running" else pipeline.state
    print_text(screen, f"{pipeline.id} ({pipeline.name}) {state}", _STYLES.get(pipeline.state, "bold"))
    if pipeline.message:
        print_text(screen, pipeline.message)
    screen.print()
    print_table(screen, map(_stage_row, pipeline.stages), ("stage", "run", "state", "step", "cost"), right=(3, 4))
    scores = [(stage.name, *row) for stage in pipeline.stages for row in score_rows(stage.scores)]
    if scores:
        screen.print()
        print_table(screen, scores, ("stage", *SCORE_HEADER), right=(2, 4))
    cost = dollars(pipeline.usd) + (f" of {dollars(pipeline.budget)}" if pipeline.budget else "")
    if pipeline.rehearsal:
        print_text(screen, f"\nREHEARSAL: nothing was rented. This machine's time at these prices is {cost}.")
    else:
        print_text(screen, f"\nIt has cost {cost}.")
    print_text(screen, "\n".join(_next_steps(pipeline)))
    for stage in pipeline.stages:
        show_hold(screen, stage.id, stage.hold, rehearsal=stage.rehearsal)


def _stage_row(stage: "StageStatus") -> tuple[str, ...]:
    return stage.name, stage.id, stage.standing, format_progress(stage), format_stage_cost(stage)


def _next_steps(pipeline: "PipelineStatus") -> Iterator[str]:
    if not pipeline.ended_at:
        yield f"It goes on.\n  orchestrate status {pipeline.id} -f\n  orchestrate cancel {pipeline.id}"
    elif pipeline.stages[-1].removed_at:
        yield f"Its last stage was removed on {pipeline.stages[-1].removed_at.astimezone():%Y-%m-%d at %H:%M}."
    elif pipeline.delivered:
        yield f"The result is in {pipeline.output_dir}"
    elif pipeline.result:
        yield f"`orchestrate fetch {pipeline.result}` gets its result."
    else:
        for stage in pipeline.stages:
            if stage.state in {"failed", "stopped"}:
                yield f"`orchestrate why {stage.id}` says what mends it."
        yield f"`orchestrate resume {pipeline.id}` goes on from here, and `orchestrate fetch RUN` gets any stage."
    if pipeline.url:
        yield f"It is on the Hub at {pipeline.url}"


def report_pipeline(pipeline: "PipelineStatus", as_json: bool) -> None:
    """Show a pipeline as a command's last output, and with `--json` print its document too."""
    show_pipeline(console(as_json), pipeline)
    if as_json:
        print_json(pipeline)


def exit_with_pipeline(pipeline: "PipelineStatus", as_json: bool) -> None:
    """Report a pipeline that was followed, and make the command fail if it has ended without all that was asked."""
    console(as_json).print()
    report_pipeline(pipeline, as_json)
    publication = pipeline.stages[-1].publication
    has_failed_to_merge = publication is not None and bool(publication.error)
    if has_failed_to_merge and publication:
        print_text(console(as_json), publication.error, "yellow")
    if pipeline.ended_at and (pipeline.state != "succeeded" or pipeline.message or has_failed_to_merge):
        raise typer.Exit(OrchestrateError.exit_code)
