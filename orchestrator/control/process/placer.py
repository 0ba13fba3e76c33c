"""Gathers what a placement needs, has it decided, and stores the intent to launch."""

import math
import threading
from dataclasses import replace
from typing import NamedTuple

from orchestrator.catalog.offer import LOCAL, Offers
from orchestrator.control.decisions import changes
from orchestrator.control.decisions.actions import EndRun
from orchestrator.control.decisions.allowances import needs_renewal, renewed
from orchestrator.control.decisions.assignment import MarketView
from orchestrator.control.decisions.holds import awaits_verdict
from orchestrator.control.decisions.moves import Stay, may_move, next_move
from orchestrator.control.decisions.next_attempt import choose_next_attempt
from orchestrator.control.decisions.quotes import with_quotes
from orchestrator.control.decisions.reuse import choose_warm_start, expecting_a_trial
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.launch_request import longest_attempt_s
from orchestrator.control.process.polling import Poller
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Fault
from orchestrator.run.attempt import Attempt
from orchestrator.run.events import WaitReason
from orchestrator.run.measurements import REMEMBERED_FOR, measured_step_s, measurement_of
from orchestrator.run.month import Month
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.manifests import checkpoints


class Blocked(Exception):
    """The action can't be taken yet."""

    def __init__(self, reason: WaitReason) -> None:
        super().__init__(reason.text)
        self.reason = reason


class _Review(NamedTuple):
    """When a run was last looked at for a move, it had this attempt."""

    attempt: int
    knew_its_speed: bool


class Placer:
    """Places attempts and begins moves, one at a time, so that no two runs reserve the same dollars of the month."""

    def __init__(self, database: Database, poller: Poller, clock: Clock, *, keeps_machines: bool) -> None:
        self._database, self._poller, self._clock = database, poller, clock
        self._keeps_machines = keeps_machines
        self._placing = threading.Lock()
        self._next_reviews: dict[str, tuple[_Review, float]] = {}

    def place(self, run: Run, accounts: Accounts) -> Attempt | EndRun | None:
        """Store the run's next attempt, or say why the run ends. Raises `Blocked` if it has to wait.

        Returns None while the providers have yet to answer, or a failed machine has yet to go.
        """
        market = self._market(run, accounts)
        if market is None:
            return None
        market = replace(market, resume=checkpoints(accounts.store(run.store_url)))
        with self._placing:
            now = self._clock()
            informed = self._informed(run.without_hold(now))
            choice = choose_next_attempt(informed, replace(market, month=self._month(run, accounts)), now)
            if awaits_verdict(run) and not isinstance(choice, EndRun):
                self._database.update(run.id, lambda stored: stored.without_hold(now))
                return None
            if isinstance(choice, WaitReason):
                raise Blocked(choice)
            if isinstance(choice, EndRun):
                return choice
            attempt = self._completed(informed, choice, market, accounts)
            self._database.update(run.id, lambda stored: changes.placed(stored, attempt, now))
        return attempt

    def inherit(self, run: Run, accounts: Accounts) -> bool:
        """Store a queued trial's attempt on the machine that it is offered, or release that machine.

        Returns False while the providers have yet to answer.
        """
        market = self._market(run, accounts)
        if market is None:
            return False
        database = self._database
        # Both runs change or neither, and no delete of the machine or cancel of the trial comes in between.
        with self._placing, database.transaction():
            run = database.get(run.id)
            if run.offered is None:
                return True
            earlier = database.get(run.offered.run)
            now = self._clock()
            informed = self._informed(run)
            start = choose_warm_start(informed, earlier, replace(market, month=self._month(run, accounts)), now)
            if start is None:
                database.update(earlier.id, lambda stored: changes.released(stored, now))
                database.update(run.id, lambda stored: stored.but(offered=None))
                return True
            inheritance = start.attempt.rental.inherited
            assert inheritance, "a warm start is on an inherited machine"
            completed = start._replace(attempt=self._completed(informed, start.attempt, market, accounts))
            database.update(earlier.id, lambda stored: changes.passed_on(stored, inheritance.attempt, run.id, now))
            database.update(run.id, lambda stored: changes.inherited(stored, completed, now))
        return True

    def move(self, run: Run, accounts: Accounts) -> bool:
        """Begin a move if one is worth it. A run is looked at now and then, and once its speed is known."""
        attempt = run.current
        if not (attempt and may_move(run)) or _missing_secrets(run, accounts):
            return False
        now_s = self._clock.elapsed_s()
        review = _Review(attempt.number, knew_its_speed=measured_step_s(attempt) is not None)
        last_review, due_s = self._next_reviews.get(run.id, (None, -math.inf))
        if last_review == review and now_s < due_s:
            return False
        market = self._market(run, accounts)
        if market is None:
            return False
        with self._placing:
            now = self._clock()
            informed = self._informed(run)
            move = next_move(informed, replace(market, month=self._month(run, accounts)), now)
            if isinstance(move, Stay):
                self._next_reviews[run.id] = review, now_s + move.for_s
                return False
            if move.standby is None:
                self._database.update(run.id, lambda stored: changes.leaving(stored, attempt, now))
                return True
            standby = self._completed(informed, move.standby, market, accounts)
            self._database.update(run.id, lambda stored: changes.moving(stored, standby, move.allowance, now))
        return True

    def renew(self, run: Run, accounts: Accounts) -> bool:
        """Give the current attempt more of the month's budget, if it needs that and there is some."""
        attempt = run.current
        if not attempt or run.standby or not needs_renewal(attempt, self._clock()):
            return False
        with self._placing:
            richer = renewed(run, attempt, self._month(run, accounts), self._clock())
            if richer is None:
                return False
            self._database.update(run.id, lambda stored: stored.replacing(richer))
        return True

    def forget(self, run: Run) -> None:
        self._next_reviews.pop(run.id, None)

    def _completed(self, run: Run, attempt: Attempt, market: MarketView, accounts: Accounts) -> Attempt:
        """Add the other providers' prices, the facts of the launch, and whether a trial is queued for the machine."""
        if run.sweep and self._keeps_machines:
            attempt = expecting_a_trial(run, attempt, self._database.unsettled())
        offers = [*market.offers.offers, *self._poller.others(accounts, run.providers)]
        attempt = with_quotes(run, attempt, offers, attempt.started_at)
        provider = accounts.provider(attempt.rental.host)
        return attempt.with_rental(visible_within_s=provider.visible_within_s, owner=accounts.owner)

    def _informed(self, run: Run) -> Run:
        """Add what has been measured: by the user's runs, or by this one alone if its job asks for that."""
        now = self._clock()
        if run.job.resources.remember:
            known = self._database.measurements(now - REMEMBERED_FOR)
            attempts = [run.current] if run.current else []
        else:
            known = []
            attempts = list(run.attempts)
        own = filter(None, (measurement_of(run, attempt, now) for attempt in attempts))
        return run.but(workload=run.workload.calibrated_by([*known, *own], now))

    def _month(self, run: Run, accounts: Accounts) -> Month | None:
        budget = accounts.settings.monthly_budget
        return self._database.month(budget, self._clock()) if budget and not run.rehearsal else None

    def _market(self, run: Run, accounts: Accounts) -> MarketView | None:
        offers = self._offers(run, accounts)
        if offers is None:
            return None
        store = accounts.store(run.store_url)
        hosts = accounts.providers(run.hosts)
        return MarketView(
            offers=offers,
            stand_in=hosts[LOCAL].offers().offers[0] if run.rehearsal else None,
            longest_s={
                name: longest_attempt_s(name, provider, store, takes_renewals=run.takes_renewals)
                for name, provider in hosts.items()
            },
        )

    def _offers(self, run: Run, accounts: Accounts) -> Offers | None:
        """None while the providers have yet to answer. The first answer also sets the clock that allowances use."""
        listings = {name: self._poller.listing(accounts.provider(name)) for name in run.hosts}
        served = {attempt.rental.host for attempt in run.recent_attempts if attempt.existed}
        # Credentials that have worked will be renewed. Those that never did are left to a launch, which says so.
        down = {
            name: listing.error
            for name, listing in listings.items()
            if listing and listing.error and (listing.error.fault is Fault.TRANSIENT or name in served)
        }
        if not any(listing and not listing.error for listing in listings.values()):
            if None in listings.values():
                return None
            if down:
                text = " ".join(f"Waiting for {name} to answer: {error}." for name, error in down.items())
                raise Blocked(WaitReason(kind="provider", text=text, subjects=tuple(down)[:1]))
        found = self._poller.offers(accounts, run.providers)
        if found is None:
            return None
        offers = (
            offer.but(needs=str(down[offer.provider])) if offer.provider in down else offer for offer in found.offers
        )
        return Offers(offers=tuple(offers), unreachable=(*found.unreachable, *down))


def require_secrets(run: Run, accounts: Accounts) -> None:
    """Raise `Blocked` unless the controller has every secret that the job names."""
    if missing := _missing_secrets(run, accounts):
        text = (
            f"Waiting for {missing[0]}: run `orchestrate status` in a shell where it is as it was at the launch, "
            f"or `orchestrate resume {run.id}` in one that has a new value."
        )
        raise Blocked(WaitReason(kind="secret", text=text, subjects=(missing[0],)))


def _missing_secrets(run: Run, accounts: Accounts) -> list[str]:
    return [name for name in run.job.secrets if not accounts.environment.get(name)]
