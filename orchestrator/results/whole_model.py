"""Gets a finished run's result onto this computer as a whole model, which a converter or a server can load."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from orchestrator.base.errors import NEEDS_TRAIN_EXTRA, BadInput, Mistake, OrchestrateError
from orchestrator.base.masking import Masker
from orchestrator.model.lookup import find_replaced
from orchestrator.results.delivery import result_prefixes
from orchestrator.results.merging import merge_command
from orchestrator.run.missing_files import require_files
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.manifests import download_folder
from orchestrator.store.records import Task
from orchestrator.store.run_store import MODEL, RunStore


def require_trained_model(run: Run) -> None:
    """Raise `BadInput` unless our trainer has finished the run, and its files are there."""
    require_files(run)
    if run.job.command:
        fix = f"get its files with `orchestrate fetch {run.id}`"
        raise BadInput(Mistake(f"run {run.id} is a command of your own, whose result may be anything", fix))
    if run.workload.evaluates:
        raise BadInput(
            Mistake(f"run {run.id} is an evaluation, and has no model", f"name run {run.workload.evaluates}")
        )
    if run.state != "succeeded":
        raise BadInput(Mistake(f"run {run.id} has not succeeded", f"see `orchestrate status {run.id}`"))


def require_train_extra(work: str) -> None:
    if not find_spec("peft"):
        raise BadInput(Mistake(f"{work} on this machine needs the train extra", NEEDS_TRAIN_EXTRA.fix))


def get_whole_model(run: Run, store: Store, scratch: Path) -> Path:
    """Download the result into `scratch`, and merge it there if it is an adapter. Raises `DamagedFolder`."""
    result = scratch / "result"
    download_folder(store, result_prefixes(run, store)[0], result, run.fingerprint)
    if not (result / "adapter_config.json").exists():
        return result
    return merge_here(run, store, result, scratch)


def merge_here(run: Run, store: Store, result: Path, scratch: Path) -> Path:
    """Merge the adapter in `result` into its base, and return the folder in `scratch` that holds the model."""
    require_train_extra("merging")
    task = RunStore(store).task()
    merged = scratch / "merged"
    command = merge_command(task, get_base_model(run, task, store, scratch), result, merged)
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        raise OrchestrateError(f"The merge ended with status {process.returncode}: {last_line(run, process.stderr)}")
    return merged


def last_line(run: Run, output: str) -> str:
    """Give the line with which a program has failed, without the run's secrets."""
    return Masker(os.environ, run.job.secrets)(output.strip().rpartition("\n")[2])


def get_base_model(run: Run, task: Task, store: Store, scratch: Path) -> str:
    """Return the Hub id or folder of the model that the run was trained on. One in the bundle is downloaded."""
    if task.model_in_bundle:
        download_folder(store, MODEL, scratch / "base", run.fingerprint)
        return str(scratch / "base")
    require_unchanged_base(run, task)
    return task.model


def require_unchanged_base(run: Run, task: Task) -> None:
    """Raise `BadInput` if the run started from a folder that no longer holds that model."""
    model = run.workload.model
    replaced = find_replaced(model) if model else None
    if replaced:
        problem = f"{task.model} has changed since run {run.id} was trained on it"
        raise BadInput(Mistake(problem, replaced.way_back(task.model)))
