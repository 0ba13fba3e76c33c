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
from orchestrator.control.process.observer import Observer, Reading, as_listed, waiting_for_the_store
from orchestrator.control.process.placer import Blocked, Placer, require_secrets
from orchestrator.control.process.polling import Listing, Poller
from orchestrator.control.process.renewals import add_renewal_key, renew_token
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Fault, Provider, ProviderError
from orchestrator.results.delivery import NoResult, deliver_result
from orchestrator.run.attempt import Attempt
from orchestrator.run.events import WaitReason
from orchestrator.run.rental import Rental
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.state.database import Database
from orchestrator.store.base import NoStoreAccess, Store, StoreUnavailable
from orchestrator.store.manifests import checkpoints
from orchestrator.store.opening import variables_of_store
from orchestrator.store.orders import Order
from orchestrator.store.records import EndReason
from orchestrator.store.run_store import RunStore, Superseded

RETRY_S, SOON_S = 10.0, 0.1
KEPT_CHECK_S = 0.5
TERM_CHECK_S = 60.0
NOTE_ALIVE_EVERY = timedelta(seconds=30)
BOOT_LOG_LINES = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunAccess:
    """The accounts that a run works with, and the masker for its secrets."""

    accounts: Accounts
    mask: Masker
    lacking: tuple[str, ...] = ()
    """The credentials that it was launched with, and that no command has brought since the controller started."""

    def require(self, run: Run, prefixes: tuple[str, ...] = ("",)) -> None:
        """Raise `Blocked` if such a credential is lacking, because a client would fall back on some other login."""
        names = tuple(name for name in self.lacking if name.startswith(prefixes))
        if names:
            way_out = "run `orchestrate status` in a shell that has the same, or"
            if run.remote:
                way_out = "it was sealed for a key that this controller lacks. Run"
            text = (
                f"Waiting for the {listed(names, 'and')} that it was launched with: {way_out} "
                f"`orchestrate resume {run.id}` to give it that shell's in their place."
            )
            raise Blocked(WaitReason(kind="credentials", text=text, subjects=names))

    def provider_of(self, rental: Rental) -> Provider:
        return self.accounts.provider(rental.host, rental.owner)


@dataclass(frozen=True)
class Pause:
    """There is nothing to do for this long, unless the provider's list changes."""

    seconds: float
    soon: bool = False
    troubled: bool = False


class Reconciler:
    """Carries out the watchdog's decisions: it calls providers and stores, and changes the database.

    Its steps return a `Pause`, or None if an action was taken, so that another may follow at once.
    """

    def __init__(
        self, database: Database, poller: Poller, clock: Clock, exec_signer: str, *, keeps_machines: bool
    ) -> None:
        self._exec_signer = exec_signer
        self._database, self._poller, self._clock = database, poller, clock
        self._observer = Observer(poller, clock)
        self._placer = Placer(database, poller, clock, keeps_machines=keeps_machines)
        self._term_checked_s: dict[str, float] = {}

    def step(self, run_id: str, access: RunAccess, listing: Listing | None) -> Pause | None:
        """Take one step for a run. Whatever goes wrong becomes the reason for which it waits."""
        run = self._database.get(run_id)
        if run.at_rest:
            return None
        try:
            return self._step(run, access, listing)
        except Superseded:
            self._change(run, lambda stored: changes.handed_over(stored, self._clock()))
            return None
        except Blocked as blocked:
            reason = blocked.reason
        except StoreUnavailable as error:
            reason = waiting_for_the_store(error)
        except Exception as error:  # One run's trouble must not leave the other runs' machines unwatched.
            log.error("run %s: %s", run.id, access.mask("".join(traceback.format_exception(error))))
            reason = WaitReason(kind="error", text=f"The controller will try again after an error: {error}")
        self.wait(run, reason.but(text=access.mask(reason.text)))
        return Pause(RETRY_S, troubled=True)

    def clean_up(self, run_id: str, number: int, access: RunAccess, listing: Listing | None) -> Pause | None:
        """Take one step toward deleting the machine of an attempt that has ended."""
        run = self._database.get(run_id)
        attempt = run.attempt(number)
        if run.settled or attempt.rental.is_deleted:
            return None
        seen = as_listed(attempt.rental, listing)
        action = next_cleanup(run, attempt, seen, self._clock())
        if isinstance(action, actions.Wait) and (attempt.is_kept(self._clock()) or attempt.is_on_hold(self._clock())):
            return Pause(KEPT_CHECK_S, action.soon)
        if isinstance(action, actions.Wait):
            return Pause(RETRY_S / 2, action.soon, troubled=not attempt.rental.delete_accepted)
        return self._act(run, action, seen, access)

    def wait(self, run: Run, reason: WaitReason | None) -> None:
        """Record what a run is waiting for, or that it no longer is."""
        self._change(run, lambda stored: changes.waiting(stored, reason, self._clock()))

    def _step(self, run: Run, access: RunAccess, listing: Listing | None) -> Pause | None:
        store = RunStore(access.accounts.store(run.store_url))
        reading = Reading(Observation())
        if run.current:
            run, reading = self._observe(run, run.current, listing, store, access)
        action = next_action(run, reading.seen, self._clock())
        if isinstance(action, actions.Wait) and run.standby:
            rental = run.standby.rental
            its_listing = self._poller.listing(access.provider_of(rental), rental.name)
            run, reading = self._observe(run, run.standby, its_listing, store, access)
            action = next_for_standby(run, run.attempts[-1], reading.seen, self._clock())

        seen, trouble = reading.seen, reading.trouble
        self._check_the_term(run, action, seen, store)
        if not isinstance(action, actions.Wait):
            return self._act(run, action, seen, access)
        if seen.store_reachable and self._placer.renew(run, access.accounts):
            return None
        if seen.store_reachable and not access.lacking and self._placer.move(run, access.accounts):
            return None

        if trouble:
            self.wait(run, trouble.but(text=access.mask(trouble.text)))
        elif run.waiting and listing is not None:
            # Without a list, it is not yet known whether the trouble is over.
            self.wait(run, None)
        seconds = store.store.poll_s if run.current or run.standby else SOON_S
        return Pause(seconds, action.soon, troubled=trouble is not None)

    def _check_the_term(self, run: Run, action: actions.Action, seen: Observation, store: RunStore) -> None:
        """Raise `Superseded` if the run is another controller's. It asks now and then, and before ending a machine."""
        now_s = self._clock.elapsed_s()
        checked_s = self._term_checked_s.setdefault(run.id, now_s)
        ends_it = isinstance(action, actions.EndAttempt) and not action.gone
        if seen.store_reachable and (ends_it or now_s - checked_s > TERM_CHECK_S):
            self._term_checked_s[run.id] = now_s
            with suppress(StoreUnavailable):
                store.require_term(run.term)

    def _observe(
        self, run: Run, attempt: Attempt, listing: Listing | None, store: RunStore, access: RunAccess
    ) -> tuple[Run, Reading]:
        write = partial(handover.remember, run, store.store)
        reading = self._observer.observe(attempt, access.provider_of(attempt.rental), listing, store, write)
        return self._record(run, attempt, reading, access), reading

    def _record(self, run: Run, attempt: Attempt, reading: Reading, access: RunAccess) -> Run:
        """Store what was seen. Heartbeats and signs of life can be seen again, so they need not survive a power cut."""
        seen, heartbeat = reading.seen, reading.heartbeat
        now = self._clock()
        if heartbeat and heartbeat != attempt.heartbeat:
            run = self._database.update(
                run.id, lambda stored: changes.heard(stored, attempt.number, heartbeat, now), durable=False
            )
        elif reading.lacks_a_heartbeat and attempt.heartbeat and not attempt.outlasts_its_lease:
            run = self._set(run, attempt, outlasts_its_lease=True)
        elif not heartbeat and seen.inspected and seen.inspected.log:
            lines = access.mask(printable(seen.inspected.log)).splitlines()[-BOOT_LOG_LINES:]
            run = self._set_rental(run, attempt, boot_log="\n".join(line[:500] for line in lines))
        alive_at = run.attempt(attempt.number).last_alive_at
        if seen.is_billed and seen.listed_at and seen.listed_at - alive_at >= NOTE_ALIVE_EVERY:
            run = self._set_rental(run, attempt, durable=False, alive_at=seen.listed_at)
        return run

    def _act(self, run: Run, action: actions.Action, seen: Observation, access: RunAccess) -> Pause | None:
        now = self._clock()
        store = access.accounts.store(run.store_url)
        match action:
            case actions.Place():
                # Nothing is stored for a launch that can't go ahead, because an attempt's cost counts from then.
                access.require(run)
                require_secrets(run, access.accounts)
                placed = self._placer.place(run, access.accounts)
                if placed is None:
                    return Pause(SOON_S, soon=True)
                if isinstance(placed, actions.EndRun):
                    self._end_run(run, placed, store)
            case actions.Inherit():
                access.require(run)
                require_secrets(run, access.accounts)
                if not self._placer.inherit(run, access.accounts):
                    return Pause(SOON_S, soon=True)
            case actions.Launch(attempt):
                launch = self._send_order if attempt.rental.inherited else self._launch
                if refusal := launch(run, attempt, store, access):
                    self._act(run, refusal, seen, access)
            case actions.MarkListed(attempt):
                its_id = seen.machine.id if seen.machine else None
                self._change(
                    run, lambda stored: changes.accepted(stored, attempt, now, listed=True, provider_id=its_id)
                )
            case actions.Reprice():
                self._change(run, lambda stored: changes.repriced(stored, action, now))
            case actions.AskToStop(attempt):
                # Its time to save starts now, even if the store does not take the word.
                self._set(run, attempt, stop_asked_at=now, must_announce=True)
            case actions.TakeOver(attempt):
                resume = checkpoints(store)
                self._change(run, lambda stored: changes.taken_over(stored, attempt, resume, now))
            case actions.RestoreAllowance(attempt):
                self._change(run, lambda stored: stored.replacing(allowances.restored(stored, attempt, now)))
            case actions.Announce(attempt):
                self._database.secure()
                handover.announce(run, store)
                self._set(run, attempt, must_announce=False)
            case actions.RenewToken(attempt):
                access.require(run, variables_of_store(run.store_url))
                renew_token(self._database, run, attempt, access.provider_of(attempt.rental), store, access.mask, now)
            case actions.EndAttempt():
                end = replace(action, evidence=access.mask(action.evidence))
                run = self._change(run, lambda stored: changes.ended(stored, end, now))
                self._observer.forget(action.attempt.rental)
                if seen.store_reachable:
                    with suppress(StoreUnavailable):
                        handover.remember(run, store)
            case actions.Delete(attempt):
                self._delete(run, attempt, seen, access)
            case actions.ConfirmDeleted(attempt):
                run = self._change(run, lambda stored: changes.deleted(stored, attempt, now))
                self._observer.forget(attempt.rental)
                if run.settled:
                    # Its final cost is kept in the store too, for a database that has to be rebuilt.
                    with suppress(Blocked, StoreUnavailable):
                        access.require(run, variables_of_store(run.store_url))
                        handover.remember(run, store)
            case actions.Warn():
                self._change(run, lambda stored: changes.warned(stored, action))
            case actions.EndRun():
                self._end_run(run, action, store)
        return None

    def _launch(self, run: Run, attempt: Attempt, store: Store, access: RunAccess) -> actions.EndAttempt | None:
        """Record the launch, and then make it. Returns the attempt's end if it is refused."""
        require_secrets(run, access.accounts)
        rental = attempt.rental
        provider = access.provider_of(rental)
        run, key = add_renewal_key(self._database, run, attempt, provider, store, self._clock())
        handover.clear_for_launch(run, attempt, store)
        try:
            grant = store_grant(attempt, provider, store, self._clock()) | key
            self._set_rental(run, attempt, launch_sent_at=self._clock(), launches=rental.launches + 1)
            self._database.secure()
            provider.launch(launch_request(run, attempt, access.accounts.environment, grant, self._exec_signer))
        except (ProviderError, NoStoreAccess) as error:
            fault = error.fault if isinstance(error, ProviderError) else Fault.CREDENTIALS
            if fault is not Fault.TRANSIENT:
                return actions.EndAttempt(attempt, EndReason.NEVER_STARTED, str(error), self._clock(), refusal=fault)
            # The machine may have been made at any moment of the call, so its time to show up counts from now.
            self._set_rental(run, attempt, launch_sent_at=self._clock())
            text = f"Waiting for {rental.host} to answer: {error}"
            raise Blocked(WaitReason(kind="provider", text=text, subjects=(rental.host,))) from error
        finally:
            self._poller.touch(rental.name)
        now = self._clock()
        self._change(run, lambda stored: changes.accepted(stored, attempt, now, launch_sent_at=now))
        return None

    def _send_order(self, run: Run, attempt: Attempt, store: Store, access: RunAccess) -> actions.EndAttempt | None:
        """Tell an inherited machine of its new run, through its last one's store. Returns the end if that can't be."""
        require_secrets(run, access.accounts)
        inheritance = attempt.rental.inherited
        assert inheritance, "only an inherited machine is sent an order"
        earlier = self._database.get(inheritance.run)
        last_words = earlier.attempt(inheritance.attempt).heartbeat
        assert last_words, "a machine is kept only if its agent has said that it waits"
        earlier_store = RunStore(access.accounts.store(earlier.store_url))
        provider = access.provider_of(attempt.rental)
        run, key = add_renewal_key(self._database, run, attempt, provider, store, self._clock())
        # Whoever takes over either run must find that the machine is in this one's record before it leaves the other's.
        handover.clear_for_launch(run, attempt, store)
        try:
            handover.remember(earlier, earlier_store.store)
            earlier_store.require_term(earlier.term)
            grant = store_grant(attempt, provider, store, self._clock())
            request = launch_request(run, attempt, access.accounts.environment, grant)
            # The machine has the job's own secrets already, since only a trial with the same ones inherits it.
            secrets = grant | key | provider.store_access(request)
        except (Superseded, ProviderError, NoStoreAccess) as error:
            why = str(error) or "another computer has taken that run over"
            evidence = f"the machine of run {earlier.id} could not be passed on: {why}"
            return actions.EndAttempt(attempt, EndReason.NEVER_STARTED, evidence, self._clock())
        order = Order(store_url=run.store_url, attempt=attempt.number, secrets=secrets)
        self._set_rental(run, attempt, launch_sent_at=self._clock())
        self._database.secure()
        earlier_store.write_next_order(inheritance.attempt, order.seal(last_words.machine_key), earlier.term)
        self._set_rental(run, attempt, launches=1)
        return None

    def _delete(self, run: Run, attempt: Attempt, seen: Observation, access: RunAccess) -> None:
        rental = attempt.rental
        run = self._change(run, lambda stored: changes.deleting(stored, attempt, seen, self._clock()))
        if run.attempt(attempt.number).rental.cleanup == "passed_on":
            return
        try:
            access.provider_of(rental).terminate(rental.name)
        except Exception as error:
            log.error("deleting %s: %s", rental.name, access.mask(str(error)))
            if attempt.hold and attempt.hold.until > self._clock():
                with suppress(Blocked, StoreUnavailable):
                    access.require(run, variables_of_store(run.store_url))
                    RunStore(access.accounts.store(run.store_url)).release(attempt.number, run.term)
        else:
            self._poller.touch(rental.name)
            self._set_rental(run, attempt, delete_accepted=True)

    def _end_run(self, run: Run, end: actions.EndRun, store: Store) -> None:
        """Tell the machines, deliver the result, and only then record the end, so that a crash repeats all three."""
        with suppress(StoreUnavailable):
            handover.announce(changes.rested(run, end, self._clock()), store)
        folder = Path(run.output_dir)
        delivered = False
        if end.state == "succeeded" and not (run.held_back or run.remote):
            try:
                with suppress(NoResult):
                    folder, _ = deliver_result(self._database, run, store, folder, may_step_aside=True)
                delivered = True
            except StoreUnavailable:
                raise
            except OrchestrateError as error:
                end = replace(end, message=f"the result is not in {run.output_dir}: {error}")
        now = self._clock()
        self._change(
            run, lambda stored: changes.rested(stored, end, now).but(delivered=delivered, output_dir=str(folder))
        )
        self._term_checked_s.pop(run.id, None)
        self._placer.forget(run)

    def _change(self, run: Run, change: Callable[[Run], Run]) -> Run:
        return self._database.update(run.id, change)

    def _set(self, run: Run, attempt: Attempt, **fields: object) -> Run:
        return self._change(run, lambda stored: stored.with_attempt(attempt.number, **fields))

    def _set_rental(self, run: Run, attempt: Attempt, *, durable: bool = True, **fields: object) -> Run:
        return self._database.update(
            run.id, lambda stored: stored.with_rental(attempt.number, **fields), durable=durable
        )
