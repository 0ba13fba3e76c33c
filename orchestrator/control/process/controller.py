"""Decides which runs and machines are due for a look, and hands each to the reconciler."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.masking import Masker
from orchestrator.control.exec_keys import own_exec_key
from orchestrator.control.process.alerts import send_alerts, warn_of_the_month
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.credentials import Credentials
from orchestrator.control.process.placer import Blocked
from orchestrator.control.process.polling import Listing, Poller
from orchestrator.control.process.reconciler import Pause, Reconciler, RunAccess
from orchestrator.control.process.worker_pools import WorkerPools
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Provider
from orchestrator.market.settings import Settings, load_settings
from orchestrator.run.events import WaitReason
from orchestrator.run.rental import Rental
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.commands import signer_of
from orchestrator.store.opening import variables_of_store

UPKEEP_EVERY_S = 60
RENEW_CLIENTS_EVERY_S = 300

Key = tuple[str, int]
"""A run's id, with the number of an attempt to clean up after, or 0 for the run itself."""


class _Task(NamedTuple):
    """A run to take a step for, or a machine to clean up."""

    run: Run
    cleans_up: int
    """The number of the attempt whose machine is to be deleted, or 0."""
    rental: Rental | None
    access: RunAccess
    provider: Provider | None

    @property
    def key(self) -> Key:
        return self.run.id, self.cleans_up


@dataclass(frozen=True)
class _Paused:
    """A task that had nothing to do, and what was known then."""

    pause: Pause
    until_s: float
    command: int
    listed_as: object


class Controller:
    """Looks over all runs several times a second, and starts a step for each that is due."""

    def __init__(
        self,
        database: Database,
        credentials: Credentials,
        clock: Clock | None = None,
        pools: WorkerPools | None = None,
        accounts: Callable[[Mapping[str, str], Settings, dict[Any, Any]], Accounts] = Accounts,
        settings: Callable[[], Settings] = load_settings,
        *,
        keeps_machines: bool = True,
        exec_key: bytes | None = None,
    ) -> None:
        """Only a controller that stays `keeps_machines` for a sweep's next trials, since it must be there by then.

        Its machines obey the commands that `exec_key` has signed. By default that is this state folder's.
        """
        self.commands_heard = self.commands_served = 0
        """A command is served once every run has been looked at since."""
        self.is_done = False
        """Whether, at the last look, nothing was under way or about to be settled."""
        self._database, self._credentials = database, credentials
        self._clock = clock or Clock()
        self._pools = pools or WorkerPools()
        self._make_accounts, self._load_settings = accounts, settings
        self._poller = Poller(self._pools, self._clock)
        exec_signer = signer_of(exec_key or own_exec_key())
        self._reconciler = Reconciler(database, self._poller, self._clock, exec_signer, keeps_machines=keeps_machines)
        self._settings: Settings | BadInput | None = None
        self._clients: dict[Any, Any] = {}
        self._access: dict[str, tuple[int, RunAccess]] = {}
        self._paused: dict[Key, _Paused] = {}
        self._clients_are_stale = False
        self._upkeep_s = -math.inf
        self._renewed_s = self._clock.elapsed_s()

    def hear_command(self) -> None:
        """Make everything due, since a command may have brought what a run is waiting for, or changed the settings."""
        self.commands_heard += 1
        self._upkeep_s = self._renewed_s = -math.inf
        self._poller.expire_prices()

    def look(self) -> bool:
        """Start at most one action for each run and machine that is due. True if one is known to have been taken."""
        self._pools.news.clear()
        is_done = self._pools.idle
        now_s = self._clock.elapsed_s()
        if now_s - self._upkeep_s >= UPKEEP_EVERY_S:
            self._keep_up(now_s)
        served = self.commands_heard
        for task in self._tasks():
            listing = self._poller.listing(task.provider, task.rental.name) if task.rental and task.provider else None
            paused = self._paused.get(task.key)
            if paused and paused.listed_as != _listed_as(task.rental, listing):
                paused = None
            if paused and (task.rental is None or listing is not None):
                served = min(served, paused.command)
                is_done = is_done and not paused.pause.soon
            else:
                served = min(served, self.commands_served)
                is_done = False
            if paused is None or now_s >= paused.until_s or paused.command != self.commands_heard:
                self._start(task, listing, is_routine=paused is not None)
        self.commands_served = max(served, self.commands_served)
        is_sending = self._send_alerts()
        self.is_done = is_done and not is_sending and self.commands_served == self.commands_heard
        return self._pools.news.is_set()

    def _start(self, task: _Task, listing: Listing | None, *, is_routine: bool) -> None:
        # What has changed goes past the routine looks, of which there can be a thousand.
        host = task.rental.host if task.rental else None
        pool = host, task.run.store_url.rpartition("/")[0], is_routine
        self._pools.start(task.key, pool, partial(self._do, task, listing, self.commands_heard))

    def _do(self, task: _Task, listing: Listing | None, command: int) -> bool:
        self._paused.pop(task.key, None)
        # The run is read again, since the last action on it may have ended after this look began.
        if self._database.get(task.run.id).attempts != task.run.attempts:
            return True
        pause: Pause | None = Pause(UPKEEP_EVERY_S, troubled=True)
        try:
            if task.cleans_up:
                pause = self._reconciler.clean_up(task.run.id, task.cleans_up, task.access, listing)
            else:
                pause = self._reconciler.step(task.run.id, task.access, listing)
        finally:
            if pause:
                until_s = self._clock.elapsed_s() + pause.seconds
                self._paused[task.key] = _Paused(pause, until_s, command, _listed_as(task.rental, listing))
                self._clients_are_stale |= pause.troubled
        return pause is None

    def _send_alerts(self) -> bool:
        is_due = bool(self._database.due_alerts(self._clock()))
        environment = self._credentials.for_alerts if is_due else None
        if environment is None or not isinstance(self._settings, Settings):
            return False
        sending = partial(send_alerts, self._database, self._settings.notify, environment, self._clock)
        self._pools.start("alerts", "alerts", sending)
        return True

    def _tasks(self) -> list[_Task]:
        """List what there is to do, and have the providers that it needs asked for their machines and prices."""
        tasks: list[_Task] = []
        listed: dict[Provider, Accounts] = {}
        priced: dict[Provider, tuple[str, Accounts]] = {}
        runs = self._database.unsettled()
        for run in runs:
            if run.queued and not (run.cancel or run.offered):
                continue
            try:
                access = self._access_of(run)
                if access is None:
                    continue
                accounts = access.accounts
                own = list(_tasks_of(run, access))
                providers = [task.provider for task in own if task.provider]
                for provider in providers:
                    access.require(run, provider.variables)
                if not run.at_rest:
                    access.require(run, variables_of_store(run.store_url))
                listed |= dict.fromkeys(providers, accounts)
                # The trial that is offered a kept machine compares it with these prices.
                if not access.lacking and (not run.at_rest or run.kept_attempt(self._clock())):
                    priced |= {accounts.provider(name): (name, accounts) for name in run.providers}
                    if not run.current:
                        listed |= {accounts.provider(name): accounts for name in run.hosts}
                if run.standby:
                    listed[access.provider_of(run.standby.rental)] = accounts
                tasks += own
            except Blocked as blocked:
                self._reconciler.wait(run, blocked.reason)
            except OrchestrateError as error:
                text = f"The controller can't work on this run: {error}"
                self._reconciler.wait(run, WaitReason(kind="settings", text=text))
        if len(self._access) > len(runs):
            self._forget_all_but({run.id for run in runs})
        self._poller.refresh(listed, priced)
        return tasks

    def _forget_all_but(self, run_ids: set[str]) -> None:
        # Shared clients hold the environment of the run that first needed them.
        self._clients_are_stale = True
        self._access = {run_id: access for run_id, access in self._access.items() if run_id in run_ids}
        for key in self._paused.copy():
            if key[0] not in run_ids:
                self._paused.pop(key, None)

    def _access_of(self, run: Run) -> RunAccess | None:
        """Give a run's accounts, which are looked for anew after each command. None until there is an environment."""
        command, access = self._access.get(run.id, (None, None))
        if command == self.commands_heard:
            return access
        if not isinstance(self._settings, Settings):
            raise OrchestrateError(str(self._settings))
        environment = self._credentials.of_run(run)
        if environment is None:
            return None
        if access is None or access.accounts.environment != environment:
            accounts = self._make_accounts(environment, self._settings, self._clients)
            lacking = self._credentials.lacking(run.id, run.binding, environment)
            access = RunAccess(accounts, Masker(environment, run.job.secrets), lacking)
        self._access[run.id] = self.commands_heard, access
        return access

    def _keep_up(self, now_s: float) -> None:
        """Read the settings again, renew the clients, and watch the monthly budget."""
        self._upkeep_s = now_s
        before = self._settings
        try:
            self._settings = self._load_settings()
        except BadInput as bad:
            # A file that is being edited must not leave machines unwatched.
            self._settings = before if isinstance(before, Settings) else bad
        # A client keeps the keys that it first read from a file, and the user may have logged in again.
        if self._clients_are_stale and now_s - self._renewed_s >= RENEW_CLIENTS_EVERY_S:
            self._clients, self._access = {}, {}
            self._clients_are_stale = False
            self._renewed_s = now_s
        if self._settings != before:
            self._access = {}
        if isinstance(self._settings, Settings) and self._settings.monthly_budget:
            warn_of_the_month(self._database, self._settings.monthly_budget, self._clock())


def _tasks_of(run: Run, access: RunAccess) -> Iterator[_Task]:
    for attempt in run.attempts:
        if attempt.ended_at and not attempt.rental.is_deleted:
            yield _Task(run, attempt.number, attempt.rental, access, access.provider_of(attempt.rental))
    if run.at_rest:
        return
    if current := run.current:
        yield _Task(run, 0, current.rental, access, access.provider_of(current.rental))
    else:
        yield _Task(run, 0, None, access, None)


def _listed_as(rental: Rental | None, listing: Listing | None) -> object:
    """What a list says of a machine. A task is due when that changes."""
    if rental is None or listing is None:
        return None
    return listing.error is None, listing.machines.get(rental.name)
