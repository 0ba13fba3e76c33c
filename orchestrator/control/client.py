"""How commands reach a controller and its state, whether that is on this computer or on another."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import ClassVar, NamedTuple

from orchestrator.control.requests import Request
from orchestrator.market.accounts import Accounts
from orchestrator.market.binding import Environment
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now

POLL_S = 0.25
CLEANUP_WAIT_S = 30
"""How long a run that is at rest is still followed, for its machine to be deleted."""


class Needs(NamedTuple):
    """What a controller has to log in to for some work. A remote one is sent these logins and no others."""

    providers: tuple[str, ...] = ()
    stores: tuple[str, ...] = ()
    """The URLs of the runs' store, and then of whatever else is read or written."""
    secrets: tuple[str, ...] = ()

    @classmethod
    def of(cls, runs: Iterable[Run]) -> "Needs":
        """A rehearsal uses no account but the controller's own, for the team's store."""
        runs = list(runs)
        real = [run for run in runs if not run.rehearsal]
        hosts = (attempt.rental.host for run in real for attempt in run.attempts if not attempt.rental.is_deleted)
        return cls(
            providers=tuple({*hosts, *(name for run in real for name in run.providers)}),
            stores=tuple(run.store_url for run in real),
            secrets=tuple({name for run in runs for name in run.job.secrets}),
        )


NO_NEEDS = Needs()


class Doubt(NamedTuple):
    """A reason why what is stored may not be how things are, or may not go on as planned."""

    title: str
    text: str
    command: str
    hides_machines: bool = True
    """False if it is still known what is rented."""

    @classmethod
    def unreadable(cls, text: str) -> "Doubt":
        return cls("The team's state can't be read", text, "orchestrate doctor")

    def __str__(self) -> str:
        return f"{self.title}. {self.text} See to it with `{self.command}`."


class Oversight(NamedTuple):
    """How far the controllers can be relied on at this moment."""

    doubts: tuple[Doubt, ...] = ()
    has_own_machine: bool = False
    """Whether a hosted controller is up, and so is billed."""


class ControllerClient(ABC):
    """The one way to a controller, and to the database that it keeps."""

    is_on_another_computer: ClassVar[bool] = False
    team_store: str | None = None
    """The store through which the controller is reached, if it is a remote one."""

    @property
    @abstractmethod
    def database(self) -> Database:
        """The state as it is stored. Only `submit` changes it for the controller."""

    @property
    @abstractmethod
    def has_database(self) -> bool:
        """Whether the controller has stored anything yet."""

    @property
    @abstractmethod
    def place(self) -> str:
        """Where the controller is, in words."""

    @abstractmethod
    def exec_key(self) -> bytes:
        """Give the key whose commands the controller's machines obey."""

    @abstractmethod
    def greet(self) -> None:
        """Raise `OrchestrateError` if a request could not be taken, before anything is stored for one."""

    @abstractmethod
    def submit(self, request: Request, needs: Needs = NO_NEEDS, environment: Environment | None = None) -> None:
        """Have a request applied, once. Its runs and schedules get the logins of `environment`, or of this process."""

    @abstractmethod
    def refreshed(self) -> Database:
        """Return the database once it is up to date, and start a controller if one is needed."""

    @abstractmethod
    def oversight(self) -> Oversight:
        """Catch up, and say how far its state can be relied on. This starts no controller."""

    @abstractmethod
    def pause(self, seconds: float = POLL_S) -> None:
        """Wait between two looks at the state, and replace a controller that has died meanwhile."""

    @property
    def can_train(self) -> bool:
        """Whether a controller on another computer has the packages to train there."""
        return True

    @property
    def grants_one_run(self) -> bool:
        """False if a remote controller's own login for the store would let a machine reach all of it."""
        return True

    @property
    def owner(self) -> str | None:
        """The mark of the controller's machines, if it is not this computer's."""
        return None

    def latest(self) -> Database:
        """Return the database with all that the controller has stored so far, or raise `OrchestrateError`."""
        return self.database

    def catch_up(self) -> None:  # noqa: B027
        """Bring a copy of the database up to date, and start no controller."""

    def monthly_budget(self, accounts: Accounts) -> float | None:
        """Give the budget that the controller keeps all its runs within."""
        return accounts.settings.monthly_budget

    def keep_for(self, accounts: Accounts) -> timedelta | None:
        """Give the time after which the controller lets checkpoints and data expire."""
        return accounts.settings.keep_for

    def why_not(self, provider: str) -> str | None:
        """Say why the controller could not use a provider that is set up here."""
        return None

    def follow(self, run_id: str) -> Iterator[Run]:
        """Yield a run a few times a second while it is going, and once more when it is over."""
        run = self.database.get(run_id)
        began_at = utc_now()
        while not _is_over(run, began_at):
            if not run.at_rest:
                yield run
            self.pause()
            run = self.database.get(run.id)
        yield run


def _is_over(run: Run, followed_since: datetime) -> bool:
    now = utc_now()
    if run.settled or run.attempt_on_hold(now):
        return True
    if run.ended_at is None:
        return False
    was_just_released = run.latest is not None and run.latest.rental.hold == "released"
    waited = now - (followed_since if was_just_released else run.ended_at)
    return waited.total_seconds() > CLEANUP_WAIT_S
