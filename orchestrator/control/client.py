"""How a command reaches the controller, and starts one if none answers.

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
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.home import home
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now

SOCKET = "controller.sock"
LOG = "controller.log"
HEARD = b"1"

START_LIMIT_S = 60
FRESH_LIMIT_S = 5
_LONGEST_ADDRESS = 100

POLL_S = 0.25
CLEANUP_WAIT_S = 30


@contextmanager
def socket_address() -> Iterator[str]:
    """The socket's path, or a temporary way to it if the path is longer than an address may be."""
    path = home() / SOCKET
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "h").symlink_to(path.parent)
        yield f"{folder}/h/{SOCKET}"


def wake_controller(launched: Sequence[str] = ()) -> None:
    """Return once a controller has this command's environment, and has had a look at the runs."""
    give_up_at = time.monotonic() + START_LIMIT_S
    child: subprocess.Popen[bytes] | None = None
    while not ring(launched):
        # One that finds the lock taken exits with 0. The holder is then either starting, or about to leave.
        if child is None or child.poll() == 0:
            child = _start()
        elif child.returncode is not None:
            raise OrchestrateError(
                f"The controller could not be started. Its log is {home() / LOG}. "
                "If that names the database, `orchestrate recover` rebuilds it."
            )
        if time.monotonic() > give_up_at:
            raise OrchestrateError(
                f"The controller does not answer. End the process named in {home() / 'controller.pid'}, and try again."
            )
        time.sleep(0.05)


def controller_is_listening() -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection, socket_address() as address:
        connection.settimeout(FRESH_LIMIT_S)
        connection.connect(address)
        return True
    return False


def ring(launched: Sequence[str] = (), environment: Mapping[str, str] = os.environ) -> bool:
    """Hand this command's environment to the controller. False if none answered."""
    message = json.dumps({"environment": dict(environment), "launched": launched}).encode() + b"\n"
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection, socket_address() as address:
        connection.settimeout(FRESH_LIMIT_S)
        connection.connect(address)
        connection.sendall(message)
        if connection.recv(1) == HEARD:
            # The controller hangs up when it has looked.
            with suppress(OSError):
                connection.recv(1)
            return True
    return False


def _start() -> "subprocess.Popen[bytes]":
    with (home() / LOG).open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator.daemon"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home(),
            env={**os.environ, "ORCHESTRATE_HOME": str(home())},
            start_new_session=True,
        )
    threading.Thread(target=child.wait, daemon=True).start()
    return child


def fresh_database() -> Database:
    """The database, after a controller has brought it up to date."""
    database = Database()
    if database.needs_controller():
        wake_controller()
    return database


def _watch(reference: str) -> Iterator[Run]:
    database = fresh_database()
    run = database.find(reference)
    while True:
        if run.settled or (run.ended_at and (utc_now() - run.ended_at).total_seconds() > CLEANUP_WAIT_S):
            yield run
            return
        if not run.at_rest:
            yield run
        time.sleep(POLL_S)
        run = database.get(run.id)
        if not run.settled and not controller_is_listening():
            wake_controller()
