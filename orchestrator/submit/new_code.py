"""Gives a run that is resumed the user's mended code, in place of that which it was launched with.

The machines of every release read the code under one key. So that key is overwritten, and what it held is kept.
"""

import io
import zipfile
from typing import NamedTuple

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.job.load import refuse
from orchestrator.job.user_code import UserCode
from orchestrator.planning.checks.job import check_job
from orchestrator.run.explanation import relaunch
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.run_store import USER_CODE, RunStore, earlier_code_key
from orchestrator.submit.bundle import work_key, zip_files
from orchestrator.submit.preflight import find_changes


class NewCode(NamedTuple):
    """The user's code as it is now, and how it differs from the run's."""

    code: UserCode
    changed_files: tuple[str, ...]
    work_key: str | None


def find_new_code(run: Run, store: Store) -> NewCode:
    """Check the code that is on this computer now. Raises `BadInput` if more than the code has changed, or nothing."""
    changes = find_changes(run, store)
    examined = changes.examined
    if examined is None:
        problem = f"the job file that run {run.id} was launched from can't be used here"
        fix = "resume it on the computer and in the folder of its launch, or leave the option out"
        raise BadInput([*changes.mistakes, Mistake(problem, fix, "--new-code")])
    refuse(changes.but_for_the_code(run))
    code = examined.code
    task = RunStore(store).task()
    has_moved = (task.scorers, task.harness_tasks) != (code.scorers, code.tasks)
    if not task.has_user_code or has_moved or (task.rewards and task.rewards != code.rewards):
        problem = "has no code of yours" if not task.has_user_code else "has its reward files in other places"
        raise BadInput(Mistake(f"run {run.id} {problem}", f"start a new run with `{relaunch(run)}`", "--new-code"))
    stored = _read_files(store.get(USER_CODE) or b"")
    current = {name: path.read_bytes() for name, path in code.files.items()}
    changed = tuple(name for name in sorted({*stored, *current}) if stored.get(name) != current.get(name))
    if not changed:
        raise BadInput(Mistake(f"the code is as run {run.id} has it", "save your edit, or leave it out", "--new-code"))
    refuse(finding.mistake for finding in check_job(examined).errors)
    key = work_key(examined.workload, code, examined.source.path) if run.work_key else None
    return NewCode(code, changed, key)


def store_new_code(run: Run, store: Store, code: UserCode) -> None:
    """Put the new code where machines read it, once the run's present code is kept beside it."""
    store.copy_from(store, {USER_CODE: earlier_code_key(run.workload.code_fingerprint)})
    store.put(USER_CODE, zip_files(code.files))


def restore_recorded_code(run: Run, store: Store) -> None:
    """Undo a change of code that reached the store, and was cut off before the run's record had it."""
    kept = store.get(earlier_code_key(run.workload.code_fingerprint)) if run.workload.code_fingerprint else None
    if kept:
        store.put(USER_CODE, kept)


def _read_files(archive: bytes) -> dict[str, bytes]:
    if not archive:
        return {}
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        return {name: files.read(name) for name in files.namelist()}
