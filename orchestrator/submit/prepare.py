"""All that comes before a run is added: the checks, the plan and the bundle."""

import secrets
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.base.errors import BadInput, Mistake, NoOffer
from orchestrator.base.masking import Masker
from orchestrator.base.wording import dollars, span
from orchestrator.catalog.offer import LOCAL, Offers
from orchestrator.catalog.registry import cloud_names
from orchestrator.control.decisions.assignment import as_rehearsed, fit_stand_in
from orchestrator.control.decisions.next_attempt import least_usd
from orchestrator.control.process.launch_request import longest_attempt_s
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.paths import output_folder
from orchestrator.job.spec import Sweeping
from orchestrator.market.accounts import Accounts
from orchestrator.market.binding import Binding
from orchestrator.market.prices import gather_offers
from orchestrator.market.settings import settings_path
from orchestrator.planning.checks.job import Check, check_job
from orchestrator.planning.examine import Examined, examine
from orchestrator.planning.memory.host import store_gib
from orchestrator.planning.placement.plan import Plan, make_plan
from orchestrator.planning.placement.rank import Progress
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.opening import below
from orchestrator.store.records import Drill, utc_now
from orchestrator.submit.bundle import fingerprint, write_bundle
from orchestrator.submit.preflight import find_drill_mistakes, find_launch_mistakes
from orchestrator.submit.pricing import this_month, with_limit_notes, with_past_runs
from orchestrator.submit.store_choice import StoreChoice, choose_store, likely_store

SLOWER_THAN_PREDICTED = 1.5


class Prepared(NamedTuple):
    examined: Examined
    plan: Plan
    run: Run


class Preparer:
    """Jobs that are prepared by the same one share their data and their choice of a store."""

    def __init__(self, *, rehearsal: bool, held_back: bool = False, for_sweep: bool = False) -> None:
        self.accounts = Accounts()
        self._rehearsal, self._held_back, self._for_a_sweep = rehearsal, held_back, for_sweep
        self._cache: dict[str, Any] = {}
        self._store_choices: dict[object, StoreChoice] = {}

    def prepare(self, source: JobFile, overrides: tuple[str, ...], drills: tuple[Drill, ...] = ()) -> Prepared:
        """It stores nothing. `overrides` are those that `source` was loaded with."""
        examined, checked = self.examine(source, drills)
        return self.plan(examined, checked, overrides, drills)

    def examine(self, source: JobFile, drills: tuple[Drill, ...] = ()) -> tuple[Examined, Check]:
        rehearsal, environment = self._rehearsal, self.accounts.environment
        source = replace(source, job=source.job.but(sweep=Sweeping()))
        source, workload, *_ = examined = examine(source, cache=self._cache)
        checked = check_job(examined)
        refuse(
            [
                *find_launch_mistakes(source, workload, environment, rehearsal=rehearsal, held_back=self._held_back),
                *find_drill_mistakes(drills, workload, rehearsal=rehearsal),
                *(finding.mistake for finding in checked.errors),
            ]
        )
        return examined, checked

    def plan(
        self, examined: Examined, checked: Check, overrides: tuple[str, ...], drills: tuple[Drill, ...] = ()
    ) -> Prepared:
        (source, workload, *_), accounts, rehearsal = examined, self.accounts, self._rehearsal
        if (
            store_choice := self._store_choices.get(
                key := (source.job.resources.providers, source.job.checkpoint.store)
            )
        ) is None:
            store_choice = self._store_choices[key] = choose_store(source, accounts, rehearsal=rehearsal)
        store_url = likely_store(source, accounts) if rehearsal else store_choice.store_url
        workload = with_past_runs(workload.but(store_url=store_url))
        plan = plan_launch(
            workload, store_choice, accounts, Progress(), rehearsal=rehearsal, for_sweep=self._for_a_sweep
        )
        run = Run(
            id=(run_id := new_id()),
            workload=workload,
            job_file=str(source.path.absolute()),
            overrides=overrides,
            store_url=below(store_choice.store_url, run_id),
            output_dir=str(output_folder(source.job, source.folder)),
            fingerprint=fingerprint(workload),
            providers=store_choice.providers,
            rehearsal=rehearsal,
            drills=drills,
            held_back=self._held_back,
            created_at=utc_now(),
        )
        run = bind_accounts(run, accounts)
        warnings = tuple(map(str, checked.findings))
        return Prepared(examined, plan.but(warnings=warnings, notes=(*plan.notes, *checked.notes)), run)

    def store(self, prepared: Prepared) -> None:
        (source, _, dataset, code, *_), _, run = prepared
        try:
            write_bundle(self.accounts.store(run.store_url), run, dataset, code)
            handover.remember(run, self.accounts.store(run.store_url))
        except StoreUnavailable as error:
            problem, fix = Masker(self.accounts.environment)(str(error)), "choose a store that you may write to"
            raise BadInput(source.mistake("checkpoint.store", problem, fix)) from None


def bind_accounts(run: Run, accounts: Accounts) -> Run:
    """The run with these accounts as the only ones that it may use."""
    hosts = {*run.hosts, *(attempt.rental.host for attempt in run.attempts if not attempt.rental.is_deleted)}
    return run.but(binding=Binding.of(accounts, hosts, run.store_url, run.job.secrets))


def plan_launch(
    workload: Workload,
    store_choice: StoreChoice,
    accounts: Accounts,
    done: Progress,
    *,
    rehearsal: bool,
    for_sweep: bool = False,
) -> Plan:
    """A plan of the offers that can be launched. Raises `NoOffer` if none of them fits."""
    job, found = workload.job, gather_offers(accounts, store_choice.providers)
    notes = [*found.notes, *store_choice.notes]
    if rehearsal:
        playable = tuple(offer.but(needs=None) for offer in found.offers)
        plan = make_plan(workload, Offers(offers=playable, notes=tuple(notes)), done).but(rehearsal=True)
        plan.require_candidate()
        fit_stand_in(workload, stand_in := accounts.provider(LOCAL).offers().offers[0])
        if (played := as_rehearsed(job, stand_in)).engine != job.engine or played.uses_vllm != job.uses_vllm:
            return plan.but(notes=(*plan.notes, "On a CPU, a rehearsal trains with TRL, without Unsloth or vLLM."))
        return plan
    needed_gib = (
        store_gib(job, workload.shape)
        if workload.shape and not done.steps and store_choice.store_url.startswith("hf:")
        else 0
    )
    if needed_gib > (room_gib := accounts.settings.hub_storage):
        problem = f"the run needs up to {needed_gib:.0f} GiB in its store, and the Hub gives {room_gib:.0f} GiB"
        fix = f"use an S3 store, lower checkpoint.keep, or set hub_storage in {settings_path()} to what your plan has"
        raise BadInput(Mistake(problem, fix))
    for name, provider in accounts.providers(job.resources.providers or cloud_names()).items():
        if todo := provider.missing():
            notes.append(f"{name} is not set up: {todo}.")
    usable = tuple(offer for offer in found.offers if not offer.needs)
    if not usable:
        raise NoOffer("\n".join(("No provider has an offer that can be launched.", *notes)))
    plan = make_plan(workload, Offers(offers=usable, notes=tuple(notes)), done)
    if not (best := plan.require_candidate()).rented:
        return plan
    longest_s = longest_attempt_s(
        best.provider, accounts.provider(best.provider), accounts.store(store_choice.store_url)
    )
    if SLOWER_THAN_PREDICTED * best.hours * 3600 > longest_s:
        raise NoOffer(
            f"The run would take about {span(best.hours * 3600)} on {best.label}, and a machine there, with access "
            f"to this store, lasts {span(longest_s)} at most.\nUse a faster GPU (--set resources.objective=time), "
            "another provider, or a store whose credentials don't expire: see docs/reference/stores.md."
        )
    least = min(least_usd(workload, each) for each in plan.candidates)
    if (month := this_month(accounts)) and least > month.budget - month.spent:
        raise NoOffer(f"{month}, and the run would need {dollars(least)}.\nRaise monthly_budget in {settings_path()}.")
    return with_limit_notes(plan, job, month, longest_s, for_sweep=for_sweep)


def new_id() -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number, and has no vowels to spell words with."""
    letters = "bcdfghjkmnpqrstvwxz"
    return secrets.choice(letters) + "".join(secrets.choice(letters + "23456789") for _ in range(7))
