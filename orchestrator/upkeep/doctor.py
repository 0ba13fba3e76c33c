"""Setting accounts up, and checking them."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from orchestrator.base.concurrency import gather
from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.base.wording import closest, listed
from orchestrator.catalog.offer import LOCAL
from orchestrator.catalog.registry import cloud_names, provider_names
from orchestrator.control.process.alerts import Undelivered, deliver
from orchestrator.job.load import read_resources
from orchestrator.market.accounts import Accounts
from orchestrator.market.facts import provider_classes
from orchestrator.market.provider import Check, Provider, ProviderError
from orchestrator.state.alerts import Alert
from orchestrator.store.base import StoreError, StoreUnavailable
from orchestrator.store.opening import below
from orchestrator.submit.store_choice import default_stores, fetch_hub_user, find_store_refusals, no_store
from orchestrator.upkeep.hosting import check_controller

TIME_LIMIT_S = 120


class Diagnosis(Frozen):
    """What `doctor` found."""

    ready: bool
    """Whether a job could be launched on a cloud, and nothing that is set up is broken."""
    checks: tuple[Check, ...]


def setup(provider: str, *, say: Callable[[str], None] = print, **options: Any) -> None:
    """Prepare an account. `say` is told what is done as it happens.

    `options` are named in the provider's `setup_options`. Those of another provider are ignored.
    """
    names = read_resources({"providers": provider}).providers
    known = {option.name for kind in provider_classes().values() for option in kind.setup_options}
    for keyword in options:
        if keyword not in known:
            raise TypeError(f"setup() got an unexpected keyword argument {keyword!r}; use {listed(sorted(known))}")
    for chosen in Accounts().providers(names).values():
        own_options = {option.name: options.get(option.name, option.default) for option in chosen.setup_options}
        for line in chosen.setup(own_options):
            say(line)


def doctor(*, notify: bool = False) -> Diagnosis:
    """Check each provider, its quotas, the store, the tokens and a remote controller.

    The default store is created if it is missing. With `notify`, each target of notifications is sent one.
    """
    accounts = Accounts()
    providers = accounts.providers(cloud_names())
    set_up = [name for name, provider in providers.items() if not provider.missing()]
    checks = [*_check_provider_names(accounts), *_check_providers(providers, set_up)]
    if set_up:
        checks += _check_hub_token(accounts)
        checks += _check_stores(accounts, set_up)
    checks += _check_controller(accounts)
    checks += _check_notifications(accounts, sending=notify)
    mask = Masker(accounts.environment)
    masked = tuple(check.but(detail=mask(check.detail)) for check in checks)
    has_failed = any(check.result == "failed" for check in checks)
    return Diagnosis(ready=bool(set_up) and not has_failed, checks=masked)


def _check_provider_names(accounts: Accounts) -> Iterator[Check]:
    for name in accounts.settings.providers:
        if name not in provider_names():
            fix = f"did you mean {closest(name, provider_names()) or 'another'}?"
            yield Check(subject="config.yaml", result="failed", detail=f"no provider is called {name}", fix=fix)


def _check_providers(providers: Mapping[str, Provider], set_up: Sequence[str]) -> Iterator[Check]:
    """Check those that are set up, all at once, and say what the others need."""
    answers = gather({name: partial(_check_provider, providers[name]) for name in set_up}, TIME_LIMIT_S)
    for name, provider in providers.items():
        checks = answers.get(name)
        if checks is None:
            checks = [Check(subject="account", result="warning", detail="not set up", fix=provider.missing() or "")]
        elif isinstance(checks, Exception):
            checks = [_failure("account", checks)]
        for check in checks:
            yield check.but(subject=f"{name} {check.subject}")


def _check_provider(provider: Provider) -> list[Check]:
    """Run a provider's checks. If one raises an error, the earlier ones are kept."""
    checks: list[Check] = []
    try:
        for check in provider.checks():
            checks.append(check)
    except OrchestrateError as error:
        checks.append(_failure("account", error))
    return checks


def _check_controller(accounts: Accounts) -> list[Check]:
    try:
        return list(check_controller(accounts))
    except OrchestrateError as error:
        # With this computer's controller, trouble with the store is for the store's own check.
        return [_failure("controller", error)] if accounts.settings.controller == "remote" else []


def _failure(subject: str, error: Exception) -> Check:
    if isinstance(error, BadInput):
        mistake = error.mistakes[0]
        return Check(subject=subject, result="failed", detail=mistake.problem, fix=mistake.fix)
    if isinstance(error, ProviderError | StoreError) and error.fix:
        return Check(subject=subject, result="failed", detail=error.problem, fix=error.fix)
    return Check(subject=subject, result="failed", detail=str(error), fix="check the credentials and the connection")


def _check_notifications(accounts: Accounts, *, sending: bool) -> Iterator[Check]:
    alert = None
    detail = "`--notify` tries it"
    if sending:
        alert = Alert(key="test", kind="test", title="orchestrate", body="Notifications reach you here.")
        detail = "it took a message"
    for number, target in enumerate(accounts.settings.notify):
        subject = f"notify[{number}]"
        try:
            deliver(alert, target, accounts.environment)
        except Undelivered as problem:
            fix = "correct it in config.yaml; the documentation of Apprise gives the URL for each service"
            yield Check(subject=subject, result="warning", detail=str(problem), fix=fix)
        else:
            yield Check(subject=subject, result="ok", detail=detail)


def _check_hub_token(accounts: Accounts) -> Iterator[Check]:
    from orchestrator.store.hub import hub_token

    try:
        if hub_token(accounts.environment):
            yield Check(subject="Hugging Face token", result="ok", detail=f"it belongs to {fetch_hub_user(accounts)}")
    except BadInput as error:
        yield _failure("Hugging Face token", error)


def _check_stores(accounts: Accounts, providers: Sequence[str]) -> Iterator[Check]:
    """Try the default stores in their order, until each provider has one that its machines can reach."""
    try:
        urls = list(default_stores(accounts))
        if not urls:
            raise BadInput(no_store())
    except BadInput as error:
        yield _failure("store", error)
        return
    without_a_store = set(providers) - {LOCAL}
    all_refusals = []
    for url in urls:
        if not without_a_store:
            break
        check = _probe_store(accounts, url)
        yield check
        if check.result == "ok":
            refusals = find_store_refusals(url, sorted(without_a_store), accounts)
            without_a_store &= set(refusals)
            all_refusals += list(refusals.items())
    for provider, refusal in all_refusals:
        if provider in without_a_store:
            yield _failure(f"{provider} with the store", refusal)


def _probe_store(accounts: Accounts, url: str) -> Check:
    """Write, read, list and delete one key, in a folder of its own."""
    name = url.partition("?")[0]
    store = accounts.store(below(url, f"doctor-{secrets.token_hex(4)}"))
    try:
        store.create()
        store.put("probe/key", b"1")
        works = store.get("probe/key") == b"1" and list(store.list("probe/")) == ["probe/key"]
        store.delete("probe/key")
        if not works:
            raise StoreUnavailable(f"{name} did not give back what was written")
    except StoreUnavailable as error:
        return _failure("store", error)
    return Check(subject="store", result="ok", detail=f"{name} can be written, read and listed")
