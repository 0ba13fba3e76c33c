"""What the agent and the trainer say to each other.

The agent writes an `AttemptSpec` and starts the trainer, which reports on a socket, one JSON line at a time.
The agent answers with single bytes. SIGTERM asks the trainer to finish its step, save and stop.
"""

import os
import shutil
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from orchestrator.base.frozen import Frozen
from orchestrator.store.records import Assignment, EndReason, Phase, ResumeReceipt, Scores, Summary, Task

SAVE = b"s"
PEER_TIMEOUT = timedelta(hours=2)
"""How long processes wait for each other, while one downloads the model or writes a checkpoint."""


class AttemptSpec(Frozen):
    """All that one node needs to know to train one attempt, and where its files lie under `folder`."""

    task: Task
    assignment: Assignment
    folder: Path
    model_folder: Path | None = None
    """This machine's copy of a model that came with the bundle."""
    start_step: int = 0
    """Above 0, the verified checkpoint of that step is in `restored`."""
    pause_at: int | None = None
    """After reporting this step, wait to be stopped. It lets a drill land on an exact step."""
    node: int = 0
    first_node: str = "127.0.0.1"
    port: int | None = None
    """The port on the first node at which the processes of several nodes meet."""

    def split(self, name: str) -> Path:
        """The file with the rows of `train`, `eval` or `regression`."""
        return self.folder / f"{name}.jsonl"

    @property
    def restored(self) -> Path:
        """The checkpoint that is resumed. A user's own command also saves here."""
        return self.folder / "restored"

    @property
    def saves(self) -> Path:
        """The folder of the checkpoints that wait for their upload."""
        return self.folder / "saves"

    @property
    def result(self) -> Path:
        return self.folder / "result"

    @property
    def best(self) -> Path:
        """The weights that have scored best so far."""
        return self.folder / "best"

    @property
    def evaluated(self) -> Path:
        """The result of another run, if this one only scores it."""
        return self.folder / "evaluated"

    @property
    def merged(self) -> Path:
        return self.folder / "merged"

    @property
    def user_code(self) -> Path:
        """The user's files, and the working folder of whatever trains."""
        return self.folder / "workdir"

    @property
    def starting_adapter(self) -> Path:
        return self.folder / "adapter"

    @property
    def rendezvous_file(self) -> Path:
        """The file through which the processes of a single machine find each other."""
        return self.folder / "ranks"

    def checkpoint(self, step: int) -> Path:
        """Where the Trainer saves a step."""
        return self.saves / f"checkpoint-{step}"


def link_files(source: Path, target: Path) -> None:
    """Copy a folder as hard links, which take no room. It is for files that are never rewritten."""

    def link(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copy2(old, new)

    shutil.copytree(source, target, copy_function=link, dirs_exist_ok=True)


class Entered(Frozen):
    """A new phase has begun."""

    kind: Literal["entered"] = "entered"
    phase: Phase


class Alive(Frozen):
    """A batch is done, within a step or an evaluation."""

    kind: Literal["alive"] = "alive"


class Stepped(Frozen):
    """An optimizer step is done."""

    kind: Literal["stepped"] = "stepped"
    step: int
    seconds: float
    metrics: dict[str, float]
    total_steps: int | None = None
    """Set by a user's own script."""
    peak_gib: float | None = None
    rewards_s: float = 0
    """The part of `seconds` in reward functions."""


class Evaluated(Frozen):
    """The model has been scored on the held-out rows."""

    kind: Literal["evaluated"] = "evaluated"
    step: int
    scores: Scores
    again: bool = False
    """Whether they were measured by an earlier attempt."""


class Resumed(Frozen):
    """The checkpoint has been loaded, and matches what was saved."""

    kind: Literal["resumed"] = "resumed"
    receipt: ResumeReceipt


class Finished(Frozen):
    """The result is on the disk."""

    kind: Literal["finished"] = "finished"
    summary: Summary
    scores: Scores | None
    peak_gib: float | None = None


class Saved(Frozen):
    """A checkpoint is on the disk, ready for its upload."""

    kind: Literal["saved"] = "saved"
    step: int
    seconds: float


class Unsaved(Frozen):
    """A user's own script has gone long without a checkpoint, or has one again."""

    kind: Literal["unsaved"] = "unsaved"
    obstacle: str
    """What keeps a script's work from becoming a checkpoint. Empty once that has passed."""


class Noted(Frozen):
    """Something that the user must be told."""

    kind: Literal["noted"] = "noted"
    text: str


class Ended(Frozen):
    """Why a trainer has ended, or why an attempt ends."""

    kind: Literal["ended"] = "ended"
    reason: EndReason
    evidence: str = ""
    had_nothing_to_learn: bool = False
    """Whether it has `diverged` because GRPO's rewards had no spread, or every completion was cut off."""
    lost_contact: bool = False
    """Whether it has failed only because another node has gone."""


Event = Entered | Alive | Stepped | Evaluated | Resumed | Finished | Saved | Unsaved | Noted | Ended
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


# Libraries wrap these errors in their own, so the words are all that they share.
_ERROR_TEXTS = {
    EndReason.CUDA_OUT_OF_MEMORY: ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"),
    EndReason.HOST_OUT_OF_MEMORY: ("can't allocate memory", "Cannot allocate memory", "\nMemoryError"),
    EndReason.DISK_FULL: ("No space left on device", "Disk quota exceeded"),
    EndReason.HOST_FAULT: (
        "uncorrectable ECC error",
        "uncorrectable NVLink error",
        "CUDA unknown error",
        "CUDA driver initialization failed",
        "is/are busy or unavailable",
    ),
}


def classify_error(error: str) -> EndReason:
    """Tell the reason for an end from the text of a library's error. An unknown one is the user's."""
    for reason, texts in _ERROR_TEXTS.items():
        if any(text in error for text in texts):
            return reason
    return EndReason.USER_ERROR
