"""What the watchdog can ask for."""

from dataclasses import dataclass
from datetime import datetime

from orchestrator.market.provider import Fault
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import AlertKind, Cause, State
from orchestrator.store.records import EndReason


@dataclass(frozen=True)
class Wait:
    soon: bool = False
    """Whether a little more watching will settle something. A controller that looks only once stays for it."""


@dataclass(frozen=True)
class Place:
    """Choose an offer, and store the intent to launch it."""


@dataclass(frozen=True)
class Launch:
    attempt: Attempt


@dataclass(frozen=True)
class Adopt:
    """The provider lists the machine, whether or not its reply to the launch was recorded."""

    attempt: Attempt


@dataclass(frozen=True)
class Reprice:
    attempt: Attempt
    usd_per_hour: float
    too_dear: bool


@dataclass(frozen=True)
class AskToStop:
    attempt: Attempt


@dataclass(frozen=True)
class TakeOver:
    """The standby becomes the current attempt."""

    attempt: Attempt


@dataclass(frozen=True)
class Restore:
    """Give an attempt back what was kept of its allowance for a move that did not come about."""

    attempt: Attempt


@dataclass(frozen=True)
class Announce:
    attempt: Attempt


@dataclass(frozen=True)
class EndAttempt:
    attempt: Attempt
    reason: EndReason
    evidence: str
    at: datetime
    gone: bool = False
    """Whether the machine has stopped costing money."""
    refusal: Fault | None = None


@dataclass(frozen=True)
class Delete:
    attempt: Attempt


@dataclass(frozen=True)
class ConfirmDeleted:
    attempt: Attempt


@dataclass(frozen=True)
class Warn:
    key: str
    """A run warns once of each."""
    alert: AlertKind
    text: str


@dataclass(frozen=True)
class EndRun:
    state: State
    cause: Cause
    message: str = ""
    usd_to_finish: float = 0


Action = (
    Wait
    | Place
    | Launch
    | Adopt
    | Reprice
    | AskToStop
    | TakeOver
    | Restore
    | Announce
    | EndAttempt
    | Delete
    | ConfirmDeleted
    | Warn
    | EndRun
)
