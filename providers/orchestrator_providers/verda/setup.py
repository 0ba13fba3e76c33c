"""Accepts the credentials of a project that holds nothing else, and checks that it stays so."""

from collections.abc import Iterator, Mapping, Sequence

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.wording import listed
from orchestrator.market.provider import Check, Fault, ProviderError
from orchestrator.market.settings import save_provider_settings
from orchestrator_providers.verda.catalog import as_price
from orchestrator_providers.verda.client import Client, json_of
from orchestrator_providers.verda.login import (
    GET_A_PROJECT,
    Login,
    accepted_login,
    credentials_path,
    exported_login,
    saved_logins,
)
from orchestrator_providers.verda.project import Project
from orchestrator_providers.verda.settings import VerdaSettings

MOST_NAMED = 3


def set_up(environment: Mapping[str, str], settings: VerdaSettings, profile: str | None) -> Iterator[str]:
    """Record the credentials that machines may be given, if their project holds nothing else."""
    login = _choose_login(environment, settings, profile)
    project = Project(Client(settings.endpoint, login))
    others = project.others_things()
    if others:
        raise BadInput(Mistake(describe_exposure(others), GET_A_PROJECT))
    _refuse_to_leave_machines(environment, settings, project)
    earlier = [client_id for client_id in settings.client_ids if client_id != login.client_id]
    save_provider_settings("verda", {"client_ids": [*earlier, login.client_id]})
    yield f"The Verda project of the client {login.client_id} holds nothing else. Keep it so."
    yield "Each machine gets these credentials to delete itself with, since Verda bills one that is only shut down."
    balance = check_balance(project.client)
    if balance.result != "ok":
        yield f"Warning: the project's balance is empty; {balance.fix}."
    yield "`orchestrate doctor` checks the store."


def describe_exposure(others: Sequence[str]) -> str:
    """Say why a project with these things in it is not used."""
    named = ", ".join(others[:MOST_NAMED])
    if len(others) > MOST_NAMED:
        named += f" and {len(others) - MOST_NAMED} more"
    return f"the Verda project holds {named}, which the credentials that each machine gets could read or delete"


def check_project(project: Project) -> Check:
    """Check that the project still holds nothing else."""
    others = project.others_things()
    if others:
        return Check(subject="project", result="failed", detail=describe_exposure(others), fix=GET_A_PROJECT)
    return Check(subject="project", result="ok", detail="its credentials are accepted, and it holds nothing else")


def check_balance(client: Client) -> Check:
    """Check that the project has credit. It is prepaid."""
    balance = json_of(client.call("GET", "/balance"))
    amount = as_price(balance.get("amount"))
    if amount is None:
        return Check(subject="balance", result="failed", detail="it is empty", fix="top it up in Verda's console")
    return Check(subject="balance", result="ok", detail=f"{amount:.2f} {str(balance.get('currency')).upper()}")


def _refuse_to_leave_machines(environment: Mapping[str, str], settings: VerdaSettings, new: Project) -> None:
    """Raise `BadInput` if the project in use has machines, which neither the controller nor `gc` would see again."""
    login = accepted_login(environment, settings.client_ids)
    if login is None or login == new.client.login:
        return
    try:
        left = Project(Client(settings.endpoint, login)).billed_names() - new.billed_names()
    except ProviderError as error:
        if error.fault is Fault.CREDENTIALS:
            return  # Revoked credentials are being replaced.
        raise
    if left:
        problem = f"the Verda project that is in use still has {listed(sorted(left), 'and')}"
        raise BadInput(Mistake(problem, "let their runs end or cancel them, and check with `orchestrate gc`"))


def _choose_login(environment: Mapping[str, str], settings: VerdaSettings, profile: str | None) -> Login:
    """Take the named profile, or else the exported credentials. The default profile is likely to be in other use."""
    if profile:
        saved = saved_logins(environment)
        if profile in saved:
            return saved[profile]
        fix = f"use one of {listed(saved)}" if saved else "add it with `verda auth login --profile NAME`"
        raise BadInput(Mistake(f"has no credentials in a profile {profile}", fix, str(credentials_path(environment))))
    login = exported_login(environment) or accepted_login(environment, settings.client_ids)
    if login:
        return login
    problem = "Verda needs the credentials of a project of its own, since each machine gets them to delete itself with"
    raise BadInput(Mistake(problem, f"{GET_A_PROJECT}, or name a profile of ~/.verda/credentials with --profile"))
