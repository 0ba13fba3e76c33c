"""Shows a plan, and asks before money is spent."""

import sys

import typer
from rich.console import Console

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.wording import counted, dollars, span
from orchestrator.cli.output import console
from orchestrator.cli.views.plans import show_notes, show_plan
from orchestrator.cli.views.tables import print_table, print_text
from orchestrator.planning.placement.plan import Plan
from orchestrator.workflows.sweeps.draft import SweepPlan

_EARLIER = {"new": "", "resumed": "resumes {}", "finished": "done by {}", "running": "{} is running"}


def review(plan: Plan | SweepPlan, *, ask: bool, as_json: bool) -> None:
    screen = console(as_json)
    if isinstance(plan, Plan):
        show_plan(screen, plan)
        # A free first choice may still move to a rented machine.
        spends, best = not plan.rehearsal and any(each.rented for each in plan.candidates), plan.candidates[0]
        what, question = "run", f"Start on {best.label}, for about {dollars(best.usd_to_finish)}?"
    else:
        _show_sweep_plan(screen, plan)
        spends, what, question = plan.rents, "sweep", f"Start, for about {dollars(plan.total_usd)}?"
    screen.print()
    if ask and spends:
        if not sys.stdin.isatty():
            raise BadInput(Mistake(f"this {what} spends money, and there is no terminal to ask on", "pass --yes"))
        if not typer.confirm(question, err=True):
            raise OrchestrateError("Nothing was rented.")


def _show_sweep_plan(screen: Console, plan: SweepPlan) -> None:
    total = f"about {dollars(plan.total_usd)} in all ({dollars(plan.usd_low)} to {dollars(plan.usd_high)})"
    print_text(screen, f"{plan.name}: {counted(len(plan.trials), 'trial')}, {total}", "bold")
    budget = f"a budget of {dollars(plan.budget)}" if plan.budget else "no budget"
    print_text(
        screen, f"{plan.parallel} at a time, about {span(plan.hours * 3600)}, with {budget}; ranked by {plan.metric}"
    )
    if plan.rehearsal:
        print_text(screen, "REHEARSAL: the trials train on this machine, and nothing is rented.", "yellow")
    screen.print()
    rows = [
        (
            *each.settings.values(),
            *((each.offer, span(each.hours * 3600), dollars(each.usd)) if each.hours else ("", "", "")),
            _EARLIER[each.work].format(each.run),
        )
        for each in plan.trials
    ]
    keys = list(plan.trials[0].settings)
    print_table(screen, rows, (*keys, "offer", "time", "cost", ""), right=(len(keys) + 1, len(keys) + 2))
    show_notes(screen, plan.notes)
    for warning in plan.warnings:
        print_text(screen, f"\n{warning}", "yellow")
