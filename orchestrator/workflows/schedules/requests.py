"""What commands ask of a controller about schedules."""

from datetime import datetime
from typing import ClassVar

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.control.process.credentials import schedule_key
from orchestrator.control.requests import AddRun, Request
from orchestrator.state.database import Database
from orchestrator.workflows.pipelines.requests import AddPipeline
from orchestrator.workflows.schedules.record import Night, Schedule, Schedules, StoredFiles
from orchestrator.workflows.sweeps.requests import AddSweep


class NightUnderWay(BadInput):
    """A night can't start, since it is no longer due or another has begun."""

    def __init__(self, name: str) -> None:
        super().__init__(Mistake(f"a night of {quoted(name)} is under way", "wait for it; `schedule history` shows it"))


def refuse_duplicate(schedules: Schedules, name: str, *, replace: bool) -> None:
    if schedules.get(name) and not replace:
        raise BadInput(Mistake(f"a schedule is called {quoted(name)} already", "pass --replace to change it"))


class PutSchedule(Request):
    """Adds a schedule, or with `replace` changes one, which keeps its history and its pause."""

    schedule: Schedule
    replace: bool

    def apply(self, database: Database, now: datetime) -> None:
        schedules = Schedules(database)
        refuse_duplicate(schedules, self.schedule.name, replace=self.replace)
        schedule = self.schedule.but(created_at=now, claimed_until=now)
        earlier = schedules.get(schedule.name)
        if earlier:
            schedule = schedule.but(created_at=earlier.created_at, paused=earlier.paused)
            if (earlier.cron, earlier.tz) == (schedule.cron, schedule.tz):
                schedule = schedule.but(claimed_until=earlier.claimed_until)
        schedules.put(schedule)

    @property
    def keys(self) -> tuple[str, ...]:
        return (schedule_key(self.schedule.name),)

    def undo(self) -> Request | None:
        return None if self.replace else RemoveSchedule(name=self.schedule.name, files=self.schedule.files)


class PauseSchedule(Request):
    """Pauses a schedule or ends its pause. The due times that fell into a pause are passed over."""

    name: str
    paused: bool

    def apply(self, database: Database, now: datetime) -> None:
        schedules = Schedules(database)
        schedule = schedules.find(self.name)
        if schedule.paused and not self.paused:
            schedule = schedule.but(claimed_until=now)
        schedules.put(schedule.but(paused=self.paused))


class RemoveSchedule(Request):
    """Removes a schedule with its nights."""

    can_wait: ClassVar[bool] = True

    name: str
    files: StoredFiles | None
    """Those that it had. A schedule that has since been added under the same name has others, and stays."""

    def apply(self, database: Database, now: datetime) -> None:
        schedules = Schedules(database)
        schedule = schedules.find(self.name)
        if schedule.files != self.files:
            raise BadInput(Mistake(f"{quoted(self.name)} has just been replaced", "run this again to remove it"))
        schedules.remove(schedule.name)


class AddNight(Request):
    """Marks a night as running, and adds its run, its sweep or its pipeline."""

    night: Night
    work: AddRun | AddSweep | AddPipeline

    def apply(self, database: Database, now: datetime) -> None:
        schedules, night = Schedules(database), self.night
        if not schedules.get(night.schedule) or any(other.state != "due" for other in schedules.open(night.schedule)):
            raise NightUnderWay(night.schedule)
        if night.by_hand:
            schedules.claim(night)  # The scheduler has claimed all others.
        if not schedules.change(night, lambda _: night.with_state("running", "", now)):
            raise NightUnderWay(night.schedule)
        self.work.apply(database, now)

    @property
    def keys(self) -> tuple[str, ...]:
        return self.work.keys

    def undo(self) -> Request | None:
        return self.work.undo()
