"""A sweep's plan and status, and comparisons of runs."""

from typing import TYPE_CHECKING

import typer
from rich.console import Console

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.wording import counted, dollars, span
from orchestrator.cli.output import console, print_json
from orchestrator.cli.views.pages import show_page
from orchestrator.cli.views.runs import show_hold
from orchestrator.cli.views.tables import print_notes, print_table, print_text, print_warnings
from orchestrator.reports.sweep_pages import comparison_page, sweep_page
from orchestrator.workflows.sweeps.comparison import Comparison
from orchestrator.workflows.sweeps.workflow import SweepStatus

if TYPE_CHECKING:
    from orchestrator.workflows.sweeps.draft import PlannedTrial, SweepPlan

_EARLIER_WORK = {"new": "", "resumed": "resumes {}", "finished": "done by {}", "running": "{} is running"}


def show_sweep_plan(screen: Console, plan: "SweepPlan") -> None:
    """Show the trials that a sweep would run, with their predicted time and cost."""
    total = f"about {dollars(plan.total_usd)} in all ({dollars(plan.usd_low)} to {dollars(plan.usd_high)})"
    print_text(screen, f"{plan.name}: {counted(len(plan.trials), 'trial')}, {total}", "bold")
    budget = f"a budget of {dollars(plan.budget)}" if plan.budget else "no budget"
    duration = span(plan.hours * 3600)
    print_text(screen, f"{plan.parallel} at a time, about {duration}, with {budget}; ranked by {plan.metric}")
    if plan.rehearsal:
        print_text(screen, "REHEARSAL: the trials train on this machine, and nothing is rented.", "yellow")
    screen.print()
    keys = list(plan.trials[0].settings)
    earlier = "earlier work" if any(trial.work != "new" for trial in plan.trials) else ""
    header = (*keys, "offer", "time", "cost", earlier)
    print_table(screen, map(_trial_row, plan.trials), header, right=(len(keys) + 1, len(keys) + 2))
    print_notes(screen, plan.notes)
    print_warnings(screen, plan.warnings)


def _trial_row(trial: "PlannedTrial") -> tuple[str, ...]:
    prediction = ("", "", "")
    if trial.hours:
        prediction = (trial.offer, span(trial.hours * 3600), dollars(trial.usd))
    return *trial.settings.values(), *prediction, _EARLIER_WORK[trial.work].format(trial.run)


def show_comparison(screen: Console, comparison: Comparison) -> None:
    show_page(screen, comparison_page(comparison))


def show_sweep(screen: Console, sweep: SweepStatus) -> None:
    """Show a sweep's trials, and how to follow or cancel it if it goes on."""
    show_page(screen, sweep_page(sweep))
    for run_id, hold in sweep.holds.items():
        show_hold(screen, run_id, hold, rehearsal=sweep.rehearsal)
    if not sweep.ended_at:
        screen.print(f"\nIt goes on.\n  orchestrate status {sweep.id} -f\n  orchestrate cancel {sweep.id}")


def report_sweep(sweep: SweepStatus, as_json: bool) -> None:
    """Show a sweep as a command's last output, and with `--json` print its document too."""
    show_sweep(console(as_json), sweep)
    if as_json:
        print_json(sweep)


def exit_with_sweep(sweep: SweepStatus, as_json: bool) -> None:
    """Report a sweep that was followed to its end, and make the command fail if the sweep gave no full answer."""
    console(as_json).print()
    report_sweep(sweep, as_json)
    # A trial that diverges or loses is an answer. One that could not finish is none.
    if sweep.state != "succeeded" or sweep.message or any(run.state == "stopped" for run in sweep.runs):
        raise typer.Exit(OrchestrateError.exit_code)
