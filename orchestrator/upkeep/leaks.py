"""Finds the machines that nothing accounts for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from orchestrator.base.concurrency import gather
from orchestrator.base.errors import OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.catalog.registry import cloud_names, provider_names
from orchestrator.control.client import ControllerClient
from orchestrator.control.clients import Clients
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Provider
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.run.status import hold_of
from orchestrator.store.records import utc_now
from orchestrator.upkeep.storage import Storage, survey_stores

TIME_LIMIT_S = 120


class FoundMachine(Frozen):
    """A machine that a provider lists with our mark, and whether a run is using it."""

    provider: str
    name: str
    verdict: Literal["in_use", "leaked", "deleted", "delete_failed"]
    detail: str


class Inventory(Storage):
    """All the machines that the providers list with our mark, and what the stores hold."""

    machines: tuple[FoundMachine, ...]
    unknown: dict[str, str]
    """The providers that could not be asked, and why. They may hold machines of ours."""
    set_up: tuple[str, ...]
    """The providers that are set up in this shell. No other was asked."""


def gc(
    *, delete: bool | Callable[[Sequence[FoundMachine]], bool] = False, free: bool | Callable[[int], bool] = False
) -> Inventory:
    """Compare the machines that are marked as ours with our records, and add up what the stores hold.

    Machines that no run is using are deleted if `delete` is true, or is a function that agrees to them. Files that have
    expired or were removed are deleted if `free` is true, or is a function that agrees to that many bytes.
    """
    machines = find_leaks(delete=delete)
    return machines.but(**dict(survey_stores(Clients().readable(), Accounts(), free)))


def find_leaks(*, delete: bool | Callable[[Sequence[FoundMachine]], bool] = False) -> Inventory:
    """Take the inventory of the machines alone."""
    accounts = Accounts()
    here, *remotes = Clients().all
    inventories = [_take_inventory(here, accounts, delete)]
    for remote in remotes:
        try:
            if remote.has_database:
                inventories.append(_take_inventory(remote, accounts, delete))
        except OrchestrateError as error:
            # It must not keep this computer's own machines from being found.
            inventories.append(Inventory(machines=(), unknown={"the team's controller": str(error)}, set_up=()))
    return Inventory(
        machines=tuple(machine for inventory in inventories for machine in inventory.machines),
        unknown={name: why for inventory in inventories for name, why in inventory.unknown.items()},
        set_up=inventories[0].set_up,
    )


def _take_inventory(
    client: ControllerClient, accounts: Accounts, delete: bool | Callable[[Sequence[FoundMachine]], bool]
) -> Inventory:
    """Compare the machines that have one controller's mark with its records."""
    database = client.refreshed()
    mask = Masker(accounts.environment)
    used = {attempt.rental.host for run in database.all() for attempt in run.attempts}
    providers: dict[str, Provider] = {}
    unknown: dict[str, str] = {}
    for name in cloud_names() if client.is_on_another_computer else provider_names():
        provider = accounts.provider(name, client.owner)
        todo = provider.missing()
        if not todo:
            providers[name] = provider
        elif name in used or name in accounts.settings.providers:
            unknown[name] = f"it is not set up in this shell: {todo}"

    listings = gather({name: partial(_list_machines, provider) for name, provider in providers.items()}, TIME_LIMIT_S)
    # An attempt is recorded before its machine exists, so records that are read after the lists cover them all.
    held = [(run, attempt) for run in client.latest().all() for attempt in run.attempts]
    # A machine that was passed on goes by its last holder.
    held.sort(key=lambda holder: holder[1].rental.cleanup != "passed_on")
    records = {(attempt.rental.host, attempt.rental.name): (run, attempt) for run, attempt in held}
    machines: list[FoundMachine] = []
    for name, listing in listings.items():
        if isinstance(listing, Exception):
            unknown[name] = mask(str(listing))
            continue
        for machine_name, only_secrets in listing.items():
            machines.append(_classify(name, machine_name, records.get((name, machine_name)), only_secrets=only_secrets))

    leaked = [machine for machine in machines if machine.verdict == "leaked"]
    if leaked and (delete(leaked) if callable(delete) else delete):
        for index, machine in enumerate(machines):
            if machine.verdict == "leaked":
                machines[index] = _delete(machine, providers[machine.provider], mask)
    return Inventory(machines=tuple(machines), unknown=unknown, set_up=tuple(providers))


def _classify(provider: str, name: str, record: tuple[Run, Attempt] | None, *, only_secrets: bool) -> FoundMachine:
    """Tell whether a machine is in use or leaked. `record` is the attempt that it was rented for, if that is known."""
    detail = "no run is known for it"
    if record:
        run, attempt = record
        if attempt.is_on_hold(utc_now()):
            detail = f"run {run.id} has failed, and its machine is {hold_of(run, utc_now()) or 'held'}"
            return FoundMachine(provider=provider, name=name, verdict="in_use", detail=detail)
        if attempt.ended_at is None or attempt.is_kept(utc_now()) or attempt.rental.cleanup == "passed_on":
            return FoundMachine(provider=provider, name=name, verdict="in_use", detail=f"run {run.id} is using it")
        detail = f"run {run.id} has given it up"
    if only_secrets:
        detail += "; only its secrets are left"
    return FoundMachine(provider=provider, name=name, verdict="leaked", detail=detail)


def _list_machines(provider: Provider) -> dict[str, bool]:
    """Map the name of each machine that anything is left of to whether that is only its secrets."""
    alive = {machine.name: False for machine in provider.machines() if machine.state != "deleted"}
    return dict.fromkeys(sorted(provider.leftovers()), True) | alive


def _delete(machine: FoundMachine, provider: Provider, mask: Masker) -> FoundMachine:
    try:
        provider.terminate(machine.name)
    except OrchestrateError as error:
        return machine.but(verdict="delete_failed", detail=mask(str(error)))
    return machine.but(verdict="deleted")
