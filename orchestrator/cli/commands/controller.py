"""Commands for the controller."""

import logging
from typing import TYPE_CHECKING, Annotated

import typer

import orchestrator
from orchestrator.base.wording import printable
from orchestrator.cli.output import AsJson, print_json

if TYPE_CHECKING:
    from orchestrator import Service


def controller(
    context: typer.Context,
    once: Annotated[bool, typer.Option("--once", help="Do what is due, and leave. This is for cron.")] = False,
) -> None:
    """Watch all runs, in the foreground.

    Example: orchestrate controller --once
    """
    if context.invoked_subcommand is None:
        logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
        orchestrator.controller(once=once, say=lambda line: print(printable(line)))


def install(
    start: Annotated[bool, typer.Option(help="Start it too.")] = True,
    as_json: AsJson = False,
) -> None:
    """Keep a controller running, as a systemd or launchd service of yours.

    Example: orchestrate controller install
    """
    service = orchestrator.install_controller(start=start)
    _show(service, f"Wrote {service.file}" + ", and started the controller" * service.running, as_json)
    if start and not service.running:
        raise typer.Exit(1)


def uninstall(as_json: AsJson = False) -> None:
    """Stop that service, and remove it.

    Example: orchestrate controller uninstall
    """
    _show(orchestrator.uninstall_controller(), "The controller is not installed as a service any more", as_json)


def _show(service: "Service", said: str, as_json: bool) -> None:
    if as_json:
        print_json(service)
    else:
        print(printable("\n".join((f"{said}.", *service.todo))))
