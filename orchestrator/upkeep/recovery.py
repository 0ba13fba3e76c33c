"""Rebuilds the database from the runs' stores, once it is damaged or gone."""

import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import Field

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.control.decisions import changes
from orchestrator.control.decisions.actions import EndRun
from orchestrator.control.local_client import LocalClient
from orchestrator.market.accounts import Accounts
from orchestrator.market.binding import Binding
from orchestrator.market.store_urls import store_url
from orchestrator.results.delivery import run_id_in
from orchestrator.run.events import Intervention
from orchestrator.run.explanation import relaunch
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.state.database import Database, database_path
from orchestrator.state.index import Index
from orchestrator.state.salvage import COMPANIONS, is_whole, readable_records
from orchestrator.store.opening import below
from orchestrator.store.records import EndReason, utc_now
from orchestrator.store.run_store import FIRST_TERM, is_handover_key
from orchestrator.submit.prepare import bind_accounts
from orchestrator.submit.store_choice import default_stores
from orchestrator.upkeep.leaks import Inventory, find_leaks
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines
from orchestrator.workflows.schedules.record import Night, Schedule, Schedules

CONTROLLER_LEAVES_WITHIN_S = 60
READERS = 16


class Recovery(Frozen):
    """What `recover` has brought back, and what it could not read."""

    kept: str | None
    """Where the damaged file is now."""
    runs: tuple[str, ...]
    """The ids of those that were brought back."""
    removed: dict[str, datetime] = Field(default_factory=dict)
    """Those of them that have only a record and costs, with the time of their `rm`."""
    schedules: tuple[str, ...]
    pipelines: tuple[str, ...] = ()
    relaunches: tuple[str, ...] = ()
    """For each pipeline that was cut off and could not be rebuilt, the command that goes on with it."""
    unread: dict[str, str]
    """The stores that could not be read, and why. Another recovery adds their runs."""
    inventory: Inventory
    """The providers' machines, as `gc` sees them afterwards. None is deleted."""


def recover(stores: Iterable[str] = (), *, everyones: bool = False) -> Recovery:
    """Rebuild a damaged or deleted database, or add to a whole one the runs that it lacks.

    `stores` are searched beside those that this computer knows of. With `everyones`, the ended runs of other computers
    are added too, for their costs.
    """
    path = database_path()
    accounts = Accounts()
    unread: dict[str, str] = {}
    schedules: list[Schedule] = []
    pipelines: list[Pipeline] = []
    kept = None
    if is_whole(path):
        database = LocalClient().database
        known = {run.id: run for run in database.all()}
        # A whole database knows more than the stores do.
        found = _read_stores(stores, accounts, known.values(), unread, skipped=known.values(), everyones=everyones)
        added = [run for run in found.values() if run.id not in known]
        for run in added:
            database.add(_as_recovered(run, accounts))
    else:
        salvaged = {run.id: run for run in readable_records(path, "runs", Run.load)}
        # So does the record of a run that is over.
        settled = [run for run in salvaged.values() if run.settled]
        found = _read_stores(stores, accounts, salvaged.values(), unread, skipped=settled, everyones=everyones)
        newer = {run.id: run for run in found.values() if not _salvaged_is_newer(salvaged.get(run.id), run)}
        added = sorted((salvaged | newer).values(), key=lambda run: run.created_at)
        schedules = _salvage_schedules(path)
        pipelines = _salvage_pipelines(path, {run.id for run in added})
        owners = {stage.run: pipeline for pipeline in pipelines for stage in pipeline.stages if not stage.reused}
        runs = [_as_recovered(run, accounts, owners.get(run.id)) for run in added]
        kept = _rebuild(path, runs, pipelines, schedules)
    rebuilt = {stage.run for pipeline in pipelines for stage in pipeline.stages}
    # A new client, since the file may be a new one.
    client = LocalClient()
    if client.database.needs_controller():
        client.wake([run.id for run in added if not run.settled])
    return Recovery(
        kept=kept,
        runs=tuple(run.id for run in added),
        removed={run.id: run.removed.at for run in added if run.removed},
        schedules=tuple(schedule.name for schedule in schedules),
        pipelines=tuple(pipeline.id for pipeline in pipelines),
        relaunches=tuple(dict.fromkeys(relaunch(run) for run in added if _was_cut_off(run) and run.id not in rebuilt)),
        unread=unread,
        inventory=find_leaks(),
    )


def _read_stores(
    named: Iterable[str],
    accounts: Accounts,
    known: Iterable[Run],
    unread: dict[str, str],
    *,
    skipped: Iterable[Run],
    everyones: bool,
) -> dict[str, Run]:
    """Read this computer's runs from their stores, by id. The stores that can't be read are added to `unread`."""
    our_urls = {*Index(database_path()).store_urls(), *(run.store_url for run in known)}
    skipped_urls = {run.store_url for run in skipped}
    all_urls = dict.fromkeys([*our_urls, *_list_run_urls(named, accounts, unread)])
    urls = [url for url in all_urls if url not in skipped_urls]
    with ThreadPoolExecutor(READERS) as pool:
        stored = [run for run in pool.map(partial(_read_run, accounts, unread), urls) if run]
    ours = [run for run in stored if run.store_url in our_urls or _has_our_mark(run, accounts)]
    found = {run.id: _bring_up_to_date(run, accounts) for run in ours}
    # A remote controller's runs come with its state.
    theirs = [run for run in stored if everyones and run.id not in found and run.settled and not run.remote]
    return found | {run.id: _as_another_computers(run) for run in theirs}


def _as_another_computers(run: Run) -> Run:
    """Keep this computer from resuming or deleting what is not its own. A run that was removed has neither left."""
    if run.removed and run.removed.is_done:
        return run
    return changes.handed_over(run, run.ended_at or utc_now())


def _list_run_urls(named: Iterable[str], accounts: Accounts, unread: dict[str, str]) -> Iterator[str]:
    """Yield the URL of each run in the named stores, the state folder's store and the default stores."""
    expected = [store_url(location, Path.cwd(), accounts) for location in named]
    local_store = home() / "store"
    if local_store.exists():
        expected.append(local_store.as_uri())
    # The default stores may not exist, and matter only for runs that the index does not have.
    defaults: list[str] = []
    with suppress(OrchestrateError):
        defaults += default_stores(accounts)
    for root in dict.fromkeys(expected + defaults):
        try:
            keys = accounts.store(root).list("")
        except (OrchestrateError, ValueError) as error:
            if root in expected:
                unread[root] = Masker(accounts.environment)(str(error))
            continue
        for key in keys:
            run_id, _, name = key.partition("/")
            if is_handover_key(name):
                yield below(root, run_id)


def _read_run(accounts: Accounts, unread: dict[str, str], url: str) -> Run | None:
    try:
        run = handover.stored_run(accounts.store(url))
    except OrchestrateError as error:
        unread[url] = Masker(accounts.environment)(str(error))
        return None
    return run.but(store_url=url) if run else None


def _has_our_mark(run: Run, accounts: Accounts) -> bool:
    """Tell our runs from those of other people who share the store, and have a mark of their own."""
    return run.term.endswith(accounts.owner) or any(attempt.rental.owner == accounts.owner for attempt in run.attempts)


def _salvaged_is_newer(salvaged: Run | None, stored: Run) -> bool:
    return salvaged is not None and stored.cause != "adopted" and len(salvaged.events) >= len(stored.events)


def _bring_up_to_date(run: Run, accounts: Accounts) -> Run:
    """Add what a store's copy of a run lacks, since it is written before a launch and before a delivery."""
    now = utc_now()
    if run.term != FIRST_TERM and not run.term.endswith(accounts.owner):
        return _as_another_computers(run)
    run = handover.as_launched(run, now)
    return run.but(delivered=run.state == "succeeded" and run_id_in(Path(run.output_dir)) == run.id)


def _as_recovered(run: Run, accounts: Accounts, pipeline: Pipeline | None = None) -> Run:
    """Make a run fit for the new database. `pipeline` is the one that it is a stage of, if that is rebuilt.

    Sweeps are not brought back, and nothing is rented that may never have been meant to start.
    """
    # A keep_for of never may have been lost with the database.
    run = run.but(kept_since=None)
    was_a_trial = run.sweep is not None
    if was_a_trial or run.pipeline or pipeline:
        run = run.but(parent=pipeline.as_parent if pipeline else None)
    if run.settled:
        return run
    is_queued = False
    if pipeline and not pipeline.ended_at:
        # Its store has it as it was before its pipeline took it, unless it has had a machine since.
        is_queued = not run.at_rest and (run.queued or not run.attempts)
        run = run.cancelling() if pipeline.cancelled else run
    elif not (run.attempts or run.at_rest):
        run = changes.rested(run, EndRun("cancelled", EndReason.CANCELLED, "it had not started"), utc_now())
    elif was_a_trial:
        run = run.cancelling().but(stopped_early="its sweep was lost with the database")
    run = run.but(queued=is_queued).with_events(Intervention(at=utc_now(), kind="recovered"))
    with suppress(ValueError):
        return run.but(binding=Binding.model_validate_json(Index(database_path()).binding(run.id)))
    if run.binding:
        return run
    return bind_accounts(run, accounts).with_events(Intervention(at=utc_now(), kind="rebound"))


def _was_cut_off(run: Run) -> bool:
    """Tell whether a run is a stage that its pipeline was waiting for. A schedule launches its own."""
    return bool(run.stage and run.held_back) and not run.at_rest and "schedule" not in run.job.tags


def _salvage_pipelines(path: Path, run_ids: set[str]) -> list[Pipeline]:
    """List the pipelines of which every stage is back, oldest first. A schedule launches its own anew."""
    found = {pipeline.id: pipeline for pipeline in readable_records(path, "pipelines", Pipeline.model_validate)}
    for document in Index(path).pipelines():
        with suppress(ValueError):
            pipeline = Pipeline.model_validate_json(document)
            found[pipeline.id] = pipeline
    whole = [pipeline for pipeline in found.values() if all(stage.run in run_ids for stage in pipeline.stages)]
    return sorted((pipeline for pipeline in whole if pipeline.output_dir), key=lambda pipeline: pipeline.created_at)


def _salvage_schedules(path: Path) -> list[Schedule]:
    schedules = {schedule.name: schedule for schedule in readable_records(path, "schedules", Schedule.model_validate)}
    for document in Index(path).schedules():
        with suppress(ValueError):
            schedule = Schedule.model_validate_json(document)
            schedules[schedule.name] = schedule
    return list(schedules.values())


def _salvage_nights(path: Path, schedules: list[Schedule]) -> Iterator[Night]:
    nights = {(night.schedule, night.due): night for night in readable_records(path, "nights", Night.model_validate)}
    for schedule in schedules:
        for document in Index(path).nights(schedule.name):
            with suppress(ValueError):
                night = Night.model_validate_json(document)
                nights[night.schedule, night.due] = night
    for night in nights.values():
        alone = night.but(sweep=None, pipeline=None)
        if alone != night and night.state == "running":
            lost = "sweep" if night.sweep else "pipeline"
            alone = alone.with_state("failed", f"its {lost} was lost with the database", utc_now())
        yield alone


def _rebuild(path: Path, runs: list[Run], pipelines: list[Pipeline], schedules: list[Schedule]) -> str | None:
    """Put a new database at `path`, and return where the damaged file is kept, if there was one.

    The new one is whole before the damaged one is moved.
    """
    with tempfile.TemporaryDirectory(dir=home(), prefix="recovering-") as folder, ExitStack() as stack:
        draft = Database(Path(folder, "draft.db"))
        records = Schedules(draft)
        run_ids = {run.id for run in runs}
        with draft.transaction():
            for run in runs:
                draft.add(run)
            for pipeline in pipelines:
                Pipelines(draft).put(pipeline)
            for schedule in schedules:
                records.put(schedule)
            for night in _salvage_nights(path, schedules):
                if records.get(night.schedule) and set(night.runs) <= run_ids:
                    records.claim(night)
        rebuilt = Path(folder, "rebuilt.db")
        with closing(sqlite3.connect(rebuilt)) as copy:
            draft.copy_to(copy)
        kept = f"{path}.damaged-{utc_now():%Y%m%d-%H%M%S}"
        had_file = path.exists()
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
    for pipeline in pipelines:
        Index(path).put_pipeline(pipeline.id, pipeline.model_dump_json())
    for schedule in schedules:
        Index(path).put_schedule(schedule.name, schedule.model_dump_json())
    return kept if had_file else None
