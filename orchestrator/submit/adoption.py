"""Taking over a run that another computer launched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError, quoted
from orchestrator.base.masking import Masker
from orchestrator.catalog.offer import LOCAL
from orchestrator.control.client import ControllerClient
from orchestrator.job.load import JobFile
from orchestrator.job.paths import output_folder
from orchestrator.market.accounts import Accounts
from orchestrator.market.store_urls import store_url
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.state.database import Database
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.records import utc_now
from orchestrator.store.run_store import ANNOUNCED, TASK, RunStore, Superseded
from orchestrator.submit.preflight import find_unset_secrets

_FIX = "give the run's own folder, such as s3://BUCKET/runs/ID or hf://buckets/NAMESPACE/orchestrate/ID"
_LACKS_LOGINS = {"credentials", "secret", "provider", "provider_list"}


class FoundRun(NamedTuple):
    """A run that is to be resumed."""

    run: Run
    is_ours: bool
    """Whether it has the wanted controller already."""


def is_store_address(reference: str) -> bool:
    """Tell whether a reference to a run is the URL or folder of its store, and not its id or name."""
    paths = (os.path.expanduser(f"{reference}/{key}") for key in (TASK, ANNOUNCED))  # noqa: PTH111
    return "://" in reference or any(map(os.path.isfile, paths))


def find_run_in_store(location: str, accounts: Accounts, database: Database) -> FoundRun:
    """Read the run that a store holds, without changing anything."""
    url = location if "?" in location else store_url(location, Path.cwd(), accounts)
    try:
        with _store_errors_as_bad_input(accounts):
            store = accounts.store(url)
            run = handover.stored_run(store)
            if run is None:
                raise BadInput(Mistake(f"{quoted(location, 200)} holds no run", _FIX))
            if database.has(run.id):
                recorded = database.get(run.id)
                if _is_still_ours(recorded, store):
                    return FoundRun(recorded, is_ours=True)
    except ValueError:
        raise BadInput(Mistake(f"{quoted(location, 200)} is not the address of a store", _FIX)) from None
    # The job's files are on the other computer. The store's copies are used, and paths count from here.
    job_file = Path.cwd() / Path(run.job_file).name
    return FoundRun(run.but(store_url=url, job_file=str(job_file), overrides=None), is_ours=False)


def _is_still_ours(run: Run, store: Store) -> bool:
    if run.cause == "adopted":
        return False
    try:
        RunStore(store).require_term(run.term)
    except Superseded:
        return False
    return True


def find_adoption_mistakes(
    run: Run, source: JobFile, accounts: Accounts, client: ControllerClient
) -> Iterator[Mistake]:
    """Yield what this computer lacks to control the run.

    The former controller stands down at once, so this one must be able to do all that it did.
    """
    team_store = client.team_store
    if bool(team_store) != run.remote and run.current and run.current.rental.host == LOCAL:
        problem = f"run {run.id} is training on its controller's computer"
        yield Mistake(problem, f"first run `orchestrate cancel {run.id}`")
    yield from find_unreachable_store(run, client)
    for host in sorted({attempt.rental.host for attempt in run.attempts if not attempt.rental.is_deleted}):
        todo = accounts.provider(host).missing() or (host != LOCAL and client.why_not(host))
        if todo:
            yield Mistake(f"run {run.id} may have a machine on {host}, which is not set up here", todo)
    if run.state != "succeeded":
        yield from find_unset_secrets(source, run.job.secrets, accounts.environment)


def find_unreachable_store(run: Run, client: ControllerClient) -> Iterator[Mistake]:
    """Yield a mistake if a remote controller is to work in a folder on this computer."""
    team_store = client.team_store
    if team_store and not run.remote and run.store_url.startswith("file:") and not run.store_url.startswith(team_store):
        yield Mistake(f"the store of run {run.id} is a folder that the remote controller can't reach", "pass --here")


def find_unseen_machines(run: Run, accounts: Accounts) -> Iterator[Mistake]:
    """Yield the machines that a remote controller would take for gone with these logins, which are another account's.

    If it has no logins for the run, it can't have noticed a machine that really is gone.
    """
    if run.waiting and run.waiting.kind in _LACKS_LOGINS:
        return
    for rental in (attempt.rental for attempt in run.attempts):
        if rental.is_deleted or rental.delete_sent_at or not rental.listed or rental.host == LOCAL:
            continue
        if rental.name not in {machine.name for machine in accounts.provider(rental.host, rental.owner).machines()}:
            problem = f"your login for {rental.host} does not see the machine of run {run.id}"
            yield Mistake(problem, f"use one of that account, or first run `orchestrate cancel {run.id}`")


def adopt(found: Run, source: JobFile, accounts: Accounts) -> Run:
    """Take a run from its controller, in the run's store, and return its record for the next one."""
    store = accounts.store(found.store_url)
    with _store_errors_as_bad_input(accounts):
        run = handover.take_over(store, accounts.owner, utc_now())
    job = run.job.but(output=source.job.output)
    run = run.but(job_file=found.job_file, overrides=found.overrides, workload=run.workload.but(job=job))
    run = run.but(output_dir=str(output_folder(job, source.folder)))
    try:
        handover.announce(run, store)
    except Superseded:
        raise OrchestrateError(f"Another computer has just taken run {run.id} over.") from None
    except StoreUnavailable as error:
        problem = Masker(accounts.environment)(str(error))
        raise OrchestrateError(f"Run {run.id} has no controller now, so repeat this command: {problem}") from None
    return run


@contextmanager
def _store_errors_as_bad_input(accounts: Accounts) -> Iterator[None]:
    try:
        yield
    except StoreUnavailable as error:
        problem = Masker(accounts.environment)(str(error))
        raise BadInput(Mistake(problem, "check the address and your credentials")) from None
