"""What happens to a run, as typed records. The user's sentences are made from them, and never read back."""

from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import Field

from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import counted, dollars, listed, rate
from orchestrator.store.records import Drill, EndReason, ResumeReceipt

AlertKind = Literal["succeeded", "failed", "stopped", "moved", "budget", "unconfirmed", "waiting"]
WaitKind = Literal[
    "spot_capacity",
    "capacity",
    "capacity_in_time",
    "offer",
    "month",
    "provider",
    "provider_list",
    "store",
    "unsaved",
    "credentials",
    "secret",
    "settings",
    "error",
]

LONG_WAIT = timedelta(minutes=15)


class WaitReason(Frozen):
    """What holds a run up."""

    kind: WaitKind
    text: str
    subjects: tuple[str, ...] = ()
    """The providers or variables that are waited for."""

    def is_like(self, other: "WaitReason | None") -> bool:
        """Whether the two differ only in their details, such as a request's id."""
        return other is not None and (self.kind, self.subjects) == (other.kind, other.subjects)


class _Event(Frozen):
    at: datetime

    @property
    def alert(self) -> AlertKind | None:
        """The kind of notification that is sent of it, if one is."""
        return None


class Noted(_Event):
    """Words that come ready-made: from a machine, or from a record of the first format."""

    kind: Literal["noted"] = "noted"
    note: str
    alerted: AlertKind | None = None

    @property
    def alert(self) -> AlertKind | None:
        return self.alerted

    def __str__(self) -> str:
        return self.note


class AttemptStarted(_Event):
    """An offer has been chosen for the run's next attempt, or for a standby."""

    kind: Literal["attempt_started"] = "attempt_started"
    attempt: int
    offer: str
    usd_per_hour: float | None
    """Null for this computer."""
    standby_for: str = ""
    is_rehearsed: bool = False
    smaller_micro_batch: int | None = None
    """This and the next three are the settings after running out of memory."""
    adds_activation_checkpointing: bool = False
    micro_batch_tokens: int = 0
    recomputed_layers: int = 0
    machine_of: str = ""
    """The run whose machine it takes over."""

    def __str__(self) -> str:
        text = f"Attempt {self.attempt}: {self.offer}"
        if self.usd_per_hour is not None:
            text += f" at {rate(self.usd_per_hour)}"
        if self.standby_for:
            return f"{text} is getting ready to take over, {self.standby_for}."
        if self.machine_of:
            text += f", warm from run {self.machine_of}"
        if self.is_rehearsed:
            text += ", rehearsed on this machine"
        if self.micro_batch_tokens:
            text += f", at {self.micro_batch_tokens:,} tokens a micro-batch"
        elif self.smaller_micro_batch is not None:
            text += f", at micro-batch {self.smaller_micro_batch}"
        if self.adds_activation_checkpointing:
            text += " with activation checkpointing"
        elif self.recomputed_layers:
            text += f" with {counted(self.recomputed_layers, 'layer')} recomputed"
        return f"{text}."


class Repriced(_Event):
    """A provider charges another price than it had quoted."""

    kind: Literal["repriced"] = "repriced"
    attempt: int
    host: str
    usd_per_hour: float
    quoted_usd_per_hour: float

    @property
    def evidence(self) -> str:
        return f"{self.host} charges {rate(self.usd_per_hour)}, and had quoted {rate(self.quoted_usd_per_hour)}"

    def __str__(self) -> str:
        return f"Attempt {self.attempt}: {self.evidence}."


class Restored(_Event):
    """An attempt has settled which step it goes on from."""

    kind: Literal["restored"] = "restored"
    step: int
    lost_steps: int | None
    """Null for a user's own command that counts none."""

    def __str__(self) -> str:
        if self.lost_steps is None:
            return f"Restored checkpoint {self.step}. Whatever the command did after saving it is done again."
        redone = f"{counted(self.lost_steps, 'step')} must be done again" if self.lost_steps else "no step was lost"
        if self.step:
            return f"Resumed from the checkpoint of step {self.step}; {redone}."
        return f"Starting over, because there is no whole checkpoint; {redone}."


class ReceiptGiven(_Event):
    """The trainer has said what it holds in memory after a resume."""

    kind: Literal["receipt_given"] = "receipt_given"
    receipt: ResumeReceipt

    def __str__(self) -> str:
        return str(self.receipt)


class AttemptEnded(_Event):
    """An attempt is over, or a move is."""

    kind: Literal["attempt_ended"] = "attempt_ended"
    attempt: int
    step: int
    reason: EndReason
    evidence: str
    was_standby: bool = False
    was_refused: bool = False
    drill: Drill | None = None

    def __str__(self) -> str:
        cause = self.evidence.rstrip(".")
        if self.was_standby:
            return f"The move to attempt {self.attempt} is off: {cause}."
        if self.reason is EndReason.SUCCEEDED:
            # An evaluation takes no step.
            return f"Attempt {self.attempt} finished{' the training' if self.step else ''}."
        if self.was_refused:
            return f"Attempt {self.attempt} was refused: {self.evidence}"
        if self.drill:
            cause += ", as --preempt-at asked" if self.drill.notice else ", as --kill-at asked"
        return f"Attempt {self.attempt} ended at step {self.step} ({self.reason.replace('_', ' ')}): {cause}."


class VllmGivenUp(_Event):
    """An attempt has failed with a vLLM that the job had not asked for."""

    kind: Literal["vllm_given_up"] = "vllm_given_up"

    def __str__(self) -> str:
        return "vLLM may be the cause, so further attempts generate without it."


class MachineReplaced(_Event):
    """The run has a new machine, after an attempt has ended."""

    kind: Literal["machine_replaced"] = "machine_replaced"
    offer: str
    ended_attempt: int
    reason: EndReason

    @property
    def alert(self) -> AlertKind:
        return "moved"

    def __str__(self) -> str:
        return f"Moved to {self.offer} after attempt {self.ended_attempt} ({self.reason.replace('_', ' ')})."


class StandbyTookOver(_Event):
    """A planned move is complete."""

    kind: Literal["standby_took_over"] = "standby_took_over"
    offer: str
    purpose: str

    @property
    def alert(self) -> AlertKind:
        return "moved"

    def __str__(self) -> str:
        return f"Moved to {self.offer} {self.purpose}."


class LeavingWithoutStandby(_Event):
    """An attempt is asked to stop before its successor is launched."""

    kind: Literal["leaving_without_standby"] = "leaving_without_standby"
    attempt: int

    def __str__(self) -> str:
        return f"Attempt {self.attempt} would miss the deadline, and the budget has no room for two machines at once."


class DeleteUnconfirmed(_Event):
    """A machine that should be gone may still exist."""

    kind: Literal["delete_unconfirmed"] = "delete_unconfirmed"
    attempt: int
    host: str
    usd_per_hour: float

    @property
    def alert(self) -> AlertKind:
        return "unconfirmed"

    def __str__(self) -> str:
        return (
            f"The machine of attempt {self.attempt} on {self.host} is not confirmed as deleted, "
            f"and may still cost {rate(self.usd_per_hour)}."
        )


class DeletedLate(_Event):
    """A machine is gone, after it has cost more than it should."""

    kind: Literal["deleted_late"] = "deleted_late"
    attempt: int
    overrun_usd: float

    def __str__(self) -> str:
        cost = dollars(self.overrun_usd)
        return f"The machine of attempt {self.attempt} is deleted. It cost {cost} after it should have been."


class MachinePassedOn(_Event):
    """A machine has gone on to a sweep's next trial."""

    kind: Literal["machine_passed_on"] = "machine_passed_on"
    attempt: int
    to_run: str

    def __str__(self) -> str:
        return f"The machine of attempt {self.attempt} goes on to run {self.to_run}, which pays for it from here."


class BudgetNearlySpent(_Event):
    """The run has spent most of its budget."""

    kind: Literal["budget_nearly_spent"] = "budget_nearly_spent"
    usd: float
    budget: float

    @property
    def alert(self) -> AlertKind:
        return "budget"

    def __str__(self) -> str:
        return f"The run has spent {dollars(self.usd)} of its budget of {dollars(self.budget)}."


class TokenNotRenewed(_Event):
    """The controller can't give a machine a new token for the store."""

    kind: Literal["token_not_renewed"] = "token_not_renewed"
    attempt: int
    expires_at: datetime
    why: str

    @property
    def alert(self) -> AlertKind:
        return "waiting"

    def __str__(self) -> str:
        end = f"Attempt {self.attempt} saves and stops before {self.expires_at:%Y-%m-%d %H:%M} UTC"
        return f"{end}, unless its token for the store is renewed. That fails: {self.why}"


class Waiting(_Event):
    """The run is held up for a new reason, or has been so for `LONG_WAIT`."""

    kind: Literal["waiting"] = "waiting"
    reason: WaitReason
    is_long: bool = False

    @property
    def alert(self) -> AlertKind | None:
        return "waiting" if self.is_long else None

    def __str__(self) -> str:
        if self.is_long:
            return f"It has been so for {LONG_WAIT.total_seconds() / 60:.0f} minutes. {self.reason.text}"
        return self.reason.text


class HeldMachine(Frozen):
    """The machine of a run that has ended, which limits.hold_on_failure keeps."""

    run: str
    until: datetime
    usd_per_hour: float

    def __str__(self) -> str:
        price = f", at {rate(self.usd_per_hour)}" if self.usd_per_hour else ""
        return (
            f"Its machine is held until {self.until:%Y-%m-%d %H:%M} UTC{price}. "
            f"`orchestrate exec {self.run} -- COMMAND` looks inside, and `orchestrate cancel {self.run}` ends it."
        )


class RunEnded(_Event):
    """The run has come to rest, other than by a cancel."""

    kind: Literal["run_ended"] = "run_ended"
    state: Literal["succeeded", "failed", "stopped"]
    step: int
    usd: float
    why: str
    hold: HeldMachine | None = Field(None, exclude_if=lambda hold: hold is None)

    @property
    def alert(self) -> AlertKind:
        return self.state

    def __str__(self) -> str:
        where = f" at step {self.step}" if self.step or self.state != "succeeded" else ""
        text = f"The run {self.state}{where}, for {dollars(self.usd)}"
        text += f": {self.why}" if self.why else "."
        return f"{text}\n{self.hold}" if self.hold else text


class BaseReplaced(_Event):
    """The run's result has taken the place of the model that another run's adapter needs."""

    kind: Literal["base_replaced"] = "base_replaced"
    adapter_dir: str
    way_back: str

    def __str__(self) -> str:
        lost = f"The adapter in {self.adapter_dir} was trained on the model that this result replaces"
        return f"{lost}. Train it again, or {self.way_back}."


class CodeReplaced(_Event):
    """A resume has given the run the user's edited code."""

    kind: Literal["code_replaced"] = "code_replaced"
    step: int
    """The last that was trained with the earlier code."""
    files: tuple[str, ...]
    old_fingerprint: str
    new_fingerprint: str

    def __str__(self) -> str:
        names = self.files if len(self.files) <= 6 else (*self.files[:5], "more")
        return f"After step {self.step} the run has new code, with changes to {listed(names, 'and')}."


class Intervention(_Event):
    """A command, or the run's sweep, has taken the run up again."""

    kind: Literal["resumed", "adopted", "recovered", "rebound"]

    def __str__(self) -> str:
        return {
            "resumed": "The run was resumed.",
            "adopted": "This computer took the run over.",
            "recovered": "The run's record was recovered.",
            "rebound": "It now uses the accounts of the shell that did so.",
        }[self.kind]


class FilesDeleted(_Event):
    """`orchestrate rm` has taken the run's files, or `keep_for` its checkpoints and data."""

    kind: Literal["removed", "expired"]

    def __str__(self) -> str:
        return "The run's files were removed." if self.kind == "removed" else "Its checkpoints and data expired."


Event = Annotated[
    Noted
    | AttemptStarted
    | Repriced
    | Restored
    | ReceiptGiven
    | AttemptEnded
    | VllmGivenUp
    | MachineReplaced
    | StandbyTookOver
    | LeavingWithoutStandby
    | DeleteUnconfirmed
    | DeletedLate
    | MachinePassedOn
    | BudgetNearlySpent
    | TokenNotRenewed
    | Waiting
    | RunEnded
    | BaseReplaced
    | CodeReplaced
    | FilesDeleted
    | Intervention,
    Field(discriminator="kind"),
]
