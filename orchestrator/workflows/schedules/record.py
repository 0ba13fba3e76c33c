"""Schedules and their nights in the database. A night is one due time, whatever the hour."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import Field

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import closest
from orchestrator.job.spec import Job
from orchestrator.market.binding import Binding
from orchestrator.run.run import Parent, Run
from orchestrator.state.database import Database
from orchestrator.workflows.schedules.times import finish_time

Overlap = Literal["skip", "queue", "replace"]
Missed = Literal["run", "skip"]
NightState = Literal["due", "running", "publishing", "passed", "held", "failed", "not_started", "skipped", "missed"]
OPEN = ("due", "running", "publishing")


class Rules(Frozen):
    """What the user has said of a schedule."""

    name: str
    job_file: str
    overrides: tuple[str, ...] = ()
    grid: dict[str, tuple[str, ...]] | None = None
    cron: str
    tz: str
    rehearse: bool = False
    overlap: Overlap = "skip"
    missed: Missed = "run"
    finish_by: str | None = None
    monthly_budget: float | None = None
    skip_unchanged: bool = False
    gate: bool = True
    metric: str | None = None
    tolerance: float = 0.02
    defaults: int = 1
    """The edition of the defaults when it was added. Its nights keep those, unless the job file names another."""

    def is_sweep(self, job: Job) -> bool:
        """Whether a night of this job is a sweep, and not a single run."""
        return bool(self.grid or job.sweep.varies)

    def local(self, moment: datetime) -> datetime:
        """Give a moment in the schedule's zone."""
        return moment.astimezone(ZoneInfo(self.tz))

    def deadline(self, due: datetime) -> datetime | None:
        """Give the time by which the night of that due time must finish, if the schedule sets one."""
        return finish_time(self.finish_by, self.tz, due) if self.finish_by else None


class StoredFiles(Frozen):
    """A copy of a job file and of all that it names, in the team's store."""

    prefix: str
    digest: str
    """The hash of the files' names, contents and kinds."""
    job_file: str
    """The job file's name among them."""
    programs: tuple[str, ...] = ()
    """Those that are executable, which a store does not keep."""


class Schedule(Rules):
    """A schedule as it is stored: its rules, and how far it has come."""

    created_at: datetime
    claimed_until: datetime
    """Every due time up to here has its night, or fell into a pause."""
    paused: bool = False
    binding: Binding | None = Field(None, exclude_if=lambda binding: binding is None)
    """The accounts that it was added with. Format 1 began without it."""
    files: StoredFiles | None = Field(None, exclude_if=lambda files: files is None)
    """Set if a remote controller fires it, which reads these in place of `job_file`."""
    added_by: str | None = Field(None, exclude_if=lambda person: person is None)

    @property
    def remote(self) -> bool:
        return self.files is not None


class NightScore(Frozen):
    """A night's score, with all that a later night needs to be compared with it."""

    run: str
    metric: str
    score: float
    base_score: float | None
    model: str
    yardstick: str
    is_dpo_loss: bool = False


class Night(Frozen):
    """One due time of a schedule, and what has become of it. This is the stored record."""

    schedule: str
    due: datetime
    state: NightState = "due"
    reason: str = ""
    by_hand: bool = False
    runs: tuple[str, ...] = ()
    sweep: str | None = None
    pipeline: str | None = Field(None, exclude_if=lambda pipeline: pipeline is None)
    key: str = ""
    """Equal for nights with the same job, data, code and gate."""
    result: str | None = None
    """The run that the gate judged."""
    mark: NightScore | None = None
    published: bool = False
    url: str | None = None
    failures: int = 0
    """How often it has failed to start, or to be published, since it came into this state."""
    not_before: datetime | None = None
    """When that is next tried."""
    ended_at: datetime | None = None
    is_told: bool = False
    """Whether a digest has given its end."""

    @property
    def as_parent(self) -> Parent:
        return Parent(kind="night", name=self.schedule)

    def with_state(self, state: NightState, reason: str, now: datetime) -> "Night":
        """Copy it in another state, with no failures counted yet."""
        ended_at = None if state in OPEN else now
        return self.but(state=state, reason=reason, failures=0, not_before=None, ended_at=ended_at)


class Schedules:
    """Reads and writes the schedules and their nights in the database."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def all(self) -> list[Schedule]:
        """List the schedules, oldest first."""
        rows = self.database.query("SELECT document FROM schedules ORDER BY rowid")
        return [Schedule.model_validate_json(document) for (document,) in rows]

    def get(self, name: str) -> Schedule | None:
        # A name from the command line may hold surrogates, which SQLite refuses.
        valid_name = name.encode(errors="replace").decode()
        rows = self.database.query("SELECT document FROM schedules WHERE name = ?", valid_name)
        return Schedule.model_validate_json(rows[0][0]) if rows else None

    def find(self, name: str) -> Schedule:
        """Find a schedule by a name that a user has typed, or raise `BadInput`."""
        found = self.get(name.strip())
        if found:
            return found
        guess = closest(name, (schedule.name for schedule in self.all()))
        fix = f"did you mean {guess}?" if guess else "`orchestrate schedule list` lists them"
        raise BadInput(Mistake(f"no schedule is called {quoted(name)}", fix))

    def put(self, schedule: Schedule) -> None:
        """Store a schedule, with a copy in the index that a recovery reads."""
        with self.database.transaction() as connection:
            statement = "INSERT INTO schedules VALUES (?, ?) ON CONFLICT DO UPDATE SET document = excluded.document"
            connection.execute(statement, (schedule.name, schedule.model_dump_json()))
            self.database.index.put_schedule(schedule.name, schedule.model_dump_json())

    def remove(self, name: str) -> None:
        """Delete a schedule and its nights. Their runs stay."""
        with self.database.transaction() as connection:
            connection.execute("DELETE FROM nights WHERE schedule = ?", (name,))
            connection.execute("DELETE FROM schedules WHERE name = ?", (name,))
            self.database.index.remove_schedule(name)

    def claim(self, night: Night) -> bool:
        """Add a night. Returns False if that due time has one already."""
        with self.database.transaction() as connection:
            is_new = connection.execute("INSERT OR IGNORE INTO nights VALUES (?, ?, ?, ?)", _row(night)).rowcount
            if is_new:
                self._index(night)
        return bool(is_new)

    def change(self, night: Night, change: Callable[[Night], Night]) -> bool:
        """Apply `change` to the night as it is stored now.

        Returns False, with nothing changed, if it has since left the state in which `night` has it.
        """
        with self.database.transaction() as connection:
            stored = self.night(night.schedule, night.due)
            if stored is None or stored.state != night.state:
                return False
            changed = change(stored)
            connection.execute("INSERT OR REPLACE INTO nights VALUES (?, ?, ?, ?)", _row(changed))
            self._index(changed)
        return True

    def _index(self, night: Night) -> None:
        """Keep a night that has run for a recovery, since the gate and the monthly budget go by those."""
        if night.runs:
            self.database.index.add_night(night.schedule, night.model_dump_json())

    def forget_missed_after(self, name: str, moment: datetime) -> None:
        """Delete the nights from `moment` on that have no runs. A clock that was ahead has made them."""
        with self.database.transaction() as connection:
            for night in self.nights(name, since=moment):
                if not night.runs:
                    key = (night.schedule, night.due.timestamp())
                    connection.execute("DELETE FROM nights WHERE schedule = ? AND due = ?", key)

    def night(self, name: str, due: datetime) -> Night | None:
        return next(self._select("due = ?", name, due.timestamp()), None)

    def open(self, name: str) -> list[Night]:
        """List a schedule's nights that have not ended, oldest first."""
        return list(self._select("is_open", name))[::-1]

    def nights(self, name: str, since: datetime | None = None) -> Iterator[Night]:
        """Yield a schedule's nights, newest first."""
        return self._select("due >= ?", name, since.timestamp() if since else 0)

    def unreported(self, name: str) -> list[Night]:
        """List the nights whose end no digest has given, oldest first."""
        return list(self._select("NOT json_extract(document, '$.is_told')", name))[::-1]

    def runs(self, night: Night) -> list[Run]:
        return [self.database.get(run) for run in night.runs]

    def month_usd(self, schedule: Schedule, moment: datetime, now: datetime) -> float:
        """Add up what counts against its monthly budget: the nights that were due in the month of `moment`."""
        start = schedule.local(moment).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        runs = (run for night in self.nights(schedule.name, start) for run in self.runs(night))
        return sum(run.held_usd(now) for run in runs if run.rehearsal == schedule.rehearse)

    def _select(self, condition: str, *values: object) -> Iterator[Night]:
        query = f"SELECT document FROM nights WHERE schedule = ? AND {condition} ORDER BY due DESC"
        return (Night.model_validate_json(document) for (document,) in self.database.query(query, *values))


def _row(night: Night) -> tuple[str, float, bool, str]:
    return night.schedule, night.due.timestamp(), night.state in OPEN, night.model_dump_json()
