"""Commands that look after accounts."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import orchestrator
from orchestrator.base.wording import counted, printable
from orchestrator.cli.output import AsJson, console, print_json

if TYPE_CHECKING:
    from orchestrator import FoundMachine

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


def setup(
    provider: Annotated[str, typer.Argument(metavar="PROVIDER", help="aws, runpod, machine.dev or skypilot.")],
    region: Annotated[list[str] | None, typer.Option(help="aws: a region to use. Repeatable.")] = None,
    repo: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="machine.dev: the GitHub repository.")] = None,
    push: Annotated[bool, typer.Option("--push", help="machine.dev: commit the workflow to the repository.")] = False,
    cloud: Annotated[list[str] | None, typer.Option(help="skypilot: such as gcp, lambda or slurm. Repeatable.")] = None,
    python: Annotated[str | None, typer.Option(metavar="FILE", help="skypilot: a Python that has it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Prepare a cloud account. It can be run again.

    Example: orchestrate setup aws --region us-east-1 --region us-east-2
    """
    said: list[str] = []

    def say(line: str) -> None:
        said.append(line)
        print(printable(line), file=sys.stderr if as_json else sys.stdout)

    orchestrator.setup(
        provider, regions=region or (), repository=repo, push=push, clouds=cloud or (), python=python, say=say
    )
    if as_json:
        print_json({"steps": said})


def doctor(
    notify: Annotated[bool, typer.Option("--notify", help="Send each target of notifications a message.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check accounts, quotas and the store, and say what to mend.

    Example: orchestrate doctor
    """
    diagnosis, screen = orchestrator.doctor(notify=notify), console(as_json)
    for check in diagnosis.checks:
        screen.print(f"{check.result:<8}", style=_STYLES[check.result], end="")
        screen.print(printable(f"{check.subject}: {check.detail}"), soft_wrap=True)
        if check.fix:
            screen.print(printable(f"        fix: {check.fix}"), soft_wrap=True)
    screen.print(
        "\nReady to launch."
        if diagnosis.ready
        else "\nNot ready to launch on a cloud. `launch --rehearse` needs no account."
    )
    if as_json:
        print_json(diagnosis)
    if not diagnosis.ready:
        raise typer.Exit(1)


def gc(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete leaked machines without asking.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find machines of ours that no run is using, and delete them.

    Example: orchestrate gc --yes
    """
    from orchestrator.cli.views.tables import print_table, print_text

    def agree(leaked: "Sequence[FoundMachine]") -> bool:
        names = ", ".join(f"{each.name} on {each.provider}" for each in leaked)
        return yes or (sys.stdin.isatty() and typer.confirm(printable(f"No run is using {names}. Delete?"), err=True))

    inventory, screen = orchestrator.gc(delete=agree), console(as_json)
    rows = [(each.provider, each.name, each.verdict.replace("_", " "), each.detail) for each in inventory.machines]
    rows += [(name, "", "unknown", why) for name, why in inventory.unknown.items()]
    left = sum(each.verdict in {"leaked", "delete_failed"} for each in inventory.machines)
    if rows:
        print_table(screen, rows, ("provider", "machine", "verdict", ""))
    else:
        print_text(screen, "No machine of ours exists.")
    if left:
        print_text(
            screen, f"{counted(left, 'machine')} may still cost money. `orchestrate gc --yes` deletes what is leaked."
        )
    if as_json:
        print_json(inventory)
    if left or inventory.unknown:
        raise typer.Exit(1)


def recover(
    store: Annotated[list[str] | None, typer.Option(metavar="URL", help="Another store to search. Repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rebuild a damaged or deleted database from the runs' stores.

    Example: orchestrate recover
    """
    from orchestrator.cli.views.tables import print_text

    recovery, screen = orchestrator.recover(store or ()), console(as_json)
    found = f"{counted(len(recovery.runs), 'run')} and {counted(len(recovery.schedules), 'schedule')}"
    print_text(screen, f"Recovered {found}." + (f" The damaged file is now {recovery.kept}." if recovery.kept else ""))
    for url, why in recovery.unread.items():
        print_text(screen, f"{url} could not be read: {why}. Run this again once it can.", "yellow")
    for provider, why in recovery.inventory.unknown.items():
        print_text(screen, f"{provider} could not be asked for its machines: {why}", "yellow")
    for machine in recovery.inventory.machines:
        print_text(screen, f"{machine.name} on {machine.provider}: {machine.detail}.")
    if as_json:
        print_json(recovery)
    if recovery.unread:
        raise typer.Exit(1)
