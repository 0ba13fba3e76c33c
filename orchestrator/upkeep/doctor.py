"""Setting accounts up, and checking them."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from orchestrator.base.concurrency import at_once
from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.base.wording import closest
from orchestrator.catalog.offer import LOCAL
from orchestrator.catalog.registry import cloud_names, provider_names
from orchestrator.control.process.alerts import Undelivered, deliver
from orchestrator.job.load import read_resources
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Check, Provider, SetupOptions
from orchestrator.state.database import Alert
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.opening import below
from orchestrator.submit.store_choice import NO_STORE, default_stores, hub_user, pair_refusals

TIME_LIMIT_S = 120


class Diagnosis(Frozen):
    ready: bool
    """Whether a job could be launched on a cloud, and nothing that is set up is broken."""
    checks: tuple[Check, ...]


def setup(
    provider: str,
    *,
    regions: Sequence[str] = (),
    repository: str | None = None,
    push: bool = False,
    clouds: Sequence[str] = (),
    python: str | None = None,
    say: Callable[[str], None] = print,
) -> None:
    """Prepare an account. `say` is told what is done as it happens."""
    wanted = read_resources({"providers": provider, "regions": ",".join(regions)})
    accounts = Accounts()
    for name in wanted.providers:
        for line in accounts.provider(name).setup(SetupOptions(wanted.regions, repository, push, clouds, python)):
            say(line)


def doctor(*, notify: bool = False) -> Diagnosis:
    """Check each provider, its quotas, the store and the tokens. The default store is created if it is missing.

    With `notify`, each target of notifications is sent one.
    """
    accounts = Accounts()
    providers = accounts.providers(cloud_names())
    checks = [
        Check(
            subject="config.yaml",
            result="failed",
            detail=f"no provider is called {name}",
            fix=f"did you mean {closest(name, provider_names()) or 'another'}?",
        )
        for name in accounts.settings.providers
        if name not in provider_names()
    ]
    ready = [name for name, provider in providers.items() if not provider.missing()]
    found = at_once({name: partial(_provider_checks, providers[name]) for name in ready}, TIME_LIMIT_S)
    for name, provider in providers.items():
        result = found.get(
            name, [Check(subject="account", result="warning", detail="not set up", fix=provider.missing() or "")]
        )
        if isinstance(result, Exception):
            result = [_failure("account", result)]
        checks += [each.but(subject=f"{name} {each.subject}") for each in result]
    if ready:
        checks += [*_hub_checks(accounts), *_store_checks(accounts, ready)]
    checks += _notification_checks(accounts, sending=notify)
    mask = Masker(accounts.environment)
    checks = [each.but(detail=mask(each.detail)) for each in checks]
    return Diagnosis(ready=bool(ready) and all(each.result != "failed" for each in checks), checks=tuple(checks))


def _provider_checks(provider: Provider) -> list[Check]:
    checks: list[Check] = []
    try:
        for check in provider.checks():
            checks.append(check)
    except OrchestrateError as error:
        checks.append(_failure("account", error))
    return checks


def _failure(subject: str, error: Exception) -> Check:
    """Our errors give their fix after a semicolon."""
    if isinstance(error, BadInput):
        return Check(subject=subject, result="failed", detail=error.mistakes[0].problem, fix=error.mistakes[0].fix)
    detail, _, fix = str(error).rpartition("; ")
    return Check(
        subject=subject,
        result="failed",
        detail=detail or fix,
        fix=fix if detail else "check the credentials and the connection",
    )


def _notification_checks(accounts: Accounts, *, sending: bool) -> Iterator[Check]:
    alert = Alert(key="test", kind="test", title="orchestrate", body="Notifications reach you here.")
    for number, target in enumerate(accounts.settings.notify):
        subject, fix = (
            f"notify[{number}]",
            "correct it in config.yaml; the documentation of Apprise gives the URL for each service",
        )
        try:
            deliver(alert if sending else None, target, accounts.environment)
        except Undelivered as why:
            yield Check(subject=subject, result="warning", detail=str(why), fix=fix)
        else:
            yield Check(subject=subject, result="ok", detail="it took a message" if sending else "`--notify` tries it")


def _hub_checks(accounts: Accounts) -> Iterator[Check]:
    from orchestrator.store.hub import hub_token

    try:
        if hub_token(accounts.environment):
            yield Check(subject="Hugging Face token", result="ok", detail=f"it belongs to {hub_user(accounts)}")
    except BadInput as error:
        yield _failure("Hugging Face token", error)


def _store_checks(accounts: Accounts, providers: Sequence[str]) -> Iterator[Check]:
    try:
        urls = list(default_stores(accounts))
        if not urls:
            raise BadInput(NO_STORE)
    except BadInput as error:
        yield _failure("store", error)
        return
    unserved = set(providers) - {LOCAL}
    problems = []
    for url in urls:
        if not unserved:
            break
        name, probe = url.partition("?")[0], accounts.store(below(url, f"doctor-{secrets.token_hex(4)}"))
        try:
            probe.create()
            probe.put("probe/key", b"1")
            works = probe.get("probe/key") == b"1" and list(probe.list("probe/")) == ["probe/key"]
            probe.delete("probe/key")
            if not works:
                raise StoreUnavailable(f"{name} did not give back what was written")
        except StoreUnavailable as error:
            yield _failure("store", error)
            continue
        yield Check(subject="store", result="ok", detail=f"{name} can be written, read and listed")
        refusals = pair_refusals(url, sorted(unserved), accounts)
        unserved &= set(refusals)
        problems += list(refusals.items())
    for provider, why in problems:
        if provider in unserved:
            yield Check(subject=f"{provider} with the store", result="failed", detail=why.problem, fix=why.fix)
