"""The base beside the tuned model: their answers and their scores. And a conversation with either."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.base.errors import BadInput
from orchestrator.base.wording import printable
from orchestrator.cli.output import console, print_error
from orchestrator.cli.views.tables import INDENT, print_heading, print_table, print_text
from orchestrator.reports.wording import SCORE_HEADER, score_rows
from orchestrator.store.records import Answer, ScorePair

if TYPE_CHECKING:
    from orchestrator import Chat, Plan

WIDEST = 120
"""Off a terminal, the two columns of answers are wrapped to this."""


def show_answers(screen: Console, answers: Sequence[Answer]) -> None:
    """Show each prompt, and under it the two answers in columns."""
    for answer in answers:
        print_heading(screen, answer.prompt)
        table = Table("base", "tuned", box=None, header_style="dim", width=min(screen.width, WIDEST))
        table.padding = (0, 0, 0, len(INDENT))
        for column in table.columns:
            column.ratio = 1
            column.overflow = "fold"
        table.add_row(Text(printable(answer.base)), Text(printable(answer.tuned)))
        for line in screen.render_lines(table, pad=False):
            screen.print("".join(segment.text for segment in line).rstrip(), soft_wrap=True)
        if answer.expected:
            print_text(screen, f"{INDENT}Expected: {answer.expected}", "dim")


def show_scores(screen: Console, scores: Mapping[str, ScorePair]) -> None:
    if scores:
        screen.print()
        print_table(screen, score_rows(scores), SCORE_HEADER, right=[1, 3])
    else:
        print_text(screen, "The run has no scores. --scorer and --task measure some.")


def review_evaluation(plan: "Plan", *, ask: bool, as_json: bool) -> None:
    """Show the plan of an evaluation and ask as a launch does, unless it runs on this computer."""
    from orchestrator.cli.views.review import review_plan

    if any(candidate.rented for candidate in plan.candidates):
        review_plan(plan, ask=ask, as_json=as_json)


def hold_chat(model: "Chat", as_json: bool) -> None:
    """Pass each line of the input to the model, and print its reply as it comes."""
    stream = sys.stderr if as_json else sys.stdout
    is_typed = sys.stdin.isatty() and not as_json
    if is_typed:
        print_text(console(), "The model loads with your first line. /clear starts afresh, and Ctrl-D ends it.", "dim")
    for line in _read_lines(is_typed):
        if line == "/clear":
            model.turns.clear()
            continue
        try:
            model.say(line, lambda piece: print(printable(piece), end="", file=stream, flush=True))
        except BadInput as error:
            if not is_typed:
                raise
            print_error(error)
        print("\n" if is_typed else "", file=stream)


def _read_lines(is_typed: bool) -> Iterator[str]:
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 - it gives input() a history and line editing
    with suppress(EOFError):
        while True:
            line = input("> " if is_typed else "").strip()
            if line:
                yield line
