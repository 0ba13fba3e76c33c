"""Replaces estimates by what providers have billed."""

from datetime import datetime, timedelta
from functools import partial

from orchestrator.base.concurrency import at_once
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


def confirm_bills(database: Database, accounts: Accounts, now: datetime) -> list[str]:
    """One call to each provider. Returns a sentence for each that did not answer."""
    runs = database.awaiting_bills(now - ASKED_FOR)
    since: dict[str, datetime] = {}
    for each in (each for run in runs for each in run.attempts if each.awaits_bill):
        if now - each.last_alive_at >= SETTLES_IN:
            since[each.host] = min(each.started_at, since.get(each.host, now))
    found = at_once({host: partial(_ask, accounts, host, at) for host, at in since.items()}, TIME_LIMIT_S)
    bills = {host: each for host, each in found.items() if not isinstance(each, Exception)}
    for run in runs:
        if any(_final(attempt, bills, now) for attempt in run.attempts):
            database.update(run.id, partial(_confirmed, bills, now), durable=False)
    mask = Masker(accounts.environment)
    return [f"{host} gave no bills: {mask(str(each))}" for host, each in found.items() if isinstance(each, Exception)]


def _ask(accounts: Accounts, host: str, since: datetime) -> dict[str, Bill]:
    return accounts.provider(host).bills(since)


def _final(attempt: Attempt, bills: dict[str, dict[str, Bill]], now: datetime) -> Bill | None:
    """A bill that ends before the machine's last sign of life is still being written."""
    bill = bills.get(attempt.host, {}).get(attempt.provider_id or "") if attempt.awaits_bill else None
    return bill if bill and bill.usd > 0 and attempt.last_alive_at <= bill.until <= now - SETTLES_IN else None


def _confirmed(bills: dict[str, dict[str, Bill]], now: datetime, run: Run) -> Run:
    attempts = (
        each.but(confirmed_usd=bill.usd) if (bill := _final(each, bills, now)) else each for each in run.attempts
    )
    return run.but(attempts=tuple(attempts))
