"""An item of the list of what needs attention, and the parts that its card is made of."""

from collections.abc import Callable
from datetime import datetime, timedelta
from enum import IntEnum, auto
from typing import NamedTuple

from orchestrator.reports.page import Card, Cell, Tone, run_cell, state_cell
from orchestrator.reports.wording import format_age
from orchestrator.run.explanation import explain
from orchestrator.run.run import Run
from orchestrator.run.status import standing_of
from orchestrator.state.recent import RecentRun
from orchestrator.store.records import EndReason

KEPT_FOR = timedelta(days=7)
"""After this, only a machine that may still be billed needs attention."""
LONGEST_LINE = 400


class Urgency(IntEnum):
    """The order of the list."""

    UNDELETED = auto()
    UNWATCHED = auto()
    HELD = auto()
    ENDED = auto()
    GOING = auto()
    REHEARSED = auto()


class Item(NamedTuple):
    """One thing that needs attention."""

    urgency: Urgency
    at: datetime
    name: str
    cause: str
    """In a word or two."""
    card: Card | Callable[[], Card]
    """A function if it has to open records, which is then done only for what is shown."""

    def describe(self) -> Card:
        return self.card() if callable(self.card) else self.card


class Launches:
    """When each job was last launched. A launch after a failure is the answer to it, and one beside it is not."""

    def __init__(self) -> None:
        self._last: dict[tuple[object, bool], datetime] = {}

    def add(self, job: object, rehearsal: bool, at: datetime) -> None:
        self._last[job, rehearsal] = max(at, self._last.get((job, rehearsal), at))

    def has_one_after(self, job: object, rehearsal: bool, moment: datetime) -> bool:
        """A rehearsal is no answer to a real failure."""
        return any(self._last.get((job, kind), moment) > moment for kind in (False, rehearsal))


def has_broken_off(run: RecentRun) -> bool:
    """Whether it has ended without a result, and nobody has asked for that."""
    return run.state in {"failed", "stopped"} and run.cause not in {"adopted", EndReason.CANCELLED}


def run_card(run: Run, now: datetime) -> Card:
    why = explain(run, now)
    state = state_cell(standing_of(run))
    text = why.summary
    if run.state == "succeeded":
        text = "It is trained, but its result has not got to where it belongs."
    if why.file:
        text += f" It was raised at {why.file}:{why.line}."
    title = card_title(run_cell(run.id)._replace(text=run.name), state, run.ended_at, run.rehearsal, now)
    if run.launched_by:
        title.append(Cell(f"by {run.launched_by}", "dim"))
    return Card(title, text, shorten(why.evidence), why.advice, why.command or "", tone_of(state))


def card_title(name: Cell, state: Cell, at: datetime | None, rehearsal: bool, now: datetime) -> list[Cell]:
    remarks = (format_age(at, now) if at else "", "a rehearsal" if rehearsal else "")
    return [name, state, Cell(", ".join(filter(None, remarks)), "dim")]


def urgency_of(rehearsal: bool) -> Urgency:
    return Urgency.REHEARSED if rehearsal else Urgency.ENDED


def tone_of(state: Cell) -> Tone:
    return "bad" if state.tone == "bad" else "warning"


def shorten(text: str) -> str:
    """Keep the first line, which says what happened, and the last, where a traceback names its error."""
    first, *others = [line.strip() for line in text.strip().split("\n")]
    kept = [first, *(line for line in others[-1:] if line not in first)]
    return "\n".join(line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}…" for line in kept)
