"""Providers and stores, as one command's environment and the user's settings give access to them."""

import getpass
import os
import socket
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from orchestrator.base.home import offline, random_text
from orchestrator.base.wording import printable
from orchestrator.catalog.registry import provider_entry_points
from orchestrator.market.facts import provider_class
from orchestrator.market.provider import Account, Fault, Provider, ProviderError
from orchestrator.market.settings import Settings, load_settings
from orchestrator.store.base import Store
from orchestrator.store.opening import STORE_VARIABLES, open_store


class Accounts:
    """Opens providers and stores with one environment's credentials, each of them once.

    With one `shared` dictionary, the runs that use the same credentials use the same clients.
    """

    def __init__(
        self,
        environment: Mapping[str, str] | None = None,
        settings: Settings | None = None,
        shared: dict[Any, Any] | None = None,
    ) -> None:
        self.environment = dict(os.environ) if environment is None else environment
        self.settings = settings or load_settings()
        self._shared = {} if shared is None else shared
        self._providers: dict[tuple[str, str | None], Provider] = {}
        self._stores: dict[str, Store] = {}

    @cached_property
    def owner(self) -> str:
        return owner()

    @property
    def offline(self) -> bool:
        return offline(self.environment)

    def provider(self, name: str, owner: str | None = None) -> Provider:
        """Open a provider. With another computer's `owner`, it sees that computer's machines in place of ours."""
        if (name, owner) not in self._providers:
            self._providers[name, owner] = self._shared_provider(name, owner)
        return self._providers[name, owner]

    def providers(self, names: Iterable[str]) -> dict[str, Provider]:
        return {name: self.provider(name) for name in names}

    def store(self, url: str) -> Store:
        if url not in self._stores:
            clients = self._shared.setdefault(self._variables(STORE_VARIABLES), {})
            self._stores[url] = open_store(url, self.environment, clients)
        return self._stores[url]

    def _shared_provider(self, name: str, owner: str | None) -> Provider:
        if name not in provider_entry_points():
            raise ProviderError(Fault.CREDENTIALS, f"the provider {name} is not installed")
        kind = provider_class(name)
        account = Account(self.settings, self.environment, owner or self.owner)
        key = (name, account.owner, repr(self.settings.providers.get(name)), self._variables(kind.variables))
        if key not in self._shared:
            # Another thread may have made one meanwhile.
            self._shared.setdefault(key, kind(account))
        provider: Provider = self._shared[key]
        return provider

    def _variables(self, prefixes: tuple[str, ...]) -> frozenset[tuple[str, str]]:
        return frozenset((name, value) for name, value in self.environment.items() if name.startswith(prefixes))


def owner() -> str:
    """Read this state folder's random mark, or make it. People who share a cloud account each have their own."""
    return random_text("owner", 4)


def person() -> str:
    """Name this computer's user for their colleagues."""
    chosen = " ".join(printable(os.environ.get("ORCHESTRATE_USER", "")).split())
    if chosen:
        return chosen
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return printable(f"{user}@{socket.gethostname().partition('.')[0]}")
