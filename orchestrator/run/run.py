"""What the controller knows about a run."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import LOCAL, Offer
from orchestrator.job.spec import Job
from orchestrator.market.binding import Binding
from orchestrator.planning.placement.outlook import Spell
from orchestrator.planning.placement.rank import Progress
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.attempt import BILLING_UNIT, Attempt
from orchestrator.store.records import Drill, EndReason, Publication
from orchestrator.store.run_store import FIRST_TERM

State = Literal["pending", "running", "succeeded", "failed", "cancelled", "stopped"]
Cause = (
    EndReason | Literal["monthly_budget", "max_attempts", "no_progress", "no_offer", "refused", "max_wait", "adopted"]
)
AlertKind = Literal["succeeded", "failed", "stopped", "moved", "budget", "unconfirmed", "waiting"]

MOST_ATTEMPTS = 10
RESUMED = "The run was resumed."
WAITING_FOR_SPOT = "Waiting for spot capacity"


class Event(Frozen):
    at: datetime
    text: str
    alert: AlertKind | None = None
    """Set if a notification is sent of it."""


class Run(Frozen):
    id: str
    workload: Workload
    job_file: str
    overrides: tuple[str, ...] | None = None
    """What `--set` gave at the launch, if that is known."""
    store_url: str
    output_dir: str
    fingerprint: str
    providers: tuple[str, ...]
    """Those of the job's that were ready, and could use the store, at the last launch or resume."""
    binding: Binding | None = Field(None, exclude_if=lambda binding: binding is None)
    """The accounts of its launch or last resume. It stays on this computer. Format 1 began without it."""
    rehearsal: bool = False
    drills: tuple[Drill, ...] = ()
    created_at: datetime
    ended_at: datetime | None = None
    state: State = "pending"
    message: str = ""
    """Why the run has come to rest, or what it is waiting for."""
    cause: Cause | None = None
    usd_to_finish: float = 0
    """The prediction, if the run has come to rest for want of that money."""
    waiting_since: datetime | None = None
    warned: tuple[str, ...] = ()
    term: str = FIRST_TERM
    """This controller's, among those that the run has had."""
    cancel: Literal["after_saving", "now"] | None = None
    attempts: tuple[Attempt, ...] = ()
    attempts_before_resume: int = 0
    tentative_launches: int = 0
    spells: tuple[Spell, ...] = ()
    """What it has seen of each market, in seconds since 1970."""
    delivered: bool = False
    replaced_by: str | None = None
    """The run whose result has since taken the place of this one's in `output_dir`."""
    publication: Publication | None = None
    """Set once the user has repeated the machine's merge or push."""
    events: tuple[Event, ...] = ()
    sweep: str | None = None
    """The one whose budget it spends."""
    queued: bool = False
    """It gets no machine until its sweep says so."""
    stopped_early: str = ""
    """Why its sweep has given it up."""
    held_back: bool = False
    """Its result stays in the store, until a sweep or a gate chooses it."""

    @property
    def job(self) -> Job:
        return self.workload.job

    @property
    def name(self) -> str:
        return self.job.name or self.id

    @property
    def at_rest(self) -> bool:
        return self.state not in {"pending", "running"}

    @property
    def settled(self) -> bool:
        """Whether nothing is left for the controller to do."""
        return self.at_rest and (self.cause == "adopted" or all(each.cleanup == "confirmed" for each in self.attempts))

    @property
    def latest(self) -> Attempt | None:
        """The one that speaks for the run. A standby that never took over does not."""
        return next((each for each in reversed(self.attempts) if not each.standby_for), None)

    @property
    def current(self) -> Attempt | None:
        return latest if (latest := self.latest) and latest.ended_at is None else None

    @property
    def standby(self) -> Attempt | None:
        last = self.attempts[-1] if self.attempts else None
        return last if last and last.is_standby and last.ended_at is None else None

    @property
    def recent_attempts(self) -> tuple[Attempt, ...]:
        """Those since the user last resumed the run, which is what verdicts and limits on attempts count."""
        return tuple(each for each in self.attempts[self.attempts_before_resume :] if not each.standby_for)

    @property
    def served_attempts(self) -> tuple[Attempt, ...]:
        return tuple(each for each in self.recent_attempts if not each.refusal)

    @property
    def attempts_left(self) -> int:
        limits, served = self.job.limits, self.served_attempts
        if limits.max_attempts:
            return limits.max_attempts - len(served)
        # A command that saves but never resumes would seem to make progress for ever.
        knows_its_steps = not self.job.command or any(each.heartbeat and each.heartbeat.total_steps for each in served)
        if knows_its_steps or limits.budget or limits.deadline:
            served = tuple(attempt for attempt in served if attempt.saved_step == attempt.resumed_from)
        return MOST_ATTEMPTS - len(served)

    def undeleted(self, now: datetime) -> list[Attempt]:
        """The attempts whose machines should be gone by now, and may still be billed."""
        given_up = (each for each in self.attempts if each.delete_due_at and now - each.delete_due_at >= BILLING_UNIT)
        lasting = [each for each in given_up if each.cleanup != "confirmed" and each.host != LOCAL]
        return [] if self.cause == "adopted" else lasting

    def usd(self, now: datetime) -> float:
        return sum(attempt.usd(now) for attempt in self.attempts)

    def held_usd(self, now: datetime) -> float:
        """What counts against the budget."""
        return sum(attempt.held_usd(now) for attempt in self.attempts)

    def progress(self, steps: int, now: datetime) -> Progress:
        return Progress(steps, self.held_usd(now), (now - self.created_at).total_seconds(), now)

    @property
    def hosts(self) -> tuple[str, ...]:
        return (LOCAL,) if self.rehearsal else self.providers

    def host_of(self, offer: Offer) -> str:
        return LOCAL if self.rehearsal else offer.provider

    def with_attempt(self, number: int, **changes: Any) -> "Run":
        return self.replacing(self.attempts[number - 1].but(**changes))

    def replacing(self, attempt: Attempt) -> "Run":
        return self.but(attempts=(*self.attempts[: attempt.number - 1], attempt, *self.attempts[attempt.number :]))

    def resumed(self, workload: Workload, output_dir: str, providers: tuple[str, ...], now: datetime) -> "Run":
        if not self.at_rest or self.cause in {"succeeded", "adopted"}:
            return self
        run = self.but(
            workload=workload, output_dir=output_dir, providers=providers, attempts_before_resume=len(self.attempts)
        )
        run = run.but(state="pending", message="", cause=None, cancel=None, ended_at=None, stopped_early="")
        return run.telling(now, RESUMED)

    def cancelling(self, *, now: bool = False) -> "Run":
        return self if self.at_rest else self.but(cancel="now" if now or self.cancel == "now" else "after_saving")

    def telling(self, now: datetime, *texts: str, alert: AlertKind | None = None) -> "Run":
        events = [Event(at=now, text=text, alert=alert) for text in texts]
        return self.but(events=(*self.events, *events)) if events else self
