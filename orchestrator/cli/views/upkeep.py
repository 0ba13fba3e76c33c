"""What `setup`, `doctor`, `gc`, `recover` and `controller install` have done and found."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer
from rich.console import Console

from orchestrator.base.wording import counted, listed, printable
from orchestrator.catalog.offer import LOCAL
from orchestrator.cli.output import print_line
from orchestrator.cli.views.tables import print_table, print_text
from orchestrator.control.process.service import Service

if TYPE_CHECKING:
    from orchestrator import Diagnosis, FoundMachine, Inventory, Recovery

_RESULT_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


def show_setup_step(step: str, as_json: bool) -> None:
    print(printable(step), file=sys.stderr if as_json else sys.stdout)


def show_diagnosis(screen: Console, diagnosis: "Diagnosis") -> None:
    """Show each check with its fix, and whether a launch can work."""
    for check in diagnosis.checks:
        screen.print(f"{check.result:<8}", style=_RESULT_STYLES[check.result], end="")
        screen.print(printable(f"{check.subject}: {check.detail}"), soft_wrap=True)
        if check.fix:
            screen.print(printable(f"        fix: {check.fix}"), soft_wrap=True)
    if diagnosis.ready:
        screen.print("\nReady to launch.")
    else:
        screen.print("\nNot ready to launch on a cloud. `launch --rehearse` needs no account.")


def confirm_deletion(leaked: "Sequence[FoundMachine]") -> bool:
    """Ask whether to delete leaked machines. Without a terminal to ask on, the answer is no."""
    if not sys.stdin.isatty():
        return False
    names = ", ".join(f"{machine.name} on {machine.provider}" for machine in leaked)
    return typer.confirm(printable(f"No run is using {names}. Delete?"), err=True)


def count_leaked(inventory: "Inventory") -> int:
    """Count the machines that no run is using, and that are still there."""
    return sum(machine.verdict in {"leaked", "delete_failed"} for machine in inventory.machines)


def show_inventory(screen: Console, inventory: "Inventory") -> None:
    """List our machines, and the providers that could not be asked for theirs."""
    rows = [
        (machine.provider, machine.name, machine.verdict.replace("_", " "), machine.detail)
        for machine in inventory.machines
    ]
    rows += [(provider, "", "unknown", reason) for provider, reason in inventory.unknown.items()]
    if rows:
        print_table(screen, rows, ("provider", "machine", "verdict", ""))
    elif set(inventory.set_up) <= {LOCAL}:
        print_text(screen, "No cloud is set up in this shell, so none was asked for its machines.")
        print_text(screen, "`orchestrate doctor` says what each one needs.")
    else:
        print_text(screen, "No machine of ours exists.")
    if leaked := count_leaked(inventory):
        machines = counted(leaked, "machine")
        print_text(screen, f"{machines} may still cost money. `orchestrate gc --yes` deletes what is leaked.")


def show_recovery(screen: Console, recovery: "Recovery") -> None:
    """Show what was recovered, what could not be read, and which machines exist."""
    counts = [counted(len(recovery.runs), "run"), counted(len(recovery.schedules), "schedule")]
    if recovery.pipelines:
        counts.insert(1, counted(len(recovery.pipelines), "pipeline"))
    summary = f"Recovered {listed(counts, 'and')}."
    if recovery.kept:
        summary += f" The damaged file is now {recovery.kept}."
    print_text(screen, summary)
    for run_id, removed_at in recovery.removed.items():
        print_text(
            screen, f"Run {run_id} was removed on {removed_at.astimezone():%Y-%m-%d}, so only its costs are back."
        )
    for command in recovery.relaunches:
        print_text(screen, f"A pipeline was cut off. Once no stage is training, `{command}` goes on with it.", "yellow")
    for url, reason in recovery.unread.items():
        print_text(screen, f"{url} could not be read: {reason}. Run this again once it can.", "yellow")
    for provider, reason in recovery.inventory.unknown.items():
        print_text(screen, f"{provider} could not be asked for its machines: {reason}", "yellow")
    for machine in recovery.inventory.machines:
        print_text(screen, f"{machine.name} on {machine.provider}: {machine.detail}.")


def show_installed(service: Service) -> None:
    started = ", and started the controller" if service.running else ""
    print_line("\n".join((f"Wrote {service.file}{started}.", *service.todo)))


def show_uninstalled(service: Service) -> None:
    print_line("\n".join(("The controller is not installed as a service any more.", *service.todo)))
