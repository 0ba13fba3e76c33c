"""`try`, `chat` and `eval`: find out how good a run's result is."""

from functools import partial
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.options import AsJson, Rehearse, RunArgument, Settings, Yes
from orchestrator.cli.output import console, print_json

System = Annotated[
    str | None, typer.Option(metavar="TEXT", help="A system prompt. Default: the one that the run's rows share.")
]
MaxTokens = Annotated[int, typer.Option(min=1, help="The most tokens in one answer.")]


def try_(
    run: RunArgument,
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", help="What to ask.")] = None,
    file: Annotated[
        str | None, typer.Option(metavar="ROWS", help="A data file of prompts, with or without answers.")
    ] = None,
    system: System = None,
    max_tokens: MaxTokens = 256,
    as_json: AsJson = False,
) -> None:
    """Show what the base and the tuned model answer, side by side. They run on this computer.

    Example: orchestrate try quickstart "My order has not arrived."
    """
    from orchestrator.cli.views.judging import show_answers

    tryout = orchestrator.try_prompts(run, prompts or (), file=file, system=system, max_tokens=max_tokens)
    if as_json:
        print_json(tryout)
    else:
        show_answers(console(), tryout.answers)


def chat(
    run: RunArgument,
    base: Annotated[bool, typer.Option("--base", help="Talk to the model that the run started from.")] = False,
    system: System = None,
    max_tokens: MaxTokens = 1024,
    as_json: AsJson = False,
) -> None:
    """Hold a conversation with the tuned model, on this computer.

    Each line is a turn. /clear starts afresh, and Ctrl-D ends it.

    Example: orchestrate chat quickstart
    """
    from orchestrator.cli.views.judging import hold_chat

    with orchestrator.chat(run, base=base, system=system, max_tokens=max_tokens) as model:
        hold_chat(model, as_json)
    if as_json:
        print_json({"messages": model.turns})


def eval_(
    run: RunArgument,
    scorer: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A reward's name, or FILE.py:FUNCTION. Repeatable.")
    ] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A task of lm-evaluation-harness, or FILE.yaml. Repeatable."),
    ] = None,
    settings: Settings = None,
    rent: Annotated[bool, typer.Option("--rent", help="Use the cheapest offer that fits, not this computer.")] = False,
    rehearse: Rehearse = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Score a finished run and its base, and show all their scores.

    Example: orchestrate eval quickstart --scorer exact_match
    """
    from orchestrator.cli.views.judging import review_evaluation, show_scores
    from orchestrator.cli.views.live import follow_run

    scorecard = orchestrator.evaluate(
        run,
        settings or (),
        scorers=scorer or (),
        tasks=task or (),
        rent=rent,
        rehearse=rehearse,
        review=partial(review_evaluation, ask=not yes, as_json=as_json),
        follow=partial(follow_run, as_json=as_json),
    )
    if as_json:
        print_json(scorecard)
    else:
        show_scores(console(), scorecard.scores)
