"""A job's plan with what this computer knows: the user's accounts, past runs and monthly budget."""

import math
import os
from contextlib import suppress

from orchestrator.base.errors import BadInput
from orchestrator.base.wording import span
from orchestrator.catalog.offer import LOCAL, Offers
from orchestrator.catalog.registry import cloud_names
from orchestrator.control.client import ControllerClient
from orchestrator.control.clients import Clients
from orchestrator.control.decisions.allowances import time_limit
from orchestrator.control.process.service import is_installed
from orchestrator.data.reading import first_row_kind
from orchestrator.job.defaults import with_defaults
from orchestrator.job.load import JobFile, cannot_train
from orchestrator.job.spec import Job, Resources
from orchestrator.market.accounts import Accounts
from orchestrator.market.facts import how_to_get_a_remote_controller
from orchestrator.market.prices import gather_offers
from orchestrator.model.lookup import find_model
from orchestrator.planning.examine import ExaminedJob, examine, refuse_stages, with_adapter, with_method
from orchestrator.planning.memory.ledger import Ledger
from orchestrator.planning.placement.plan import Plan, make_plan
from orchestrator.planning.placement.rank import Progress
from orchestrator.planning.placement.relax import priced_ledger
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.measurements import REMEMBERED_FOR
from orchestrator.run.month import Month
from orchestrator.store.records import utc_now
from orchestrator.submit.earlier_runs import find_earlier_result
from orchestrator.submit.savings import describe_savings
from orchestrator.submit.store_choice import likely_store


def plan_job(examined: ExaminedJob, saved_step: int = 0) -> Plan:
    """Rank the offers for a job as `orchestrate plan` shows them, whether or not it could be launched now."""
    source = examined.source
    accounts = Accounts()
    client = Clients().choose(trains_here=trains_here(source.job))
    workload = with_past_runs(examined.workload.but(store_url=likely_store(source, accounts)), client)
    found = gather_offers(accounts, _providers_to_ask(workload.job))
    plan = make_plan(workload, found, Progress(saved_step))
    savings = describe_savings(workload, plan, accounts, Progress(saved_step), found.offers)
    obstacles = [f"Can't be launched: {mistake.key}: {mistake.problem}." for mistake in cannot_train(source)]
    plan = plan.but(notes=(*savings, *plan.notes, *obstacles))
    return with_limit_notes(plan, workload.job, this_month(accounts, client), client)


def trains_here(job: Job, *, rehearsal: bool = False) -> bool:
    """Whether a job may train on its controller's computer, so that by default it stays with this one's."""
    return rehearsal or LOCAL in job.resources.providers


def with_past_runs(workload: Workload, client: ControllerClient) -> Workload:
    """Add what the user's runs have lately measured, and the times that this job has run out of memory."""
    if not workload.job.resources.remember:
        return workload.but(shortfalls=())
    if not client.has_database:
        return workload
    database = client.database
    since = utc_now() - REMEMBERED_FOR
    shortfalls = tuple(dict.fromkeys((*database.shortfalls(workload.memory_key, since), *workload.shortfalls)))
    return workload.but(shortfalls=shortfalls).calibrated_by(database.measurements(since))


def this_month(accounts: Accounts, client: ControllerClient) -> Month | None:
    """Read the monthly budget and what is spent of it, or None if the user has set none."""
    budget = client.monthly_budget(accounts)
    if not budget:
        return None
    return client.database.month(budget, utc_now())


def with_limit_notes(
    plan: Plan,
    job: Job,
    month: Month | None,
    client: ControllerClient,
    longest_s: float = math.inf,
    *,
    for_sweep: bool = False,
) -> Plan:
    """Add to a plan what would end the run if nobody looked after it."""
    if not plan.candidates or not plan.candidates[0].rented:
        return plan
    notes = []
    if month:
        notes.append(f"{month}.")
    limit_s = min(time_limit(plan.candidates[0]).total_seconds(), longest_s)
    now = utc_now()
    due = job.limits.due(now)
    if job.limits.budget is None and (due is None or (due - now).total_seconds() > limit_s):
        plan = plan.but(time_limit_s=limit_s)
        # A sweep says this once for all its trials, and may have a budget of its own.
        if not for_sweep:
            notes.append(f"There is no budget, so the machine saves and stops after {span(limit_s)}.")
    return with_who_replaces(plan.but(notes=(*plan.notes, *notes)), job, client)


def with_who_replaces(plan: Plan, job: Job, client: ControllerClient) -> Plan:
    """Add who replaces a lost machine, if the best offer is spot or the job has a deadline."""
    if plan.candidates[0].market != "spot" and not job.limits.deadline:
        return plan
    if client.team_store:
        note = f"A lost machine is replaced by {client.place}, so this computer can be shut."
    else:
        when = "is on" if is_installed() else "is on, and after a restart only with `orchestrate controller install`"
        note = f"A lost machine is replaced by this computer while it {when}."
        note += f" To shut it, use {how_to_get_a_remote_controller()}."
    return plan.but(notes=(*plan.notes, note))


def _providers_to_ask(job: Job) -> list[str]:
    """Include the clouds that a job leaves out, so that the plan can show what that choice costs."""
    if job.resources.providers == (LOCAL,):
        return [LOCAL]
    return list(dict.fromkeys([*cloud_names(), *job.resources.providers]))


def ledger_of(source: JobFile) -> Ledger:
    """Size a job, and price its remedies from the offers that are known without asking."""
    refuse_stages(source)
    if source.job.command:
        fix = "say what it needs with resources.vram, and run `orchestrate plan`"
        raise BadInput(source.mistake("command", "the ledger can't size your own command", fix))
    kind = first_row_kind(source) if source.job.method == "auto" else None
    model = find_earlier_result(source) or find_model(source)
    resolved = with_defaults(with_adapter(with_method(source, kind), model).job)
    with suppress(BadInput):
        resolved = examine(source, model=model).workload.sized_job
    offline_accounts = Accounts({**os.environ, "ORCHESTRATE_OFFLINE": "1"})
    known = gather_offers(offline_accounts, resolved.resources.providers or cloud_names())
    return priced_ledger(resolved, model, known.offers)


def matching_offers(wanted: Resources) -> Offers:
    """Ask the providers for their offers, and keep those of the wanted markets, GPUs and regions."""
    found = gather_offers(Accounts(), wanted.providers or cloud_names())
    matching = (
        offer
        for offer in found.offers
        if wanted.market in {"any", offer.market}
        and wanted.allows_gpu(offer.gpu_variant)
        and (not wanted.regions or offer.is_within(wanted.regions))
    )
    return found.but(offers=tuple(matching))
