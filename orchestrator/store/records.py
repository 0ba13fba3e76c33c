"""What the controller and the machines write to the store."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import ClassVar, Literal, Self

from pydantic import Field

from orchestrator.base.formats import Fields, Versioned
from orchestrator.base.frozen import Frozen
from orchestrator.data.contamination import Contamination
from orchestrator.job.spec import Engine, Precision, StoredJob
from orchestrator.job.times import Every, Interval
from orchestrator.store.readings import MachineReading, Readings
from orchestrator.store.saving import SaveTerms

LEASE = timedelta(minutes=30)
"""A rented machine ends itself once it has not been able to write a heartbeat for this long.

A full store still deletes. There it removes its heartbeat, so that nobody counts on this limit, and holds on.
"""
STANDBY_LIMIT = timedelta(minutes=30)
"""A machine that is to take over from another ends itself if it has not been told to by then."""
OUTCOME_GRACE = timedelta(minutes=1)
"""How long a machine may outlast its allowance, for the agent to write the outcome."""
KEEP_LIMIT = timedelta(minutes=2)
"""How long a machine waits after its outcome to be given a sweep's next trial, or to hear that it is held."""
RECLAIMED_WITHIN = timedelta(minutes=3)
"""From AWS's two-minute notice, how long an instance is left for AWS to end."""
TOKEN_MARGIN = timedelta(minutes=10)
"""A machine has saved and stopped this long before its token for the store expires."""


def utc_now() -> datetime:
    return datetime.now(UTC)


class Record(Versioned):
    """A JSON document in a store.

    A run keeps the agent that it was launched with, so those that an agent reads must stay in their first format.
    """


class EndReason(StrEnum):
    """Why an attempt has ended."""

    SUCCEEDED = "succeeded"
    PREEMPTED = "preempted"
    HOST_FAULT = "host_fault"
    NEVER_STARTED = "never_started"
    CUDA_OUT_OF_MEMORY = "cuda_out_of_memory"
    HOST_OUT_OF_MEMORY = "host_out_of_memory"
    DISK_FULL = "disk_full"
    HUNG = "hung"
    DIVERGED = "diverged"
    USER_ERROR = "user_error"
    BUDGET = "budget"
    DEADLINE = "deadline"
    TIME_LIMIT = "time_limit"
    CANCELLED = "cancelled"
    MOVED = "moved"
    TOKEN_EXPIRED = "token_expired"


MACHINES_FAULT = {EndReason.PREEMPTED, EndReason.HOST_FAULT, EndReason.NEVER_STARTED, EndReason.HUNG}
OUT_OF_MEMORY = {EndReason.CUDA_OUT_OF_MEMORY, EndReason.HOST_OUT_OF_MEMORY}
JOBS_FAULT = {EndReason.USER_ERROR, EndReason.DIVERGED, EndReason.DISK_FULL}
"""Another attempt would end in the same way."""
WORTH_A_HOLD = {*JOBS_FAULT, *OUT_OF_MEMORY, EndReason.HUNG}


Phase = Literal[
    "starting",
    "installing",
    "downloading",
    "waiting",
    "restoring",
    "loading",
    "evaluating",
    "training",
    "saving",
    "uploading",
    "merging",
    "converting",
    "publishing",
]
Scores = dict[str, float]
Intervals = dict[str, tuple[float, float]]
"""For each score, the range that holds it with 95% confidence, had other rows of the same kind been drawn."""


Side = Literal["base", "tuned"]


class ScorePair(Frozen):
    """One score of the base and of the result, each with its 95% interval if it has one."""

    base: float | None
    tuned: float | None
    base_interval: tuple[float, float] | None = None
    tuned_interval: tuple[float, float] | None = None
    is_benchmark: bool = Field(False, exclude_if=lambda is_benchmark: not is_benchmark)
    """True for a score of `evaluation.tasks`, which is measured on that task's questions and not on held-out rows."""


class Answer(Frozen):
    """What the base and the result say to one prompt."""

    prompt: str
    base: str
    tuned: str
    expected: str | None = None
    """The row's own answer, if it has one."""


class StartingAdapter(Frozen):
    """The adapter that training goes on from."""

    name: str
    revision: str | None = None
    in_bundle: bool = False


class Task(Record):
    """What is trained. It is written once, and is the same for every attempt."""

    run_id: str
    job: StoredJob
    model: str
    revision: str | None
    model_in_bundle: bool = False
    """Whether `model` is a folder of the user's or a run's result, which machines get from the store."""
    total_steps: int
    """0 for a user's own command."""
    fingerprint: str
    """Of everything that decides the result. A checkpoint with another one is never resumed."""
    model_digest: str = ""
    """Set if `model` is a folder."""
    has_towers: bool = False
    """Whether the model also takes images or sound."""
    model_type: str = ""
    """As in its config. Some types need packages of their own."""
    adapter: StartingAdapter | None = None
    has_user_code: bool = False
    rewards: tuple[str, ...] = ()
    """The job's, with each file named as it is in the user's code."""
    scorers: tuple[str, ...] = ()
    """The same for `evaluation.scorers`."""
    harness_tasks: tuple[str, ...] = ()
    """The same for `evaluation.tasks`."""
    evaluates: str | None = None
    """Set if nothing is trained: the run whose result is in the bundle, to be scored."""
    data_fingerprint: str = ""
    train_rows: int = 0
    eval_sources: dict[str, int] = Field(default_factory=dict)
    """How many of the held-out rows each source has, in their order. Empty unless there are several."""
    rehearsal: bool = False
    contamination: tuple[Contamination, ...] = ()
    chat_template: str | None = None
    """The text of the one that the checks went by. Null leaves the choice to the machine."""
    launched_at: datetime | None = None
    """Some templates write the date into the prompt, and a resume on another day must not change it."""
    inherited_step: int = 0
    """If it trains a finished run further, that run's last step."""


class CheckpointRef(Frozen):
    """Which checkpoint is meant: the attempt that saved it, and its step."""

    attempt: int
    step: int

    @property
    def prefix(self) -> str:
        return f"attempts/{self.attempt:04d}/checkpoints/{self.step:010d}/"


class Drill(Frozen):
    """A planned loss of the machine, once it has finished a step."""

    step: int
    notice: bool

    @classmethod
    def at(cls, preempt_at: Iterable[int], kill_at: Iterable[int]) -> tuple[Self, ...]:
        """Make drills with a notice at some steps, and without one at others."""
        with_notice = [cls(step=step, notice=True) for step in preempt_at]
        return (*with_notice, *(cls(step=step, notice=False) for step in kill_at))


class Allowance(Frozen):
    """What an attempt may spend, and until when. Its machine keeps to this without a controller."""

    usd: float | None = None
    """What the attempt may cost in all, with its traffic."""
    usd_is_monthly: bool = False
    """Whether that is its share of the month's budget, and not what is left of the run's."""
    usd_per_hour: float = 0
    """All that is billed by time."""
    ends_at: datetime | None = None
    """When the attempt must have saved and stopped. It is a time, so that a restart can't reset it."""
    reason: EndReason = EndReason.BUDGET
    monthly: bool = False
    """Whether the budget that ends it is the month's."""
    is_partial: bool = False
    """Whether some of the budget was kept back for the other machine of a move."""

    @property
    def evidence(self) -> str:
        if self.monthly:
            return "its share of monthly_budget is used up"
        name = "the machine's time limit" if self.reason is EndReason.TIME_LIMIT else f"limits.{self.reason}"
        return f"{name} is reached"

    def within(self, usd: float, started_at: datetime) -> "Allowance":
        """Cut it short, if `usd` pays for less of the machine's time."""
        if not (self.ends_at and self.usd_per_hour):
            return self
        paid_s = 3600 * usd / self.usd_per_hour - OUTCOME_GRACE.total_seconds()
        if paid_s > (self.ends_at - started_at).total_seconds() - 1:
            return self
        ends_at = started_at + timedelta(seconds=max(paid_s, 0))
        return self.but(ends_at=ends_at, reason=EndReason.BUDGET, monthly=self.monthly or self.usd_is_monthly)


class Tariff(Frozen):
    """What requests and transfers cost for one machine and store. Sending to the store is priced in `SaveTerms`."""

    write_usd: float = 0
    """One request that writes or lists."""
    read_usd: float = 0
    receive_usd_per_gib: float = 0
    """From the store to the machine."""
    ingress_usd_per_gib: float = 0
    """What the host adds for all that reaches the machine, from the store or from anywhere else."""
    deliver_usd_per_gib: float = 0
    """From the store to the user."""
    publish_usd_per_gib: float = 0
    """From the machine to the Hub."""
    result_usd: float = 0
    """What it is predicted to cost to store, deliver and publish the result."""


class Assignment(Frozen):
    """How one attempt is to run."""

    attempt: int
    micro_batch: int
    precision: Precision
    on_cpu: bool
    resume: tuple[CheckpointRef, ...] = ()
    """The checkpoint to resume, then the ones to fall back on."""
    every: Every = Interval()
    keep: int = 2
    allowance: Allowance = Field(default_factory=Allowance)
    drills: tuple[Drill, ...] = ()
    gpus: int = 1
    """On each node. On a CPU, the number of processes."""
    nodes: int = 1
    sharded: bool = False
    engine: Engine = "trl"
    """The job's, unless a rehearsal's CPU can't run it."""
    vllm: bool = False
    terms: SaveTerms = Field(default_factory=SaveTerms)
    tariff: Tariff = Field(default_factory=Tariff)
    started_at: datetime | None = None
    rented_at: datetime | None = None
    """Set if the machine was rented before this attempt, for an earlier trial."""
    awaits_next_trial: bool = False
    """Whether a trial is queued that could use the machine afterwards."""
    hold_s: float = Field(0, exclude_if=lambda seconds: not seconds)
    """The job's limits.hold_on_failure."""
    usd_before: float = 0
    """What the run had cost by then."""
    predicted_peak_gib: float | None = None
    required_gib: float = 0
    activation_checkpointing: bool = False
    """True turns it on, whatever the job says."""
    flattened: bool = False
    """Whether a micro-batch's rows are laid end to end, without padding, and pass through the fused layers."""
    micro_batch_tokens: int = 0
    """Above 0, micro-batches are filled up to this many tokens, and not with `micro_batch` rows."""
    recomputed_layers: int = 0
    """If `flattened`, how many layers are recomputed. Otherwise `activation_checkpointing` holds for all."""
    checks_speed: bool = True
    """False once several hosts have been given up, since the Hub itself may be what is slow."""

    @property
    def processes(self) -> int:
        return self.gpus * self.nodes

    @property
    def stack(self) -> str:
        """The name of the set of pinned packages that it trains with."""
        return f"{self.engine}-vllm" if self.vllm else self.engine

    @property
    def has_priced_traffic(self) -> bool:
        return bool(self.terms.transfer_usd_per_gib) or self.tariff != Tariff()

    def traffic_usd(self, heartbeat: "Heartbeat") -> float:
        return heartbeat.sent_gib * self.terms.transfer_usd_per_gib + (heartbeat.traffic_usd or 0)

    def save_usd(self, heartbeat: "Heartbeat | None") -> float:
        size_gib = (heartbeat and heartbeat.checkpoint_gib) or self.terms.predicted_gib
        return size_gib * self.terms.transfer_usd_per_gib

    def reserve_usd(self, heartbeat: "Heartbeat | None") -> float:
        """What the agent keeps back for the traffic of its last save, or of the result.

        The machine's timer knows nothing of traffic, so a further minute is kept for a delete that has to be repeated.
        """
        minute_usd = self.allowance.usd_per_hour / 60 if self.has_priced_traffic else 0
        return max(self.save_usd(heartbeat), self.tariff.result_usd) + minute_usd

    def allowance_after(self, traffic_usd: float) -> Allowance:
        """Give the allowance that is left, since traffic is paid out of the same dollars as time."""
        if not traffic_usd or self.allowance.usd is None or self.started_at is None:
            return self.allowance
        return self.allowance.within(self.allowance.usd - traffic_usd, self.started_at)


class Control(Record):
    """Which attempt the controller wants. Records are numbered and never changed, and the newest holds."""

    current: Assignment | None
    """Null once the run has come to rest."""
    cancel: bool = False
    """Whether the current attempt is to save and stop."""
    moving: bool = False
    """Whether that is for a move."""
    standby: Assignment | None = None
    """It is to get ready, and to wait until it is the current one."""

    def assignment_for(self, attempt: int) -> Assignment | None:
        """Give an attempt's terms, if it is the current one or the standby."""
        return self.standby if self.standby and self.standby.attempt == attempt else self.current_assignment(attempt)

    def current_assignment(self, attempt: int) -> Assignment | None:
        """Give an attempt's terms, if it is the current one."""
        return self.current if self.current and self.current.attempt == attempt else None


class ResumeReceipt(Frozen):
    """What the trainer found in its memory after a resume."""

    step: int
    weights_sha256: str
    learning_rate: float
    """That of the next step."""
    epoch: int
    """From 1."""
    rows_done: int
    """Of that epoch."""

    def __str__(self) -> str:
        weights, position = self.weights_sha256[:12], f"epoch {self.epoch} after {self.rows_done:,} rows"
        return f"Receipt: step {self.step}, weights {weights}, learning rate {self.learning_rate:.4g}, {position}."


class Summary(Frozen):
    """What the result is."""

    step: int
    """That of its weights. After an early stop, it is not the last."""
    versions: dict[str, str]
    best_step: int | None = None
    """The step that scored best, if there were evaluations along the way."""
    intervals_before: Intervals = Field(default_factory=dict)
    intervals_after: Intervals = Field(default_factory=dict)
    answers: tuple[Answer, ...] = ()
    """They quote the user's data, so they go into no file of the result."""


class Publication(Frozen):
    """What has become of a result's merge, its GGUF file and its push to the Hub."""

    merged: bool = False
    gguf: bool = Field(False, exclude_if=lambda is_stored: not is_stored)
    url: str | None = None
    error: str = ""
    """Why one of them has not happened."""
    withheld: tuple[str, ...] = Field((), exclude_if=lambda names: not names)
    """The files that are not pushed, because they hold a secret."""


class SourceLine(Frozen):
    """A line of the user's own code."""

    file: str
    """Its name among the files that were sent."""
    line: int


class Hold(Frozen):
    """How long a machine stays after its attempt has failed, so that commands can be run on it."""

    until: datetime
    unconfirmed_until: datetime
    """When it ends itself unless the run has come to rest. That is sooner if another attempt may repair the failure."""


class Heartbeat(Record):
    """An attempt's progress so far, which its agent writes over and over."""

    at: datetime
    phase: Phase = "starting"
    resumed_from: int | None = None
    """Null until the checkpoint has been verified."""
    step: int = 0
    saved_step: int = 0
    loss: float | None = None
    eval_loss_before: float | None = None
    eval_loss_after: float | None = None
    seconds_per_step: float | None = None
    drill: Drill | None = None
    """The one that has been set off."""
    notes: tuple[str, ...] = ()
    """What the user must be told, such as a damaged checkpoint."""
    total_steps: int | None = None
    """Set if a user's own command has said."""
    reward: float | None = None
    peak_gib: float | None = None
    """The most memory that tensors have taken on the first GPU, or that the trainer's process has on a CPU."""
    scores_before: Scores | None = None
    scores_after: Scores | None = None
    receipt: ResumeReceipt | None = None
    summary: Summary | None = None
    has_result: bool = True
    """False if a user's own command has left none."""
    publication: Publication | None = None
    """Set once the result is in the store, if the job asks for a merge or a push."""
    began_at: datetime | None = None
    """When start-up was over."""
    startup_s: dict[Phase, float] = Field(default_factory=dict, exclude_if=lambda seconds: not seconds)
    """How long the agent has spent in each phase until then."""
    sent_gib: float = 0
    """To the store. It includes an upload that is under way."""
    traffic_usd: float | None = None
    """What its requests and downloads cost, and its result's way onward. Null if the agent keeps to time alone."""
    checkpoint_gib: float | None = None
    """The size of the newest that it has saved or restored."""
    reclaimed_by: datetime | None = None
    """Set once AWS has given notice in the first hour, which is free only if AWS itself ends the instance."""
    evaluations: dict[int, Scores] = Field(default_factory=dict)
    """The newest, by step."""
    unsaved: str = Field("", exclude_if=lambda reason: not reason)
    """Why its work is not reaching the store, for as long as that is so."""
    had_nothing_to_learn: bool = Field(False, exclude_if=lambda had: not had)
    """It has `diverged` for want of rewards that differ, which no other learning rate mends."""
    failed_at: SourceLine | None = Field(None, exclude_if=lambda line: line is None)
    """Set if it has ended with an error that passed through the user's code."""
    tokens: int | None = Field(None, exclude_if=lambda count: count is None)
    """Those that its own steps have trained on, without padding. Null if its trainer counts none."""
    tokens_per_second: float | None = Field(None, exclude_if=lambda rate: rate is None)
    """Over its latest steps and the time between them, in all processes together."""
    readings: Readings | None = Field(None, exclude_if=lambda readings: readings is None)
    machine_key: str = Field("", exclude_if=lambda key: not key)
    """Set if the machine waits for a next trial: the public key for which that trial's order is to be sealed."""
    hold: Hold | None = Field(None, exclude_if=lambda hold: hold is None)
    is_last: bool = False
    """The outcome follows."""


def _outcome_from_format_1(outcome: Fields) -> Fields:
    """The first agents said only in words that the rewards gave nothing to learn from."""
    if outcome["reason"] == "diverged" and "reward" in outcome.get("evidence", ""):
        return outcome | {"heartbeat": outcome["heartbeat"] | {"had_nothing_to_learn": True}}
    return outcome


class Outcome(Record):
    """How an attempt has ended, in its agent's words."""

    format: int = 2
    migrations: ClassVar = {1: _outcome_from_format_1}

    at: datetime
    reason: EndReason
    evidence: str = ""
    heartbeat: Heartbeat
    """The last one. An outcome must not depend on another write having arrived."""


class SealedOrder(Record):
    """Tells a machine that waits which trial to run next. Only that machine can open it."""

    sealed: str


class Renewal(Record):
    """An attempt's newest token for the store."""

    boxes: tuple[SealedOrder, ...]
    """One for the key of each launch that was sent, since any of them may have made the machine."""


class NodeReport(Record):
    """What one node of a cluster tells the others."""

    at: datetime
    notice: str | None = None
    reason: EndReason | None = None
    """Set once it has ended."""
    evidence: str = ""
    lost_contact: bool = False
    """Whether it has failed only because another node has gone."""
    had_nothing_to_learn: bool = False
    port: int | None = None
    """The first node sets it when all are to train, from `checkpoint`."""
    checkpoint: CheckpointRef | None = None
    signalled: bool = False
    """Whether the first node has sent the user's command the signal to stop."""
    reading: MachineReading | None = Field(None, exclude_if=lambda reading: reading is None)
    """The latest of any node but the first."""


class FileEntry(Frozen):
    """One file of a checkpoint or a result."""

    size: int
    sha256: str


class Manifest(Record):
    """Lists the files of a checkpoint or a result, which exists once this does. It is written last."""

    step: int
    fingerprint: str
    files: dict[str, FileEntry]
