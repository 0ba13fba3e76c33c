"""What commands and a remote controller write for each other."""

from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Any, Self

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.state.journal import Row

PROTOCOL = 1
"""It rises with any change to a request or to a record in one, since an older controller would drop a new field."""

GREETING_LASTS_S = 40
"""A request that can't wait is applied only by the controller that has answered its greeting, and only this soon."""

SLOWEST_LOOK_S = 20.0
"""An idle controller looks for letters this often. At S3's price for a listing, a month of that costs $0.65."""
BUSY_HEAD_EVERY = timedelta(minutes=1)
IDLE_HEAD_EVERY = timedelta(hours=1)
SILENT_AFTER = 3 * BUSY_HEAD_EVERY


class Presence(Frozen):
    """Who a controller is, and what it can do."""

    at: datetime
    computer: str
    owner: str
    """The mark of the team's machines."""
    public_key: str
    can_train: bool
    providers: tuple[str, ...]
    """Those that it has a login of its own for."""
    grants_one_run: bool
    """False if a machine that gets the store from its login can reach all of it."""
    monthly_budget: float | None
    keep_for: timedelta | None = None
    is_needed: bool
    """Whether it has work to watch."""
    holds_secrets: bool
    """Whether work depends on secrets that only its key opens."""


class Head(Presence):
    """A controller's latest word, with its database."""

    protocol: int = PROTOCOL
    term: str
    number: int
    """It rises with each head of a term."""
    has_left: bool = False
    tables: int
    """The version of the database's tables."""
    parts: tuple[str, ...]
    """The keys of a copy of the database, and then of the rows that have changed since, oldest first."""
    rows: list[Row]
    """Those that have changed since the last part."""


class Sealed(Frozen):
    """Environment variables that only one controller can read."""

    box: str
    secrets: tuple[str, ...]
    """The names of the secret ones, for a controller that has lost its key."""


class Letter(Frozen):
    """A request on its way, or without one a greeting, which asks only for an answer."""

    id: str
    kind: str | None = None
    """The name of the request's class."""
    request: dict[str, Any] | None = None
    greeting: str | None = None
    """The id of the greeting that it follows."""
    environment: Sealed | None = None


class Answer(Frozen):
    """What has become of a letter."""

    error: str = ""
    mistakes: tuple[dict[str, Any], ...] = ()
    is_too_late: bool = False
    """Its greeting was old or another controller's, so it was not applied, and may be sent anew."""

    @classmethod
    def refusing(cls, error: OrchestrateError) -> Self:
        mistakes = error.mistakes if isinstance(error, BadInput) else ()
        return cls(error=str(error), mistakes=tuple(map(asdict, mistakes)))

    def raise_if_refused(self) -> None:
        if self.mistakes:
            raise BadInput(Mistake(**fields) for fields in self.mistakes)
        if self.error:
            raise OrchestrateError(self.error)
