"""Commands that start, follow and end runs."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

import orchestrator
from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.wording import printable
from orchestrator.cli.commands.sweeps import finish_sweep, follow_sweep, show_sweep
from orchestrator.cli.output import (
    INTERRUPTED,
    AsJson,
    JobArgument,
    Rehearse,
    RunArgument,
    Settings,
    Yes,
    console,
    print_json,
)

if TYPE_CHECKING:
    from orchestrator import DryRun, Plan, RunStatus


Detach = Annotated[bool, typer.Option("--detach", "-d", help="Return at the machine's first heartbeat.")]


def launch(
    job: JobArgument,
    settings: Settings = None,
    rehearse: Rehearse = False,
    preempt_at: Annotated[
        list[int] | None,
        typer.Option(metavar="STEP", help="Take the machine away at this step, with notice. Repeatable."),
    ] = None,
    kill_at: Annotated[
        list[int] | None, typer.Option(metavar="STEP", help="Take it away without notice. Repeatable.")
    ] = None,
    yes: Yes = False,
    detach: Detach = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be sent, and start nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train on the cheapest offer that fits, and follow the run.

    Ctrl-C detaches, and the run goes on.

    Example: orchestrate launch job.yaml --rehearse --preempt-at 12
    """
    if dry_run:
        _show_dry_run(orchestrator.dry_run(job, settings or (), rehearse=rehearse), as_json)
        return
    review = partial(_review, ask=not yes, as_json=as_json)
    run = orchestrator.launch(
        job,
        settings or (),
        rehearse=rehearse,
        preempt_at=preempt_at or (),
        kill_at=kill_at or (),
        review=review,
    )
    _finish(follow_run(run, as_json, detach=detach), as_json)


def status(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run or a sweep. Default: list all runs.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Show the run live until it comes to rest.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a run, or list them all.

    Example: orchestrate status quickstart
    """
    from orchestrator.cli.views.runs import show_run, show_runs

    if run is None:
        if follow:
            raise BadInput(Mistake("needs a run", "write orchestrate status RUN --follow", "--follow"))
        runs = orchestrator.runs()
        if as_json:
            print_json({"runs": [each.model_dump(mode="json") for each in runs]})
        else:
            show_runs(console(), runs)
    elif _is_a_sweep(run):
        found = orchestrator.sweep_status(run)
        if follow:
            finish_sweep(follow_sweep(found, as_json), as_json)
        else:
            show_sweep(found, as_json)
    elif follow:
        _finish(follow_run(orchestrator.status(run), as_json), as_json)
    elif as_json:
        print_json(orchestrator.status(run))
    else:
        show_run(console(), orchestrator.status(run))


def logs(
    run: RunArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run comes to rest.")] = False,
    attempt: Annotated[int | None, typer.Option(help="Only this attempt.")] = None,
    tail: Annotated[int | None, typer.Option(help="Only the last lines, this many.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print what a run's machines printed.

    Example: orchestrate logs quickstart -f
    """
    lines = orchestrator.logs(run, attempt=attempt, follow=follow, tail=tail)
    if as_json:
        # Line by line, since a log may not fit into memory. The first is read before anything is printed.
        first = next(lines, None)
        print('{"lines": [' + (json.dumps(first._asdict()) if first else ""), end="")
        for line in lines:
            print(",\n" + json.dumps(line._asdict()), end="")
        print("]}")
        return
    shown = attempt
    for line in lines:
        if line.attempt != shown:
            print(f"--- attempt {(shown := line.attempt)} ---")
        print(printable(line.text))


def cancel(
    run: RunArgument,
    now: Annotated[bool, typer.Option("--now", help="Delete the machine without waiting for a save.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save a run or a sweep, stop it and delete its machines.

    Example: orchestrate cancel quickstart
    """
    if _is_a_sweep(run):
        show_sweep(follow_sweep(orchestrator.sweep_cancel(run, now=now), as_json), as_json)
        return
    asked = orchestrator.cancel(run, now=now)
    if not asked.at_rest and not now:
        console(as_json).print(f"Saving first. `orchestrate cancel {asked.id} --now` does not wait for that.")
    _report(follow_run(asked, as_json, events_told=len(asked.events)), as_json)


def resume(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, or the address of its store, to take it over.")],
    settings: Settings = None,
    yes: Yes = False,
    detach: Detach = False,
    as_launched: Annotated[
        bool, typer.Option("--as-launched", help="Finish the run as it was launched, though its files have changed.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Continue a failed, cancelled or stopped run from its checkpoint.

    Example: orchestrate resume quickstart --set limits.budget=10
    """
    review = partial(_review, ask=not yes, as_json=as_json)
    resumed = orchestrator.resume(run, settings or (), review=review, as_launched=as_launched)
    told = max(
        (number for number, event in enumerate(resumed.events) if event.kind == "resumed"), default=len(resumed.events)
    )
    _finish(follow_run(resumed, as_json, detach=detach, events_told=told), as_json)


def _is_a_sweep(reference: str) -> bool:
    if not reference.lower().startswith("sweep-"):
        return False
    from orchestrator.api.sweeps import is_a_sweep

    return is_a_sweep(reference)


def _show_dry_run(dry_run: "DryRun", as_json: bool) -> None:
    if as_json:
        print_json(dry_run)
        return
    _review(dry_run.plan, ask=False, as_json=False)
    print(f"Nothing was started. A launch would make these calls to {dry_run.provider}:")
    print_json({"requests": dry_run.requests})


def _review(plan: "Plan", *, ask: bool, as_json: bool) -> None:
    from orchestrator.cli.views.review import review

    review(plan, ask=ask, as_json=as_json)


def follow_run(run: "RunStatus", as_json: bool, *, detach: bool = False, events_told: int = 0) -> "RunStatus":
    from orchestrator.cli.views.live import RunView

    screen = console(as_json)
    try:
        with RunView(screen, run, events_told) as view:
            for run in orchestrator.watch(run.id):  # noqa: B020 - the last status is kept for Ctrl-C
                view.show(run)
                if detach and run.phase not in {"placing", "booting", None}:
                    break
    except KeyboardInterrupt:
        _report(run, as_json)
        raise typer.Exit(INTERRUPTED) from None
    return run


def _report(run: "RunStatus", as_json: bool) -> None:
    from orchestrator.cli.views.runs import show_run

    screen = console(as_json)
    screen.print()
    if run.at_rest:
        show_run(screen, run)
    elif run.phase == "cancelling":
        screen.print(f"Detached. Run {run.id} is still being cancelled.")
    else:
        screen.print(f"Detached. Run {run.id} goes on.")
        screen.print(f"  orchestrate status {run.id} -f\n  orchestrate logs {run.id} -f\n  orchestrate cancel {run.id}")
    if as_json:
        print_json(run)


def _finish(run: "RunStatus", as_json: bool) -> None:
    _report(run, as_json)
    is_done = run.delivered or run.replaced_by or (run.held_back and run.state == "succeeded")
    if run.at_rest and (not is_done or (run.publication and run.publication.error)):
        raise typer.Exit(OrchestrateError.exit_code)


def why(run: RunArgument, as_json: AsJson = False) -> None:
    """Say why a run ended or is held up, what it has cost, and what mends it.

    Example: orchestrate why quickstart
    """
    from orchestrator.cli.views.runs import show_explanation

    explanation = orchestrator.why(run)
    if as_json:
        print_json(explanation)
    else:
        show_explanation(console(), explanation)
