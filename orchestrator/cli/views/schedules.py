"""Schedules, their due times and their nights."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from rich.console import Console

from orchestrator.base.wording import printable
from orchestrator.cli.output import console, print_json, print_line
from orchestrator.cli.views.pages import show_page
from orchestrator.cli.views.tables import print_text
from orchestrator.reports.schedule_pages import history_page, schedule_page, schedules_page
from orchestrator.workflows.schedules.digest import describe_night

if TYPE_CHECKING:
    from orchestrator import Export, NightStatus, ScheduleStatus


def show_schedules(screen: Console, schedules: "Sequence[ScheduleStatus]") -> None:
    show_page(screen, schedules_page(schedules))


def report_schedule(schedule: "ScheduleStatus", as_json: bool) -> None:
    """Show a schedule that a command has changed, and with `--json` print its document too."""
    show_page(console(as_json), schedule_page(schedule))
    if as_json:
        print_json(schedule)


def show_due_times(times: Iterable[datetime], as_json: bool) -> None:
    lines = [due.isoformat() for due in times]
    if as_json:
        print_json({"next": lines})
    else:
        print("\n".join(lines))


def show_removed(screen: Console, schedule: "ScheduleStatus") -> None:
    screen.print(printable("\n".join((f"Removed {schedule.name}.", *schedule.notes))))


def show_night(screen: Console, night: "NightStatus") -> None:
    print_text(screen, f"\nThe night: {describe_night(night)}", "bold")


def show_history(screen: Console, schedule: "ScheduleStatus", nights: "Sequence[NightStatus]") -> None:
    show_page(screen, history_page(schedule, nights))


def show_export(exported: "Export") -> None:
    """Name the workflow file that was written, and list what is left to do."""
    print_line("\n- ".join((f"Wrote {exported.file}", *exported.todo)))
