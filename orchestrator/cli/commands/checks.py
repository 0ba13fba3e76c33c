"""`check` and `data`: look for mistakes in a job, a script or training data."""

from typing import Annotated

import typer

import orchestrator
from orchestrator.base.errors import BadInput
from orchestrator.cli.options import AsJson, JobArgument, Settings
from orchestrator.cli.output import console, print_json, print_json_list


def check(
    path: Annotated[str, typer.Argument(metavar="JOB|SCRIPT", help="A job file, or a training script in Python.")],
    settings: Settings = None,
    fix: Annotated[bool, typer.Option("--fix", help="Write the safe changes to the script.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find what would stop, waste or silently degrade a run.

    Example: orchestrate check job.yaml
    """
    from orchestrator.cli.views.checks import show_check

    checked = orchestrator.check(path, settings or (), fix=fix)
    if as_json:
        print_json(checked)
    else:
        show_check(console(), checked, path)
    if checked.errors:
        raise typer.Exit(BadInput.exit_code)


def preview(
    job: JobArgument,
    settings: Settings = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to show.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Show which tokens of the first rows are trained.

    Example: orchestrate data preview job.yaml --rows 1
    """
    from orchestrator.cli.views.checks import show_preview

    previewed = orchestrator.data_preview(job, settings or (), rows=rows)
    if as_json:
        print_json_list("rows", previewed)
    else:
        show_preview(console(), previewed)


def dropped(job: JobArgument, settings: Settings = None, as_json: AsJson = False) -> None:
    """List the rows that are dropped, each with its reason.

    Example: orchestrate data dropped job.yaml
    """
    from orchestrator.cli.views.checks import show_dropped_rows

    rows = orchestrator.data_dropped(job, settings or ())
    if as_json:
        print_json_list("dropped", rows)
    else:
        show_dropped_rows(rows)


def overlap(
    a: Annotated[str, typer.Argument(help="The rows to search, such as training data.")],
    b: Annotated[str, typer.Argument(help="The questions to look for, such as a benchmark's.")],
    column: Annotated[str | None, typer.Option(help="The questions' column, if its name is not a usual one.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find the questions of B that share 13 words with a row of A.

    Example: orchestrate data overlap train.jsonl test.jsonl
    """
    from orchestrator.cli.views.checks import show_overlap

    found = orchestrator.data_overlap(a, b, column=column)
    if as_json:
        print_json(found)
    else:
        show_overlap(console(), found)
