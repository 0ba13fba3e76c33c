"""What the agent and the trainer say to each other.

The agent writes an order and starts the trainer, which reports on a socket, one JSON line at a time.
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

UNPAUSE, SAVE = b"c", b"s"
PEER_TIMEOUT = timedelta(hours=2)
"""How long processes wait for each other, while one downloads the model or writes a checkpoint."""


class AttemptSpec(Frozen):
    task: Task
    assignment: Assignment
    folder: Path
    model_folder: Path | None = None
    """This machine's copy of a model that came with the bundle."""
    start_step: int = 0
    """Above 0, the verified checkpoint of that step is in `restored`."""
    pause_at: int | None = None
    """After reporting this step, wait for CARRY_ON. It lets a drill land on an exact step."""
    node: int = 0
    first_node: str = "127.0.0.1"
    port: int | None = None
    """On the first node, where the processes of several nodes meet."""

    def split(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"

    @property
    def restored(self) -> Path:
        return self.folder / "restored"

    @property
    def saves(self) -> Path:
        return self.folder / "saves"

    @property
    def result(self) -> Path:
        return self.folder / "result"

    @property
    def best(self) -> Path:
        """The weights that early stopping would return."""
        return self.folder / "best"

    @property
    def merged(self) -> Path:
        return self.folder / "merged"

    @property
    def user_code(self) -> Path:
        return self.folder / "workdir"

    @property
    def starting_adapter(self) -> Path:
        return self.folder / "adapter"

    @property
    def rendezvous_file(self) -> Path:
        return self.folder / "ranks"

    def checkpoint(self, step: int) -> Path:
        """Where the Trainer saves a step."""
        return self.saves / f"checkpoint-{step}"


def link_files(source: Path, target: Path) -> None:
    """A copy of a folder that takes no room, for files that are never rewritten."""

    def link(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copy2(old, new)

    shutil.copytree(source, target, copy_function=link, dirs_exist_ok=True)


class Entered(Frozen):
    kind: Literal["entered"] = "entered"
    phase: Phase


class Alive(Frozen):
    """A batch is done, within a step or an evaluation."""

    kind: Literal["alive"] = "alive"


class Stepped(Frozen):
    kind: Literal["stepped"] = "stepped"
    step: int
    seconds: float
    metrics: dict[str, float]
    total_steps: int | None = None
    """Set by a user's own script."""
    peak_gib: float | None = None


class Evaluated(Frozen):
    kind: Literal["evaluated"] = "evaluated"
    step: int
    scores: Scores
    again: bool = False
    """Whether they were measured by an earlier attempt."""


class Resumed(Frozen):
    kind: Literal["resumed"] = "resumed"
    receipt: ResumeReceipt


class Finished(Frozen):
    kind: Literal["finished"] = "finished"
    summary: Summary
    scores: Scores | None
    peak_gib: float | None = None


class Saved(Frozen):
    kind: Literal["saved"] = "saved"
    step: int
    seconds: float


class Unsaved(Frozen):
    kind: Literal["unsaved"] = "unsaved"
    obstacle: str
    """What keeps a script's work from becoming a checkpoint. Empty once that has passed."""


class Noted(Frozen):
    kind: Literal["noted"] = "noted"
    text: str


class Ended(Frozen):
    kind: Literal["ended"] = "ended"
    reason: EndReason
    evidence: str = ""


Event = Entered | Alive | Stepped | Evaluated | Resumed | Finished | Saved | Unsaved | Noted | Ended
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


# Libraries wrap these errors in their own, so the words are all that they share.
_SIGNS = {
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
    found = (reason for reason, signs in _SIGNS.items() if any(sign in error for sign in signs))
    return next(found, EndReason.USER_ERROR)
