"""What became of the controller's service, and what is left for the user to do."""

from orchestrator.cli.output import print_line
from orchestrator.control.process.service import Service


def show_installed(service: Service) -> None:
    started = ", and started the controller" if service.running else ""
    print_line("\n".join((f"Wrote {service.file}{started}.", *service.todo)))


def show_uninstalled(service: Service) -> None:
    print_line("\n".join(("The controller is not installed as a service any more.", *service.todo)))
