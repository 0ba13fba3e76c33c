"""How commands reach the controller on this computer, which is started if one is needed and none answers.

Requests travel through the database. The socket carries only a wake-up and the command's environment, which
must not touch the disk.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.home import home, is_serving
from orchestrator.control.client import NO_NEEDS, POLL_S, ControllerClient, Doubt, Needs, Oversight
from orchestrator.control.requests import Request
from orchestrator.market.accounts import Accounts
from orchestrator.market.binding import Environment
from orchestrator.market.settings import controller_variables
from orchestrator.market.store_urls import team_store_url
from orchestrator.state.database import Database, database_path
from orchestrator.store.records import utc_now

SOCKET = "controller.sock"
LOG = "controller.log"
HEARD = b"1"

START_LIMIT_S = 60
ANSWER_LIMIT_S = 5
_LONGEST_ADDRESS = 100


class LocalClient(ControllerClient):
    """The way to the controller of this state folder, and to the database that it keeps."""

    def __init__(self, say: Callable[[str], None] | None = None) -> None:
        """`say` is told each event that is stored through this client."""
        self._say = say
        if is_serving():
            self.team_store = team_store_url(Accounts())

    @cached_property
    def database(self) -> Database:
        """The state as it is stored. Reading it starts no controller, unless a migration has had to end one."""
        database = Database(say=self._say)
        if database.has_stopped_a_controller and database.needs_controller():
            self.wake()
        return database

    @property
    def has_database(self) -> bool:
        """Whether there is a database yet. Reading `database` would create one."""
        return database_path().exists()

    @property
    def place(self) -> str:
        return "this computer"

    def greet(self) -> None:
        """Open the database now, so that one which is damaged is reported, and an older one is migrated."""
        _ = self.database

    def refreshed(self) -> Database:
        if self.database.needs_controller():
            self.wake()
        return self.database

    def oversight(self) -> Oversight:
        if not (self.has_database and self.database.unsettled()) or self.is_listening():
            return Oversight()
        text = "This may be out of date. Machines keep to their limits, and a lost one is not replaced."
        return Oversight((Doubt("No controller is running", text, "orchestrate status"),))

    def submit(self, request: Request, needs: Needs = NO_NEEDS, environment: Environment | None = None) -> None:
        # A controller that is running hears of this environment first, or it could start the runs with another's.
        if request.keys:
            self.send_environment(request.keys, environment)
        with self.database.transaction():
            request.apply(self.database, utc_now())
        # The request is stored before a controller is woken, which might first replace a machine that was lost.
        if self.database.needs_controller():
            self.wake(request.keys, environment)

    def pause(self, seconds: float = POLL_S) -> None:
        time.sleep(seconds)
        if not self.is_listening():
            self.refreshed()

    def wake(self, keys: Sequence[str] = (), environment: Environment | None = None) -> None:
        """Return once a controller has this command's environment, and has had a look at the runs."""
        give_up_at = time.monotonic() + START_LIMIT_S
        child: subprocess.Popen[bytes] | None = None
        while not self.send_environment(keys, environment):
            # One that finds the lock taken exits with 0. The holder is then either starting, or about to leave.
            if child is None or child.poll() == 0:
                child = _start_controller()
            elif child.returncode is not None:
                raise OrchestrateError(
                    f"The controller could not be started. Its log is {home() / LOG}. "
                    "If that names the database, `orchestrate recover` rebuilds it."
                )
            if time.monotonic() > give_up_at:
                pid_file = home() / "controller.pid"
                raise OrchestrateError(
                    f"The controller does not answer. End the process named in {pid_file}, and try again."
                )
            time.sleep(0.05)

    def send_environment(self, keys: Sequence[str] = (), environment: Environment | None = None) -> bool:
        """Hand an environment to a running controller, and return whether one answered.

        `keys` name the runs and schedules that this command has created or resumed, and that are to use it.
        """
        message = json.dumps({"environment": dict(environment or os.environ), "launched": keys}).encode() + b"\n"
        with suppress(OSError), _connection() as connection:
            connection.sendall(message)
            if connection.recv(1) == HEARD:
                # The controller hangs up when it has looked.
                with suppress(OSError):
                    connection.recv(1)
                return True
        return False

    def is_listening(self) -> bool:
        """Whether a controller is running."""
        with suppress(OSError), _connection():
            return True
        return False


@contextmanager
def socket_address() -> Iterator[str]:
    """Give the socket's path, or a temporary way to it if the path is longer than an address may be."""
    path = home() / SOCKET
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "h").symlink_to(path.parent)
        yield f"{folder}/h/{SOCKET}"


@contextmanager
def _connection() -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as connection, socket_address() as address:
        connection.settimeout(ANSWER_LIMIT_S)
        connection.connect(address)
        yield connection


def _start_controller() -> "subprocess.Popen[bytes]":
    with (home() / LOG).open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator.daemon"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home(),
            env=os.environ | controller_variables(),
            start_new_session=True,
        )
    threading.Thread(target=child.wait, daemon=True).start()
    return child
