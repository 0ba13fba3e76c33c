"""What a launch or a sweep would do, and the question before money is spent."""

import sys
from typing import TYPE_CHECKING

import typer

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.wording import dollars
from orchestrator.cli.output import console, print_json
from orchestrator.cli.views.pipelines import show_pipeline_plan
from orchestrator.cli.views.plans import show_plan
from orchestrator.cli.views.sweeps import show_sweep_plan
from orchestrator.planning.placement.plan import Plan
from orchestrator.workflows.pipelines.plan import PipelinePlan

if TYPE_CHECKING:
    from orchestrator import DryRun, SweepPlan


def review_plan(plan: "Plan | PipelinePlan | SweepPlan", *, ask: bool, as_json: bool) -> None:
    """Show a plan. With `ask`, one that spends money raises unless the user agrees to it."""
    screen = console(as_json)
    if isinstance(plan, Plan):
        show_plan(screen, plan)
        screen.print()
        # A free first choice may still move to a rented machine.
        may_rent = not plan.rehearsal and any(candidate.rented for candidate in plan.candidates)
        if ask and may_rent:
            best = plan.candidates[0]
            _confirm_spending("run", f"Start on {best.label}, for about {dollars(best.usd_to_finish)}?")
    elif isinstance(plan, PipelinePlan):
        show_pipeline_plan(screen, plan)
        screen.print()
        if ask and plan.rents:
            _confirm_spending("pipeline", f"Start, for about {dollars(plan.total_usd)}?")
    else:
        show_sweep_plan(screen, plan)
        screen.print()
        if ask and plan.rents:
            _confirm_spending("sweep", f"Start, for about {dollars(plan.total_usd)}?")


def show_dry_run(dry_run: "DryRun | PipelinePlan", as_json: bool) -> None:
    """Show the plan, and the requests that a launch would send to the provider."""
    if as_json:
        print_json(dry_run)
        return
    if isinstance(dry_run, PipelinePlan):
        review_plan(dry_run, ask=False, as_json=False)
        print("Nothing was started.")
        return
    review_plan(dry_run.plan, ask=False, as_json=False)
    print(f"Nothing was started. A launch would make these calls to {dry_run.provider}:")
    print_json({"requests": dry_run.requests})


def _confirm_spending(subject: str, question: str) -> None:
    if not sys.stdin.isatty():
        raise BadInput(Mistake(f"this {subject} spends money, and there is no terminal to ask on", "pass --yes"))
    if not typer.confirm(question, err=True):
        raise OrchestrateError("Nothing was rented.")
