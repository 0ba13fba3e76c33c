"""Which accounts a run or a schedule was created with, in a form that can be stored."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import has_a_url_password, looks_secret
from orchestrator.market.accounts import Accounts
from orchestrator.market.facts import provider_classes
from orchestrator.store.opening import STORE_VARIABLES, variables_of_store

Environment = Mapping[str, str]

_ALWAYS = ("HOME", "ORCHESTRATE_OFFLINE")
# These choose an account, a place or a mode, and are no secret.
_SETTING = re.compile(
    r"(PROFILE|REGION|ENDPOINT|PROJECT|ACCOUNT|CONFIG|CONFIG_NAME|OFFLINE|DEVICES|_ARN|_FILE|_DIR|_HOME|_URL|_URL_[A-Z0-9]+"
    r"|(CLIENT|SUBSCRIPTION|TENANT)_ID|APPLICATION_CREDENTIALS)$"
)


class Binding(Frozen):
    prefixes: tuple[str, ...]
    """Of the variables that decide whose account is used."""
    needs: tuple[str, ...]
    """The prefixes of its own providers and store."""
    settings: dict[str, str]
    marks: dict[str, str]
    """A hash of each secret, by which it is known when a command brings it again."""

    @classmethod
    def of(cls, accounts: Accounts, hosts: Iterable[str], store_url: str, secrets: Sequence[str]) -> "Binding":
        every = (prefix for kind in provider_classes().values() for prefix in kind.variables)
        own = (prefix for name in hosts for prefix in accounts.provider(name).variables)
        prefixes = tuple(sorted({*every, *STORE_VARIABLES}))
        settings, marks = {}, {}
        for name, value in accounts.environment.items():
            if value and (name in secrets or _decides(name, prefixes)):
                if name in secrets or looks_secret(name) or has_a_url_password(value):
                    marks[name] = _mark(name, value)
                else:
                    settings[name] = value
        needs = tuple(sorted({*own, *variables_of_store(store_url)}))
        return cls(prefixes=prefixes, needs=needs, settings=settings, marks=marks)

    def applied(self, base: Environment, sources: Sequence[Environment], configured: Environment) -> dict[str, str]:
        """`base` with this binding's accounts in place of its own. Secrets are looked for in `sources`.

        `configured` is what the user keeps for the controller. It adds other services, and replaces no login,
        not even one that is kept in a file.
        """
        environment = {name: value for name, value in base.items() if not _decides(name, self.prefixes)}
        logins = {_service(name) for name in (*self.marks, *self.settings) if name in self.marks or "PROFILE" in name}
        for name, value in configured.items():
            if not (_decides(name, self.prefixes) and (_service(name) in logins or name.startswith(self.needs))):
                environment.setdefault(name, value)
        for name, mark in self.marks.items():
            environment.pop(name, None)
            for source in sources:
                if _mark(name, source.get(name, "")) == mark:
                    environment[name] = source[name]
                    break
        return environment | self.settings

    def lacking(self, environment: Environment) -> tuple[str, ...]:
        """The credentials of its providers and its store that an applied environment is without."""
        return tuple(name for name in self.marks if name.startswith(self.needs) and name not in environment)


def _decides(name: str, prefixes: tuple[str, ...]) -> bool:
    return name in _ALWAYS or (name.startswith(prefixes) and bool(looks_secret(name) or _SETTING.search(name)))


def _service(name: str) -> str:
    return name.partition("_")[0].replace("GITHUB", "GH")


def _mark(name: str, value: str) -> str:
    return hashlib.sha256(f"{name}={value.strip()}".encode(errors="replace")).hexdigest()[:16]
