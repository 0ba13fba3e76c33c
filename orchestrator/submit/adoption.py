"""Taking over a run that another computer launched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError, quoted
from orchestrator.base.masking import Masker
from orchestrator.job.load import JobFile
from orchestrator.job.paths import output_folder
from orchestrator.market.accounts import Accounts
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.state.database import Database
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.records import utc_now
from orchestrator.store.run_store import TASK, RunStore, Superseded
from orchestrator.submit.preflight import find_unset_secrets
from orchestrator.submit.prepare import bind_accounts
from orchestrator.submit.store_choice import store_url

_FIX = "give the run's own folder, such as s3://BUCKET/runs/ID or hf://buckets/NAMESPACE/orchestrate/ID"


def is_store_address(reference: str) -> bool:
    return "://" in reference or os.path.isfile(os.path.expanduser(f"{reference}/{TASK}"))  # noqa: PTH111, PTH113


def find_run_in_store(location: str, accounts: Accounts, database: Database) -> tuple[Run, bool]:
    """The run, and whether this computer controls it already. Nothing is changed."""
    url = location if "?" in location else store_url(location, Path.cwd(), accounts)
    try:
        with _as_bad_input(accounts):
            run = handover.stored_run(store := accounts.store(url))
            if run is None:
                raise BadInput(Mistake(f"{quoted(location, 200)} holds no run", _FIX))
            if database.has(run.id) and (ours := database.get(run.id)).cause != "adopted":
                try:
                    RunStore(store).require_term(ours.term)
                    return ours, True
                except Superseded:
                    pass
    except ValueError:
        raise BadInput(Mistake(f"{quoted(location, 200)} is not the address of a store", _FIX)) from None
    # The job's files are on the other computer. The store's copies are used, and paths count from here.
    return run.but(store_url=url, job_file=str(Path.cwd() / Path(run.job_file).name), overrides=None), False


def find_adoption_mistakes(run: Run, source: JobFile, accounts: Accounts) -> Iterator[Mistake]:
    """The former controller stands down at once, so this one must be able to do all that it did."""
    for host in sorted({attempt.rental.host for attempt in run.attempts if not attempt.rental.is_deleted}):
        if todo := accounts.provider(host).missing():
            yield Mistake(f"run {run.id} may have a machine on {host}, which is not set up here", todo)
    if run.state != "succeeded":
        yield from find_unset_secrets(source, run.job.secrets, accounts.environment)


def adopt(found: Run, source: JobFile, accounts: Accounts, database: Database) -> None:
    store = accounts.store(found.store_url)
    with _as_bad_input(accounts):
        run = handover.take_over(store, accounts.owner, utc_now())
    job = run.job.but(output=source.job.output)
    run = run.but(job_file=found.job_file, overrides=None, workload=run.workload.but(job=job))
    run = run.but(output_dir=str(output_folder(job, source.folder)))
    try:
        handover.announce(run, store)
    except Superseded:
        raise OrchestrateError(f"Another computer has just taken run {run.id} over.") from None
    except StoreUnavailable as error:
        problem = Masker(accounts.environment)(str(error))
        raise OrchestrateError(f"Run {run.id} has no controller now, so repeat this command: {problem}") from None
    database.add(bind_accounts(run, accounts))


@contextmanager
def _as_bad_input(accounts: Accounts) -> Iterator[None]:
    try:
        yield
    except StoreUnavailable as error:
        raise BadInput(
            Mistake(Masker(accounts.environment)(str(error)), "check the address and your credentials")
        ) from None
