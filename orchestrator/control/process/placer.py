"""Gathers what a placement needs, has it decided, and stores the intent to launch."""

import math
import threading
from dataclasses import replace

from orchestrator.catalog.offer import LOCAL, Offers
from orchestrator.control.decisions import changes
from orchestrator.control.decisions.actions import EndRun
from orchestrator.control.decisions.allowances import needs_renewal, renewed
from orchestrator.control.decisions.assignment import MarketView
from orchestrator.control.decisions.moves import Move, may_move, next_move
from orchestrator.control.decisions.next_attempt import next_attempt
from orchestrator.control.decisions.quotes import with_quotes
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.launch_request import longest_attempt_s
from orchestrator.control.process.polling import Poller
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Fault
from orchestrator.run.attempt import Attempt
from orchestrator.run.measurements import REMEMBERED_FOR, measured_step_s, measurement_of
from orchestrator.run.month import Month
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.manifests import checkpoints


class Blocked(Exception):
    """The action can't be taken yet. The message tells the user what the run is waiting for."""


class Placer:
    def __init__(self, database: Database, poller: Poller, clock: Clock) -> None:
        self._database, self._poller, self._clock = database, poller, clock
        # Two runs must not reserve the same dollars of the month.
        self._placing = threading.Lock()
        self._reviews: dict[str, tuple[object, float]] = {}

    def place(self, run: Run, accounts: Accounts) -> bool | EndRun:
        """False while the providers have yet to answer. Raises `Blocked`."""
        if (choices := self._choices(run, accounts)) is None:
            return False
        choices = replace(choices, resume=checkpoints(accounts.store(run.store_url)))
        with self._placing:
            now, informed = self._clock(), self._informed(run)
            choice = next_attempt(informed, replace(choices, month=self._month(run, accounts)), now)
            if isinstance(choice, Attempt):
                attempt = self._completed(informed, choice, choices, accounts)
                self._database.update(run.id, lambda stored: changes.placed(stored, attempt, now))
                return True
        if isinstance(choice, str):
            raise Blocked(choice)
        return choice

    def move(self, run: Run, accounts: Accounts) -> bool:
        """Whether a move has been begun. A run is looked at now and then, and once its speed is known."""
        if not ((attempt := run.current) and may_move(run)) or _missing_secrets(run, accounts):
            return False
        state, now_s = (attempt.number, measured_step_s(attempt) is None), self._clock.elapsed_s()
        reviewed, due_s = self._reviews.get(run.id, (None, -math.inf))
        if (reviewed == state and now_s < due_s) or (choices := self._choices(run, accounts)) is None:
            return False
        with self._placing:
            now, informed = self._clock(), self._informed(run)
            move = next_move(informed, replace(choices, month=self._month(run, accounts)), now)
            if not isinstance(move, Move):
                self._reviews[run.id] = state, now_s + move
                return False
            if move.standby is None:
                self._database.update(run.id, lambda stored: changes.leaving(stored, attempt, now))
                return True
            standby = self._completed(informed, move.standby, choices, accounts)
            self._database.update(run.id, lambda stored: changes.moving(stored, standby, move.allowance, now))
        return True

    def renew(self, run: Run, accounts: Accounts) -> bool:
        """Whether the current attempt has been given more of the month's budget."""
        if not (attempt := run.current) or run.standby or not needs_renewal(attempt, self._clock()):
            return False
        with self._placing:
            if richer := renewed(run, attempt, self._month(run, accounts), self._clock()):
                self._database.update(run.id, lambda stored: stored.replacing(richer))
        return richer is not None

    def forget(self, run: Run) -> None:
        self._reviews.pop(run.id, None)

    def _completed(self, run: Run, attempt: Attempt, choices: MarketView, accounts: Accounts) -> Attempt:
        offers = [*choices.offers.offers, *self._poller.others(accounts, run.providers)]
        attempt = with_quotes(run, attempt, offers, attempt.started_at)
        return attempt.but(visible_within_s=accounts.provider(attempt.host).visible_within_s, owner=accounts.owner)

    def _informed(self, run: Run) -> Run:
        """With what has been measured: by the user's runs, or by this one alone if its job asks for that."""
        now = self._clock()
        if run.job.resources.remember:
            known, attempts = self._database.measurements(now - REMEMBERED_FOR), [run.current] if run.current else []
        else:
            known, attempts = [], list(run.attempts)
        own = filter(None, (measurement_of(run, attempt, now) for attempt in attempts))
        return run.but(workload=run.workload.knowing([*known, *own]))

    def _month(self, run: Run, accounts: Accounts) -> Month | None:
        budget = accounts.settings.monthly_budget
        return self._database.month(budget, self._clock()) if budget and not run.rehearsal else None

    def _choices(self, run: Run, accounts: Accounts) -> MarketView | None:
        if (offers := self._offers(run, accounts)) is None:
            return None
        store, hosts = accounts.store(run.store_url), accounts.providers(run.hosts)
        return MarketView(
            offers=offers,
            stand_in=hosts[LOCAL].offers().offers[0] if run.rehearsal else None,
            longest_s={name: longest_attempt_s(name, provider, store) for name, provider in hosts.items()},
        )

    def _offers(self, run: Run, accounts: Accounts) -> Offers | None:
        """None while the providers have yet to answer. The first answer also sets the clock that allowances use."""
        listings = {name: self._poller.listing(accounts.provider(name)) for name in run.hosts}
        served = {each.host for each in run.recent_attempts if each.existed}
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
                raise Blocked(" ".join(f"Waiting for {name} to answer: {error}." for name, error in down.items()))
        if (found := self._poller.offers(accounts, run.providers)) is None:
            return None
        offers = (each.but(needs=str(down[each.provider])) if each.provider in down else each for each in found.offers)
        return Offers(offers=tuple(offers), unreachable=(*found.unreachable, *down))


def require_secrets(run: Run, accounts: Accounts) -> None:
    if missing := _missing_secrets(run, accounts):
        raise Blocked(
            f"Waiting for {missing[0]}: run `orchestrate status` in a shell where it is as it was at the launch, "
            f"or `orchestrate resume {run.id}` in one that has a new value."
        )


def _missing_secrets(run: Run, accounts: Accounts) -> list[str]:
    return [name for name in run.job.secrets if not accounts.environment.get(name)]
