"""Finds the machines that nothing accounts for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from orchestrator.base.concurrency import at_once
from orchestrator.base.errors import OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.catalog.registry import provider_names
from orchestrator.control.client import ControllerClient
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Provider

TIME_LIMIT_S = 120


class FoundMachine(Frozen):
    provider: str
    name: str
    verdict: Literal["in_use", "leaked", "deleted", "delete_failed"]
    detail: str


class Inventory(Frozen):
    machines: tuple[FoundMachine, ...]
    unknown: dict[str, str]
    """The providers that could not be asked, and why. They may hold machines of ours."""


def gc(*, delete: bool | Callable[[Sequence[FoundMachine]], bool] = False) -> Inventory:
    """Compare the machines that are marked as ours with our records.

    Those that no run is using are deleted if `delete` is true, or is a function that agrees to them.
    """
    accounts, database = Accounts(), ControllerClient().refreshed()
    used = {attempt.rental.host for run in database.all() for attempt in run.attempts}
    providers, unknown, mask = accounts.providers(provider_names()), {}, Masker(accounts.environment)
    for name, provider in providers.copy().items():
        if todo := provider.missing():
            del providers[name]
            if name in used or name in accounts.settings.providers:
                unknown[name] = f"it is not set up in this shell: {todo}"
    listings = at_once({name: partial(_holdings, provider) for name, provider in providers.items()}, TIME_LIMIT_S)
    # An attempt is recorded before its machine exists, so records that are read after the lists cover them all.
    attempts = {
        (attempt.rental.host, attempt.rental.name): (run, attempt) for run in database.all() for attempt in run.attempts
    }
    found = []
    for name, listing in listings.items():
        if isinstance(listing, Exception):
            unknown[name] = mask(str(listing))
            continue
        for machine, only_secrets in listing.items():
            run, attempt = attempts.get((name, machine), (None, None))
            in_use = attempt is not None and attempt.ended_at is None
            detail = (
                f"run {run.id} {'is using it' if in_use else 'has given it up'}" if run else "no run is known for it"
            )
            detail += "; only its secrets are left" if only_secrets and not in_use else ""
            found.append(
                FoundMachine(provider=name, name=machine, verdict="in_use" if in_use else "leaked", detail=detail)
            )
    leaked = [each for each in found if each.verdict == "leaked"]
    if leaked and (delete(leaked) if callable(delete) else delete):
        found = [_deleted(each, providers[each.provider], mask) if each in leaked else each for each in found]
    return Inventory(machines=tuple(found), unknown=unknown)


def _holdings(provider: Provider) -> dict[str, bool]:
    """The machines that anything is left of, and whether that is only their secrets."""
    alive = {machine.name: False for machine in provider.machines() if machine.state != "deleted"}
    return dict.fromkeys(sorted(provider.leftovers()), True) | alive


def _deleted(machine: FoundMachine, provider: Provider, mask: Masker) -> FoundMachine:
    try:
        provider.terminate(machine.name)
    except OrchestrateError as error:
        return machine.but(verdict="delete_failed", detail=mask(str(error)))
    return machine.but(verdict="deleted")
