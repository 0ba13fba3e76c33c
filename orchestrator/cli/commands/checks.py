"""Commands that look at a job, a script or data."""

import shlex
from typing import Annotated

import typer

import orchestrator
from orchestrator.base.errors import BadInput
from orchestrator.base.wording import counted, printable
from orchestrator.cli.output import AsJson, JobArgument, Settings, console, print_json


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
        show_check(console(), checked)
        if checked.fixable:
            print(printable(f"`orchestrate check {shlex.quote(path)} --fix` mends {checked.fixable} of them."))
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
        print_json({"rows": [each.model_dump(mode="json") for each in previewed]})
    else:
        show_preview(console(), previewed)


def dropped(job: JobArgument, settings: Settings = None, as_json: AsJson = False) -> None:
    """List the rows that are dropped, each with its reason.

    Example: orchestrate data dropped job.yaml
    """
    rows = orchestrator.data_dropped(job, settings or ())
    if as_json:
        print_json({"dropped": [each.model_dump(mode="json") for each in rows]})
        return
    count = 0
    for count, row in enumerate(rows, 1):  # noqa: B007 - the count is for the last line
        relation = "overlaps" if row.reason == "contaminated" else f"{row.reason.replace('_', ' ')} of"
        print(
            printable(
                f"{row.file}:{row.line}: {relation} {row.because_of.file}:{row.because_of.line}: {row.text[:60]!r}"
            )
        )
    print(f"{counted(count, 'row')} dropped.")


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
