"""What the controller knows about a run."""

from datetime import datetime
from typing import Any, ClassVar, Literal

from pydantic import Field

from orchestrator.base.formats import Versioned
from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import LOCAL, Offer
from orchestrator.job.spec import Job
from orchestrator.market.binding import Binding
from orchestrator.planning.placement.markets import Spell
from orchestrator.planning.placement.rank import Progress
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.attempt import Attempt
from orchestrator.run.events import Event, Intervention, WaitReason
from orchestrator.run.migrations import from_format_1
from orchestrator.run.removal import Removal
from orchestrator.run.rental import BILLING_UNIT, Rental
from orchestrator.store.records import Drill, EndReason, Publication, ScorePair
from orchestrator.store.run_store import FIRST_TERM

State = Literal["pending", "running", "succeeded", "failed", "cancelled", "stopped"]
Cause = (
    EndReason | Literal["monthly_budget", "max_attempts", "no_progress", "no_offer", "refused", "max_wait", "adopted"]
)

MOST_ATTEMPTS = 10
"""For a job that sets no limits.max_attempts."""


class Parent(Frozen):
    """The workflow that a run belongs to, and whose budget it spends."""

    kind: Literal["sweep", "night", "pipeline"]
    name: str
    """The id of the sweep or the pipeline, or the name of the night's schedule."""


class WarmMachine(Frozen):
    """The machine of a trial that has ended, as its sweep offers it to a queued one."""

    run: str
    shared_budget: float | None
    """What the two trials may cost together, if the sweep has a budget."""


class Run(Versioned):
    """One job's training from launch to rest, over as many attempts as it takes. This is the stored record."""

    format: int = 2
    migrations: ClassVar = {1: from_format_1}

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
    """The accounts of its launch or last resume. It stays on this computer, and the oldest runs have none."""
    remote: bool = False
    """Whether a remote controller drives it. Its result then waits in the store until someone asks."""
    launched_by: str | None = None
    """The person, for a run of a remote controller."""
    launched_on: str | None = None
    """The mark of the computer on which `job_file` and `output_dir` mean something, for such a run."""
    takes_renewals: bool = Field(False, exclude_if=lambda takes: not takes)
    """Whether the agent in its bundle can take a new token for the store. The first release's can't."""
    rehearsal: bool = False
    drills: tuple[Drill, ...] = ()
    created_at: datetime
    ended_at: datetime | None = None
    state: State = "pending"
    verdict: str = ""
    """Why the run has come to rest, in words."""
    cause: Cause | None = None
    usd_to_finish: float = 0
    """The prediction, if the run has come to rest for want of that money."""
    waiting: WaitReason | None = None
    waiting_since: datetime | None = None
    warned: tuple[str, ...] = ()
    """The keys of the warnings that have been given, each of which is given once."""
    term: str = FIRST_TERM
    """This controller's, among those that the run has had."""
    cancel: Literal["after_saving", "now", "for_other_trials"] | None = None
    """`for_other_trials`: its sweep has it save and stop, and may give it another share of the budget."""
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
    later_scores: dict[str, ScorePair] = Field(default_factory=dict, exclude_if=lambda scores: not scores)
    """Those that `orchestrate eval` has measured since."""
    events: tuple[Event, ...] = ()
    parent: Parent | None = None
    queued: bool = False
    """It gets no machine until its sweep or its pipeline says so."""
    offered: WarmMachine | None = None
    """A machine that it may take, though it is queued."""
    stopped_early: str = ""
    """Why its sweep has given it up."""
    held_back: bool = False
    """Its result stays in the store, until a sweep or a gate chooses it."""
    starts_from: str | None = None
    """The run whose weights it goes on from. They are copied into its own store."""
    awaits_weights: bool = False
    """Whether that copy has yet to be made, so that it must not get a machine."""
    stage: str | None = None
    """Its name among the stages of its job file."""
    work_key: str | None = None
    """For a stage. It is equal for runs that one would not pay for twice."""
    removed: Removal | None = Field(None, exclude_if=lambda removal: removal is None)
    """Set by `orchestrate rm`. Its store then keeps only this record."""
    expired: Removal | None = Field(None, exclude_if=lambda removal: removal is None)
    """Set when `keep_for` has taken its checkpoints and data."""
    kept_since: datetime | None = Field(None, exclude_if=lambda since: since is None)
    """When `keep_for` began to count: at its success, or for an earlier release's run when it was first seen."""

    @property
    def job(self) -> Job:
        return self.workload.job

    @property
    def name(self) -> str:
        return self.job.name or self.id

    @property
    def message(self) -> str:
        """What the run is waiting for, or why it has come to rest."""
        return self.waiting.text if self.waiting else self.verdict

    @property
    def sweep(self) -> str | None:
        """The id of the sweep that it is a trial of."""
        return self.parent.name if self.parent and self.parent.kind == "sweep" else None

    @property
    def pipeline(self) -> str | None:
        """The id of the pipeline that it is a stage of."""
        return self.parent.name if self.parent and self.parent.kind == "pipeline" else None

    @property
    def has_model_in_bundle(self) -> bool:
        """Whether machines get its base model from the store."""
        model = self.workload.model
        if model is None:
            return False
        if model.source == "run" or (model.earlier_run and model.earlier_run.has_base):
            return True
        return model.source == "folder" and (self.remote or not self.store_url.startswith("file:"))

    @property
    def takes_commands(self) -> bool:
        """Whether the agent in its bundle serves `exec` and holds. That came in the same release as renewals."""
        return self.takes_renewals

    @property
    def resumes(self) -> int:
        """How often it has been started again."""
        return sum(event.kind == "resumed" for event in self.events)

    @property
    def at_rest(self) -> bool:
        """Whether it has ended. Its machine may have yet to be deleted."""
        return self.state not in {"pending", "running"}

    @property
    def settled(self) -> bool:
        """Whether nothing is left for the controller to do."""
        if not self.at_rest:
            return False
        rentals = [attempt.rental for attempt in self.attempts]
        if self.cause == "adopted":
            # The other computer may not know of a machine that was inherited at that moment.
            rentals = [rental for rental in rentals if rental.inherited and not rental.launch_sent_at]
        return all(rental.is_deleted for rental in rentals)

    @property
    def latest(self) -> Attempt | None:
        """The attempt that speaks for the run. A standby that never took over does not."""
        return next((attempt for attempt in reversed(self.attempts) if not attempt.standby_for), None)

    @property
    def current(self) -> Attempt | None:
        """The attempt that is under way."""
        latest = self.latest
        return latest if latest and latest.ended_at is None else None

    @property
    def standby(self) -> Attempt | None:
        """The attempt that is getting ready to take over from the current one."""
        if not self.attempts:
            return None
        last = self.attempts[-1]
        return last if last.is_standby and last.ended_at is None else None

    @property
    def recent_attempts(self) -> tuple[Attempt, ...]:
        """Those since the user last resumed the run, which is what verdicts and limits on attempts count."""
        return tuple(attempt for attempt in self.attempts[self.attempts_before_resume :] if not attempt.standby_for)

    @property
    def served_attempts(self) -> tuple[Attempt, ...]:
        """The recent attempts that no provider refused."""
        return tuple(attempt for attempt in self.recent_attempts if not attempt.refusal)

    @property
    def attempts_left(self) -> int:
        limits = self.job.limits
        served = self.served_attempts
        if limits.max_attempts:
            return limits.max_attempts - len(served)
        # A command that saves but never resumes would seem to make progress for ever.
        knows_its_steps = not self.job.command or any(attempt.counts_steps for attempt in served)
        if knows_its_steps or limits.budget or limits.deadline:
            return MOST_ATTEMPTS - sum(not attempt.has_saved for attempt in served)
        return MOST_ATTEMPTS - len(served)

    @property
    def last_step(self) -> int:
        return self.latest.last_step if self.latest else 0

    @property
    def saved_step(self) -> int:
        """Where a resume would start."""
        return self.latest.saved_step if self.latest else 0

    @property
    def latest_publication(self) -> Publication | None:
        """What has come of pushing its result: from a computer, or else from its last machine."""
        heartbeat = self.latest.heartbeat if self.latest else None
        return self.publication or (heartbeat.publication if heartbeat else None)

    @property
    def has_result(self) -> bool:
        """False if a user's own command has ended, and written none."""
        return not (self.latest and self.latest.heartbeat) or self.latest.heartbeat.has_result

    @property
    def hosts(self) -> tuple[str, ...]:
        """The providers that really run its machines."""
        return (LOCAL,) if self.rehearsal else self.providers

    def host_of(self, offer: Offer) -> str:
        return LOCAL if self.rehearsal else offer.provider

    def attempt(self, number: int) -> Attempt:
        return self.attempts[number - 1]

    def kept_attempt(self, now: datetime) -> Attempt | None:
        """Find the ended attempt whose machine waits for a next trial."""
        return next((attempt for attempt in reversed(self.attempts) if attempt.is_kept(now)), None)

    def attempt_on_hold(self, now: datetime) -> Attempt | None:
        """Find the attempt with which the run has ended, if its machine is held for `exec`."""
        latest = self.latest
        return latest if latest and latest.rental.hold == "open" and latest.is_on_hold(now) else None

    def without_hold(self, now: datetime | None = None) -> "Run":
        """Copy it with its failed machine given up. Budgets count the hold until `now`, or else until the delete."""
        latest = self.latest
        if latest is None or latest.rental.hold is None or latest.rental.cleanup != "pending":
            return self
        kept_until = min(filter(None, (latest.rental.kept_until, now)))
        state = None if latest.rental.hold == "awaits_verdict" else "released"
        return self.with_rental(latest.number, hold=state, kept_until=kept_until)

    @property
    def billed_rentals(self) -> list[Rental]:
        """The machines that may be costing money: each from before it is asked for until it is known to be gone."""
        if self.cause == "adopted":
            return []
        rentals = (attempt.rental for attempt in self.attempts)
        return [rental for rental in rentals if not rental.is_deleted and rental.host != LOCAL]

    def undeleted(self, now: datetime) -> list[Rental]:
        """List the machines that should be gone by now, and may still be billed."""
        if self.cause == "adopted":
            return []
        overdue = (
            attempt.rental
            for attempt in self.attempts
            if attempt.delete_due_at and now - attempt.delete_due_at >= BILLING_UNIT
        )
        return [rental for rental in overdue if not rental.is_deleted and rental.host != LOCAL]

    def usd(self, now: datetime) -> float:
        return sum(attempt.usd(now) for attempt in self.attempts)

    def held_usd(self, now: datetime) -> float:
        """Work out what counts against the budget: the most that it can have cost."""
        return sum(attempt.held_usd(now) for attempt in self.attempts)

    def progress(self, steps: int, now: datetime) -> Progress:
        """Say what a placement may count as done and spent, if the run goes on from that step."""
        return Progress(steps, self.held_usd(now), (now - self.created_at).total_seconds(), now)

    def with_attempt(self, number: int, **changes: Any) -> "Run":
        """Copy it with some fields of an attempt changed."""
        return self.replacing(self.attempt(number).but(**changes))

    def with_rental(self, number: int, **changes: Any) -> "Run":
        """Copy it with some fields of an attempt's rental changed."""
        return self.replacing(self.attempt(number).with_rental(**changes))

    def with_events(self, *events: Event) -> "Run":
        return self.but(events=(*self.events, *events)) if events else self

    def replacing(self, attempt: Attempt) -> "Run":
        """Copy it with this attempt in place of the one that has its number."""
        return self.but(attempts=(*self.attempts[: attempt.number - 1], attempt, *self.attempts[attempt.number :]))

    def resumed(self, workload: Workload, output_dir: str, providers: tuple[str, ...], now: datetime) -> "Run":
        """Copy it as pending again. A run that is going, has succeeded, is removed or is another computer's stays."""
        if not self.at_rest or self.removed or self.cause in {"succeeded", "adopted"}:
            return self
        run = self.without_hold(now).but(
            workload=workload, output_dir=output_dir, providers=providers, attempts_before_resume=len(self.attempts)
        )
        run = run.but(state="pending", verdict="", cause=None, cancel=None, ended_at=None, stopped_early="")
        return run.with_events(Intervention(at=now, kind="resumed"))

    def cancelling(self, *, now: bool = False) -> "Run":
        """Copy it with a cancel asked for. One that does not wait for a save is never taken back."""
        if self.at_rest:
            return self.without_hold()
        return self.but(cancel="now" if now or self.cancel == "now" else "after_saving")
