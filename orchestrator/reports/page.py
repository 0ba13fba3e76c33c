"""What a page is made of. All its strings are plain text, which each format escapes in its own way."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Tone = Literal["", "good", "bad", "warning", "dim"]
Unit = Literal["usd", "gib"]


class Cell(NamedTuple):
    text: str
    tone: Tone = ""
    link: str = ""
    """A path of the dashboard. Anywhere else it is left out."""

    def __str__(self) -> str:
        return self.text


Row = Sequence[str | Cell]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = ""


class Figure(NamedTuple):
    label: str
    value: str
    hint: str = ""
    tone: Tone = ""


@dataclass(frozen=True)
class Figures:
    figures: Sequence[Figure]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Row]
    right: Collection[int] = ()
    """The columns of numbers."""


@dataclass(frozen=True)
class Links:
    links: Sequence[Cell]


@dataclass(frozen=True)
class Log:
    text: str


@dataclass(frozen=True)
class Bars:
    """Like the two below, it is drawn in HTML only, so a table beside it has its figures."""

    about: str
    labels: Sequence[str]
    series: dict[str, Sequence[float]]
    unit: Unit = "usd"
    over_time: bool = False
    """Upright and stacked. Other bars lie side by side."""


class Point(NamedTuple):
    x: float
    y: float
    about: str = ""
    label: str = ""


@dataclass(frozen=True)
class TradeOff:
    """Hours against dollars."""

    about: str
    series: dict[str, list[Point]]
    frontier: Sequence[Point]


class Stretch(NamedTuple):
    attempt: int
    kind: str
    from_s: float
    until_s: float
    about: str


@dataclass(frozen=True)
class Timeline:
    """A curve over the seconds since the launch, with a piece for each attempt, and the attempts under it."""

    about: str
    metric: str
    stretches: Sequence[Stretch]
    curves: Sequence[Sequence[Point]]
    held_out: Sequence[Point]


Chart = Bars | TradeOff | Timeline
Block = Heading | Text | Figures | Table | Links | Log | Chart


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str = ""
    blocks: list[Block] = field(default_factory=list)


_TONES: dict[str, Tone] = {
    **dict.fromkeys(("succeeded", "passed"), "good"),
    **dict.fromkeys(("failed", "not_started"), "bad"),
    **dict.fromkeys(("stopped", "held", "missed"), "warning"),
    **dict.fromkeys(("cancelled", "skipped", "stopped early", "queued", "paused"), "dim"),
}


def state_cell(state: str, words: str | None = None) -> Cell:
    return Cell(words or state.replace("_", " "), _TONES.get(state, ""))


def run_cell(run_id: str) -> Cell:
    return Cell(run_id, link=f"/{'sweeps' if '-' in run_id else 'runs'}/{run_id}")


def format_score(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
