"""The remote controller's process: `orchestrate controller --serve`."""

import logging
import math
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

from filelock import FileLock, Timeout
from nacl.public import PrivateKey

from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.home import SERVING, home
from orchestrator.base.masking import Masker
from orchestrator.catalog.registry import cloud_names
from orchestrator.control.exec_keys import team_exec_key
from orchestrator.control.process.alerts import variables_in
from orchestrator.control.process.clock import Clock, since_boot
from orchestrator.control.process.controller import Controller
from orchestrator.control.process.inbox import Inbox
from orchestrator.control.process.link import Link
from orchestrator.control.process.publisher import Publisher
from orchestrator.control.process.sealed_credentials import SealedCredentials, lent_environment, load_key
from orchestrator.control.process.service import own_environment
from orchestrator.control.process.standby import stand_by
from orchestrator.control.process.worker_pools import WorkerPools, guarded
from orchestrator.control.remote.mailbox import Mailbox, WrongTeamKey
from orchestrator.control.remote.records import Presence
from orchestrator.control.remote.secrets import has_a_login
from orchestrator.control.requests import AddRun, CancelRun, RecordPublication, RecordScores, ResumeRun
from orchestrator.daemon.night_process import advance_night_in_subprocess
from orchestrator.daemon.server import (
    LOOK_EVERY_S,
    SHORTEST_PAUSE_S,
    THREADS_IN_A_POOL,
    CredentialExpiry,
    without_logins,
)
from orchestrator.market.accounts import Accounts
from orchestrator.market.settings import Settings, load_settings, settings_path
from orchestrator.market.store_urls import team_store_url
from orchestrator.retention.expiry import Expiry
from orchestrator.retention.requests import ExpireRun, RecordDeletion, RemoveRuns
from orchestrator.state.database import Database, DatabaseLost, database_path
from orchestrator.store.base import StoreUnavailable
from orchestrator.submit.preflight import has_training_stack
from orchestrator.workflows.pipelines.requests import AddPipeline, CancelPipeline
from orchestrator.workflows.pipelines.runner import PipelineRunner
from orchestrator.workflows.schedules.requests import AddNight, PauseSchedule, PutSchedule, RemoveSchedule
from orchestrator.workflows.schedules.scheduler import NightWorker, Scheduler, next_duty
from orchestrator.workflows.sweeps.requests import AddSweep, CancelSweep
from orchestrator.workflows.sweeps.runner import SweepRunner

IDLE_AFTER_S = 300
WORTH_LEAVING_FOR = timedelta(minutes=15)
TERMINATED = 128 + signal.SIGTERM
"""With `until_idle`, a host takes a status of 0 to mean that no controller is needed."""
OLD_TEAM_KEY = "ORCHESTRATE_OLD_TEAM_KEY"

REQUESTS = (
    *(AddRun, CancelRun, ResumeRun, RecordPublication, RecordScores),
    *(RemoveRuns, ExpireRun, RecordDeletion),
    *(AddSweep, CancelSweep),
    *(AddPipeline, CancelPipeline),
    *(PutSchedule, PauseSchedule, RemoveSchedule, AddNight),
)

log = logging.getLogger(__name__)


class RemoteController:
    """The controller with its workflows, on a database that is kept in the store."""

    def __init__(
        self,
        database: Database,
        own: Accounts,
        key: PrivateKey,
        clock: Clock,
        pools: WorkerPools,
        night_worker: NightWorker = advance_night_in_subprocess,
        accounts: type[Accounts] = Accounts,
        settings: Callable[[], Settings] = load_settings,
    ) -> None:
        """`own` are the controller's own accounts. It does nothing until `take_over`."""
        self.store_url = team_store_url(own)
        self.mailbox = Mailbox(self.store_url, own)
        self.publisher = Publisher(database, self.mailbox, self._presence)
        self._database, self._own, self._clock, self._settings = database, own, clock, settings
        lent = lent_environment(own.environment, self.store_url, variables_in(own.settings.notify))
        self._credentials = credentials = SealedCredentials(database, key, own.environment, lent, clock)
        self._inbox = Inbox(database, self.mailbox, credentials, clock, REQUESTS)
        self.link = Link(database, self.mailbox, self.publisher, self._inbox, clock, pools, Masker(own.environment))
        exec_key = team_exec_key(credentials.public_key, own.settings.team_key)
        self._controller = Controller(database, credentials, clock, pools, accounts, settings, exec_key=exec_key)
        self._chores = [
            self.link.look,
            SweepRunner(database, credentials, clock, pools).look,
            PipelineRunner(database, credentials, clock, pools).look,
            Scheduler(database, credentials, clock, pools, night_worker).look,
            Expiry(database, credentials, clock, pools, settings).look,
            CredentialExpiry(database, credentials, clock).look,
        ]
        self._heard = 0
        self._owner = ""
        self._can_train = has_training_stack()
        self._last_settings = own.settings
        self._lent = accounts(lent, own.settings)
        self._providers: tuple[str, ...] = ()

    def rival(self) -> str | None:
        """Name the computer of a controller that may still be serving, with secrets that this one could not open."""
        self.mailbox.store.create()
        head = (self._earlier_mailbox() or self.mailbox).head()
        if head and head.holds_secrets and head.public_key != self._credentials.public_key:
            return head.computer if not head.has_left or self.mailbox.host() else None
        return None

    def take_over(self, new_owner: str) -> str:
        """Claim the store and restore the database. Returns the mark of the team's machines: `new_owner` at first."""
        self.mailbox.store.create()
        head = self.publisher.take_over(self._earlier_mailbox())
        self._owner = head.owner if head else new_owner
        self._providers = tuple(name for name in cloud_names() if has_a_login(self._lent, name))
        self._database.secure = self.publisher.secure
        self.link.exchange()
        return self._owner

    def look(self) -> bool:
        """Take the next steps of everything. Returns whether any is known to have been taken."""
        did_something = [guarded(chore) for chore in self._chores]
        if self._heard != self._inbox.applied:
            self._heard = self._inbox.applied
            self._controller.hear_command()
        return not self.publisher.is_overtaken and (self._controller.look() or any(did_something))

    def leave_if_idle(self) -> bool:
        """Say goodbye if nothing will need a controller for a while, and have its host wake it when something does."""
        if self.link.idle_s < IDLE_AFTER_S:
            return False
        now = self._clock()
        due = next_duty(self._database, self._own.settings, now)
        if due and due - now < WORTH_LEAVING_FOR:
            return False
        self._wake_at(due)
        self.publisher.publish(has_left=True)
        # A command that has written meanwhile may have seen a controller that was still there.
        return not self.link.exchange()

    def _earlier_mailbox(self) -> Mailbox | None:
        """Give the way to a state that was written before `team_key` was changed, if that is where the state is."""
        old_key = self._own.environment.get(OLD_TEAM_KEY)
        try:
            self.mailbox.head()
        except WrongTeamKey:
            if old_key is None:
                raise
            return Mailbox(self.store_url, self._own, old_key)
        return None

    def _wake_at(self, moment: datetime | None) -> None:
        name = self.mailbox.host()
        host = self._own.provider(name).controller_host(self.store_url) if name else None
        if host:
            host.wake_at(moment)

    def _presence(self) -> Presence:
        with suppress(BadInput):
            self._last_settings = self._settings()
        return Presence(
            at=self._clock(),
            computer=socket.gethostname(),
            owner=self._owner,
            public_key=self._credentials.public_key,
            can_train=self._can_train,
            providers=self._providers,
            grants_one_run=self.mailbox.store.grants_one_run,
            monthly_budget=self._last_settings.monthly_budget,
            keep_for=self._last_settings.keep_for,
            is_needed=self._database.needs_controller(),
            holds_secrets=self._credentials.holds_secrets,
        )


def serve_store(*, until_idle: bool, say: Callable[[str], None]) -> None:
    """Be the controller of config.yaml's store until interrupted, or with `until_idle` until it is not needed."""
    team_store_url(Accounts())
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(home() / "serving.lock").acquire(timeout=0))
        except Timeout:
            raise OrchestrateError(f"A controller is serving from {home()} already.") from None
        environment = own_environment()
        key = load_key(environment, home() / "controller.key")
        environment |= stack.enter_context(_in_a_folder_of_its_own())
        stack.enter_context(without_logins())
        stack.enter_context(_ending_on_sigterm(TERMINATED if until_idle else 0))
        was_overtaken = False
        while True:
            own = Accounts(environment)
            with closing(WorkerPools(THREADS_IN_A_POOL)) as pools, closing(_working_copy(say)) as database:
                controller = RemoteController(database, own, key, Clock(), pools)
                rival = None if until_idle else controller.rival()
                if rival:
                    say(f"The controller on {rival} holds secrets that only its key opens. This one stands by.")
                if rival or was_overtaken:
                    stand_by(controller.mailbox, since_boot, time.sleep)
                (home() / "owner").write_text(controller.take_over(own.owner))
                say(f"Serving {controller.store_url.partition('?')[0]}.")
                _keep_looking(controller, pools, until_idle=until_idle)
            was_overtaken = controller.publisher.is_overtaken
            if was_overtaken:
                say(f"Another controller has taken the store over. This one {'leaves' if until_idle else 'stands by'}.")
            if until_idle:
                return


def _keep_looking(controller: RemoteController, pools: WorkerPools, *, until_idle: bool) -> None:
    """Look over everything until another controller takes over, or with `until_idle` nothing needs one."""
    complained_s = -math.inf
    try:
        while not controller.publisher.is_overtaken:
            controller.look()
            if until_idle and pools.idle and time.monotonic() - complained_s > IDLE_AFTER_S:
                try:
                    if controller.leave_if_idle():
                        return
                except OrchestrateError as error:
                    complained_s = time.monotonic()
                    log.warning("It stays, since it could not leave in good order: %s", error)
            time.sleep(SHORTEST_PAUSE_S)
            pools.news.wait(LOOK_EVERY_S)
    except (KeyboardInterrupt, SystemExit):
        with suppress(StoreUnavailable):
            controller.publisher.publish(has_left=True)
        raise
    # Work that is under way must not write into the database that a later term restores.
    while not pools.idle:
        time.sleep(LOOK_EVERY_S)


def _working_copy(say: Callable[[str], None]) -> Database:
    for pattern in ("assembling-*", "publishing-*"):
        for leftover in home().glob(pattern):
            shutil.rmtree(leftover, ignore_errors=True)
    try:
        return Database(say=say)
    except DatabaseLost:
        Database.delete(database_path())
        return Database(say=say)


@contextmanager
def _in_a_folder_of_its_own() -> Iterator[dict[str, str]]:
    """Keep the team's state apart from that of any runs that this computer's user has. Gives the variables for that."""
    folder = str(Path(home(), "serving"))
    variables = {"ORCHESTRATE_CONFIG": str(settings_path()), "ORCHESTRATE_HOME": folder, SERVING: folder}
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield variables
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def _ending_on_sigterm(status: int) -> Iterator[None]:
    """A container's first process would otherwise ignore the signal."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(status))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
