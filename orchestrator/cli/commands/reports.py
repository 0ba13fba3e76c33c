"""Commands for what runs have cost."""

from contextlib import suppress
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.output import AsJson, FormatOption, OutputOption, choose_format, console

RUNS_SHOWN = 10


def report(
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs, sweeps or job names.")] = None,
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
    from orchestrator.cli.views.pages import show_page, write_document
    from orchestrator.reports.cost_pages import cost_page

    chosen = choose_format(format, output, as_json)
    made = orchestrator.report(runs or (), since=since, until=until, by=by, rehearsals=rehearsals)
    if chosen:
        write_document(orchestrator.render(made, chosen, everything=everything), chosen, output)
    else:
        show_page(console(), cost_page(made, len(made.runs) if everything else RUNS_SHOWN))


def dashboard(
    port: Annotated[int, typer.Option(help="On 127.0.0.1; 0 takes any that is free.")] = 8765,
    browse: Annotated[bool, typer.Option("--open", help="Open it in a browser.")] = False,
) -> None:
    """Serve costs, runs, logs, sweeps and schedules, live and read-only.

    Example: orchestrate dashboard --open
    """
    with orchestrator.dashboard(port) as served, suppress(KeyboardInterrupt):
        print(f"The dashboard is at {served.url}  Ctrl-C ends it.")
        if browse:
            typer.launch(served.opening_page().as_uri())
        served.wait()
