"""What commands ask of a controller. A request is data, so it can be applied on this computer or sent to another.

The names of these classes and of their fields are part of the protocol in `remote/records.py`.
"""

from abc import ABC, abstractmethod
from datetime import datetime
from typing import ClassVar, Self

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.market.binding import Binding
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.events import CodeReplaced
from orchestrator.run.missing_files import require_files
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.records import Publication, ScorePair


class Request(Frozen, ABC):
    """One change to a controller's database."""

    can_wait: ClassVar[bool] = False
    """Whether it may be applied long after its command has given up. Nothing that spends money may."""

    @abstractmethod
    def apply(self, database: Database, now: datetime) -> None:
        """Make the change, or raise `OrchestrateError`. The caller holds a transaction."""

    @property
    def keys(self) -> tuple[str, ...]:
        """Name the runs and schedules that are to use the accounts of whoever asks."""
        return ()

    def undo(self) -> "Request | None":
        """Make a request that `can_wait`, and that ends whatever this one may have started."""
        return None


class CancelRun(Request):
    """Has a run save and stop, or with `now` delete its machine."""

    can_wait: ClassVar[bool] = True

    run: str
    now: bool = False
    resumes: int = 0
    """How often the run had been resumed. A cancel that arrives after the next resume is out of date."""

    @classmethod
    def of(cls, run: Run, *, now: bool) -> Self:
        return cls(run=run.id, now=now, resumes=run.resumes)

    def apply(self, database: Database, now: datetime) -> None:
        if stored_run(database, self.run).resumes == self.resumes:
            database.update(self.run, lambda stored: stored.cancelling(now=self.now))


class AddRun(Request):
    """Adds a run whose bundle is in its store."""

    run: Run

    def apply(self, database: Database, now: datetime) -> None:
        database.add(self.run.but(created_at=now))

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.run.id,)

    def undo(self) -> Request:
        return CancelRun(run=self.run.id, now=True)


class Restart(Frozen):
    """The settings with which a run that is at rest goes on."""

    workload: Workload
    providers: tuple[str, ...]
    output_dir: str | None
    """None keeps the folder, which is on another computer."""
    new_code: CodeReplaced | None = None
    work_key: str | None = None
    """That of a stage with the new code."""


class ResumeRun(Request):
    """Gives a run the accounts of whoever asks, and with `restart` starts it again."""

    run: str
    resumes: int
    binding: Binding | None
    restart: Restart | None = None
    adopted: Run | None = None
    """Its record, if it has just been taken over from another controller."""

    def apply(self, database: Database, now: datetime) -> None:
        if self.adopted:
            database.add(self.adopted)
        run = stored_run(database, self.run)
        if self.restart:
            require_files(run)
            restart = self.restart
            run = run.resumed(restart.workload, restart.output_dir or run.output_dir, restart.providers, now)
            if restart.new_code:
                run = run.but(work_key=restart.work_key).with_events(restart.new_code.but(at=now))
        database.update(run.id, lambda _: run.but(binding=self.binding))

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.run,)

    def undo(self) -> Request | None:
        return CancelRun(run=self.run, now=True, resumes=self.resumes + 1) if self.restart else None


class RecordPublication(Request):
    """Records that a run's merge or push has been repeated."""

    can_wait: ClassVar[bool] = True

    run: str
    publication: Publication

    def apply(self, database: Database, now: datetime) -> None:
        run = stored_run(database, self.run)
        verdict = "" if run.delivered else run.verdict
        database.update(run.id, lambda stored: stored.but(publication=self.publication, verdict=verdict))


class RecordScores(Request):
    """Adds the scores that were measured after a run had ended."""

    can_wait: ClassVar[bool] = True

    run: str
    scores: dict[str, ScorePair]

    def apply(self, database: Database, now: datetime) -> None:
        run = stored_run(database, self.run)
        database.update(run.id, lambda stored: stored.but(later_scores=stored.later_scores | self.scores))


def stored_run(database: Database, run_id: str) -> Run:
    """Read a run that a request names. Raises `BadInput` if the controller has none of that id."""
    if not database.has(run_id):
        raise BadInput(Mistake(f"the controller has no run {run_id}", "`orchestrate status` lists the runs"))
    return database.get(run_id)
