"""Brings a run's result from the store into the user's folder, without losing anything that is there."""

import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.home import home
from orchestrator.model.provenance import RECEIPT, Base, provenance_of
from orchestrator.run.events import BaseReplaced
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.base import Store
from orchestrator.store.manifests import MANIFEST, Damaged, checkpoints, describe, download_folder, files_in
from orchestrator.store.opening import open_store
from orchestrator.store.records import EndReason, FileEntry, utc_now
from orchestrator.store.run_store import CARRIED_OUTPUT, merged_prefix, result_prefix, unfinished_prefix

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


class _NothingWhole(Exception):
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


def find_obstacle(folder: Path) -> str | None:
    """Why a result should not go into `folder`, if there is a reason."""
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir():
            return f"{existing} is a file"
        with tempfile.TemporaryFile(dir=existing):
            pass
        if existing == folder and not _receipt(folder) and any(folder.glob("[!.]*")):
            return f"{folder} holds files that are not from an earlier run"
    except OSError as error:
        return f"{folder} can't be written: {error.strerror}"
    return None


def result_prefixes(run: Run, store: Store) -> list[str]:
    """Where the result is: the merged one first, if there is one. An unfinished run has none."""
    if (last := next((each for each in run.attempts if each.end_reason is EndReason.SUCCEEDED), None)) is None:
        return []
    merged = run.job.output.merge and store.get(merged_prefix(last.number) + MANIFEST)
    return [*([merged_prefix(last.number)] if merged else []), result_prefix(last.number)]


def deliver_result(
    database: Database, run: Run, store: Store, folder: Path, *, may_step_aside: bool
) -> tuple[Path, int]:
    """Deliver, and tell the run whose result is replaced. Returns the folder that was filled, and the step.

    With `may_step_aside`, a result that must not replace the one in `folder` goes into a folder beside it.
    """
    from filelock import FileLock

    with FileLock(home() / f"delivery-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]}.lock"):
        earlier = _receipt(folder)
        if may_step_aside and earlier and _outranks(earlier, run):
            is_real = run.rehearsal and not earlier.rehearsal
            aside = folder.with_name(f"{folder.name}-{'rehearsal' if is_real else run.id}")
            return deliver_result(database, run, store, aside, may_step_aside=True)
        step = deliver(run, store, folder)
        if earlier and earlier.run != run.id and database.has(earlier.run):
            is_its_own = Path(database.get(earlier.run).output_dir) == folder
            database.update(earlier.run, lambda stored: stored.but(replaced_by=run.id) if is_its_own else stored)
            news = list(_without_their_base(database, earlier.run, folder))
            database.update(run.id, lambda stored: stored.with_events(*news))
    return folder, step


def local_base_of(run: Run) -> Base | None:
    model = run.workload.model
    if model and model.source == "folder" and run.job.tuning != "full":
        return Base(digest=model.digest, provenance=model.provenance)
    return None


def _without_their_base(database: Database, replaced: str, folder: Path) -> Iterator[BaseReplaced]:
    """Other programs load an adapter's base by its path alone, and would notice nothing."""
    now = provenance_of(folder)
    for run in database.mentioning(replaced):
        base = local_base_of(run) if run.delivered and not (run.replaced_by or run.job.output.merge) else None
        if base and base.provenance and base.provenance.run == replaced and base.differs_from(base.digest, now):
            yield BaseReplaced(at=utc_now(), adapter_dir=run.output_dir, way_back=base.way_back(str(folder)))


def _outranks(earlier: Receipt, run: Run) -> bool:
    """A real result outranks a rehearsal's, and among equals that of the later launch does."""
    if earlier.rehearsal != run.rehearsal:
        return run.rehearsal
    return earlier.finished and earlier.launched_at is not None and earlier.launched_at > run.created_at


def deliver(run: Run, store: Store, folder: Path) -> int:
    """Fill `folder` with the result, or else with the newest checkpoint's weights. Returns its step."""
    finished = result_prefixes(run, store)
    if finished and (last := run.latest and run.latest.heartbeat) and not last.has_result:
        raise NoResult(f"Run {run.id} has left nothing in ORCHESTRATE_OUTPUT_DIR.")
    problem = find_obstacle(folder)
    earlier = None if problem else _receipt(folder)
    if earlier and run.rehearsal and not earlier.rehearsal and earlier.run != run.id:
        problem = f"{folder} holds the result of run {earlier.run}, and this run is a rehearsal"
    elif earlier and earlier.finished and not finished:
        problem = f"{folder} holds the result of run {earlier.run}, and this run is unfinished"
    if problem:
        raise BadInput(Mistake(problem, f"choose a new or empty folder: orchestrate fetch {run.id} --to FOLDER"))
    is_new = not folder.exists()
    try:
        with tempfile.TemporaryDirectory(dir=_made(folder), prefix=".fetching-") as name:
            staging = Path(name)
            if finished:
                step = _download_the_first_whole(store, finished, staging, run.fingerprint)
            else:
                step = _download_the_unfinished(run, store, staging)
            left_out = () if finished else (".orchestrate-",) if run.job.command else _TRAINER_STATE
            paths = files_in(staging).items()
            files = {name: describe(path) for name, path in paths if not name.startswith(left_out) and name != RECEIPT}
            receipt = Receipt(run=run.id, name=run.name, step=step, finished=bool(finished), files=files)
            _move_in(
                staging,
                folder,
                receipt.but(rehearsal=run.rehearsal, launched_at=run.created_at, base=local_base_of(run)),
            )
        return step
    except _NothingWhole as nothing:
        problem = str(nothing)
    except OSError as error:
        problem = f"{folder} can't be written: {error.strerror}"
    if is_new:
        with suppress(OSError):
            folder.rmdir()
    raise OrchestrateError(f"Run {run.id} can't be fetched: {problem}.")


def _download_the_first_whole(store: Store, prefixes: list[str], folder: Path, fingerprint: str) -> int:
    """Returns its step."""
    problem = "it has saved nothing yet"
    for prefix in prefixes:
        try:
            return download_folder(store, prefix, folder, fingerprint).step
        except Damaged as damage:
            problem = f"what it saved is damaged: {damage}"
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
    raise _NothingWhole(problem)


def _download_the_unfinished(run: Run, store: Store, folder: Path) -> int:
    """The newest checkpoint, and beside it what a user's own command had put in its output folder."""
    saved, output = checkpoints(store), folder / CARRIED_OUTPUT
    numbers = [attempt.number for attempt in reversed(run.attempts) if not saved or attempt.number >= saved[0].attempt]
    left = [prefix for prefix in map(unfinished_prefix, numbers) if run.job.command and store.get(prefix + MANIFEST)]
    step = 0
    if saved or not left:
        step = _download_the_first_whole(store, [ref.prefix for ref in saved], folder, run.fingerprint)
    if left:
        shutil.rmtree(output, ignore_errors=True)
        _download_the_first_whole(store, left, _made(output), run.fingerprint)
    for path in output.iterdir() if output.exists() else ():
        if (namesake := folder / path.name).exists():
            namesake.rename(folder / f"{path.name}.checkpoint")
        path.rename(namesake)
    return step


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def run_id_in(folder: Path) -> str | None:
    """The id of the run whose result is in `folder`."""
    return found.run if (found := _receipt(folder)) else None


def _receipt(folder: Path) -> Receipt | None:
    try:
        return Receipt.model_validate_json((folder / RECEIPT).read_bytes())
    except (OSError, ValueError):
        return None


def _move_in(staging: Path, folder: Path, receipt: Receipt) -> None:
    earlier = found.files if (found := _receipt(folder)) else {}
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
    id: str
    dir: str
    step: int
    finished: bool
    """False if the run has not succeeded, and this is its newest checkpoint."""


def fetch_result(database: Database, run: Run, folder: Path) -> Fetched:
    """Deliver to a folder that the user has asked for, and record it if the result was nowhere else."""
    _, step = deliver_result(database, run, open_store(run.store_url), folder, may_step_aside=False)
    finished = run.state == "succeeded"
    if finished and (run.replaced_by or not run.delivered):
        database.update(
            run.id, lambda stored: stored.but(delivered=True, replaced_by=None, output_dir=str(folder), verdict="")
        )
    return Fetched(id=run.id, dir=str(folder), step=step, finished=finished)
