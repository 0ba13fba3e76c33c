"""Where output, errors and the progress bar go. With `--json`, stdout gets one document and stderr all the rest."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import wraps
from typing import TYPE_CHECKING, Any

import typer

from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.progress import PROGRESS_CALLBACK
from orchestrator.base.wording import counted, printable

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.console import Console

INTERRUPTED = 130
"""The exit code after Ctrl-C."""

BAR_DELAY_S = 0.7
"""Work that is done sooner gets no progress bar."""
BAR_FRAME_S = 0.1
BAR_WIDTH = 24
_CLEAR_LINE = "\x1b[K"


def console(as_json: bool = False) -> "Console":
    """Open the console that views print on: stdout, or stderr with `--json`.

    Markup is off, so that users' text stays text. Off a terminal, no line is wrapped or cut.
    """
    from rich.console import Console

    stream = sys.stderr if as_json else sys.stdout
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 10_000)


def print_line(line: str) -> None:
    """Print text on stdout, without anything that a terminal would obey."""
    print(printable(line))


def print_json(document: "BaseModel | dict[str, Any]") -> None:
    if not isinstance(document, dict):
        document = document.model_dump(mode="json")
    print(json.dumps(document, indent=2))


def print_json_list(key: str, models: "Iterable[BaseModel]") -> None:
    """Print a JSON object whose one key holds the models."""
    print_json({key: [model.model_dump(mode="json") for model in models]})


def print_error(error: OrchestrateError) -> None:
    print(printable(str(error)), file=sys.stderr)
    if isinstance(error, BadInput) and len(error.mistakes) > 1:
        print(f"{counted(len(error.mistakes), 'mistake')}.", file=sys.stderr)


def log_to_stderr() -> None:
    """Show the warnings of a controller that runs in this process, each with its time."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")


def handle_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that it has a progress bar, and our errors become a message and an exit code."""

    @wraps(command)
    def run(**options: Any) -> None:
        try:
            with _progress_bar():
                command(**options)
        except OrchestrateError as error:
            print_error(error)
            if options.get("as_json") or str(options.get("format")).lower() == "json":
                mistakes = error.mistakes if isinstance(error, BadInput) else ()
                print_json({"error": str(error), "mistakes": [asdict(mistake) for mistake in mistakes]})
            raise typer.Exit(error.exit_code) from None

    return run


@contextmanager
def _progress_bar() -> Iterator[None]:
    """Draw the progress of long work on stderr. The cursor stays at the bar's start, and a full bar is wiped."""
    due_at = time.monotonic() + BAR_DELAY_S

    def draw(work: str, share: float) -> None:
        nonlocal due_at
        if share >= 1:
            sys.stderr.write(_CLEAR_LINE)
        elif time.monotonic() >= due_at:
            due_at = time.monotonic() + BAR_FRAME_S
            bar = ("━" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH, "·")
            sys.stderr.write(f"{bar} {share:4.0%} {printable(work)[:45]}{_CLEAR_LINE}\r")
        else:
            return
        sys.stderr.flush()

    token = PROGRESS_CALLBACK.set(draw if sys.stderr.isatty() else None)
    try:
        yield
    finally:
        PROGRESS_CALLBACK.reset(token)
