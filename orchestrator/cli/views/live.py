"""Following a run or a workflow as it happens: a line that is redrawn on a terminal, and plain lines elsewhere.

Ctrl-C detaches: the latest status is reported, the command ends, and the work goes on.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

import orchestrator
from orchestrator.base.wording import span
from orchestrator.cli.output import INTERRUPTED, console
from orchestrator.cli.views.figures import machine_facts, outlook_facts
from orchestrator.cli.views.pipelines import report_pipeline, show_pipeline
from orchestrator.cli.views.runs import report_run
from orchestrator.cli.views.sweeps import report_sweep, show_sweep
from orchestrator.cli.views.tables import Fact, print_table, print_text
from orchestrator.reports.live_figures import format_loss
from orchestrator.reports.wording import format_cost, format_progress
from orchestrator.run.status import RunStatus
from orchestrator.workflows.sweeps.workflow import SweepStatus

if TYPE_CHECKING:
    from orchestrator import NightStatus, PipelineStatus

LINES_PER_RUN = 50
"""Plain output reports about this many steps, and at least one a minute."""
FACTS_EVERY_S = 300.0
"""How often plain output has the figures that a terminal keeps under its bar."""
_BEFORE_FIRST_HEARTBEAT = {"placing", "booting", None}
_PHASES_WITHOUT_A_LINE = {"placing", "booting", "starting", "restoring", "saving", "uploading", "fetching", None}


def follow_run(run: RunStatus, as_json: bool, *, detach: bool = False, events_shown: int = 0) -> RunStatus:
    """Show a run until it is at rest, or with `detach` until its first heartbeat, and return its latest status.

    The first `events_shown` of its events are not shown again.
    """
    screen = console(as_json)
    try:
        if run.phase not in {None, "cancelling"}:
            print_text(screen, f"Following run {run.id}. Ctrl-C detaches, and the run goes on.", "dim")
        with _live_line(screen) as live:
            view = _RunView(screen, live, events_shown)
            for run in orchestrator.watch(run.id):  # noqa: B020 - the last status is kept for Ctrl-C
                view.show(run)
                if detach and run.phase not in _BEFORE_FIRST_HEARTBEAT:
                    break
    except KeyboardInterrupt:
        report_run(run, as_json)
        raise typer.Exit(INTERRUPTED) from None
    return run


def follow_resumed_run(run: RunStatus, as_json: bool, *, detach: bool) -> RunStatus:
    """Follow a run from the event of its latest resumption on."""
    resumptions = [index for index, event in enumerate(run.events) if event.kind == "resumed"]
    return follow_run(run, as_json, detach=detach, events_shown=max(resumptions, default=len(run.events)))


def follow_cancellation(run: RunStatus, as_json: bool, *, saves_first: bool) -> RunStatus:
    """Follow a run that has just been cancelled, without its earlier events."""
    if saves_first and not run.at_rest:
        console(as_json).print(f"Saving first. `orchestrate cancel {run.id} --now` does not wait for that.")
    return follow_run(run, as_json, events_shown=len(run.events))


def follow_sweep(sweep: SweepStatus, as_json: bool) -> SweepStatus:
    """Show a sweep until it has ended, and return its latest status."""
    screen = console(as_json)
    try:
        if not sweep.ended_at:
            print_text(screen, f"Following {sweep.id}. Ctrl-C detaches, and the sweep goes on.", "dim")
        with _live_line(screen) as live:
            view = _SweepView(screen, live, sweep)
            for sweep in orchestrator.sweep_watch(sweep.id):  # noqa: B020 - the last status is kept for Ctrl-C
                view.show(sweep)
    except KeyboardInterrupt:
        report_sweep(sweep, as_json)
        raise typer.Exit(INTERRUPTED) from None
    return sweep


def follow_pipeline(pipeline: "PipelineStatus", as_json: bool, *, detach: bool = False) -> "PipelineStatus":
    """Show each stage in its turn, until the pipeline has ended or with `detach` until a first heartbeat."""
    screen = console(as_json)
    views: dict[str, _RunView] = {}
    events_shown = {stage.id: len(stage.events) if stage.attempts else 0 for stage in pipeline.stages}
    over = {stage.id for stage in pipeline.stages if stage.at_rest}
    waits_for = ""
    try:
        if not pipeline.ended_at:
            print_text(screen, f"Following {pipeline.id}. Ctrl-C detaches, and the pipeline goes on.", "dim")
        with _live_line(screen) as live:
            for pipeline in orchestrator.pipeline_watch(pipeline.id):  # noqa: B020 - the last status is kept for Ctrl-C
                begun = [stage for stage in pipeline.stages if stage.id not in over and _has_begun(stage)]
                for stage in begun:
                    if stage.id not in views:
                        print_text(screen, f"Stage {stage.name} is run {stage.id}.", "bold")
                        views[stage.id] = _RunView(screen, live, events_shown[stage.id])
                    views[stage.id].show(stage)
                if not pipeline.ended_at and pipeline.message not in {"", waits_for}:
                    waits_for = pipeline.message
                    _print_with_time(screen, waits_for, datetime.now(UTC))
                if detach and any(stage.phase not in _BEFORE_FIRST_HEARTBEAT for stage in begun):
                    break
    except KeyboardInterrupt:
        report_pipeline(pipeline, as_json)
        raise typer.Exit(INTERRUPTED) from None
    return pipeline


def _has_begun(stage: RunStatus) -> bool:
    return stage.phase != "queued" and bool(stage.attempts or stage.phase == "placing")


def follow_night(schedule_name: str, night: "NightStatus", as_json: bool) -> "NightStatus":
    """Follow a night's run or sweep, wait for its gate, and return what became of the night."""
    if night.sweep:
        sweep = follow_sweep(orchestrator.sweep_status(night.sweep), as_json)
        show_sweep(console(as_json), sweep)
    elif night.pipeline:
        show_pipeline(console(as_json), follow_pipeline(orchestrator.pipeline_status(night.pipeline), as_json))
    else:
        follow_run(orchestrator.status(night.runs[0]), as_json)
    try:
        return orchestrator.schedule_wait(schedule_name, night.due)
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


@contextmanager
def _live_line(screen: Console) -> Iterator[Live | None]:
    """Keep a line below the output that can be redrawn, and wipe it at the end. Only a terminal has one."""
    if screen.is_interactive:
        with Live(console=screen, transient=True) as live:
            yield live
    else:
        yield None


class _RunView:
    """Prints a run's events as they come, and its progress as a bar or in occasional lines."""

    def __init__(self, screen: Console, live: Live | None, events_shown: int) -> None:
        self._screen = screen
        self._live = live
        self._spinner = Spinner("dots")
        self._events_shown = events_shown
        self._shown_phase: str | None = None
        self._shown_step = 0
        self._facts_due_at: float | None = None
        self._shown_idle_causes: set[str] = set()
        self._shown_at = time.monotonic()

    def show(self, run: RunStatus) -> None:
        for event in run.events[self._events_shown :]:
            _print_with_time(self._screen, event.text, event.at)
        self._events_shown = len(run.events)
        if self._live:
            self._live.update(self._progress_bar(run))
        else:
            self._print_lines(run)

    def _print_lines(self, run: RunStatus) -> None:
        if run.phase not in _PHASES_WITHOUT_A_LINE and self._is_line_due(run):
            self._shown_phase = run.phase
            self._shown_step = run.step
            self._shown_at = time.monotonic()
            _print_with_time(self._screen, f"{run.phase:<10}  {_figures(run, with_time_left=True)}", datetime.now(UTC))
        if run.idle_gpu and not run.at_rest and run.idle_gpu.cause not in self._shown_idle_causes:
            self._shown_idle_causes.add(run.idle_gpu.cause)
            _print_with_time(self._screen, run.idle_gpu.text, datetime.now(UTC))
        now = time.monotonic()
        if self._facts_due_at is None:
            # A run that is only starting has nothing to show yet.
            self._facts_due_at = now if run.step else now + FACTS_EVERY_S
        if now >= self._facts_due_at:
            self._facts_due_at = now + FACTS_EVERY_S
            print_table(self._screen, self._facts(run))

    def _facts(self, run: RunStatus) -> list[Fact]:
        return [*outlook_facts(run), *machine_facts(self._screen, run)]

    def _is_line_due(self, run: RunStatus) -> bool:
        steps = abs(run.step - self._shown_step)
        is_overdue = steps > 0 and time.monotonic() - self._shown_at > 60
        return run.phase != self._shown_phase or steps * LINES_PER_RUN >= max(run.total_steps, 1) or is_overdue

    def _progress_bar(self, run: RunStatus) -> RenderableType:
        where = next((f" on {attempt.label}" for attempt in run.attempts if not attempt.ended_at), "")
        self._spinner.update(text=Text(f"{run.standing}{where}"))
        bar = ProgressBar(total=run.total_steps or None, completed=run.step, width=20)
        line = Table.grid(padding=(0, 2))
        line.add_row(bar, Text(_figures(run, with_time_left=False)))
        facts = Table.grid(padding=(0, 2))
        for fact in self._facts(run):
            facts.add_row(Text(fact.label, "dim"), Text(fact.text))
        idle = [Text(run.idle_gpu.text, "yellow")] if run.idle_gpu else []
        return Group(self._spinner, line, facts, *idle)


class _SweepView:
    """Prints a line whenever a trial's outcome changes. Below them, a terminal keeps the sweep's summary."""

    def __init__(self, screen: Console, live: Live | None, sweep: SweepStatus) -> None:
        self._screen = screen
        self._live = live
        self._spinner = Spinner("dots")
        self._shown_outcomes = {run.id: run.outcome for run in sweep.runs if run.outcome not in {"pending", "running"}}

    def show(self, sweep: SweepStatus) -> None:
        for run in sweep.runs:
            if run.outcome in {"pending", self._shown_outcomes.get(run.id)}:
                continue
            self._shown_outcomes[run.id] = run.outcome
            settings = " ".join(f"{key}={value}" for key, value in run.settings.items())
            line = f"{run.id} {settings}: {run.standing}"
            if run.score is not None:
                line += f", {sweep.metric} {run.score:.4g}"
            _print_with_time(self._screen, line, datetime.now(UTC))
        if self._live:
            steps = "".join(f"  {run.id} is at step {run.step}." for run in sweep.runs if run.state == "running")
            self._spinner.update(text=Text(sweep.summary + steps))
            self._live.update(self._spinner)


def _print_with_time(screen: Console, text: str, at: datetime) -> None:
    print_text(screen, f"{at.astimezone():%H:%M:%S} {text}")


def _figures(run: RunStatus, *, with_time_left: bool) -> str:
    figures = [f"step {format_progress(run)}"]
    if run.reward is not None:
        figures.append(f"reward {run.reward:.3f}")
    if run.loss is not None:
        figures.append(f"loss {format_loss(run.loss)}")
    if run.tokens_per_second:
        figures.append(f"{run.tokens_per_second:,.0f} tokens/s")
    if run.seconds_left and with_time_left:
        figures.append(f"{span(run.seconds_left)} left")
    figures.append(format_cost(run))
    return "  ".join(figures)
