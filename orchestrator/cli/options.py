"""The arguments and options that commands of several subjects share."""

from typing import Annotated

import typer

from orchestrator.base.errors import BadInput, Mistake

Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="The job file.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a job key, such as train.steps=10. Repeatable."),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask before spending.")]
Rehearse = Annotated[
    bool, typer.Option("--rehearse", help="Rank the clouds' offers, but train on this machine at no cost.")
]
Remote = Annotated[
    bool | None,
    typer.Option("--remote/--here", help="Use the remote controller, or this computer's. Default: config.yaml's."),
]
FormatOption = Annotated[str | None, typer.Option("--format", metavar="FORMAT", help="html, markdown, csv or json.")]
OutputOption = Annotated[
    str | None, typer.Option("--output", "-o", metavar="FILE", help="Write it there, in the format of its ending.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, the start of it, or a job name.")]
RunsArgument = Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs, sweeps or job names.")]
GridOption = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try for a key. Repeatable.")]
MetricOption = Annotated[str | None, typer.Option(help="A held-out score. Default: the method's.")]
SourceOption = Annotated[str | None, typer.Option(metavar="URL", help="Where pip gets orchestrate from.")]

_FILE_ENDINGS = {"html", "md", "markdown", "csv", "json"}


def choose_format(format: str | None, output: str | None, as_json: bool) -> str | None:
    """Work out a document's format from `--format`, `--output` and `--json`. None means text for the terminal."""
    if not (format or output):
        return "json" if as_json else None
    from orchestrator.reports.documents import read_format

    if format:
        chosen = read_format(format)
        if as_json and chosen != "json":
            raise BadInput(Mistake(f"asks for {chosen}, and --json for JSON", "keep one of them", "--format"))
        return chosen
    if as_json:
        return "json"
    ending = (output or "").rpartition(".")[2].lower()
    if ending not in _FILE_ENDINGS:
        raise BadInput(Mistake("its ending names no format", "pass --format html, markdown, csv or json", "--output"))
    return read_format(ending)
