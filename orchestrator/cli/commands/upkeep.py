"""`setup`, `doctor`, `rm`, `gc` and `recover`: look after accounts, machines, stores and the database."""

from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.options import AsJson
from orchestrator.cli.output import console, print_json


def setup(
    context: typer.Context,
    provider: Annotated[str, typer.Argument(metavar="PROVIDER", help="One of those that `doctor` lists.")],
    as_json: AsJson = False,
) -> None:
    """Prepare a cloud account. It can be run again.

    Example: orchestrate setup aws --region us-east-1 --region us-east-2
    """
    from orchestrator.cli.views.upkeep import show_setup_step

    steps: list[str] = []

    def say(step: str) -> None:
        steps.append(step)
        show_setup_step(step, as_json)

    orchestrator.setup(provider, say=say, **context.obj)
    if as_json:
        print_json({"steps": steps})


def doctor(
    notify: Annotated[bool, typer.Option("--notify", help="Send each target of notifications a message.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check accounts, quotas and the store, and say what to mend.

    Example: orchestrate doctor
    """
    from orchestrator.cli.views.upkeep import show_diagnosis

    diagnosis = orchestrator.doctor(notify=notify)
    show_diagnosis(console(as_json), diagnosis)
    if as_json:
        print_json(diagnosis)
    if not diagnosis.ready:
        raise typer.Exit(1)


def rm(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, sweeps or pipelines.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also a run that is going, is needed, or has the only copy of its result.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Delete a run's files from the store. Its record and its costs stay.

    Example: orchestrate rm k3x9qd
    """
    from orchestrator.cli.views.storage import review_removal, show_removed

    screen = console(as_json)
    removed = orchestrator.rm(runs, force=force, review=lambda doomed: review_removal(screen, doomed, ask=not yes))
    show_removed(screen, removed)
    if as_json:
        print_json(removed)
    if any(run.problem for run in removed.runs):
        raise typer.Exit(1)


def gc(
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Delete leaked machines and expired files without asking.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Delete machines that no run is using, and show what the store holds.

    Example: orchestrate gc --yes
    """
    from orchestrator.cli.views.storage import confirm_freeing, show_storage
    from orchestrator.cli.views.upkeep import confirm_deletion, count_leaked, show_inventory

    inventory = orchestrator.gc(delete=lambda leaked: yes or confirm_deletion(leaked), free=yes or confirm_freeing)
    show_inventory(console(as_json), inventory)
    show_storage(console(as_json), inventory)
    if as_json:
        print_json(inventory)
    if count_leaked(inventory) or inventory.unknown:
        raise typer.Exit(1)


def recover(
    store: Annotated[list[str] | None, typer.Option(metavar="URL", help="Another store to search. Repeatable.")] = None,
    everyones: Annotated[
        bool, typer.Option("--all", help="Also add the ended runs of other computers, for their costs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Rebuild a damaged or deleted database from the runs' stores.

    Example: orchestrate recover
    """
    from orchestrator.cli.views.upkeep import show_recovery

    recovery = orchestrator.recover(store or (), everyones=everyones)
    show_recovery(console(as_json), recovery)
    if as_json:
        print_json(recovery)
    if recovery.unread:
        raise typer.Exit(1)
