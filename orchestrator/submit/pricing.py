"""A job's plan with what this computer knows: the user's accounts, past runs and monthly budget."""

import math

from orchestrator.base.wording import span
from orchestrator.catalog.offer import LOCAL
from orchestrator.catalog.registry import cloud_names
from orchestrator.control.decisions.allowances import time_limit
from orchestrator.control.process.service import is_installed
from orchestrator.job.load import cannot_train
from orchestrator.job.spec import Job
from orchestrator.market.accounts import Accounts
from orchestrator.market.prices import gather_offers
from orchestrator.planning.examine import Examined
from orchestrator.planning.placement.plan import Plan, make_plan
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.measurements import REMEMBERED_FOR
from orchestrator.run.month import Month
from orchestrator.state.database import Database, database_path
from orchestrator.store.records import utc_now
from orchestrator.submit.store_choice import likely_store


def plan_of(examined: Examined) -> Plan:
    source, workload, *_ = examined
    accounts = Accounts()
    workload = with_the_past(workload.but(store_url=likely_store(source, accounts)))
    made = make_plan(workload, gather_offers(accounts, _to_ask(workload.job)))
    lacking = (f"Can't be launched: {each.key}: {each.problem}." for each in cannot_train(source))
    return with_its_limits(made.but(notes=(*made.notes, *lacking)), workload.job, this_month(accounts))


def with_the_past(workload: Workload) -> Workload:
    """With what the user's runs have lately measured, and the times that this job has run out of memory."""
    if not workload.job.resources.remember:
        return workload.but(shortfalls=())
    if not database_path().exists():
        return workload
    database, since = Database(), utc_now() - REMEMBERED_FOR
    shortfalls = tuple(dict.fromkeys((*database.shortfalls(workload.memory_key, since), *workload.shortfalls)))
    return workload.but(shortfalls=shortfalls).knowing(database.measurements(since))


def this_month(accounts: Accounts) -> Month | None:
    return Database().month(budget, utc_now()) if (budget := accounts.settings.monthly_budget) else None


def with_its_limits(plan: Plan, job: Job, month: Month | None, longest_s: float = math.inf) -> Plan:
    """Says what would end the run if nobody looked after it."""
    if not (plan.candidates and (best := plan.candidates[0]).rented):
        return plan
    notes = [f"{month}."] if month else []
    limit_s, now = min(time_limit(best).total_seconds(), longest_s), utc_now()
    due = job.limits.due(now)
    if job.limits.budget is None and (due is None or (due - now).total_seconds() > limit_s):
        plan = plan.but(time_limit_s=limit_s)
        notes.append(f"There is no budget, so the machine saves and stops after {span(limit_s)}.")
    if not is_installed():
        notes.append(
            "With no controller, a machine still finishes and ends itself, but a lost one is not replaced. "
            "`orchestrate controller install` keeps one running."
        )
    return plan.but(notes=(*plan.notes, *notes))


def _to_ask(job: Job) -> list[str]:
    """The clouds that a job leaves out are asked too, to show what that choice costs."""
    if job.resources.providers == (LOCAL,):
        return [LOCAL]
    return list(dict.fromkeys([*cloud_names(), *job.resources.providers]))
