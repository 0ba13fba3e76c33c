"""`fetch`, `metrics` and `publish`: get at what a run has produced."""

from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.options import AsJson, RunArgument
from orchestrator.cli.output import console, print_json


def fetch(
    run: RunArgument,
    to: Annotated[str | None, typer.Option(metavar="FOLDER", help="Default: the job's output.dir.")] = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="The weights of that step, if they were kept.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The weights that scored best along the way.")] = False,
    as_json: AsJson = False,
) -> None:
    """Copy a run's result from the store.

    Example: orchestrate fetch quickstart --to adapter
    """
    from orchestrator.cli.views.results import show_fetched

    fetched = orchestrator.fetch(run, to, step=step, best=best)
    if as_json:
        print_json(fetched)
    else:
        show_fetched(fetched, is_chosen=best or step is not None)


def metrics(
    run: RunArgument,
    tensorboard: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write them there for TensorBoard, beside other runs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's loss, reward and scores, step by step.

    Example: orchestrate metrics quickstart --tensorboard boards
    """
    from orchestrator.cli.views.results import show_metrics, show_tensorboard_command

    entries = orchestrator.metrics(run)
    if tensorboard and entries:
        folder = orchestrator.write_tensorboard(run, tensorboard)
        show_tensorboard_command(console(as_json), folder)
    elif not as_json:
        show_metrics(console(), entries)
    if as_json:
        print_json({"metrics": entries})


def publish(
    run: RunArgument,
    repo: Annotated[str | None, typer.Option(metavar="NAMESPACE/NAME", help="Default: output.hub_repo.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Allow a repository that anyone can read.")] = False,
    as_json: AsJson = False,
) -> None:
    """Push a run's result to the Hugging Face Hub, without training again.

    Example: orchestrate publish quickstart --repo acme/support
    """
    from orchestrator.cli.views.results import show_publication

    publication = orchestrator.publish(run, repo, public=public)
    if as_json:
        print_json(publication)
    else:
        show_publication(publication)
