"""What a page is made of. All its strings are plain text, which each format escapes in its own way."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from urllib.parse import quote

Tone = Literal["", "good", "bad", "warning", "dim"]
Unit = Literal["usd", "gib"]
StretchKind = Literal["training", "start-up", "redone", "failed"]


class Cell(NamedTuple):
    """Text in a table or a row of links, with a colour or a link."""

    text: str
    tone: Tone = ""
    link: str = ""
    """A path of the dashboard. Anywhere else it is left out."""
    hint: str = ""
    """Small print, which only HTML shows."""
    is_picked: bool | None = None
    """Unless it is None, the text is a run's id, and has a box to tick for the page's `Form`."""

    def __str__(self) -> str:
        return self.text


Row = Sequence[str | Cell]


@dataclass(frozen=True)
class Heading:
    """The title of the blocks that follow."""

    text: str


@dataclass(frozen=True)
class Text:
    """A paragraph."""

    text: str
    tone: Tone = ""


class Figure(NamedTuple):
    """A headline number, with a remark in small print."""

    label: str
    value: str
    hint: str = ""
    tone: Tone = ""


@dataclass(frozen=True)
class Figures:
    """Headline numbers, side by side."""

    figures: Sequence[Figure]


@dataclass(frozen=True)
class Table:
    """Rows of cells, under a header that may be empty."""

    header: Row
    rows: Sequence[Row]
    right: Collection[int] = ()
    """The columns of numbers."""
    marked: int | None = None
    """The row that stands out."""


class Card(NamedTuple):
    """One thing to know or to do, which reads well at any width."""

    title: Sequence[Cell]
    text: str = ""
    evidence: str = ""
    """The words of a machine or a provider, of which a screen shows the start."""
    advice: str = ""
    command: str = ""
    tone: Tone = ""


@dataclass(frozen=True)
class Cards:
    """Cards, one below the other. Only HTML shows them."""

    cards: Sequence[Card]


@dataclass(frozen=True)
class Glance:
    """The few lines that say how things are now. Only HTML shows them, and a page that has gone stale does not."""

    lines: Sequence[Figure]


@dataclass(frozen=True)
class Links:
    """A row of links. Only the dashboard shows it."""

    links: Sequence[Cell]


class Field(NamedTuple):
    """A field of a form: a text, or with `choices` one of those."""

    name: str
    value: str
    example: str = ""
    suggestions: Sequence[str] = ()
    choices: Mapping[str, str] | None = None
    """The words for each value."""


@dataclass(frozen=True)
class Form:
    """Fields that go into the address of a list. Only the dashboard shows it."""

    path: str
    fields: Sequence[Field]
    """All but the first two are folded away."""
    picked: Sequence[str] | None = None
    """Unless it is None, runs can be compared. These are ticked, and not in the page's table."""


class LogRow(NamedTuple):
    """A line of a log, after where it stands."""

    place: Cell
    text: str


@dataclass(frozen=True)
class Log:
    """A machine's output, as it was printed. Only HTML shows it."""

    rows: Sequence[LogRow]
    sought: str = ""
    """The text to highlight."""
    marked: int | None = None
    """The row at which it opens, in place of its end."""

    def pieces(self, row: LogRow) -> list[str]:
        """Cut a row's text so that every second piece is what was sought."""
        return re.split(f"({re.escape(self.sought)})", row.text, flags=re.IGNORECASE) if self.sought else [row.text]


@dataclass(frozen=True)
class LogSearch:
    """The field that searches a log. Only the dashboard shows it."""

    path: str
    sought: str


@dataclass(frozen=True)
class Folded:
    """Lines that are shown once their summary is clicked. Only HTML has them."""

    summary: str
    text: str


@dataclass(frozen=True)
class Bars:
    """A bar chart. Like every chart it is drawn in HTML only, so a table beside it has its figures."""

    description: str
    labels: Sequence[str]
    series: dict[str, Sequence[float]]
    unit: Unit = "usd"
    over_time: bool = False
    """Upright and stacked. Other bars lie side by side."""


class Point(NamedTuple):
    """A point of a chart."""

    x: float
    y: float
    description: str = ""
    """Shown when the pointer rests on it."""
    label: str = ""
    """Written beside it."""


@dataclass(frozen=True)
class TradeOff:
    """A chart of offers: hours against dollars."""

    description: str
    series: dict[str, list[Point]]
    frontier: Sequence[Point]
    chosen: Point


class Stretch(NamedTuple):
    """A part of an attempt's time, in seconds since the launch."""

    attempt: int
    kind: StretchKind
    from_s: float
    until_s: float
    description: str


@dataclass(frozen=True)
class Timeline:
    """A chart of a metric since the launch, with a curve for each attempt, and the attempts under it."""

    description: str
    metric: str
    stretches: Sequence[Stretch]
    curves: Sequence[Sequence[Point]]
    held_out: Sequence[Point]


@dataclass(frozen=True)
class Curves:
    """A chart of one metric by step, with a line for each run."""

    description: str
    series: dict[str, list[Point]]


@dataclass(frozen=True)
class Usage:
    """A chart of how much of something was in use since the launch, and of how much there was."""

    description: str
    label: str
    curves: Sequence[Sequence[Point]]
    limits: Sequence[Sequence[Point]]
    end_s: float
    top: float


Chart = Bars | TradeOff | Timeline | Curves | Usage
Block = Heading | Text | Figures | Table | Cards | Glance | Links | Form | Log | LogSearch | Folded | Chart


@dataclass(frozen=True)
class Page:
    """A document that can be shown on a terminal, as HTML or as Markdown."""

    title: str
    subtitle: str = ""
    blocks: list[Block] = field(default_factory=list)
    refreshes: bool = True
    """Whether the dashboard keeps it up to date."""


_TONES: dict[str, Tone] = {
    **dict.fromkeys(("succeeded", "passed"), "good"),
    **dict.fromkeys(("failed", "not_started"), "bad"),
    **dict.fromkeys(("stopped", "held", "missed"), "warning"),
    **dict.fromkeys(("cancelled", "skipped", "stopped early", "not started", "queued", "paused"), "dim"),
}


def state_cell(state: str, words: str | None = None) -> Cell:
    """Make a cell in the colour of a state. It reads `words`, or else the state's name."""
    return Cell(words or state.replace("_", " "), _TONES.get(state, ""))


def schedule_cell(name: str) -> Cell:
    """Make a cell that links to a schedule, whose name may hold any character."""
    return Cell(name, link=f"/schedules/one?name={quote(name, safe='')}")


def run_cell(run_id: str) -> Cell:
    """Make a cell that links to a run, or to a sweep or a pipeline, whose id starts with that word and a hyphen."""
    kind, hyphen, _ = run_id.partition("-")
    section = f"{kind}s" if hyphen else "runs"
    return Cell(run_id, link=f"/{section}/{run_id}")
