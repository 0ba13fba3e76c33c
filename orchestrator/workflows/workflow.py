"""What sweeps, pipelines and nights have in common: they own runs, under one budget, and come to one outcome."""

from abc import ABC, abstractmethod
from datetime import datetime
from typing import Generic, NamedTuple, TypeVar

from orchestrator.run.run import Run
from orchestrator.state.database import Database

Status = TypeVar("Status")


class Succeeded(NamedTuple):
    """The workflow has a result."""

    best: Run
    metric: str | None
    """The score that it was chosen by, if there was a choice."""


class Failed(NamedTuple):
    """The workflow is over, and has no result."""

    why: str


class Workflow(ABC, Generic[Status]):
    """One stored sweep, pipeline or night. Its runs name it as their `parent`."""

    def __init__(self, database: Database) -> None:
        self.database = database

    @abstractmethod
    def runs(self) -> list[Run]:
        """Read its runs as they are now, with those that it has taken from an earlier workflow."""

    @abstractmethod
    def budget(self, now: datetime) -> float | None:
        """Give the dollars that its runs may spend together, if there is a limit."""

    @abstractmethod
    def outcome(self) -> Succeeded | Failed | None:
        """Tell what has come of it, or None while its runs are going."""

    @abstractmethod
    def status(self, now: datetime) -> Status:
        """Describe it for the API and `--json`."""

    @abstractmethod
    def cancel(self, *, now: bool = False) -> None:
        """Have its own runs save and stop, or with `now` delete their machines. This does not wait for either."""
