"""What a pipeline would cost and take, with each stage on its own best offer."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from orchestrator.base.errors import NoOffer
from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import dollars, span
from orchestrator.job.load import JobFile
from orchestrator.job.spec import Job
from orchestrator.planning.examine import ExaminedJob
from orchestrator.planning.placement.plan import Plan
from orchestrator.workflows.pipelines.stages import CheckedStage, Work

PriceStage = Callable[[CheckedStage, ExaminedJob], Plan]
"""Prices what is left of a stage, with the limits of that job."""


class PlannedStage(Frozen):
    """One stage of a pipeline's plan, with the time and cost of what is left of it."""

    name: str
    work: Work
    """An earlier launch has `finished` it, has it `running`, or has left it to be `resumed`."""
    run: str | None
    """That launch's."""
    method: str
    total_steps: int
    gate: tuple[str, ...]
    settings: Job
    offer: str = ""
    hours: float = 0
    usd: float = 0
    plan: Plan | None = None
    """Null if it is finished."""


class PipelinePlan(Frozen):
    """What a pipeline would run, and its predicted time and cost."""

    name: str
    stages: tuple[PlannedStage, ...]
    total_usd: float
    usd_low: float
    usd_high: float
    hours: float
    budget: float | None
    deadline: datetime | None
    rents: bool
    rehearsal: bool
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def plan_pipeline(source: JobFile, stages: Sequence[CheckedStage], price: PriceStage, now: datetime) -> PipelinePlan:
    """Price the stages that are not finished. Raises `NoOffer` if together they exceed the budget or the deadline."""
    limits = source.job.limits
    due = limits.due(now)
    left = [stage for stage in stages if stage.work != "finished"]
    budgets = {stage.name: own_budget(stage, limits.budget) for stage in left}
    deadlines = dict.fromkeys(budgets, due)

    def price_all() -> dict[str, Plan]:
        return {stage.name: _price(stage, price, budgets[stage.name], deadlines[stage.name]) for stage in left}

    plans = price_all()
    if due and 3600 * sum(plan.candidates[0].hours for plan in plans.values()) > (due - now).total_seconds():
        deadlines = {name: now + share for name, share in _share_the_time(plans, due - now).items()}
        plans = price_all()
    if limits.budget:
        shares = _share_the_budget(plans, limits.budget)
        budgets = {name: min(share, budgets[name] or share) for name, share in shares.items()}
        plans = price_all()
    best = [plan.candidates[0] for plan in plans.values()]
    notes = [note for plan in plans.values() for note in plan.notes]
    rehearsal = any(plan.rehearsal for plan in plans.values())
    return PipelinePlan(
        name=source.job.name or "",
        stages=tuple(_planned(stage, plans.get(stage.name)) for stage in stages),
        total_usd=sum(offer.usd_to_finish for offer in best),
        usd_low=sum(offer.usd_low for offer in best),
        # Only one stage can fail, and be held.
        usd_high=sum(offer.usd_high for offer in best) - sum(sorted(offer.hold_usd for offer in best)[:-1]),
        hours=sum(offer.hours for offer in best),
        budget=limits.budget,
        deadline=due,
        rents=not rehearsal and any(offer.rented for plan in plans.values() for offer in plan.candidates),
        rehearsal=rehearsal,
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(dict.fromkeys(warning for plan in plans.values() for warning in plan.warnings)),
    )


def own_budget(stage: CheckedStage, pipeline_budget: float | None) -> float | None:
    """Give a stage's `limits.budget`, unless that is only the pipeline's."""
    budget = stage.job.limits.budget
    return None if budget == pipeline_budget else budget


def _price(stage: CheckedStage, price: PriceStage, budget: float | None, due: datetime | None) -> Plan:
    examined = stage.checked.examined
    job = stage.job.changed("limits.budget", budget).changed("limits.deadline", due)
    examined = examined._replace(source=examined.source.with_job(job), workload=examined.workload.but(job=job))
    try:
        plan = price(stage, examined)
        plan.require_candidate()
    except NoOffer as error:
        raise NoOffer(f"For stage {stage.name}: {error.problem}", error.fix, error.keys) from None
    return plan


def _share_the_time(plans: dict[str, Plan], left: timedelta) -> dict[str, timedelta]:
    """Divide the time until the deadline by what each stage takes on its fastest offer."""
    fastest_s = {name: 3600 * min(offer.hours for offer in plan.candidates) for name, plan in plans.items()}
    total_s = sum(fastest_s.values())
    if total_s > left.total_seconds():
        problem = f"On the fastest offers the stages would take about {span(total_s)}"
        problem += f", and limits.deadline leaves {span(left.total_seconds())}."
        raise NoOffer(problem, "Move the deadline, or train for fewer steps.", ["limits.deadline"])
    return {name: left * seconds / total_s for name, seconds in fastest_s.items()}


def _share_the_budget(plans: dict[str, Plan], budget: float) -> dict[str, float]:
    """Divide the budget by what each stage needs on its best offer, or if that is too much on its cheapest."""
    needs = {name: plan.candidates[0].needed_usd for name, plan in plans.items()}
    if sum(needs.values()) > budget:
        needs = {name: min(offer.needed_usd for offer in plan.candidates) for name, plan in plans.items()}
    total = sum(needs.values())
    if total > budget:
        parts = ", ".join(f"{name} {dollars(usd)}" for name, usd in needs.items())
        problem = f"The stages need about {dollars(total)} ({parts}), and limits.budget is {dollars(budget)}."
        enough = max(total, sum(plan.candidates[0].usd_high for plan in plans.values()))
        raise NoOffer(problem, f"Pass --set limits.budget={math.ceil(100 * enough) / 100:g}.", ["limits.budget"])
    return {name: budget * usd / total if usd else budget for name, usd in needs.items()}


def _planned(stage: CheckedStage, plan: Plan | None) -> PlannedStage:
    planned = PlannedStage(
        name=stage.name,
        work=stage.work,
        run=stage.earlier.id if stage.earlier else None,
        method=stage.job.method,
        total_steps=stage.checked.examined.workload.total_steps,
        gate=stage.gate.metrics,
        settings=stage.job,
    )
    if plan is None:
        return planned
    best = plan.candidates[0]
    return planned.but(offer=best.label, hours=best.hours, usd=best.usd_to_finish, plan=plan)
