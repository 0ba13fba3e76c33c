"""Brings a run's result from the store into the user's folder, without losing anything that is there."""

import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.home import home
from orchestrator.model.provenance import RECEIPT, Base, provenance_of
from orchestrator.results.converting import GGUF_FOLDER
from orchestrator.results.steps import StoredStep, find_step
from orchestrator.run.attempt import Attempt
from orchestrator.run.events import BaseReplaced
from orchestrator.run.missing_files import require_files
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.base import Store
from orchestrator.store.manifests import (
    MANIFEST,
    DamagedFolder,
    checkpoints,
    describe,
    download_folder,
    files_in,
    upload_folder,
)
from orchestrator.store.opening import open_store
from orchestrator.store.records import EndReason, FileEntry, utc_now
from orchestrator.store.run_store import CARRIED_OUTPUT, gguf_prefix, merged_prefix, result_prefix, unfinished_prefix

_TRAINER_STATE = (
    "best/",
    "optimizer.pt",
    "progress.json",
    "rng_state",
    "scaler.pt",
    "scheduler.pt",
    "trainer_state",
    "weights.sha256",
)


class NoResult(OrchestrateError):
    """A user's own command has succeeded, and written no result."""


class _NothingIntact(Exception):
    """The store has nothing of the run to deliver."""


class Receipt(Frozen):
    """Says which run filled a folder, and with what. Only those files, unchanged, are ever removed."""

    run: str
    name: str
    step: int
    finished: bool
    files: dict[str, FileEntry]
    rehearsal: bool = False
    launched_at: datetime | None = None
    base: Base | None = None
    """Set for an adapter whose base is a folder."""


class Delivered(NamedTuple):
    """The folder that a delivery has filled, and the step of the weights in it."""

    folder: Path
    step: int


def find_obstacle(folder: Path) -> str | None:
    """Say why a result should not go into `folder`, or return None if it may."""
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir():
            return f"{existing} is a file"
        with tempfile.TemporaryFile(dir=existing):
            pass
        if existing == folder and not read_receipt(folder) and any(folder.glob("[!.]*")):
            return f"{folder} holds files that are not from an earlier run"
    except OSError as error:
        return f"{folder} can't be written: {error.strerror}"
    return None


def _succeeded_attempt(run: Run) -> Attempt | None:
    return next((attempt for attempt in run.attempts if attempt.end_reason is EndReason.SUCCEEDED), None)


def result_prefixes(run: Run, store: Store) -> list[str]:
    """List where in the store the result is, with the merged one first. An unfinished run has none."""
    succeeded = _succeeded_attempt(run)
    if succeeded is None:
        return []
    merged = merged_prefix(succeeded.number)
    if run.job.output.merge and store.get(merged + MANIFEST):
        return [merged, result_prefix(succeeded.number)]
    return [result_prefix(succeeded.number)]


def deliver_result(
    database: Database, run: Run, store: Store, folder: Path, *, may_step_aside: bool, chosen: StoredStep | None = None
) -> Delivered:
    """Fill `folder` under a lock, and record that the result which was there is replaced.

    With `may_step_aside`, a result that must not replace the one in `folder` goes into a folder beside it.
    """
    from filelock import FileLock

    folder_key = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    with FileLock(home() / f"delivery-{folder_key}.lock"):
        earlier = read_receipt(folder)
        if may_step_aside and earlier and _outranks(earlier, run):
            suffix = "rehearsal" if run.rehearsal and not earlier.rehearsal else run.id
            beside = folder.with_name(f"{folder.name}-{suffix}")
            return deliver_result(database, run, store, beside, may_step_aside=True)
        step = deliver(run, store, folder, chosen)
        if earlier and earlier.run != run.id and database.has(earlier.run):
            _record_replacement(database, earlier.run, run.id, folder)
    return Delivered(folder, step)


def _record_replacement(database: Database, replaced_id: str, run_id: str, folder: Path) -> None:
    if Path(database.get(replaced_id).output_dir) == folder:
        database.update(replaced_id, lambda stored: stored.but(replaced_by=run_id))
    warnings = list(_adapters_without_base(database, replaced_id, folder))
    database.update(run_id, lambda stored: stored.with_events(*warnings))


def local_base_of(run: Run) -> Base | None:
    """Identify the folder that a run's adapter was trained on. None for a Hub model, or for full tuning."""
    model = run.workload.model
    if model and model.source == "folder" and run.job.tuning != "full":
        return Base(digest=model.digest, provenance=model.provenance)
    return None


def _adapters_without_base(database: Database, replaced_id: str, folder: Path) -> Iterator[BaseReplaced]:
    """Warn of each delivered adapter that was trained on the result which `folder` held until now.

    Other programs load an adapter's base by its path alone, and would notice nothing.
    """
    provenance = provenance_of(folder)
    for run in database.mentioning(replaced_id):
        if not run.delivered or run.replaced_by or run.job.output.merge:
            continue
        base = local_base_of(run)
        if not (base and base.provenance and base.provenance.run == replaced_id):
            continue
        if base.differs_from(base.digest, provenance):
            yield BaseReplaced(at=utc_now(), adapter_dir=run.output_dir, way_back=base.way_back(str(folder)))


def _outranks(earlier: Receipt, run: Run) -> bool:
    """A real result outranks a rehearsal's, and among equals that of the later launch does."""
    if earlier.rehearsal != run.rehearsal:
        return run.rehearsal
    return earlier.finished and earlier.launched_at is not None and earlier.launched_at > run.created_at


def deliver(run: Run, store: Store, folder: Path, chosen: StoredStep | None = None) -> int:
    """Fill `folder` with the `chosen` weights, the result, or else the newest checkpoint's. Returns their step."""
    require_files(run)
    prefixes = [] if chosen else result_prefixes(run, store)
    heartbeat = run.latest.heartbeat if run.latest else None
    if prefixes and heartbeat and not heartbeat.has_result:
        raise NoResult(f"Run {run.id} has left nothing in ORCHESTRATE_OUTPUT_DIR.")
    problem = find_obstacle(folder) or _find_better_result(run, folder, is_finished=bool(prefixes))
    if problem:
        raise BadInput(Mistake(problem, f"choose a new or empty folder: orchestrate fetch {run.id} --to FOLDER"))
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".fetching-") as name:
            staging = Path(name)
            receipt = _download(run, store, prefixes, staging, chosen)
            _move_in(staging, folder, receipt)
        return receipt.step
    except _NothingIntact as error:
        problem = str(error)
    except OSError as error:
        problem = f"{folder} can't be written: {error.strerror}"
    if is_new:
        with suppress(OSError):
            folder.rmdir()
    raise OrchestrateError(f"Run {run.id} can't be fetched: {problem}.")


def _find_better_result(run: Run, folder: Path, *, is_finished: bool) -> str | None:
    """Say why this run must not replace the result in `folder`, or return None if it may."""
    earlier = read_receipt(folder)
    if earlier is None:
        return None
    if run.rehearsal and not earlier.rehearsal and earlier.run != run.id:
        return f"{folder} holds the result of run {earlier.run}, and this run is a rehearsal"
    if earlier.finished and not is_finished:
        instead = "this is only one of its steps" if run.state == "succeeded" else "this run is unfinished"
        return f"{folder} holds the result of run {earlier.run}, and {instead}"
    return None


def _download(run: Run, store: Store, prefixes: list[str], staging: Path, chosen: StoredStep | None) -> Receipt:
    """Download the result at `prefixes`, or without any the newest checkpoint, and list the files to deliver."""
    left_out: tuple[str, ...] = ()
    if prefixes:
        step = _download_first_intact(store, prefixes, staging, run.fingerprint)
        download_gguf(run, store, staging / GGUF_FOLDER)
    else:
        step = _download_step(run, store, chosen, staging) if chosen else _download_unfinished(run, store, staging)
        left_out = (".orchestrate-",) if run.job.command else _TRAINER_STATE
    files = {
        name: describe(path)
        for name, path in files_in(staging).items()
        if not name.startswith(left_out) and name != RECEIPT
    }
    return Receipt(
        run=run.id,
        name=run.name,
        step=step,
        finished=bool(prefixes),
        files=files,
        rehearsal=run.rehearsal,
        launched_at=run.created_at,
        base=local_base_of(run),
    )


def store_gguf(run: Run, store: Store, folder: Path) -> None:
    """Store the files of `output.gguf` where the machine that succeeded would have."""
    succeeded = _succeeded_attempt(run)
    assert succeeded, "only a result is converted"
    step = succeeded.heartbeat.step if succeeded.heartbeat else 0
    upload_folder(store, gguf_prefix(succeeded.number), folder, step, run.fingerprint)


def download_gguf(run: Run, store: Store, folder: Path) -> bool:
    """Download what `output.gguf` has stored of a run that has succeeded. Returns whether it is there and whole."""
    succeeded = _succeeded_attempt(run)
    if not (succeeded and run.job.output.gguf):
        return False
    try:
        download_folder(store, gguf_prefix(succeeded.number), folder, run.fingerprint)
    except DamagedFolder:
        shutil.rmtree(folder, ignore_errors=True)
        return False
    return True


def _download_first_intact(store: Store, prefixes: list[str], folder: Path, fingerprint: str) -> int:
    """Download the first of `prefixes` that is not damaged, and return its step."""
    problem = "it has saved nothing yet"
    for prefix in prefixes:
        try:
            return download_folder(store, prefix, folder, fingerprint).step
        except DamagedFolder as damage:
            problem = f"what it saved is damaged: {damage}"
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
    raise _NothingIntact(problem)


def _download_step(run: Run, store: Store, chosen: StoredStep, folder: Path) -> int:
    whole = folder / ".whole"
    whole.mkdir()
    _download_first_intact(store, [chosen.prefix], whole, run.fingerprint)
    for path in (whole / chosen.inside).iterdir():
        path.rename(folder / path.name)
    shutil.rmtree(whole)
    return chosen.step


def _download_unfinished(run: Run, store: Store, folder: Path) -> int:
    """Download the newest checkpoint, and beside it what a user's own command had put in its output folder."""
    saved = checkpoints(store)
    output_prefixes: list[str] = []
    if run.job.command:
        attempts = [attempt for attempt in reversed(run.attempts) if not saved or attempt.number >= saved[0].attempt]
        prefixes = [unfinished_prefix(attempt.number) for attempt in attempts]
        output_prefixes = [prefix for prefix in prefixes if store.get(prefix + MANIFEST)]
    step = 0
    if saved or not output_prefixes:
        step = _download_first_intact(store, [checkpoint.prefix for checkpoint in saved], folder, run.fingerprint)
    output = folder / CARRIED_OUTPUT
    if output_prefixes:
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir(parents=True, exist_ok=True)
        _download_first_intact(store, output_prefixes, output, run.fingerprint)
    if output.exists():
        for path in output.iterdir():
            target = folder / path.name
            if target.exists():
                target.rename(folder / f"{path.name}.checkpoint")
            path.rename(target)
    return step


def run_id_in(folder: Path) -> str | None:
    """Give the id of the run whose result is in `folder`, if there is one."""
    receipt = read_receipt(folder)
    return receipt.run if receipt else None


def read_receipt(folder: Path) -> Receipt | None:
    """Read what a delivery has put into `folder`. None if it has no receipt that can be read."""
    try:
        return Receipt.model_validate_json((folder / RECEIPT).read_bytes())
    except (OSError, ValueError):
        return None


def _move_in(staging: Path, folder: Path, receipt: Receipt) -> None:
    """Replace the earlier result's files with the staged ones. A file that the user wrote or edited is kept."""
    earlier_receipt = read_receipt(folder)
    earlier = earlier_receipt.files if earlier_receipt else {}
    for name in {*earlier, *receipt.files}:
        path = folder / name
        # Behind a link that leads out of the folder, only what would be overwritten is touched.
        if not path.is_file() or not (name in receipt.files or path.resolve().is_relative_to(folder.resolve())):
            continue
        if describe(path) in (earlier.get(name), receipt.files.get(name)):
            path.unlink()
            with suppress(OSError):
                if path.parent != folder:
                    path.parent.rmdir()
        elif name in receipt.files:
            # The user wrote or edited it.
            copies = (path.with_name(f"{path.name}.yours{number or ''}") for number in itertools.count())
            path.rename(next(copy for copy in copies if not copy.exists()))
    # The receipt comes before the files, so that a delivery which is cut short can be repeated.
    (staging / RECEIPT).write_text(receipt.model_dump_json(indent=2) + "\n", "utf-8")
    for name in (RECEIPT, *receipt.files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)


class Fetched(Frozen):
    """Where `fetch` has put a run's result, and of which step that is."""

    id: str
    dir: str
    step: int
    finished: bool
    """False if this is not the run's result: its newest checkpoint, or the step that was asked for."""


def fetch_result(database: Database, run: Run, folder: Path) -> Fetched:
    """Deliver to a folder that the user has asked for, and record it if the result was nowhere else."""
    delivered = deliver_result(database, run, open_store(run.store_url), folder, may_step_aside=False)
    finished = run.state == "succeeded"
    if finished and (run.replaced_by or not run.delivered or run_id_in(Path(run.output_dir)) != run.id):
        database.update(
            run.id, lambda stored: stored.but(delivered=True, replaced_by=None, output_dir=str(folder), verdict="")
        )
    return Fetched(id=run.id, dir=str(folder), step=delivered.step, finished=finished)


def fetch_step(database: Database, run: Run, step: int | None, folder: Path | None) -> Fetched:
    """Deliver the weights of a step, or without one the best. By default they go beside the job's `output.dir`."""
    store = open_store(run.store_url)
    chosen = find_step(run, store, step)
    folder = folder or Path(f"{run.output_dir}-step-{chosen.step}")
    deliver_result(database, run, store, folder, may_step_aside=False, chosen=chosen)
    return Fetched(id=run.id, dir=str(folder), step=chosen.step, finished=False)


def collect_result(
    database: Database, run: Run, folder: Path, *, may_step_aside: bool, environment: Mapping[str, str] = os.environ
) -> Run:
    """Deliver a result that has waited in the store, as this computer's controller would have at the run's end.

    If that fails, the run that is returned says why in its verdict.
    """
    try:
        with suppress(NoResult):
            store = open_store(run.store_url, environment)
            folder = deliver_result(database, run, store, folder, may_step_aside=may_step_aside).folder
    except OrchestrateError as error:
        return run.but(verdict=f"the result is not in {folder}: {error}")
    return database.update(run.id, lambda stored: stored.but(delivered=True, replaced_by=None, output_dir=str(folder)))
