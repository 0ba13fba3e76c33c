"""All that comes before a run is added: the checks, the plan and the bundle."""

import secrets
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.base.errors import BadInput, Mistake, NoOffer
from orchestrator.base.masking import Masker
from orchestrator.base.wording import dollars, span
from orchestrator.catalog.offer import LOCAL, Offers
from orchestrator.catalog.registry import cloud_names
from orchestrator.control.client import ControllerClient
from orchestrator.control.clients import Clients
from orchestrator.control.decisions.assignment import as_rehearsed, fit_stand_in
from orchestrator.control.decisions.next_attempt import least_usd
from orchestrator.control.process.launch_request import longest_attempt_s, longest_grant_s
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.paths import output_folder
from orchestrator.job.spec import Sweeping
from orchestrator.market.accounts import Accounts, person
from orchestrator.market.binding import Binding
from orchestrator.market.prices import gather_offers
from orchestrator.market.settings import settings_path
from orchestrator.model.lookup import Model
from orchestrator.planning.checks.job import Check, check_job
from orchestrator.planning.examine import ExaminedJob, examine
from orchestrator.planning.memory.host import store_gib
from orchestrator.planning.placement.plan import Plan, make_plan
from orchestrator.planning.placement.rank import Progress
from orchestrator.planning.placement.workload import Workload
from orchestrator.results.inheritance import inherit_weights
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.opening import below
from orchestrator.store.records import Drill, utc_now
from orchestrator.submit.bundle import fingerprint, write_bundle
from orchestrator.submit.earlier_runs import find_earlier_result
from orchestrator.submit.preflight import find_drill_mistakes, find_launch_mistakes
from orchestrator.submit.pricing import this_month, with_limit_notes, with_past_runs, with_who_replaces
from orchestrator.submit.savings import describe_savings
from orchestrator.submit.store_choice import StoreChoice, choose_store, likely_store

SLOWER_THAN_PREDICTED = 1.5
"""A machine must be able to last this many times the predicted time."""


class CheckedJob(NamedTuple):
    """A job that has no errors, with the warnings and notes of its checks."""

    examined: ExaminedJob
    check: Check


class Prepared(NamedTuple):
    """A run that is checked and priced, and not stored yet."""

    examined: ExaminedJob
    plan: Plan
    run: Run


class Preparer:
    """Checks, prices and stores jobs. Those that one preparer handles share their data and their choice of a store."""

    def __init__(
        self,
        client: ControllerClient,
        *,
        rehearsal: bool,
        held_back: bool = False,
        for_sweep: bool = False,
        scheduled_by: str | None = None,
    ) -> None:
        """`scheduled_by` is the person whose remote schedule the jobs are a night of."""
        self.client = client
        self.accounts = Accounts()
        self.store_url: str | None = None
        """Once it is set, it is the store of all further jobs."""
        self._scheduled_by = scheduled_by
        self._rehearsal = rehearsal
        self._held_back = held_back
        self._for_sweep = for_sweep
        self._cache: dict[str, Any] = {}
        self._store_choices: dict[object, StoreChoice] = {}

    def prepare(self, source: JobFile, overrides: tuple[str, ...], drills: tuple[Drill, ...] = ()) -> Prepared:
        """Check and price a job, and store nothing. `overrides` are those that `source` was loaded with."""
        return self.plan(self.check(source, drills), overrides, drills)

    def check(self, source: JobFile, drills: tuple[Drill, ...] = (), model: Model | None = None) -> CheckedJob:
        """Examine a job as a single run, and raise `BadInput` with all that would keep it from starting.

        `model` is what an earlier stage will leave.
        """
        single_run = replace(source, job=source.job.but(sweep=Sweeping()))
        examined = examine(single_run, cache=self._cache, model=model or find_earlier_result(source))
        check = check_job(examined)
        mistakes = list(
            find_launch_mistakes(
                examined.source,
                examined.workload,
                self.accounts.environment,
                self.client,
                rehearsal=self._rehearsal,
                held_back=self._held_back,
            )
        )
        mistakes += find_drill_mistakes(drills, examined.workload, rehearsal=self._rehearsal)
        mistakes += [finding.mistake for finding in check.errors]
        refuse(mistakes)
        return CheckedJob(examined, check)

    def plan(
        self, checked: CheckedJob, overrides: tuple[str, ...], drills: tuple[Drill, ...] = (), saved_step: int = 0
    ) -> Prepared:
        """Choose a store for a checked job, price its steps after `saved_step`, and make its run."""
        examined = checked.examined
        source = examined.source
        store_choice = self.choose_store(source)
        # A rehearsal is priced with the store that a real launch would use.
        priced_store_url = likely_store(source, self.accounts) if self._rehearsal else store_choice.store_url
        workload = with_past_runs(examined.workload.but(store_url=priced_store_url), self.client)
        plan = plan_launch(
            workload,
            store_choice,
            self.accounts,
            self.client,
            Progress(saved_step),
            rehearsal=self._rehearsal,
            for_sweep=self._for_sweep,
        )
        run_id = new_id()
        earlier_run = workload.model.earlier_run if workload.model else None
        run = Run(
            id=run_id,
            workload=workload,
            job_file=str(source.path.absolute()),
            overrides=overrides,
            store_url=below(store_choice.store_url, run_id),
            output_dir=str(output_folder(source.job, source.folder)),
            fingerprint=fingerprint(workload),
            providers=store_choice.providers,
            takes_renewals=True,
            rehearsal=self._rehearsal,
            drills=drills,
            held_back=self._held_back,
            starts_from=earlier_run.id if earlier_run else None,
            created_at=utc_now(),
        )
        warnings = tuple(map(str, checked.check.findings))
        plan = plan.but(warnings=warnings, notes=(*plan.notes, *checked.check.notes))
        plan = plan.but(notes=(*plan.notes, *self._describe_inheritance(run)))
        run = for_controller(run, self.client, self.accounts)
        if self._scheduled_by:
            run = run.but(launched_by=self._scheduled_by, launched_on=None)
        return Prepared(examined, plan, run)

    def store(self, prepared: Prepared) -> None:
        """Write a run's bundle and a copy of its record to its store."""
        run = prepared.run
        examined = prepared.examined
        try:
            store = self.accounts.store(run.store_url)
            write_bundle(store, run, examined.dataset, examined.code)
            if run.starts_from and not run.awaits_weights:
                earlier = Clients().view(refreshed=False).get(run.starts_from)
                inherit_weights(run, store, earlier, self.accounts.store(earlier.store_url))
            handover.remember(run, store)
        except StoreUnavailable as error:
            problem = Masker(self.accounts.environment)(str(error))
            fix = "choose a store that you may write to"
            raise BadInput(examined.source.mistake("checkpoint.store", problem, fix)) from None

    def _describe_inheritance(self, run: Run) -> list[str]:
        """Say which finished run a run starts from, if any, and how it gets its weights."""
        if run.starts_from is None:
            return []
        database = Clients().view(refreshed=False)
        earlier = database.get(run.starts_from) if database.has(run.starts_from) else None
        if earlier is None or earlier.state != "succeeded":
            return []  # It is the stage before, in the same launch.
        facts = [earlier.name]
        if earlier.rehearsal and not run.rehearsal:
            facts.append("a rehearsal")
        if not database.is_own(earlier):
            facts.append(f"launched by {earlier.launched_by}")
        way = "within the store"
        if not self.accounts.store(run.store_url).can_copy_from(self.accounts.store(earlier.store_url)):
            way = "through this computer, since that run is in another kind of store"
        return [f"It starts from run {earlier.id} ({', '.join(facts)}), whose weights are copied {way}."]

    def choose_store(self, source: JobFile) -> StoreChoice:
        """Choose a job's store, or with `store_url` only the providers that can use that one."""
        key = (source.job.resources.providers, source.job.checkpoint.store)
        if key not in self._store_choices:
            self._store_choices[key] = choose_store(
                source, self.accounts, self.client, rehearsal=self._rehearsal, pinned_url=self.store_url
            )
        return self._store_choices[key]


def for_controller(run: Run, client: ControllerClient, accounts: Accounts) -> Run:
    """Copy a run as that controller's. This computer's binds it to these accounts, and a remote one is sent them."""
    if client.team_store:
        return run.but(remote=True, launched_by=person(), launched_on=accounts.owner, binding=None)
    return bind_accounts(run.but(remote=False, launched_by=None, launched_on=None), accounts)


def bind_accounts(run: Run, accounts: Accounts) -> Run:
    """Copy a run with these accounts as the only ones that it may use."""
    hosts = {*run.hosts, *(attempt.rental.host for attempt in run.attempts if not attempt.rental.is_deleted)}
    return run.but(binding=Binding.of(accounts, hosts, run.store_url, run.job.secrets))


def plan_launch(
    workload: Workload,
    store_choice: StoreChoice,
    accounts: Accounts,
    client: ControllerClient,
    done: Progress,
    *,
    rehearsal: bool,
    for_sweep: bool = False,
    takes_renewals: bool = True,
) -> Plan:
    """Rank the offers that can be launched now. Raises `NoOffer` if none of them fits."""
    job = workload.job
    found = gather_offers(accounts, store_choice.providers, for_a_launch=True)
    notes = [*found.notes, *store_choice.notes]
    if rehearsal:
        # A rehearsal needs no account, so it may take any offer.
        offers = tuple(offer.but(needs=None) for offer in found.offers)
        rehearsed = _plan_rehearsal(workload, Offers(offers=offers, notes=tuple(notes)), accounts, done)
        if client.is_on_another_computer:
            rehearsed = rehearsed.but(notes=(*rehearsed.notes, f"This rehearsal trains where {client.place} runs."))
        return with_who_replaces(rehearsed, job, client)
    if not done.steps and store_choice.store_url.startswith("hf:"):
        _require_room_on_hub(workload, accounts)
    for name, provider in accounts.providers(job.resources.providers or cloud_names()).items():
        todo = provider.missing()
        if todo:
            notes.append(f"{name} is not set up: {todo}.")
    usable = tuple(offer for offer in found.offers if not offer.needs)
    if not usable:
        raise NoOffer("\n".join(("No provider has an offer that can be launched.", *notes)))
    plan = make_plan(workload, Offers(offers=usable, notes=tuple(notes)), done)
    best = plan.require_candidate()
    if not best.rented:
        return plan
    plan = plan.but(notes=(*plan.notes, *describe_savings(workload, plan, accounts, done)))
    provider = accounts.provider(best.provider)
    store = accounts.store(store_choice.store_url)
    longest_s = longest_attempt_s(best.provider, provider, store, takes_renewals=takes_renewals)
    if SLOWER_THAN_PREDICTED * best.hours * 3600 > longest_s:
        raise NoOffer(
            f"The run would take about {span(best.hours * 3600)} on {best.label}, and a machine there, with access "
            f"to this store, lasts {span(longest_s)} at most.\nUse a faster GPU (--set resources.objective=time), "
            "another provider, or a store whose credentials don't expire: see docs/reference/stores.md."
        )
    own_budget, team_budget = accounts.settings.monthly_budget, client.monthly_budget(accounts)
    if own_budget and own_budget != team_budget:
        theirs = f"has {dollars(team_budget)}" if team_budget else "has none"
        note = f"The monthly_budget of your config.yaml does not hold: {client.place} goes by its own, and {theirs}."
        plan = plan.but(notes=(*plan.notes, note))
    grant_s = longest_grant_s(best.provider, provider, store)
    if SLOWER_THAN_PREDICTED * best.hours * 3600 > grant_s:
        note = (
            f"A machine's token for the store lasts {span(grant_s)}, and the controller renews it. If none runs for "
            "that long, the machine saves and stops, and the run goes on once one is back."
        )
        plan = plan.but(notes=(*plan.notes, note))
    needed_usd = min(least_usd(workload, candidate) for candidate in plan.candidates)
    month = this_month(accounts, client)
    if month and needed_usd > month.budget - month.spent:
        file = f"the config.yaml of {client.place}" if client.is_on_another_computer else settings_path()
        raise NoOffer(f"{month}, and the run would need {dollars(needed_usd)}.\nRaise monthly_budget in {file}.")
    return with_limit_notes(plan, job, month, client, longest_s, for_sweep=for_sweep)


def _plan_rehearsal(workload: Workload, offers: Offers, accounts: Accounts, done: Progress) -> Plan:
    plan = make_plan(workload, offers, done).but(rehearsal=True)
    plan.require_candidate()
    stand_in = accounts.provider(LOCAL).offers().offers[0]
    fit_stand_in(workload, stand_in)
    job = workload.job
    rehearsed = as_rehearsed(job, stand_in)
    if rehearsed.engine != job.engine or rehearsed.uses_vllm != job.uses_vllm:
        return plan.but(notes=(*plan.notes, "On a CPU, a rehearsal trains with TRL, without Unsloth or vLLM."))
    return plan


def _require_room_on_hub(workload: Workload, accounts: Accounts) -> None:
    if not workload.shape:
        return
    needed_gib = store_gib(workload.job, workload.shape)
    room_gib = accounts.settings.hub_storage
    if needed_gib > room_gib:
        problem = f"the run needs up to {needed_gib:.0f} GiB in its store, and the Hub gives {room_gib:.0f} GiB"
        fix = f"use an S3 store, lower checkpoint.keep, or set hub_storage in {settings_path()} to what your plan has"
        raise BadInput(Mistake(problem, fix))


def new_id() -> str:
    """Draw an id for a run.

    It starts with a letter, so that no spreadsheet takes it for a number, and has no vowels to spell words with.
    """
    letters = "bcdfghjkmnpqrstvwxz"
    return secrets.choice(letters) + "".join(secrets.choice(letters + "23456789") for _ in range(7))
