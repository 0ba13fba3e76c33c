"""The controller, run by hand or as a service."""

from collections.abc import Callable

from orchestrator.control.client import ControllerClient
from orchestrator.control.process import service
from orchestrator.control.process.credentials import Credentials
from orchestrator.control.process.service import Service
from orchestrator.daemon import server
from orchestrator.market.settings import load_settings


def controller(*, once: bool = False, say: Callable[[str], None] = print) -> None:
    """Watch all runs, sweeps and schedules until interrupted, or with `once` until nothing is due for the moment."""
    environment = service.own_environment()
    credentials = Credentials(environment, service.configured_environment())
    load_settings()
    client = ControllerClient(say)
    client.open()
    if server.serve("once" if once else "forever", client, credentials):
        return
    client.send_environment(environment=environment)
    if not once:
        say("Another controller is running. This one takes over when that has left.")
        server.serve("forever", client, credentials, wait=True)


def install_controller(*, start: bool = True) -> Service:
    """Write a systemd or launchd service of the user's, and start it."""
    return service.install(start=start)


def uninstall_controller() -> Service:
    return service.uninstall()
