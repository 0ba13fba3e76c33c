"""The controller's process. A lock keeps it single. One that a command has started leaves when no run needs it."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Literal

from filelock import FileLock, Timeout

from orchestrator.base.home import home
from orchestrator.control.local_client import LocalClient
from orchestrator.control.process.alerts import variables_in
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.command_socket import CommandSocket
from orchestrator.control.process.controller import Controller
from orchestrator.control.process.credentials import Credentials, schedule_key
from orchestrator.control.process.service import note_presence
from orchestrator.control.process.worker_pools import WorkerPools, guarded
from orchestrator.daemon.night_process import advance_night_in_subprocess
from orchestrator.market.settings import load_settings
from orchestrator.retention.expiry import Expiry
from orchestrator.state.database import Database
from orchestrator.store.aws_session import LOGIN_VARIABLES
from orchestrator.workflows.pipelines.record import Pipelines
from orchestrator.workflows.pipelines.runner import PipelineRunner
from orchestrator.workflows.schedules.record import Schedules
from orchestrator.workflows.schedules.scheduler import Scheduler
from orchestrator.workflows.sweeps.record import Sweeps
from orchestrator.workflows.sweeps.runner import SweepRunner

LOOK_EVERY_S = 0.25
SHORTEST_PAUSE_S = 0.02
FIRST_CALL_WITHIN_S = 10
FORGET_EVERY_S = 30
LONGEST_VISIT_S = 280
"""For a controller that looks once, and stays for what is about to be settled."""
THREADS_IN_A_POOL = 16
MOST_WAITING_COMMANDS = 100
"""A command has stopped listening long before this many more have come."""

Stay = Literal["while_needed", "once", "visit", "forever"]
"""A visit is like once, without the limit on its time."""


class CredentialExpiry:
    """Drops the secrets that nothing needs any longer."""

    def __init__(self, database: Database, credentials: Credentials, clock: Clock) -> None:
        self._database, self._credentials, self._clock = database, credentials, clock
        self._looked_s = clock.elapsed_s()

    def look(self) -> bool:
        if self._clock.elapsed_s() - self._looked_s >= FORGET_EVERY_S:
            self._looked_s = self._clock.elapsed_s()
            sweeps = Sweeps(self._database)
            keys = {run.id for run in self._database.unsettled()}
            keys |= {run.id for sweep in sweeps.open() for _, run in sweeps.runs(sweep)}
            keys |= {pipeline.id for pipeline in Pipelines(self._database).open()}
            keys |= {schedule_key(schedule.name) for schedule in Schedules(self._database).all()}
            self._credentials.forget_all_but(keys, variables_in(load_settings().notify))
        return False


def serve(stay: Stay, client: LocalClient, credentials: Credentials, *, wait: bool = False) -> bool:
    """Run the controller. Returns False at once if another holds the lock, unless it is to `wait` for that."""
    with ExitStack() as stack:
        try:
            stack.enter_context(
                FileLock(home() / "controller.lock").acquire(timeout=-1 if wait else 0, poll_interval=1)
            )
        except Timeout:
            return False
        pid_file = home() / "controller.pid"
        pid_file.write_text(str(os.getpid()))
        stack.callback(pid_file.unlink, missing_ok=True)
        stack.enter_context(without_logins())
        note_presence(stay)
        # It is opened under the lock, which a recovery holds while it replaces the file.
        database = client.database
        clock = Clock()
        pools = stack.enter_context(closing(WorkerPools(THREADS_IN_A_POOL)))
        command_socket = stack.enter_context(closing(CommandSocket(credentials, pools.news)))
        controller = Controller(database, credentials, clock, pools, keeps_machines=stay not in {"once", "visit"})
        chores = [
            SweepRunner(database, credentials, clock, pools).look,
            PipelineRunner(database, credentials, clock, pools).look,
            Scheduler(database, credentials, clock, pools, advance_night_in_subprocess).look,
            Expiry(database, credentials, clock, pools).look,
            CredentialExpiry(database, credentials, clock).look,
        ]
        if credentials.for_alerts is None:
            command_socket.was_called.wait(FIRST_CALL_WITHIN_S)
        else:
            controller.hear_command()
        _keep_looking(controller, chores, database, command_socket, pools, stay)
    return True


def _keep_looking(
    controller: Controller,
    chores: Sequence[Callable[[], bool]],
    database: Database,
    command_socket: CommandSocket,
    pools: WorkerPools,
    stay: Stay,
) -> None:
    """Look over the workflows and the runs until it is time to leave, or the database is gone."""
    # A command is hung up on once every run has been looked at since it came.
    waiting: list[tuple[int, socket.socket]] = []
    leave_at = time.monotonic() + LONGEST_VISIT_S
    while database.path.exists():
        if connections := command_socket.take_waiting():
            controller.hear_command()
            waiting += [(controller.commands_heard, connection) for connection in connections]
        was_idle = pools.idle
        chores_done = [guarded(chore) for chore in chores]
        is_quiet = was_idle and not any(chores_done)
        controller.look()
        while waiting and (waiting[0][0] <= controller.commands_served or len(waiting) > MOST_WAITING_COMMANDS):
            _, connection = waiting.pop(0)
            connection.close()

        is_needed = stay == "forever" or not (is_quiet and pools.idle) or database.needs_controller()
        is_done = is_quiet and controller.is_done and stay in {"once", "visit"}
        is_overdue = stay == "once" and time.monotonic() > leave_at
        if (is_done or is_overdue or not is_needed) and command_socket.close_unless_called():
            return
        time.sleep(SHORTEST_PAUSE_S)
        pools.news.wait(LOOK_EVERY_S)


@contextmanager
def without_logins() -> Iterator[None]:
    """Hide this process's logins, so that no library falls back on them. Credentials come with each run."""
    hidden = {name: os.environ.pop(name) for name in (*LOGIN_VARIABLES, "HF_TOKEN") if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
