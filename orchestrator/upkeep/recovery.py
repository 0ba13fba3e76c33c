"""Rebuilds the database from the runs' stores, once it is damaged or gone."""

import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.control.client import ControllerClient
from orchestrator.control.decisions import changes
from orchestrator.control.decisions.actions import EndRun
from orchestrator.market.accounts import Accounts
from orchestrator.market.binding import Binding
from orchestrator.results.delivery import run_id_in
from orchestrator.run.events import Intervention
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.state.database import Database, database_path
from orchestrator.state.index import Index
from orchestrator.state.salvage import COMPANIONS, is_whole, readable_records
from orchestrator.store.opening import below
from orchestrator.store.records import EndReason, utc_now
from orchestrator.store.run_store import FIRST_TERM, TASK
from orchestrator.submit.prepare import bind_accounts
from orchestrator.submit.store_choice import default_stores, store_url
from orchestrator.upkeep.leaks import Inventory, gc
from orchestrator.workflows.schedules.record import Night, Schedule, Schedules

CONTROLLER_LEAVES_WITHIN_S = 60
READERS = 16


class Recovery(Frozen):
    kept: str | None
    """Where the damaged file is now."""
    runs: tuple[str, ...]
    """The ids of those that were brought back."""
    schedules: tuple[str, ...]
    unread: dict[str, str]
    """The stores that could not be read, and why. Another recovery adds their runs."""
    inventory: Inventory
    """The providers' machines, as `gc` sees them afterwards. None is deleted."""


def recover(stores: Iterable[str] = ()) -> Recovery:
    """Rebuild a damaged or deleted database, or add to a whole one the runs that it lacks.

    `stores` are searched beside those that this computer knows of.
    """
    path, accounts, unread = database_path(), Accounts(), dict[str, str]()
    database = ControllerClient().database if is_whole(path) else None
    known = {run.id: run for run in (database.all() if database else readable_records(path, "runs", Run.load))}
    indexed = Index(path).store_urls()
    # A whole database, and the records of what is over, know more than the stores do.
    final = {run.store_url for run in known.values() if database or run.settled}
    ours = {*indexed, *(run.store_url for run in known.values())}
    urls = [url for url in dict.fromkeys([*ours, *_runs_in_stores(stores, accounts, unread)]) if url not in final]
    with ThreadPoolExecutor(READERS) as pool:
        stored = [run for run in pool.map(partial(_stored_run, accounts, unread), urls) if run]
    found = {run.id: _as_ours(run, accounts) for run in stored if run.store_url in ours or _is_ours(run, accounts)}
    if database:
        added, kept, schedules = [run for run in found.values() if run.id not in known], None, []
        for run in added:
            database.add(_on_its_own(run, accounts))
    else:
        newest = known | {name: run for name, run in found.items() if not _is_further(known.get(name), run)}
        added = sorted((_on_its_own(run, accounts) for run in newest.values()), key=lambda run: run.created_at)
        schedules = _schedules(path)
        kept = _rebuild(path, added, schedules)
    # A new client, since the file may be a new one.
    client = ControllerClient()
    if client.database.needs_controller():
        client.wake([run.id for run in added if not run.settled])
    names = tuple(schedule.name for schedule in schedules)
    return Recovery(kept=kept, runs=tuple(run.id for run in added), schedules=names, unread=unread, inventory=gc())


def _runs_in_stores(named: Iterable[str], accounts: Accounts, unread: dict[str, str]) -> Iterator[str]:
    roots = [store_url(location, Path.cwd(), accounts) for location in named]
    roots += [(home() / "store").as_uri()] if (home() / "store").exists() else []
    usual: list[str] = []
    # The usual stores may not exist, and matter only for runs that the index does not have.
    with suppress(OrchestrateError):
        usual += default_stores(accounts)
    for root in dict.fromkeys(roots + usual):
        try:
            keys = accounts.store(root).list("")
        except (OrchestrateError, ValueError) as error:
            if root in roots:
                unread[root] = Masker(accounts.environment)(str(error))
        else:
            yield from (below(root, key.partition("/")[0]) for key in keys if key.partition("/")[2] == TASK)


def _stored_run(accounts: Accounts, unread: dict[str, str], url: str) -> Run | None:
    try:
        run = handover.stored_run(accounts.store(url))
    except OrchestrateError as error:
        unread[url] = Masker(accounts.environment)(str(error))
        return None
    return run and run.but(store_url=url)


def _is_ours(run: Run, accounts: Accounts) -> bool:
    """People who share a store each have their own mark."""
    return run.term.endswith(accounts.owner) or any(attempt.rental.owner == accounts.owner for attempt in run.attempts)


def _is_further(salvaged: Run | None, stored: Run) -> bool:
    return salvaged is not None and stored.cause != "adopted" and len(salvaged.events) >= len(stored.events)


def _as_ours(run: Run, accounts: Accounts) -> Run:
    """A store's copy is written before a launch and before a delivery."""
    now = utc_now()
    if run.term != FIRST_TERM and not run.term.endswith(accounts.owner):
        return changes.handed_over(run, run.ended_at or now)
    run = handover.as_launched(run, now)
    return run.but(delivered=run.state == "succeeded" and run_id_in(Path(run.output_dir)) == run.id)


def _on_its_own(run: Run, accounts: Accounts) -> Run:
    """Sweeps are not brought back, and nothing is rented that may never have been meant to start."""
    was_a_trial = run.sweep is not None
    if was_a_trial:
        run = run.but(parent=None)
    if run.settled:
        return run
    if not (run.attempts or run.at_rest):
        run = changes.rested(run, EndRun("cancelled", EndReason.CANCELLED, "it had not started"), utc_now())
    elif was_a_trial:
        run = run.cancelling().but(stopped_early="its sweep was lost with the database")
    run = run.but(queued=False).with_events(Intervention(at=utc_now(), kind="recovered"))
    with suppress(ValueError):
        return run.but(binding=Binding.model_validate_json(Index(database_path()).binding(run.id)))
    if run.binding:
        return run
    return bind_accounts(run, accounts).with_events(Intervention(at=utc_now(), kind="rebound"))


def _schedules(path: Path) -> list[Schedule]:
    schedules = {schedule.name: schedule for schedule in readable_records(path, "schedules", Schedule.model_validate)}
    for document in Index(path).schedules():
        with suppress(ValueError):
            schedule = Schedule.model_validate_json(document)
            schedules[schedule.name] = schedule
    return list(schedules.values())


def _nights(path: Path, schedules: list[Schedule]) -> Iterator[Night]:
    nights = {(night.schedule, night.due): night for night in readable_records(path, "nights", Night.model_validate)}
    for document in (line for schedule in schedules for line in Index(path).nights(schedule.name)):
        with suppress(ValueError):
            night = Night.model_validate_json(document)
            nights[night.schedule, night.due] = night
    for night in nights.values():
        if night.sweep and night.state == "running":
            yield night.with_state("failed", "its sweep was lost with the database", utc_now()).but(sweep=None)
        else:
            yield night.but(sweep=None)


def _rebuild(path: Path, runs: list[Run], schedules: list[Schedule]) -> str | None:
    """Returns where the damaged file is kept. The new one is whole before that is moved."""
    with tempfile.TemporaryDirectory(dir=home(), prefix="recovering-") as folder, ExitStack() as stack:
        records, ids = Schedules(draft := Database(Path(folder, "draft.db"))), {run.id for run in runs}
        with draft.transaction():
            for run in runs:
                draft.add(run)
            for schedule in schedules:
                records.put(schedule)
            for night in _nights(path, schedules):
                if records.get(night.schedule) and set(night.runs) <= ids:
                    records.claim(night)
        with closing(sqlite3.connect(rebuilt := Path(folder, "rebuilt.db"))) as copy:
            draft.copy_to(copy)
        kept, had_one = f"{path}.damaged-{utc_now():%Y%m%d-%H%M%S}", path.exists()
        for ending in COMPANIONS:
            with suppress(FileNotFoundError):
                Path(f"{path}{ending}").rename(f"{kept}{ending}")
        # A controller leaves when its database is gone.
        try:
            stack.enter_context(FileLock(home() / "controller.lock").acquire(timeout=CONTROLLER_LEAVES_WITHIN_S))
        except Timeout:
            pid_file = home() / "controller.pid"
            raise OrchestrateError(
                f"A controller is stuck. End the process named in {pid_file}, and try again."
            ) from None
        rebuilt.replace(path)
    Index(path).add_store_urls(run.store_url for run in runs)
    for schedule in schedules:
        Index(path).put_schedule(schedule.name, schedule.model_dump_json())
    return kept if had_one else None
