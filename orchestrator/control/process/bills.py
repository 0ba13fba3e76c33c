"""Replaces estimates by what providers have billed."""

from datetime import datetime, timedelta
from functools import partial

from orchestrator.base.concurrency import gather
from orchestrator.base.masking import Masker
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Bill
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.state.database import Database

ASKED_FOR = timedelta(days=31)
SETTLES_IN = timedelta(hours=2)
"""No provider says when an amount is final, so one is taken only once its period has been over for this long."""
TIME_LIMIT_S = 20


Bills = dict[str, dict[str, Bill]]
"""By provider, and then by the machine's id."""


def confirm_bills(database: Database, accounts: Accounts, now: datetime) -> list[str]:
    """Ask each provider once, and store the amounts that are final. Returns a note for each that did not answer."""
    runs = database.awaiting_bills(now - ASKED_FOR)
    since: dict[str, datetime] = {}
    for run in runs:
        for attempt in run.attempts:
            rental = attempt.rental
            if rental.awaits_bill and now - attempt.last_alive_at >= SETTLES_IN:
                since[rental.host] = min(rental.started_at, since.get(rental.host, now))
    answers = gather({host: partial(_ask, accounts, host, at) for host, at in since.items()}, TIME_LIMIT_S)
    bills = {host: answer for host, answer in answers.items() if not isinstance(answer, Exception)}
    for run in runs:
        if any(_final_bill(attempt, bills, now) for attempt in run.attempts):
            database.update(run.id, partial(_confirmed, bills, now), durable=False)
    mask = Masker(accounts.environment)
    return [f"{host} gave no bills: {mask(str(error))}" for host, error in answers.items() if host not in bills]


def _ask(accounts: Accounts, host: str, since: datetime) -> dict[str, Bill]:
    return accounts.provider(host).bills(since)


def _final_bill(attempt: Attempt, bills: Bills, now: datetime) -> Bill | None:
    rental = attempt.rental
    if not rental.awaits_bill:
        return None
    bill = bills.get(rental.host, {}).get(rental.provider_id or "")
    # A bill that ends before the machine's last sign of life is still being written.
    if bill and bill.usd > 0 and attempt.last_alive_at <= bill.until <= now - SETTLES_IN:
        return bill
    return None


def _confirmed(bills: Bills, now: datetime, run: Run) -> Run:
    for attempt in run.attempts:
        if bill := _final_bill(attempt, bills, now):
            run = run.with_rental(attempt.number, confirmed_usd=bill.usd)
    return run
