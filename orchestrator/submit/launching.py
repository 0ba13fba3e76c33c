"""Starting a run, and starting one again."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Offers
from orchestrator.control.client import fresh_database, ring, wake_controller
from orchestrator.control.decisions.assignment import MarketView
from orchestrator.control.decisions.next_attempt import next_attempt
from orchestrator.control.process.launch_request import launch_request, longest_attempt_s, store_grant
from orchestrator.job.load import JobFile, JobPath, load_job, override_job, refuse
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.job.paths import output_folder
from orchestrator.market.accounts import Accounts
from orchestrator.planning.placement.plan import Plan
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.run.status import RunStatus, status_of
from orchestrator.state.database import Database
from orchestrator.store.manifests import checkpoints
from orchestrator.store.records import Drill, utc_now
from orchestrator.submit.adoption import adopt, cannot_adopt, names_a_store, run_in_store
from orchestrator.submit.preflight import cannot_resume, changed_since_launch, not_ready
from orchestrator.submit.prepare import Prepared, Preparer, bound, plan_a_launch
from orchestrator.submit.pricing import with_the_past
from orchestrator.submit.store_choice import choose_store

Review = Callable[[Plan], None]
"""Shown the plan before anything is stored or rented. It stops the launch by raising."""


class DryRun(Frozen):
    plan: Plan
    provider: str
    store: str
    requests: list[dict[str, Any]]
    """The calls that would start the first machine, with secrets masked."""


def launch(
    job: JobPath,
    overrides: Overrides = (),
    *,
    rehearse: bool = False,
    preempt_at: Iterable[int] = (),
    kill_at: Iterable[int] = (),
    review: Review | None = None,
) -> RunStatus:
    """Start a run on the best offer that can be launched, and return without waiting for it."""
    preparer = Preparer(rehearsal=rehearse)
    drills = (
        *(Drill(step=step, notice=True) for step in preempt_at),
        *(Drill(step=step, notice=False) for step in kill_at),
    )
    _, plan, run = prepared = _prepare(preparer, job, overrides, drills)
    if review:
        review(plan)
    database = Database()
    preparer.store(prepared)
    # A controller that is running hears of this environment first, or it could start the run with another's.
    ring(launched=[run.id])
    database.add(run.but(created_at=utc_now()))
    wake_controller(launched=[run.id])
    return status_of(database.get(run.id), utc_now())


def dry_run(job: JobPath, overrides: Overrides = (), *, rehearse: bool = False) -> DryRun:
    """Check and plan as `launch` does, and show what it would send. Nothing is stored or rented."""
    accounts = (preparer := Preparer(rehearsal=rehearse)).accounts
    _, plan, run = _prepare(preparer, job, overrides, ())
    host, store = run.host_of(plan.candidates[0]), accounts.store(run.store_url)
    provider = accounts.provider(host)
    choices = MarketView(Offers(offers=plan.candidates[:1]), longest_s={host: longest_attempt_s(host, provider, store)})
    attempt = next_attempt(run, choices, run.created_at)
    assert isinstance(attempt, Attempt), "the plan's best offer can be launched"
    request = launch_request(run, attempt, accounts.environment, store_grant(attempt, provider, store, run.created_at))
    return DryRun(plan=plan, provider=host, store=run.store_url, requests=provider.preview(request))


def resume(
    run: str, overrides: Overrides = (), *, review: Review | None = None, as_launched: bool = False
) -> RunStatus:
    """Continue a failed, cancelled or stopped run from its newest checkpoint.

    One that is active carries on, with the credentials of this process. If the job's files have changed since the
    launch, it is refused, unless `as_launched` asks for the copies in the store. If `run` is the address of a run's
    store, this computer takes that run over, and its former controller stands down.
    """
    database, accounts = fresh_database(), Accounts()
    found, is_ours = run_in_store(run, accounts, database) if names_a_store(run) else (database.find(run), True)
    source = override_job(found.job, Path(found.job_file), overrides)
    refuse(
        [
            *cannot_resume(found, source, adopting=not is_ours),
            *(() if is_ours else cannot_adopt(found, source, accounts)),
        ]
    )
    change: Callable[[Run], Run] | None = None
    if found.at_rest and found.state != "succeeded":
        refuse(() if as_launched else changed_since_launch(found, accounts.store(found.store_url)))
        change = _plan_the_rest(found, source, accounts, review)
    ring(launched=[found.id])
    if not is_ours:
        adopt(found, source, accounts, database)
    database.update(found.id, lambda stored: bound(change(stored) if change else stored, accounts))
    wake_controller(launched=[found.id])
    return status_of(database.get(found.id), utc_now())


def _plan_the_rest(run: Run, source: JobFile, accounts: Accounts, review: Review | None) -> Callable[[Run], Run]:
    """Returns the change that resumes it."""
    workload = with_the_past(run.workload.but(job=source.job))
    refuse(not_ready(source, workload, accounts.environment, rehearsal=run.rehearsal, held_back=run.held_back))
    store_choice = choose_store(source, accounts, rehearsal=run.rehearsal, pinned_url=run.store_url)
    saved = checkpoints(accounts.store(run.store_url))
    done = run.progress(saved[0].step if saved else 0, utc_now())
    plan = plan_a_launch(workload, store_choice, accounts, done, rehearsal=run.rehearsal)
    if review:
        review(plan)
    output_dir = str(output_folder(source.job, source.folder))
    return lambda stored: stored.resumed(workload, output_dir, store_choice.providers, utc_now())


def _prepare(preparer: Preparer, job: JobPath, overrides: Overrides, drills: tuple[Drill, ...]) -> Prepared:
    prepared = preparer.prepare(source := load_job(job, texts := as_texts(overrides)), texts, drills)
    if not source.job.sweep.varies:
        return prepared
    notes = (*prepared.plan.notes, "This is one run. `orchestrate sweep` runs the job's sweep.")
    return prepared._replace(plan=prepared.plan.but(notes=notes))
