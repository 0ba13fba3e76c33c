"""`launch`, `status`, `logs`, `cancel`, `resume` and `why`: start, follow and end runs."""

import shlex
import sys
from functools import partial
from typing import Annotated, Any

import typer

import orchestrator
from orchestrator.base.errors import BadInput, Mistake
from orchestrator.cli.options import AsJson, JobArgument, Rehearse, Remote, RunArgument, Settings, Yes
from orchestrator.cli.output import console, print_json

Detach = Annotated[bool, typer.Option("--detach", "-d", help="Return at the machine's first heartbeat.")]
PAGE = 50


def launch(
    job: JobArgument,
    settings: Settings = None,
    rehearse: Rehearse = False,
    remote: Remote = None,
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

    A job with stages is trained one stage after another. Ctrl-C detaches, and the run goes on.

    Example: orchestrate launch job.yaml --rehearse --preempt-at 12
    """
    from orchestrator.cli.views.live import follow_pipeline, follow_run
    from orchestrator.cli.views.pipelines import exit_with_pipeline
    from orchestrator.cli.views.review import review_plan, show_dry_run
    from orchestrator.cli.views.runs import exit_with_run
    from orchestrator.job.load import has_stages
    from orchestrator.run.status import RunStatus

    is_pipeline = has_stages(job, settings or ())
    if dry_run:
        preview = orchestrator.pipeline_dry_run if is_pipeline else orchestrator.dry_run
        show_dry_run(preview(job, settings or (), rehearse=rehearse, remote=remote), as_json)
        return
    start = orchestrator.pipeline if is_pipeline else orchestrator.launch
    started = start(
        job,
        settings or (),
        rehearse=rehearse,
        remote=remote,
        preempt_at=preempt_at or (),
        kill_at=kill_at or (),
        review=partial(review_plan, ask=not yes, as_json=as_json),
    )
    if isinstance(started, RunStatus):
        exit_with_run(follow_run(started, as_json, detach=detach), as_json)
    else:
        exit_with_pipeline(follow_pipeline(started, as_json, detach=detach), as_json)


def status(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run, pipeline or sweep. Default: list all runs.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Show the run live until it comes to rest.")] = False,
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A part of the job's name, or the start of an id.")
    ] = None,
    state: Annotated[
        list[str] | None, typer.Option(metavar="STATE", help="Such as running, or failed,stopped.")
    ] = None,
    tag: Annotated[list[str] | None, typer.Option(metavar="KEY[=VALUE]", help="A tag that it has. Repeatable.")] = None,
    model: Annotated[str | None, typer.Option(metavar="TEXT", help="A part of the model's name.")] = None,
    provider: Annotated[str | None, typer.Option(metavar="NAME", help="A provider that it has run on.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Launched since, such as 2026-11-01 or 7d.")] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Launched until. A day or a month counts whole.")
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="date, name, state, model, provider, cost or tag:KEY. -KEY reverses it."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", help=f"Runs on a page. Default: all, or {PAGE} on a terminal.")
    ] = None,
    page: Annotated[int | None, typer.Option(metavar="N", help="Which page.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="List all runs on one page.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a run, or list and search them all.

    The options from --name to --all are for the list.

    Example: orchestrate status --state failed --since 7d
    """
    filters = {"name": name, "state": state, "tag": tag, "model": model, "provider": provider}
    options = filters | {"since": since, "until": until, "sort": sort, "limit": limit, "page": page}
    given = {key: value for key, value in options.items() if value is not None}
    if run is None:
        if follow:
            raise BadInput(Mistake("needs a run", "write orchestrate status RUN --follow", "--follow"))
        _list_runs(given, everything, as_json)
    elif given or everything:
        fix = f"leave it out, or list runs with --name {shlex.quote(run)}"
        raise BadInput(Mistake("is for a list, and a run is named", fix, f"--{next(iter(given), 'all')}"))
    elif _is_a_sweep(run):
        _sweep_status(run, follow, as_json)
    elif _is_a_pipeline(run):
        _pipeline_status(run, follow, as_json)
    else:
        _run_status(run, follow, as_json)


def _list_runs(options: dict[str, Any], everything: bool, as_json: bool) -> None:
    from orchestrator.cli.views.runs import show_runs

    has_pages = bool(options.keys() & {"limit", "page"})
    if everything and has_pages:
        raise BadInput(Mistake("has no pages", "leave out either it, or --limit and --page", "--all"))
    # A program that reads the list gets all of it, unless it asks for pages.
    if has_pages or (sys.stdout.isatty() and not as_json and not everything):
        options = {"limit": PAGE} | options
    found = orchestrator.search_runs(**options)
    if "sort" not in options:
        found = found.but(runs=found.runs[::-1])
    if as_json:
        print_json(found)
    else:
        show_runs(console(), found, has_filters=bool(options.keys() - {"sort", "limit", "page"}))


def _run_status(reference: str, follow: bool, as_json: bool) -> None:
    from orchestrator.cli.views.runs import exit_with_run, show_run

    run = orchestrator.status(reference)
    if follow:
        from orchestrator.cli.views.live import follow_run

        exit_with_run(follow_run(run, as_json), as_json)
    elif as_json:
        print_json(run)
    else:
        show_run(console(), run)


def _sweep_status(reference: str, follow: bool, as_json: bool) -> None:
    from orchestrator.cli.views.live import follow_sweep
    from orchestrator.cli.views.sweeps import exit_with_sweep, report_sweep

    sweep = orchestrator.sweep_status(reference)
    if follow:
        exit_with_sweep(follow_sweep(sweep, as_json), as_json)
    else:
        report_sweep(sweep, as_json)


def _pipeline_status(reference: str, follow: bool, as_json: bool) -> None:
    from orchestrator.cli.views.live import follow_pipeline
    from orchestrator.cli.views.pipelines import exit_with_pipeline, report_pipeline

    pipeline = orchestrator.pipeline_status(reference)
    if follow:
        exit_with_pipeline(follow_pipeline(pipeline, as_json), as_json)
    else:
        report_pipeline(pipeline, as_json)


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
    from orchestrator.cli.views.logs import print_log, print_log_as_json

    lines = orchestrator.logs(run, attempt=attempt, follow=follow, tail=tail)
    if as_json:
        print_log_as_json(lines)
    else:
        print_log(lines, attempt)


def cancel(
    run: RunArgument,
    now: Annotated[bool, typer.Option("--now", help="Delete the machine without waiting for a save.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save a run, pipeline or sweep, stop it and delete its machines.

    Example: orchestrate cancel quickstart
    """
    from orchestrator.cli.views.live import follow_cancellation, follow_pipeline, follow_sweep
    from orchestrator.cli.views.pipelines import report_pipeline
    from orchestrator.cli.views.runs import report_run
    from orchestrator.cli.views.sweeps import report_sweep

    if _is_a_sweep(run):
        sweep = orchestrator.sweep_cancel(run, now=now)
        report_sweep(follow_sweep(sweep, as_json), as_json)
    elif _is_a_pipeline(run):
        pipeline = orchestrator.pipeline_cancel(run, now=now)
        report_pipeline(follow_pipeline(pipeline, as_json), as_json)
    else:
        cancelled = orchestrator.cancel(run, now=now)
        report_run(follow_cancellation(cancelled, as_json, saves_first=not now), as_json)


def resume(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, or the address of its store, to take it over.")],
    settings: Settings = None,
    yes: Yes = False,
    detach: Detach = False,
    as_launched: Annotated[
        bool, typer.Option("--as-launched", help="Finish the run as it was launched, though its files have changed.")
    ] = False,
    new_code: Annotated[
        bool, typer.Option("--new-code", help="Go on with your rewards or scripts as they are now.")
    ] = False,
    remote: Annotated[
        bool | None, typer.Option("--remote/--here", help="Move it to the remote controller, or to this computer's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Continue a failed, cancelled or stopped run or pipeline.

    A finished run goes on as a new one, if --set raises train.steps or train.epochs.

    Example: orchestrate resume quickstart --set limits.budget=10
    """
    from orchestrator.cli.views.live import follow_pipeline, follow_resumed_run
    from orchestrator.cli.views.pipelines import exit_with_pipeline
    from orchestrator.cli.views.review import review_plan
    from orchestrator.cli.views.runs import exit_with_run

    review = partial(review_plan, ask=not yes, as_json=as_json)
    # These options are about the run of one stage.
    if not (new_code or as_launched or remote is not None) and "://" not in run and _is_a_pipeline(run):
        pipeline = orchestrator.pipeline_resume(run, settings or (), review=review)
        exit_with_pipeline(follow_pipeline(pipeline, as_json, detach=detach), as_json)
        return
    resumed = orchestrator.resume(
        run, settings or (), review=review, as_launched=as_launched, new_code=new_code, remote=remote
    )
    resumed = follow_resumed_run(resumed, as_json, detach=detach)
    exit_with_run(resumed, as_json)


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


def _is_a_pipeline(reference: str) -> bool:
    from orchestrator.control.clients import Clients
    from orchestrator.workflows.pipelines.record import Pipelines

    return Pipelines(Clients().view(refreshed=False)).find(reference) is not None


def _is_a_sweep(reference: str) -> bool:
    # Most references name a run, and need not load the code of sweeps.
    if not reference.lower().startswith("sweep-"):
        return False
    from orchestrator.api.sweeps import is_a_sweep

    return is_a_sweep(reference)
