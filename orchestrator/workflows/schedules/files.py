"""The copy of a job's files that a remote controller reads each night."""

import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.base.errors import Mistake, OrchestrateError, quoted
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.job.load import refuse
from orchestrator.job.paths import local_data_files, paths_outside, resolve
from orchestrator.job.rewards import split_custom_reward
from orchestrator.market.accounts import Accounts
from orchestrator.model.folder import model_files
from orchestrator.planning.examine import ExaminedJob
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.manifests import DamagedFolder, delete_folder, describe, download_folder, files_in, upload_files
from orchestrator.submit.bundle import starting_models
from orchestrator.workflows.schedules.record import Schedule, Schedules, StoredFiles


def find_files(trials: Sequence[ExaminedJob]) -> dict[str, Path]:
    """List all local files that a night's jobs read, by their names below a folder that holds them all.

    Raises `BadInput` for a path that would lead nowhere in a copy.
    """
    refuse(dict.fromkeys(mistake for trial in trials for mistake in _find_mistakes(trial)))
    paths = {path for trial in trials for path in _files_of(trial)}
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return {path.relative_to(root).as_posix(): path for path in sorted(paths)}


def upload(files: dict[str, Path], job_file: Path, team_store: str) -> StoredFiles:
    """Copy a job's files into the team's store."""
    name = next(name for name, path in files.items() if path == resolve(job_file.name, job_file.absolute().parent))
    programs = tuple(name for name, path in files.items() if _is_a_program(path))
    prefix = f"controller/files/{secrets.token_hex(8)}/"
    stored = StoredFiles(prefix=prefix, digest=_digest(files), job_file=name, programs=programs)
    upload_files(Accounts().store(team_store), stored.prefix, files, 0, stored.digest)
    return stored


def discard(stored: StoredFiles | None, team_store: str | None) -> None:
    """Delete a copy that no schedule has any longer."""
    if stored and team_store:
        with suppress(StoreUnavailable):
            delete_folder(Accounts().store(team_store), stored.prefix)


def job_file_of(schedule: Schedule, schedules: Schedules, team_store: str | None) -> str:
    """Give the path of a schedule's job file on this computer. A remote schedule's files are downloaded once."""
    stored = schedule.files
    if stored is None or team_store is None:
        return schedule.job_file
    cache = home() / "schedule-files"
    cache.mkdir(exist_ok=True)
    wanted = {other.files.digest for other in schedules.all() if other.files}
    for old in cache.glob("[!.]*"):
        if old.name not in wanted:
            shutil.rmtree(old, ignore_errors=True)
    folder = cache / stored.digest
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=cache, prefix=".") as scratch:
            copy = Path(scratch, "copy")
            copy.mkdir()
            try:
                download_folder(Accounts().store(team_store), stored.prefix, copy, stored.digest)
                for name, path in files_in(copy).items():
                    path.chmod(0o700 if name in stored.programs else 0o600)
                # The schedule's record is the controller's own, and the manifest anyone's who can write the store.
                if _digest(files_in(copy)) != stored.digest:
                    raise DamagedFolder("they are not those that were sent")
            except DamagedFolder as damage:
                problem = f"The files of schedule {schedule.name} are damaged in the store: {damage}."
                raise OrchestrateError(f"{problem} Add it again with --replace.") from None
            with suppress(OSError):  # Another process has been faster.
                copy.rename(folder)
    return str(folder / stored.job_file)


def _files_of(trial: ExaminedJob) -> Iterator[Path]:
    source, job = trial.source, trial.source.job
    yield resolve(source.path.name, source.folder)
    yield from (Path(os.path.normpath(path)) for path in trial.code.files.values())
    yield from local_data_files(job, source.folder)
    for typed in filter(None, (job.model, job.chat_template)):
        path = resolve(typed, source.folder)
        if path.is_dir():
            yield from model_files(path).values()
        elif path.is_file():
            yield path


def _find_mistakes(trial: ExaminedJob) -> Iterator[Mistake]:
    source, job = trial.source, trial.source.job
    file = str(source.path)
    rewards = [parts[0] for parts in map(split_custom_reward, job.grpo.rewards + job.evaluation.scorers) if parts]
    named = (*rewards, *job.evaluation.tasks, *job.include)
    absolute = [typed for typed in named if Path(typed).expanduser().is_absolute()]
    for typed in (*paths_outside(job, source.folder, Path(source.folder.anchor)), *absolute):
        problem = f"{quoted(typed, 200)} would lead nowhere on the remote controller"
        yield Mistake(problem, "name it relative to the job file, or pass --here", file)
    models = starting_models(trial.workload)
    if len(models) > 1 and models[0].source == "folder" and models[1].source != "run":
        problem = "is an adapter whose base is a folder on this computer"
        yield source.mistake("model", problem, "start from a merged model, or pass --here")
    if Masker(os.environ, job.secrets).finds_a_secret_in(source.path):
        yield Mistake("holds a secret, which would be stored with the schedule", "remove it", file)


def _digest(files: dict[str, Path]) -> str:
    entries = sorted((name, describe(path).sha256, _is_a_program(path)) for name, path in files.items())
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def _is_a_program(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IXUSR)
