"""A run as the API and `--json` show it. Unlike the stored record, these keys are a contract."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import rate
from orchestrator.catalog.offer import Offer
from orchestrator.data.contamination import Contamination
from orchestrator.job.spec import Precision
from orchestrator.run.attempt import Attempt
from orchestrator.run.events import AlertKind
from orchestrator.run.idleness import IdleGpu, find_idle_gpu
from orchestrator.run.measurements import measured_step_s
from orchestrator.run.rental import Cleanup
from orchestrator.run.run import Cause, Run, State
from orchestrator.run.scores import paired_scores, scores_of
from orchestrator.store.readings import MachineReading, Readings
from orchestrator.store.records import Answer, EndReason, Publication, ResumeReceipt, ScorePair, Scores

STALLED_AFTER_S = 300.0
STALLED_AFTER_STEPS = 10
"""A run says that its steps have stopped after the longer of these two. The watchdog waits longer still."""


class EventStatus(Frozen):
    """One thing that has happened to a run."""

    at: datetime
    kind: str
    text: str
    alert: AlertKind | None = None
    """Set if a notification is sent of it."""


class AttemptStatus(Offer):
    """One attempt of a run, with the offer that it ran on."""

    number: int
    micro_batch: int
    precision: Precision
    resumed_from: int
    last_step: int
    saved_step: int
    started_at: datetime
    ended_at: datetime | None
    end_reason: EndReason | None
    evidence: str
    cleanup: Cleanup
    usd: float
    gpus_used: int = 1
    sharded: bool = False
    receipt: ResumeReceipt | None = None
    predicted_peak_gib: float | None = None
    """The ledger's `tensor_peak_gib` at this attempt's settings, for rows as long as `train.max_length`."""
    peak_gib: float | None = None
    peak_of: Literal["tensors", "process"] = "tensors"
    """On a CPU, only the whole process can be measured."""
    activation_checkpointing: bool = False
    micro_batch_tokens: int = 0
    recomputed_layers: int = 0
    overrun_usd: float = 0
    """The part of `usd` from after the machine should have been deleted."""
    standby: bool = False
    """True if it was started for a move, and has not taken over."""
    startup_s: dict[str, float] = Field(default_factory=dict)
    """The seconds of each phase before its first step, in their order, from `booting` on."""
    machine_of: str | None = None
    """The run whose machine it took over, warm."""
    readings: Readings | None = None
    """Its machine's GPU use, GPU memory and host memory: the latest, and over time."""


class HoldStatus(Frozen):
    """A failed run's machine, which is kept for `orchestrate exec` and is still billed."""

    attempt: int
    offer: str
    until: datetime
    usd_per_hour: float
    """With its disk and its fees. In a rehearsal none of it is spent."""

    def __str__(self) -> str:
        price = f", at {rate(self.usd_per_hour)}" if self.usd_per_hour else ""
        return f"held until {self.until.astimezone():%Y-%m-%d %H:%M}{price}"


class RunStatus(Frozen):
    """A run's state, progress, cost and result."""

    id: str
    name: str
    tags: dict[str, str]
    model: str
    state: State
    phase: str | None
    """What the machine is doing; null once the run is at rest."""
    standing: str
    """The word for it on every page and in the terminal: its phase, its state, `stopped early` or `not started`."""
    message: str
    step: int
    total_steps: int
    """0 if your own command has not said."""
    loss: float | None
    eval_loss_before: float | None
    eval_loss_after: float | None
    seconds_left: float | None
    """From the measured time of a step: after ten minutes of training, with the saves and evaluations between them."""
    usd: float
    """The offers' prices and disks times the time that each machine was held. In a rehearsal none of it is spent."""
    rehearsal: bool
    created_at: datetime
    ended_at: datetime | None
    output_dir: str
    delivered: bool
    replaced_by: str | None = None
    """The run whose result has since taken the place of this one's in `output_dir`."""
    store: str
    attempts: tuple[AttemptStatus, ...]
    events: tuple[EventStatus, ...]
    reward: float | None = None
    """GRPO's, in the latest step."""
    scores_before: Scores | None = None
    """The base model's, on the same rows as `scores_after`."""
    scores_after: Scores | None = None
    scores: dict[str, ScorePair] = Field(default_factory=dict)
    """The same by name, with their 95% intervals. Until there is a result, `tuned` is of the latest evaluation."""
    answers: tuple[Answer, ...] = ()
    """A few held-out prompts, with what the base and the result say to them."""
    best_step: int | None = None
    """The step that scored best, if there were evaluations along the way."""
    evaluates: str | None = None
    """For a run of `orchestrate eval`, which trains nothing, the run that it scores."""
    contamination: tuple[Contamination, ...] = ()
    """How far each set that is scored on, and each benchmark, overlaps the training data."""
    result_step: int | None = None
    """The step of the result's weights, which after an early stop is not the last."""
    has_result: bool = True
    """False if your own command has left nothing to deliver."""
    publication: Publication | None = None
    cause: Cause | None = None
    """Why it is at rest."""
    overrun_usd: float = 0
    deadline: datetime | None = None
    undeleted: tuple[str, ...] = ()
    """A warning for each machine that should be gone, and may still be billed."""
    hold: HoldStatus | None = None
    """Set while limits.hold_on_failure keeps its machine."""
    hold_usd: float = 0
    """The part of `usd` that has gone to holds."""
    held_back: bool = False
    """True for the runs of sweeps and schedules, whose results are delivered only if they are chosen."""
    controller: Literal["here", "remote"] = "here"
    launched_by: str | None = None
    """Null unless its controller is remote."""
    starts_from: str | None = None
    """The run whose weights it goes on from."""
    pipeline: str | None = None
    tokens_per_second: float | None = None
    """Over the latest steps and the time between them, on all GPUs together."""
    no_step_for_s: float | None = None
    """Set while it should be training, and its next step is long overdue. It has no `tokens_per_second` then."""
    usd_to_finish: float | None = None
    """What `seconds_left` and the result's delivery will cost on the present machine. Null while it has none."""
    budget: float | None = None
    budget_left_usd: float | None = None
    gpu_percent: float | None = None
    """The mean over its GPUs. This and the four below are of the present machine, and null while it has none."""
    gpu_gib: float | None = None
    """The memory in use on its fullest GPU."""
    gpu_total_gib: float | None = None
    host_gib: float | None = None
    host_total_gib: float | None = None
    idle_gpu: IdleGpu | None = None
    """Set if its latest attempt has kept its GPUs mostly idle in its latest minutes of training."""
    removed_at: datetime | None = None
    """When `orchestrate rm` took its files from the store."""
    kept_since: datetime | None = None
    """When `keep_for` began to count."""
    expired_at: datetime | None = None
    """When `keep_for` took its checkpoints and data."""

    @property
    def at_rest(self) -> bool:
        return self.phase is None


def status_of(run: Run, now: datetime) -> RunStatus:
    """Describe a run. Each figure is the latest that any of its machines has reported."""
    beats = [attempt.heartbeat for attempt in reversed(run.attempts) if attempt.heartbeat and not attempt.is_standby]

    def latest(field: str) -> Any:
        return next((getattr(beat, field) for beat in beats if getattr(beat, field) is not None), None)

    total_steps = run.workload.total_steps or latest("total_steps") or 0
    step_s = None if run.at_rest or not total_steps else _expected_step_s(run)
    # After an early stop, the result is there before the last step.
    is_trained = run.latest and run.latest.heartbeat and run.latest.heartbeat.summary
    steps_left = 0 if is_trained else max(total_steps - run.last_step, 0)
    seconds_left = None if step_s is None else step_s * steps_left
    no_step_for_s = _no_step_for_s(run.current) if steps_left else None
    budget = run.job.limits.budget
    machine = _latest_reading(run.current)
    summary = latest("summary")
    scored = scores_of(run) if run.later_scores else None
    return RunStatus(
        id=run.id,
        name=run.name,
        tags=run.job.tags,
        model=run.workload.subject,
        state=run.state,
        phase=_phase(run),
        standing=standing_of(run),
        message=run.message,
        step=run.last_step,
        total_steps=total_steps,
        loss=latest("loss"),
        eval_loss_before=latest("eval_loss_before"),
        eval_loss_after=latest("eval_loss_after"),
        seconds_left=seconds_left,
        usd=run.usd(now),
        rehearsal=run.rehearsal,
        created_at=run.created_at,
        ended_at=run.ended_at,
        output_dir=run.output_dir,
        delivered=run.delivered and not run.replaced_by,
        replaced_by=run.replaced_by,
        store=run.store_url,
        attempts=tuple(_attempt_status(attempt, now) for attempt in run.attempts),
        events=tuple(
            EventStatus(at=event.at, kind=event.kind, text=str(event), alert=event.alert) for event in run.events
        ),
        reward=latest("reward"),
        scores_before=scored.before if scored else latest("scores_before"),
        scores_after=scored.after if scored else latest("scores_after"),
        scores=paired_scores(run),
        answers=summary.answers if summary else (),
        best_step=summary.best_step if summary else None,
        evaluates=run.workload.evaluates,
        contamination=run.workload.contamination,
        result_step=summary.step if summary else None,
        has_result=latest("has_result") is not False,
        publication=run.publication or latest("publication"),
        cause=run.cause,
        held_back=run.held_back,
        controller="remote" if run.remote else "here",
        launched_by=run.launched_by,
        starts_from=run.starts_from,
        pipeline=run.pipeline,
        removed_at=run.removed.at if run.removed else None,
        kept_since=run.kept_since,
        expired_at=run.expired.at if run.expired else None,
        undeleted=warnings_of_machines([run], now),
        hold=hold_of(run, now),
        hold_usd=sum(attempt.hold_usd(now) for attempt in run.attempts),
        deadline=run.job.limits.due(run.created_at),
        overrun_usd=sum(attempt.overrun_usd(now) for attempt in run.attempts),
        tokens_per_second=None if no_step_for_s else latest("tokens_per_second"),
        no_step_for_s=no_step_for_s,
        usd_to_finish=_usd_to_finish(run.current, seconds_left),
        budget=budget,
        budget_left_usd=None if budget is None else max(budget - run.held_usd(now), 0),
        gpu_percent=machine.gpu_percent,
        gpu_gib=machine.fullest_gpu.used_gib,
        gpu_total_gib=machine.fullest_gpu.total_gib,
        host_gib=machine.host_gib,
        host_total_gib=machine.host_total_gib,
        idle_gpu=_idle_gpu(run),
    )


def _latest_reading(attempt: Attempt | None) -> MachineReading:
    return attempt.readings.latest if attempt and attempt.readings else MachineReading()


def _expected_step_s(run: Run) -> float | None:
    """Give the latest measured time of a step. One of an earlier machine is scaled by their predicted speeds."""
    for attempt in reversed(run.attempts):
        if attempt.heartbeat and attempt.heartbeat.seconds_per_step and not attempt.is_standby:
            step_s = measured_step_s(attempt) or attempt.heartbeat.seconds_per_step
            if run.current and run.current.prior_step_s and attempt.prior_step_s and not run.rehearsal:
                return step_s * (run.current.prior_step_s / attempt.prior_step_s)
            return step_s
    return None


def _no_step_for_s(attempt: Attempt | None) -> float | None:
    """Give the time since the last step if that is unusually long, by the machine's own clock."""
    beat = attempt.heartbeat if attempt else None
    if not (attempt and attempt.last_step_at and beat and beat.phase == "training"):
        return None
    quiet_s = (beat.at - attempt.last_step_at).total_seconds()
    usual_s = measured_step_s(attempt) or beat.seconds_per_step or 0
    return quiet_s if quiet_s > max(STALLED_AFTER_S, STALLED_AFTER_STEPS * usual_s) else None


def _idle_gpu(run: Run) -> IdleGpu | None:
    attempt = run.latest
    return find_idle_gpu(attempt.readings, run.job, attempt.assignment) if attempt else None


def _usd_to_finish(attempt: Attempt | None, seconds_left: float | None) -> float | None:
    if attempt is None or seconds_left is None:
        return None
    return attempt.rental.usd_per_hour * seconds_left / 3600 + attempt.assignment.tariff.result_usd


def hold_of(run: Run, now: datetime) -> HoldStatus | None:
    """Describe the machine that is held after the run's failure, if there is one."""
    attempt = run.attempt_on_hold(now)
    if attempt is None or attempt.rental.kept_until is None:
        return None
    rental = attempt.rental
    return HoldStatus(
        attempt=attempt.number,
        offer=attempt.offer.label,
        until=attempt.rental.kept_until,
        usd_per_hour=rental.usd_per_hour,
    )


def warnings_of_machines(runs: Iterable[Run], now: datetime) -> tuple[str, ...]:
    """Warn of each machine of these runs that should be gone, and may still be billed."""
    return tuple(
        f"The machine {rental.name} on {rental.host} is not confirmed as deleted, "
        f"and may still cost {rate(rental.usd_per_hour)}."
        for run in runs
        for rental in run.undeleted(now)
    )


def standing_of(run: Run) -> str:
    """Give the one word that is shown for where a run is. What a sweep or a pipeline gave up, no user has cancelled."""
    if run.state == "cancelled" and run.stopped_early:
        return "stopped early"
    was_dropped = run.pipeline or run.state == "stopped"
    if run.cause is EndReason.CANCELLED and was_dropped and not run.attempts:
        return "not started"
    return _phase(run) or run.state


def _phase(run: Run) -> str | None:
    if run.at_rest:
        return None
    if run.cancel:
        return "cancelling"
    if run.queued:
        return "queued"
    if run.standby and (run.current is None or run.current.stop_asked_at):
        return "moving"
    if run.current:
        return run.current.heartbeat.phase if run.current.heartbeat else "booting"
    if run.recent_attempts and run.recent_attempts[-1].end_reason is EndReason.SUCCEEDED:
        return "fetching"
    return "placing"


def _attempt_status(attempt: Attempt, now: datetime) -> AttemptStatus:
    return AttemptStatus(
        **attempt.offer.offer_fields(),
        number=attempt.number,
        micro_batch=attempt.assignment.micro_batch,
        precision=attempt.assignment.precision,
        resumed_from=attempt.resumed_from,
        last_step=attempt.last_step,
        saved_step=attempt.saved_step,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        end_reason=attempt.end_reason,
        evidence=attempt.evidence,
        cleanup=attempt.rental.cleanup,
        usd=attempt.usd(now),
        overrun_usd=attempt.overrun_usd(now),
        activation_checkpointing=attempt.assignment.activation_checkpointing,
        micro_batch_tokens=attempt.assignment.micro_batch_tokens,
        recomputed_layers=attempt.assignment.recomputed_layers,
        standby=attempt.is_standby,
        startup_s=attempt.startup_s,
        machine_of=attempt.rental.inherited.run if attempt.rental.inherited else None,
        gpus_used=attempt.assignment.processes,
        sharded=attempt.assignment.sharded,
        predicted_peak_gib=attempt.assignment.predicted_peak_gib,
        peak_gib=attempt.heartbeat.peak_gib if attempt.heartbeat else None,
        peak_of="process" if attempt.assignment.on_cpu else "tensors",
        receipt=attempt.heartbeat.receipt if attempt.heartbeat else None,
        readings=attempt.readings,
    )
