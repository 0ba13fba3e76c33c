"""Takes one step for one run: it looks, asks the watchdog what to do, and does it.

It may be killed at any line. All that matters is in the database, and is put there before a provider is called.
"""

import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.masking import Masker
from orchestrator.base.wording import listed, printable
from orchestrator.control.decisions import actions, allowances, changes
from orchestrator.control.decisions.watchdog import Observation, next_action, next_cleanup, next_for_standby
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.launch_request import launch_request, store_grant
from orchestrator.control.process.observer import Observer, Sighting, as_listed
from orchestrator.control.process.placer import Blocked, Placer, require_secrets
from orchestrator.control.process.polling import Listing, Poller
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Fault, ProviderError
from orchestrator.results.delivery import NoResult, deliver_result
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.state.database import Database
from orchestrator.store.base import NoGrant, StoreUnavailable
from orchestrator.store.manifests import checkpoints
from orchestrator.store.opening import variables_of_store
from orchestrator.store.records import EndReason
from orchestrator.store.run_store import RunStore, Superseded

RETRY_S, SOON_S = 10.0, 0.1
TERM_CHECK_S = 60.0
NOTE_ALIVE_EVERY = timedelta(seconds=30)
BOOT_LOG_LINES = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunAccess:
    """A run's credentials."""

    accounts: Accounts
    mask: Masker
    lacking: tuple[str, ...] = ()
    """The credentials that it was launched with, and that no command has brought since the controller started."""

    def require(self, run: Run, prefixes: tuple[str, ...] = ("",)) -> None:
        """Raises `Blocked`, because without its own keys a client would fall back on some other login."""
        if names := [name for name in self.lacking if name.startswith(prefixes)]:
            raise Blocked(
                f"Waiting for the {listed(names, 'and')} that it was launched with: run `orchestrate status` in a "
                f"shell that has the same, or `orchestrate resume {run.id}` to give it that shell's in their place."
            )


@dataclass(frozen=True)
class Pause:
    """There is nothing to do for this long, unless the provider's list changes."""

    seconds: float
    soon: bool = False
    troubled: bool = False


class Reconciler:
    def __init__(self, database: Database, poller: Poller, clock: Clock) -> None:
        self._database, self._poller, self._clock = database, poller, clock
        self._observer = Observer(poller, clock)
        self._placer = Placer(database, poller, clock)
        self._term_checked_s: dict[str, float] = {}

    def tend(self, run_id: str, access: RunAccess, listing: Listing | None) -> Pause | None:
        """None if an action was taken, so that another may follow at once."""
        run = self._database.get(run_id)
        if run.at_rest:
            return None
        try:
            pause, trouble = self._tend(run, access, listing)
        except Superseded:
            self._change(run, lambda stored: changes.handed_over(stored, self._clock()))
            return None
        except Blocked as reason:
            pause, trouble = Pause(RETRY_S), str(reason)
        except StoreUnavailable as error:
            pause, trouble = Pause(RETRY_S), f"Waiting for the store: {error}"
        except Exception as error:  # One run's trouble must not leave the other runs' machines unwatched.
            log.error("run %s: %s", run.id, access.mask("".join(traceback.format_exception(error))))
            pause, trouble = Pause(RETRY_S), f"The controller will try again after an error: {error}"
        if pause and trouble is not None and (trouble or run.message):
            self.wait(run, access.mask(trouble))
        return pause and replace(pause, troubled=bool(trouble))

    def clean_up(self, run_id: str, number: int, access: RunAccess, listing: Listing | None) -> Pause | None:
        run = self._database.get(run_id)
        attempt = run.attempts[number - 1]
        if run.settled or attempt.cleanup == "confirmed":
            return None
        action = next_cleanup(run, attempt, seen := as_listed(attempt, listing), self._clock())
        if isinstance(action, actions.Wait):
            return Pause(RETRY_S / 2, action.soon, troubled=not attempt.delete_accepted)
        return self._act(run, action, seen, access)

    def wait(self, run: Run, message: str) -> None:
        self._change(run, lambda stored: changes.waiting(stored, message, self._clock()))

    def _tend(self, run: Run, access: RunAccess, listing: Listing | None) -> tuple[Pause | None, str | None]:
        """Also what the run is waiting for, or None if that is not known yet."""
        store = RunStore(access.accounts.store(run.store_url))
        run, sighting = self._observe(run, run.current, listing, store, access)
        action, seen = next_action(run, sighting.seen, self._clock()), sighting.seen
        if isinstance(action, actions.Wait) and (standby := run.standby):
            theirs = self._poller.listing(access.accounts.provider(standby.host, standby.owner), standby.machine)
            run, sighting = self._observe(run, standby, theirs, store, access)
            action, seen = next_for_standby(run, run.attempts[-1], sighting.seen, self._clock()), sighting.seen
        checked_s = self._term_checked_s.setdefault(run.id, now_s := self._clock.elapsed_s())
        ends_it = isinstance(action, actions.EndAttempt) and not action.gone
        if seen.store_reachable and (ends_it or now_s - checked_s > TERM_CHECK_S):
            self._term_checked_s[run.id] = now_s
            with suppress(StoreUnavailable):
                store.require_term(run.term)
        if not isinstance(action, actions.Wait):
            return self._act(run, action, seen, access), None
        if seen.store_reachable and self._placer.renew(run, access.accounts):
            return None, None
        if seen.store_reachable and not access.lacking and self._placer.move(run, access.accounts):
            return None, None
        is_known = listing is not None or sighting.trouble
        pause = Pause(store.store.poll_s if run.current or run.standby else SOON_S, action.soon)
        return pause, sighting.trouble if is_known else None

    def _observe(
        self, run: Run, attempt: Attempt | None, listing: Listing | None, store: RunStore, access: RunAccess
    ) -> tuple[Run, Sighting]:
        if attempt is None:
            return run, Sighting(Observation())
        provider = access.accounts.provider(attempt.host, attempt.owner)
        sighting = self._observer.observe(
            attempt, provider, listing, store, partial(handover.remember, run, store.store)
        )
        return self._record(run, attempt, sighting, access), sighting

    def _record(self, run: Run, attempt: Attempt, sighting: Sighting, access: RunAccess) -> Run:
        """Any of this can be seen again, so it need not survive a power cut."""
        seen, heartbeat, now = sighting.seen, sighting.heartbeat, self._clock()
        if heartbeat and heartbeat != attempt.heartbeat:
            run = self._database.update(
                run.id, lambda stored: changes.heard(stored, attempt.number, heartbeat, now), durable=False
            )
        elif sighting.lacks_a_heartbeat and attempt.heartbeat and not attempt.outlasts_its_lease:
            run = self._set(run, attempt, outlasts_its_lease=True)
        elif not heartbeat and seen.inspected and seen.inspected.log:
            lines = access.mask(printable(seen.inspected.log)).splitlines()[-BOOT_LOG_LINES:]
            run = self._set(run, attempt, boot_log="\n".join(line[:500] for line in lines))
        alive_at = run.attempts[attempt.number - 1].last_alive_at
        if seen.is_running and seen.listed_at and seen.listed_at - alive_at >= NOTE_ALIVE_EVERY:
            run = self._set(run, attempt, durable=False, alive_at=seen.listed_at)
        return run

    def _act(self, run: Run, action: actions.Action, seen: Observation, access: RunAccess) -> Pause | None:
        now, accounts = self._clock(), access.accounts
        store = accounts.store(run.store_url)
        match action:
            case actions.Place():
                # Nothing is stored for a launch that can't go ahead, because an attempt's cost counts from then.
                access.require(run)
                require_secrets(run, accounts)
                if isinstance(placed := self._placer.place(run, accounts), actions.EndRun):
                    self._rest(run, placed, accounts)
                elif not placed:
                    return Pause(SOON_S, soon=True)
            case actions.Launch(attempt):
                if refusal := self._launch(run, attempt, accounts):
                    self._act(run, refusal, seen, access)
            case actions.Adopt(attempt):
                found = {"listed": True, "provider_id": seen.machine and seen.machine.id}
                self._change(run, lambda stored: changes.accepted(stored, attempt, now, **found))
            case actions.Reprice():
                self._change(run, lambda stored: changes.repriced(stored, action, now))
            case actions.AskToStop(attempt):
                # Its time to save starts now, even if the store does not take the word.
                self._set(run, attempt, stop_asked_at=now, must_announce=True)
            case actions.TakeOver(attempt):
                resume = checkpoints(store)
                self._change(run, lambda stored: changes.taken_over(stored, attempt, resume, now))
            case actions.Restore(attempt):
                self._change(run, lambda stored: stored.replacing(allowances.restored(stored, attempt, now)))
            case actions.Announce(attempt):
                handover.announce(run, store)
                self._set(run, attempt, must_announce=False)
            case actions.EndAttempt():
                end = replace(action, evidence=access.mask(action.evidence))
                run = self._change(run, lambda stored: changes.ended(stored, end, now))
                self._observer.forget(action.attempt)
                if seen.store_reachable:
                    with suppress(StoreUnavailable):
                        handover.remember(run, store)
            case actions.Delete(attempt):
                self._delete(run, attempt, seen, access)
            case actions.ConfirmDeleted(attempt):
                run = self._change(run, lambda stored: changes.deleted(stored, attempt, now))
                self._observer.forget(attempt)
                if run.settled:
                    self._remember_the_cost(run, access)
            case actions.Warn():
                self._change(run, lambda stored: changes.warned(stored, action, now))
            case actions.EndRun():
                self._rest(run, action, accounts)
        return None

    def _remember_the_cost(self, run: Run, access: RunAccess) -> None:
        """For a database that has to be rebuilt."""
        with suppress(Blocked, StoreUnavailable):
            access.require(run, variables_of_store(run.store_url))
            handover.remember(run, access.accounts.store(run.store_url))

    def _launch(self, run: Run, attempt: Attempt, accounts: Accounts) -> actions.EndAttempt | None:
        """Returns the attempt's end if it is refused."""
        require_secrets(run, accounts)
        provider, store = accounts.provider(attempt.host, attempt.owner), accounts.store(run.store_url)
        handover.clear_for_launch(run, attempt, store)
        try:
            grant = store_grant(attempt, provider, store, self._clock())
            self._set(run, attempt, launch_sent_at=self._clock(), launches=attempt.launches + 1)
            self._database.secure()
            provider.launch(launch_request(run, attempt, accounts.environment, grant))
        except (ProviderError, NoGrant) as error:
            fault = error.fault if isinstance(error, ProviderError) else Fault.CREDENTIALS
            if fault is Fault.TRANSIENT:
                # The machine may have been made at any moment of the call, so its time to show up counts from now.
                self._set(run, attempt, launch_sent_at=self._clock())
                raise Blocked(f"Waiting for {attempt.host} to answer: {error}") from error
            return actions.EndAttempt(attempt, EndReason.NEVER_STARTED, str(error), self._clock(), refusal=fault)
        finally:
            self._poller.touch(attempt.machine)
        now = self._clock()
        self._change(run, lambda stored: changes.accepted(stored, attempt, now, launch_sent_at=now))
        return None

    def _delete(self, run: Run, attempt: Attempt, seen: Observation, access: RunAccess) -> None:
        self._change(run, lambda stored: changes.deleting(stored, attempt, seen, self._clock()))
        try:
            access.accounts.provider(attempt.host, attempt.owner).terminate(attempt.machine)
        except Exception as error:
            log.error("deleting %s: %s", attempt.machine, access.mask(str(error)))
        else:
            self._poller.touch(attempt.machine)
            self._set(run, attempt, delete_accepted=True)

    def _rest(self, run: Run, rest: actions.EndRun, accounts: Accounts) -> None:
        store, delivered, folder = accounts.store(run.store_url), False, Path(run.output_dir)
        with suppress(StoreUnavailable):
            handover.announce(changes.rested(run, rest, self._clock()), store)
        if rest.state == "succeeded" and not run.held_back:
            try:
                with suppress(NoResult):
                    folder, _ = deliver_result(self._database, run, store, folder, may_step_aside=True)
                delivered = True
            except StoreUnavailable:
                raise
            except OrchestrateError as error:
                rest = replace(rest, message=f"the result is not in {run.output_dir}: {error}")
        whereabouts = {"delivered": delivered, "output_dir": str(folder)}
        self._change(run, lambda stored: changes.rested(stored, rest, self._clock()).but(**whereabouts))
        self._term_checked_s.pop(run.id, None)
        self._placer.forget(run)

    def _change(self, run: Run, change: Callable[[Run], Run]) -> Run:
        return self._database.update(run.id, change)

    def _set(self, run: Run, attempt: Attempt, *, durable: bool = True, **fields: object) -> Run:
        return self._database.update(
            run.id, lambda stored: stored.with_attempt(attempt.number, **fields), durable=durable
        )
