"""Commands for many runs of one job."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

import orchestrator
from orchestrator.base.errors import OrchestrateError
from orchestrator.cli.output import INTERRUPTED, AsJson, JobArgument, Rehearse, Settings, Yes, console, print_json

if TYPE_CHECKING:
    from orchestrator import SweepStatus

GridOption = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try for a key. Repeatable.")]
MetricOption = Annotated[str | None, typer.Option(help="A held-out score. Default: the method's.")]


def sweep(
    job: JobArgument,
    grid: GridOption = None,
    settings: Settings = None,
    seeds: Annotated[str | None, typer.Option(metavar="0,1", help="Repeat each setting with these seeds.")] = None,
    budget: Annotated[str | None, typer.Option(metavar="USD", help="For all trials together.")] = None,
    parallel: Annotated[str | None, typer.Option(metavar="N", help="Trials at a time.")] = None,
    metric: MetricOption = None,
    early_stop: Annotated[bool | None, typer.Option(help="Stop trials that are clearly losing.")] = None,
    rehearse: Rehearse = False,
    yes: Yes = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once the trials are queued.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the trials and their cost only.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train once for each setting, under one budget, and keep the best.

    Running it again pays for no finished trial. Ctrl-C detaches.

    Example: orchestrate sweep job.yaml --grid train.learning_rate=1e-4,3e-4 --budget 10
    """
    from orchestrator.cli.views.review import review

    flags = {"seeds": seeds, "budget": budget, "parallel": parallel, "metric": metric, "early_stop": early_stop}
    overrides = [*(settings or ()), *(f"sweep.{key}={value}" for key, value in flags.items() if value is not None)]
    if dry_run:
        plan = orchestrator.sweep_plan(job, overrides, grid=grid or (), rehearse=rehearse)
        return print_json(plan) if as_json else review(plan, ask=False, as_json=False)
    asking = partial(review, ask=not yes, as_json=as_json)
    started = orchestrator.sweep(job, overrides, grid=grid or (), rehearse=rehearse, review=asking)
    return show_sweep(started, as_json) if detach else finish_sweep(follow_sweep(started, as_json), as_json)


def compare(
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs, sweeps or job names.")] = None,
    metric: MetricOption = None,
    as_json: AsJson = False,
) -> None:
    """Rank runs by a score and by dollars, and show which settings differ.

    Example: orchestrate compare quickstart --metric loss
    """
    from orchestrator.cli.views.pages import show_page
    from orchestrator.reports.sweep_pages import comparison_page

    compared = orchestrator.compare(runs or (), metric=metric)
    if as_json:
        print_json(compared)
    else:
        show_page(console(), comparison_page(compared))


def follow_sweep(status: "SweepStatus", as_json: bool) -> "SweepStatus":
    from orchestrator.cli.views.live import SweepView

    try:
        with SweepView(console(as_json), status) as view:
            for status in orchestrator.sweep_watch(status.id):  # noqa: B020 - the last status is kept for Ctrl-C
                view.show(status)
    except KeyboardInterrupt:
        show_sweep(status, as_json)
        raise typer.Exit(INTERRUPTED) from None
    return status


def show_sweep(status: "SweepStatus", as_json: bool, *, is_last: bool = True) -> None:
    from orchestrator.cli.views.pages import show_page
    from orchestrator.reports.sweep_pages import sweep_page

    show_page(screen := console(as_json), sweep_page(status))
    if not status.ended_at:
        screen.print(f"\nIt goes on.\n  orchestrate status {status.id} -f\n  orchestrate cancel {status.id}")
    if as_json and is_last:
        print_json(status)


def finish_sweep(status: "SweepStatus", as_json: bool) -> None:
    console(as_json).print()
    show_sweep(status, as_json)
    # A trial that diverges or loses is an answer. One that could not finish is none.
    if status.state != "succeeded" or status.message or any(run.state == "stopped" for run in status.runs):
        raise typer.Exit(OrchestrateError.exit_code)
