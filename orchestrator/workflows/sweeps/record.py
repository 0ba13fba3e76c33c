"""Sweeps in the database. What becomes of a trial is kept with its run."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Literal

from orchestrator.base.errors import Mistake, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import listed
from orchestrator.market.accounts import owner
from orchestrator.run.run import Parent, Run
from orchestrator.state.database import Database
from orchestrator.state.query import Entry
from orchestrator.state.recent import OPEN_OR_ENDED_SINCE
from orchestrator.state.references import Unknown, complete_id, complete_workflow_id, stages_of, storable
from orchestrator.state.search import Group, group_entries
from orchestrator.store.records import EndReason

PREFIX = "sweep-"

SweepState = Literal["running", "succeeded", "failed", "cancelled"]


class Trial(Frozen):
    """One combination of a sweep's settings, and the run that trains it."""

    run: str
    settings: dict[str, str]
    key: str
    """Equal for trials that do the same work."""
    predicted_usd: float = 0
    """The predicted cost of all its steps."""
    attempts_before: int = 0
    """How many attempts its run had when this sweep took it up."""
    most_usd: float | None = None
    """The job's own budget."""
    reused: bool = False
    """Whether an earlier sweep has paid for it."""


class Sweep(Frozen):
    """A sweep as it is stored."""

    id: str
    name: str
    trials: tuple[Trial, ...]
    metric: str
    budget: float | None
    parallel: int
    early_stop: bool
    rehearsal: bool
    output_dir: str | None
    """Null if a schedule's gate decides what becomes of the best."""
    created_at: datetime
    ended_at: datetime | None = None
    cancelled: bool = False
    best: str | None = None
    delivered: bool = False
    message: str = ""
    remote: bool = False
    """Whether a remote controller drives it."""
    launched_on: str | None = None
    """Then, the mark of the computer on which `output_dir` means something."""
    command: tuple[str, ...] = ()
    """The words that start it again. An earlier release's has none."""

    @property
    def state(self) -> SweepState:
        if not self.ended_at:
            return "running"
        if self.cancelled:
            return "cancelled"
        return "succeeded" if self.best else "failed"

    @property
    def as_parent(self) -> Parent:
        return Parent(kind="sweep", name=self.id)


class Sweeps:
    """Reads and writes the sweeps in the database."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def put(self, sweep: Sweep) -> None:
        """Store a sweep, and record its runs as the latest for their trials' keys."""
        with self.database.transaction() as connection:
            connection.execute(
                "INSERT INTO sweeps (id, is_open, document) VALUES (?, ?, ?) ON CONFLICT (id) "
                "DO UPDATE SET is_open = excluded.is_open, document = excluded.document",
                (sweep.id, sweep.ended_at is None, sweep.model_dump_json()),
            )
            keys = [(trial.key, trial.run) for trial in sweep.trials]
            connection.executemany("INSERT OR REPLACE INTO trials VALUES (?, ?)", keys)

    def update(self, sweep_id: str, change: Callable[[Sweep], Sweep]) -> Sweep:
        """Apply `change` to the sweep as it is stored now, in one transaction."""
        with self.database.transaction():
            sweep = change(self.get(sweep_id))
            self.put(sweep)
        return sweep

    def get(self, sweep_id: str) -> Sweep:
        (sweep,) = self._select("id = ?", sweep_id)
        return sweep

    def find(self, reference: str) -> Sweep | None:
        """Find a sweep by its id or the start of it, where a name would mean a run."""
        sweep_id = complete_workflow_id(self.database, "sweep", reference)
        return self.get(sweep_id) if sweep_id else None

    def require(self, reference: str, *, by_name: bool = True) -> Sweep:
        """Find a sweep as `find` does, or by its job's name as one finds a run. Raises `BadInput` if there is none."""
        found = self.find(reference)
        if found:
            return found
        named = self._select("json_extract(document, '$.name') = ?", storable(reference)) if by_name else []
        if named:
            named = [sweep for sweep in named if not sweep.remote or sweep.launched_on == owner()] or named
            return ([sweep for sweep in named if not sweep.ended_at] or named)[-1]
        sweep_id = complete_id(self.database, "sweep", PREFIX + reference) if reference else None
        if sweep_id:
            return self.get(sweep_id)
        ids = [sweep.id for sweep in self.newest(5)]
        fix = f"the newest are {listed(ids, 'and')}" if ids else "`orchestrate sweep` starts one"
        raise Unknown(Mistake(f"no sweep has the id {'or name ' if by_name else ''}{quoted(reference)}", fix))

    def entries(self, now: datetime) -> list[Entry]:
        """List what each sweep can be found by, oldest first."""
        groups = (
            Group(sweep.id, sweep.name, sweep.state, sweep.created_at, [trial.run for trial in sweep.trials])
            for sweep in self._select("TRUE")
        )
        return group_entries(self.database, groups, now)

    def open(self) -> list[Sweep]:
        """List the sweeps that have not ended, oldest first."""
        return self._select("is_open")

    def since(self, moment: datetime) -> list[Sweep]:
        """List the sweeps that are open or have ended since then, oldest first."""
        return self._select(OPEN_OR_ENDED_SINCE, moment.isoformat())

    def newest(self, count: int) -> list[Sweep]:
        """List the newest `count` sweeps, oldest first."""
        return self._select(f"number IN (SELECT number FROM sweeps ORDER BY number DESC LIMIT {count:d})")

    def run_for_key(self, key: str) -> Run | None:
        """Find the latest run that has done the work of a trial, or some of it."""
        found = self.database.query("SELECT run FROM trials WHERE key = ?", key)
        return self.database.get(found[0][0]) if found else None

    def runs(self, sweep: Sweep) -> list[tuple[Trial, Run]]:
        """Pair each trial of a sweep with its run as it is now."""
        return [(trial, self.database.get(trial.run)) for trial in sweep.trials]

    def _select(self, condition: str, *values: str) -> list[Sweep]:
        rows = self.database.query(f"SELECT document FROM sweeps WHERE {condition} ORDER BY number", *values)
        return [Sweep.model_validate_json(document) for (document,) in rows]


def has_an_answer(run: Run, *, early_stop: bool = True) -> bool:
    """Whether running a trial again would tell nothing new: it has succeeded, diverged or been stopped as a loser."""
    has_lost = early_stop and run.state == "cancelled" and bool(run.stopped_early)
    return has_lost or run.cause in {EndReason.SUCCEEDED, EndReason.DIVERGED}


def find_runs(sweeps: Sweeps, references: Iterable[str]) -> list[Run]:
    """List the runs that the references mean. Each is a sweep, a pipeline, a run, or a job's name for all its runs."""
    runs: list[Run] = []
    for reference in references:
        sweep = sweeps.find(reference)
        if sweep:
            runs += [run for _, run in sweeps.runs(sweep)]
            continue
        run = sweeps.database.find(reference)
        stages = stages_of(sweeps.database, reference)
        runs += stages
        if stages or run.name == reference:
            runs += sweeps.database.named(reference)
        else:
            runs.append(run)
    return list({run.id: run for run in runs}.values())


def metric_of(sweeps: Sweeps, references: Iterable[str]) -> str | None:
    """Give the score that the first sweep among the references goes by."""
    return next((sweep.metric for sweep in map(sweeps.find, references) if sweep), None)
