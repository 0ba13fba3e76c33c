"""`report` and `dashboard`: show what runs have cost."""

from contextlib import suppress
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.options import AsJson, FormatOption, OutputOption, RunsArgument, choose_format
from orchestrator.cli.output import console


def report(
    runs: RunsArgument = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 2026-11-01, 2026-11 or 7d.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="A day or a month counts whole.")] = None,
    by: Annotated[str, typer.Option(help="provider, gpu, job, day or tag:KEY.")] = "provider",
    rehearsals: Annotated[bool, typer.Option("--rehearsals", help="Count rehearsals too.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="List every run, not only the newest.")] = False,
    format: FormatOption = None,
    output: OutputOption = None,
    as_json: AsJson = False,
) -> None:
    """Show where the dollars went, and what the work would have cost elsewhere.

    Example: orchestrate report --since 30d --by job --output costs.html
    """
    from orchestrator.cli.views.pages import show_report, write_document

    chosen_format = choose_format(format, output, as_json)
    costs = orchestrator.report(runs or (), since=since, until=until, by=by, rehearsals=rehearsals)
    if chosen_format:
        document = orchestrator.render(costs, chosen_format, everything=everything)
        write_document(document, chosen_format, output)
    else:
        show_report(console(), costs, everything=everything)


def dashboard(
    port: Annotated[int, typer.Option(help="On 127.0.0.1; 0 takes any that is free.")] = 8765,
    browse: Annotated[bool, typer.Option("--open", help="Open it in a browser.")] = False,
) -> None:
    """Serve costs, runs, logs, sweeps and schedules, live and read-only.

    Example: orchestrate dashboard --open
    """
    from orchestrator.cli.views.pages import show_dashboard

    with orchestrator.dashboard(port) as served, suppress(KeyboardInterrupt):
        show_dashboard(served, browse=browse)
        served.wait()
