"""A run or a sweep as it happens: a bar that is redrawn on a terminal, and plain lines anywhere else."""

import time
from datetime import UTC, datetime
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from orchestrator.base.wording import span
from orchestrator.cli.views.runs import cost, progress
from orchestrator.cli.views.tables import print_text
from orchestrator.run.status import RunStatus
from orchestrator.workflows.sweeps.workflow import SweepStatus

LINES_PER_RUN = 50
"""Plain output reports about this many steps, and at least one a minute."""
_PASSING = {"placing", "booting", "starting", "restoring", "saving", "uploading", "fetching", None}


class RunView:
    def __init__(self, screen: Console, run: RunStatus, events_told: int = 0) -> None:
        self._screen = screen
        self._greeting = f"Following run {run.id}. Ctrl-C detaches, and the run goes on."
        self._greets = run.phase not in {None, "cancelling"}
        self._events_told = events_told
        self._live = Live(console=screen, transient=True) if screen.is_interactive else None
        self._spinner = Spinner("dots")
        self._told_phase: str | None = None
        self._told_step = 0
        self._told_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._greets:
            print_text(self._screen, self._greeting, "dim")
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, run: RunStatus) -> None:
        for event in run.events[self._events_told :]:
            self._say(event.text, event.at)
        self._events_told = len(run.events)
        if self._live:
            self._live.update(self._panel(run))
        elif run.phase not in _PASSING and self._is_news(run):
            self._told_phase, self._told_step, self._told_at = run.phase, run.step, time.monotonic()
            self._say("  ".join((f"{run.phase:<10}", *_figures(run))), datetime.now(UTC))

    def _is_news(self, run: RunStatus) -> bool:
        steps = abs(run.step - self._told_step)
        overdue = steps > 0 and time.monotonic() - self._told_at > 60
        return run.phase != self._told_phase or steps * LINES_PER_RUN >= max(run.total_steps, 1) or overdue

    def _say(self, text: str, at: datetime) -> None:
        print_text(self._screen, f"{at.astimezone():%H:%M:%S} {text}")

    def _panel(self, run: RunStatus) -> RenderableType:
        where = next((f" on {each.label}" for each in run.attempts if not each.ended_at), "")
        self._spinner.update(text=Text(f"{run.phase or run.state}{where}"))
        line = Table.grid(padding=(0, 2))
        line.add_row(
            ProgressBar(total=run.total_steps or None, completed=run.step, width=20), Text("  ".join(_figures(run)))
        )
        return Group(self._spinner, line)


class SweepView:
    """Each trial's turns are told as lines, under which a terminal keeps the sum."""

    def __init__(self, screen: Console, sweep: SweepStatus) -> None:
        self._screen, self._sweep = screen, sweep
        self._live = Live(console=screen, transient=True) if screen.is_interactive else None
        self._spinner = Spinner("dots")
        self._told = {run.id: run.outcome for run in sweep.runs if run.outcome not in {"pending", "running"}}

    def __enter__(self) -> Self:
        if not self._sweep.ended_at:
            print_text(self._screen, f"Following {self._sweep.id}. Ctrl-C detaches, and the sweep goes on.", "dim")
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, sweep: SweepStatus) -> None:
        for run in (run for run in sweep.runs if run.outcome not in {"pending", self._told.get(run.id)}):
            self._told[run.id] = run.outcome
            settings = " ".join(f"{key}={value}" for key, value in run.settings.items())
            score = "" if run.score is None else f", {sweep.metric} {run.score:.4g}"
            print_text(
                self._screen, f"{datetime.now(UTC).astimezone():%H:%M:%S} {run.id} {settings}: {run.outcome}{score}"
            )
        if self._live:
            steps = "".join(f"  {run.id} is at step {run.step}." for run in sweep.runs if run.state == "running")
            self._spinner.update(text=Text(sweep.summary + steps))
            self._live.update(self._spinner)


def _figures(run: RunStatus) -> list[str]:
    figures = [f"step {progress(run)}"]
    if run.reward is not None:
        figures.append(f"reward {run.reward:.3f}")
    elif run.loss is not None:
        figures.append(f"loss {run.loss:.3f}")
    if run.seconds_left:
        figures.append(f"{span(run.seconds_left)} left")
    return [*figures, cost(run)]
