"""Which accounts a run or a schedule was created with, in a form that can be stored."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import has_a_url_password, looks_secret
from orchestrator.market.accounts import Accounts
from orchestrator.market.facts import provider_classes
from orchestrator.market.settings import named_config
from orchestrator.store.opening import STORE_VARIABLES, variables_of_store

Environment = Mapping[str, str]

_ALWAYS = ("HOME", "ORCHESTRATE_OFFLINE")
# These choose an account, a place or a mode, and are no secret.
_SETTING = re.compile(
    r"(PROFILE|REGION|ENDPOINT|PROJECT|ACCOUNT|CONFIG|CONFIG_NAME|OFFLINE|DEVICES|_ARN|_FILE|_DIR|_HOME|_URL|_URL_[A-Z0-9]+"
    r"|(CLIENT|SUBSCRIPTION|TENANT)_ID|APPLICATION_CREDENTIALS)$"
)


class Binding(Frozen):
    """The environment variables that chose a run's accounts: settings by their value, and secrets by a hash."""

    prefixes: tuple[str, ...]
    """The prefixes of all variables that decide whose account is used."""
    needs: tuple[str, ...]
    """The prefixes of its own providers and store."""
    settings: dict[str, str]
    marks: dict[str, str]
    """A hash of each secret, by which it is known when a command brings it again."""
    config: str | None = None
    """The config.yaml that the command has read, unless it is the state folder's."""

    @classmethod
    def of(cls, accounts: Accounts, hosts: Iterable[str], store_url: str, secrets: Sequence[str]) -> "Binding":
        """Record the accounts of a run that uses the providers `hosts`, this store and the job's `secrets`."""
        of_all_providers = [prefix for kind in provider_classes().values() for prefix in kind.variables]
        of_its_providers = [prefix for name in hosts for prefix in accounts.provider(name).variables]
        prefixes = tuple(sorted({*of_all_providers, *STORE_VARIABLES}))
        needs = tuple(sorted({*of_its_providers, *variables_of_store(store_url)}))
        settings = {}
        marks = {}
        for name, value in accounts.environment.items():
            if not value or not (name in secrets or _decides_account(name, prefixes)):
                continue
            if name in secrets or looks_secret(name) or has_a_url_password(value):
                marks[name] = _hash(name, value)
            else:
                settings[name] = value
        return cls(prefixes=prefixes, needs=needs, settings=settings, marks=marks, config=named_config())

    def applied(self, base: Environment, sources: Sequence[Environment], configured: Environment) -> dict[str, str]:
        """Copy `base`, with this binding's accounts in place of its own. Secrets are looked for in `sources`.

        `configured` is what the user keeps for the controller. It adds other services, and replaces no login,
        not even one that is kept in a file.
        """
        environment = {name: value for name, value in base.items() if not _decides_account(name, self.prefixes)}
        profiles = [name for name in self.settings if "PROFILE" in name]
        logged_in = {_service(name) for name in (*self.marks, *profiles)}
        for name, value in configured.items():
            is_of_a_bound_service = _service(name) in logged_in or name.startswith(self.needs)
            if not (is_of_a_bound_service and _decides_account(name, self.prefixes)):
                environment.setdefault(name, value)
        for name, mark in self.marks.items():
            environment.pop(name, None)
            for source in sources:
                if _hash(name, source.get(name, "")) == mark:
                    environment[name] = source[name]
                    break
        return environment | self.settings

    def lacking(self, environment: Environment) -> tuple[str, ...]:
        """Name the credentials of its providers and its store that an applied environment is without."""
        return tuple(name for name in self.marks if name.startswith(self.needs) and name not in environment)


def _decides_account(name: str, prefixes: tuple[str, ...]) -> bool:
    if name in _ALWAYS:
        return True
    return name.startswith(prefixes) and bool(looks_secret(name) or _SETTING.search(name))


def _service(name: str) -> str:
    """Tell which service a variable is for. GitHub's have two prefixes."""
    return name.partition("_")[0].replace("GITHUB", "GH")


def _hash(name: str, value: str) -> str:
    return hashlib.sha256(f"{name}={value.strip()}".encode(errors="replace")).hexdigest()[:16]
