"""Decides which runs and machines are due for a look, and hands each to the reconciler."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.masking import Masker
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
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.opening import variables_of_store

UPKEEP_EVERY_S = 60
RENEW_CLIENTS_EVERY_S = 300

Key = tuple[str, int]
"""A run's id, with the number of an attempt to clean up after, or 0 for the run itself."""


class _Duty(NamedTuple):
    run: Run
    number: int
    attempt: Attempt | None
    access: RunAccess
    provider: Provider | None


@dataclass(frozen=True)
class _Rested:
    pause: Pause
    until_s: float
    command: int
    sight: object


class Controller:
    def __init__(
        self,
        database: Database,
        credentials: Credentials,
        clock: Clock | None = None,
        pools: WorkerPools | None = None,
        accounts: Callable[[Mapping[str, str], Settings, dict[Any, Any]], Accounts] = Accounts,
        settings: Callable[[], Settings] = load_settings,
    ) -> None:
        self.commands_heard = self.commands_served = 0
        """A command is served once every run has been looked at since."""
        self.is_done = False
        """Whether, at the last look, nothing was under way or about to be settled."""
        self._database, self._credentials = database, credentials
        self._clock, self._pools = clock or Clock(), pools or WorkerPools()
        self._make_accounts, self._load_settings = accounts, settings
        self._poller = Poller(self._pools, self._clock)
        self._reconciler = Reconciler(database, self._poller, self._clock)
        self._settings: Settings | BadInput | None = None
        self._clients: dict[Any, Any] = {}
        self._access: dict[str, tuple[int, RunAccess]] = {}
        self._rested: dict[Key, _Rested] = {}
        self._is_stale = False
        self._upkeep_s, self._renewed_s = -math.inf, self._clock.elapsed_s()

    def hear_command(self) -> None:
        """It may have brought what a run is waiting for, or changed the settings."""
        self.commands_heard += 1
        self._upkeep_s = self._renewed_s = -math.inf
        self._poller.expire_prices()

    def look(self) -> bool:
        """Start at most one action for each run and machine that is due. True if one is known to have been taken."""
        self._pools.news.clear()
        was_idle, now_s = self._pools.idle, self._clock.elapsed_s()
        if now_s - self._upkeep_s >= UPKEEP_EVERY_S:
            self._keep_up(now_s)
        duties = self._duties()
        served, is_done = self.commands_heard, was_idle
        for duty in duties:
            key = duty.run.id, duty.number
            listing = (
                self._poller.listing(duty.provider, duty.attempt.machine) if duty.attempt and duty.provider else None
            )
            rested, sight = self._rested.get(key), _sight(duty.attempt, listing)
            is_new = rested is None or rested.sight != sight
            awaits_list = duty.attempt is not None and listing is None
            served = min(served, rested.command if rested and not is_new and not awaits_list else self.commands_served)
            is_done &= bool(rested and not (is_new or awaits_list or rested.pause.soon))
            is_due = not rested or is_new or now_s >= rested.until_s or rested.command != self.commands_heard
            if is_due and not self._pools.is_busy(key):
                # What has changed goes past the routine looks, of which there can be a thousand.
                pool = duty.attempt and duty.attempt.host, duty.run.store_url.rpartition("/")[0], is_new
                self._pools.start(key, pool, partial(self._do, duty, listing, self.commands_heard))
        self.commands_served = max(served, self.commands_served)
        alerts = self._database.due_alerts(self._clock())
        if (
            alerts
            and isinstance(self._settings, Settings)
            and (environment := self._credentials.for_alerts) is not None
        ):
            sending = partial(send_alerts, self._database, self._settings.notify, environment, self._clock)
            self._pools.start("alerts", "alerts", sending)
            is_done = False
        self.is_done = is_done and self.commands_served == self.commands_heard
        return self._pools.news.is_set()

    def _do(self, duty: _Duty, listing: Listing | None, command: int) -> bool:
        run_id, key = duty.run.id, (duty.run.id, duty.number)
        self._rested.pop(key, None)
        # The run is read again, since the last action on it may have ended after this look began.
        if self._database.get(run_id).attempts != duty.run.attempts:
            return True
        pause: Pause | None = Pause(UPKEEP_EVERY_S, troubled=True)
        try:
            if duty.number:
                pause = self._reconciler.clean_up(run_id, duty.number, duty.access, listing)
            else:
                pause = self._reconciler.tend(run_id, duty.access, listing)
        finally:
            if pause:
                until_s = self._clock.elapsed_s() + pause.seconds
                self._rested[key] = _Rested(pause, until_s, command, _sight(duty.attempt, listing))
                self._is_stale |= pause.troubled
        return pause is None

    def _duties(self) -> list[_Duty]:
        """It also has the providers that they need asked for their machines and prices."""
        duties: list[_Duty] = []
        listed: dict[Provider, Accounts] = {}
        priced: dict[Provider, tuple[str, Accounts]] = {}
        runs = self._database.unsettled()
        for run in runs:
            try:
                if (run.queued and not run.cancel) or (access := self._access_of(run)) is None:
                    continue
                accounts, own = access.accounts, list(_duties_of(run, access))
                for provider in filter(None, (duty.provider for duty in own)):
                    access.require(run, provider.variables)
                access.require(run, () if run.at_rest else variables_of_store(run.store_url))
                listed |= {duty.provider: accounts for duty in own if duty.provider}
                if not (run.at_rest or access.lacking):
                    priced |= {accounts.provider(name): (name, accounts) for name in run.providers}
                    listed |= {accounts.provider(name): accounts for name in (() if run.current else run.hosts)}
                if standby := run.standby:
                    listed[accounts.provider(standby.host, standby.owner)] = accounts
                duties += own
            except Blocked as reason:
                self._reconciler.wait(run, str(reason))
            except OrchestrateError as error:
                self._reconciler.wait(run, f"The controller can't work on this run: {error}")
        if len(self._access) > len(runs):
            # Shared clients hold the environment of the run that first needed them.
            ids, self._is_stale = {run.id for run in runs}, True
            self._access = {run_id: each for run_id, each in self._access.items() if run_id in ids}
            for key in [key for key in self._rested.copy() if key[0] not in ids]:
                self._rested.pop(key, None)
        self._poller.refresh(listed, priced)
        return duties

    def _access_of(self, run: Run) -> RunAccess | None:
        command, access = self._access.get(run.id, (None, None))
        if command == self.commands_heard:
            return access
        if not isinstance(self._settings, Settings):
            raise OrchestrateError(str(self._settings))
        if (environment := self._credentials.of_run(run)) is None:
            return None
        if access is None or access.accounts.environment != environment:
            accounts = self._make_accounts(environment, self._settings, self._clients)
            lacking = self._credentials.lacking(run.binding, environment)
            access = RunAccess(accounts, Masker(environment, run.job.secrets), lacking)
        self._access[run.id] = self.commands_heard, access
        return access

    def _keep_up(self, now_s: float) -> None:
        self._upkeep_s, before = now_s, self._settings
        try:
            self._settings = self._load_settings()
        except BadInput as bad:
            # A file that is being edited must not leave machines unwatched.
            self._settings = before if isinstance(before, Settings) else bad
        # A client keeps the keys that it first read from a file, and the user may have logged in again.
        if self._is_stale and now_s - self._renewed_s >= RENEW_CLIENTS_EVERY_S:
            self._clients, self._access, self._is_stale, self._renewed_s = {}, {}, False, now_s
        if self._settings != before:
            self._access = {}
        if isinstance(self._settings, Settings) and self._settings.monthly_budget:
            warn_of_the_month(self._database, self._settings.monthly_budget, self._clock())


def _duties_of(run: Run, access: RunAccess) -> Iterator[_Duty]:
    for attempt in run.attempts:
        if attempt.ended_at and attempt.cleanup != "confirmed":
            yield _Duty(run, attempt.number, attempt, access, access.accounts.provider(attempt.host, attempt.owner))
    if not run.at_rest:
        current = run.current
        yield _Duty(run, 0, current, access, access.accounts.provider(current.host, current.owner) if current else None)


def _sight(attempt: Attempt | None, listing: Listing | None) -> object:
    """What a list says of an attempt's machine."""
    return attempt and listing and (listing.error is None, listing.machines.get(attempt.machine))
