"""Where output goes. With `--json`, stdout gets one document and everything else goes to stderr."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.progress import METER
from orchestrator.base.wording import counted, printable

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.console import Console

INTERRUPTED = 130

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
FormatOption = Annotated[str | None, typer.Option("--format", metavar="FORMAT", help="html, markdown, csv or json.")]
OutputOption = Annotated[
    str | None, typer.Option("--output", "-o", metavar="FILE", help="Write it there, in the format of its ending.")
]

if TYPE_CHECKING:
    pass
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, the start of it, or a job name.")]

QUIET_S, FRAME_S = 0.7, 0.1
WIDTH = 24


def choose_format(format: str | None, output: str | None, as_json: bool) -> str | None:
    """None is the terminal's."""
    if not (format or output):
        return "json" if as_json else None
    from orchestrator.reports.documents import read_format

    ending = (output or "").rpartition(".")[2].lower()
    if not (format or as_json or ending in {"html", "md", "markdown", "csv", "json"}):
        raise BadInput(Mistake("its ending names no format", "pass --format html, markdown, csv or json", "--output"))
    chosen = read_format(format or ("json" if as_json else ending))
    if as_json and chosen != "json":
        raise BadInput(Mistake(f"asks for {chosen}, and --json for JSON", "keep one of them", "--format"))
    return chosen


def console(as_json: bool = False) -> "Console":
    """Markup is off, so that users' text stays text. Off a terminal, no line is wrapped or cut."""
    from rich.console import Console

    stream = sys.stderr if as_json else sys.stdout
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 10_000)


def print_json(document: "BaseModel | dict[str, Any]") -> None:
    print(json.dumps(document if isinstance(document, dict) else document.model_dump(mode="json"), indent=2))


def print_error(error: OrchestrateError) -> None:
    print(printable(str(error)), file=sys.stderr)
    if isinstance(error, BadInput) and len(error.mistakes) > 1:
        print(f"{counted(len(error.mistakes), 'mistake')}.", file=sys.stderr)


def handle_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Turn our errors into a message and an exit code."""

    @wraps(command)
    def run(**options: Any) -> None:
        try:
            with progress_bar():
                command(**options)
        except OrchestrateError as error:
            print_error(error)
            if options.get("as_json") or str(options.get("format")).lower() == "json":
                mistakes = error.mistakes if isinstance(error, BadInput) else ()
                print_json({"error": str(error), "mistakes": [asdict(mistake) for mistake in mistakes]})
            raise typer.Exit(error.exit_code) from None

    return run


@contextmanager
def progress_bar() -> Iterator[None]:
    """It is drawn on stderr with the cursor left at its start, and wiped when the work is done."""
    due_at = time.monotonic() + QUIET_S

    def draw(work: str, share: float) -> None:
        nonlocal due_at
        if share >= 1:
            sys.stderr.write("\x1b[K")
        elif time.monotonic() >= due_at:
            due_at, done = time.monotonic() + FRAME_S, round(share * WIDTH)
            sys.stderr.write(f"{'━' * done}{'·' * (WIDTH - done)} {share:4.0%} {printable(work)[:45]}\x1b[K\r")
        else:
            return
        sys.stderr.flush()

    token = METER.set(draw if sys.stderr.isatty() else None)
    try:
        yield
    finally:
        METER.reset(token)
