"""Makes the machine ready to train: packages, the bundle's files, and the user's set-up."""

import os
import stat
import sys
import zipfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from orchestrator.model.folder import folder_digest
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.manifests import download_folder
from orchestrator.store.records import EndReason
from orchestrator.store.run_store import ADAPTER, MODEL, USER_CODE, split_key
from orchestrator_training.agent.exits import explain_exit
from orchestrator_training.agent.host import (
    count_oom_kills,
    count_usable_cpus,
    find_gpu_fault,
    find_network_fault,
    visible_devices,
)
from orchestrator_training.agent.packages import InstallFailed, training_pythons
from orchestrator_training.agent.processes import AttemptStopped, CommandRunner, shell_command
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.channel import AttemptSpec, Ended

_DEFAULT_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_RESUME": "allow",
}


class PreparedMachine(NamedTuple):
    """What a trainer is started with."""

    spec: AttemptSpec
    python: str
    environment: dict[str, str]


def prepare(
    store: Store, spec: AttemptSpec, reporter: Reporter, commands: CommandRunner, *, rented: bool
) -> PreparedMachine:
    """Check the machine, and install and fetch what training needs. Raises `AttemptStopped` if it can't begin."""
    job = spec.task.job
    spec.user_code.mkdir(parents=True, exist_ok=True)
    fault = _find_host_fault(spec, rented)
    if fault:
        raise AttemptStopped(Ended(reason=EndReason.HOST_FAULT, evidence=fault))
    if rented or job.setup or spec.assignment.engine != "trl":
        reporter.update(phase="installing")
    try:
        pythons = training_pythons(spec, commands, rented=rented)
    except InstallFailed as error:
        raise AttemptStopped(Ended(reason=EndReason.NEVER_STARTED, evidence=f"{error}\n{reporter.tail()}")) from None
    environment = _make_environment(spec, pythons)
    if spec.task.has_user_code:
        archive = spec.folder / "user.zip"
        _fetch(store, USER_CODE, archive)
        _unpack(archive, spec.user_code)
    if job.setup:
        oom_kills_before = count_oom_kills()
        status = commands.run(shell_command(job.setup), spec.user_code, environment)
        if status:
            oom_killed = count_oom_kills() > oom_kills_before
            raise AttemptStopped(
                explain_exit("setup", status, said=None, stop=None, last_lines=reporter.tail(), oom_killed=oom_killed)
            )
    reporter.update(phase="restoring")
    if not job.command:
        spec = _fetch_model_and_rows(store, spec, rented)
    python = pythons[0] if pythons else sys.executable
    return PreparedMachine(spec, python, environment)


def _find_host_fault(spec: AttemptSpec, rented: bool) -> str | None:
    task = spec.task
    if not spec.assignment.on_cpu:
        fault = find_gpu_fault(spec.assignment, {**os.environ, **task.job.env})
        if fault:
            return fault
    is_from_hub = task.model and not (task.model_digest or task.model_in_bundle)
    if rented and is_from_hub and spec.assignment.checks_speed:
        return find_network_fault(task)
    return None


def _fetch_model_and_rows(store: Store, spec: AttemptSpec, rented: bool) -> AttemptSpec:
    """Download the bundle's model, adapter and rows. Returns the spec with the model's folder, if one came."""
    task = spec.task
    if rented and task.model_in_bundle:
        model_folder = spec.folder / "model"
        with_retries(partial(download_folder, store, MODEL, model_folder, task.fingerprint))
        spec = spec.but(model_folder=model_folder)
    elif task.model_digest and not _has_digest(Path(task.model), task.model_digest):
        evidence = f"the model in {task.model} has changed since the launch; put it back, or launch a new run"
        raise AttemptStopped(Ended(reason=EndReason.USER_ERROR, evidence=evidence))
    if task.adapter and task.adapter.in_bundle:
        with_retries(partial(download_folder, store, ADAPTER, spec.starting_adapter, task.fingerprint))
    splits = ["train", "eval"]
    if task.job.evaluation.regression:
        splits.append("regression")
    for split in splits:
        _fetch(store, split_key(split), spec.split(split))
    return spec


def _has_digest(folder: Path, digest: str) -> bool:
    return folder.is_dir() and folder_digest(folder) == digest


def _fetch(store: Store, key: str, path: Path) -> None:
    if not with_retries(partial(store.get_file, key, path)):
        raise StoreUnavailable(f"{key} is missing from the store")


def _unpack(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            extracted = Path(archive.extract(entry, folder))
            stored_mode = entry.external_attr >> 16
            extracted.chmod(0o755 if stored_mode & stat.S_IXUSR else 0o644)


def _make_environment(spec: AttemptSpec, pythons: list[str]) -> dict[str, str]:
    """Our defaults, then the machine's variables, then the job's, and last those that no job may change."""
    task = spec.task
    assignment = spec.assignment
    defaults = {**_DEFAULT_VARIABLES, "WANDB_RUN_ID": task.run_id}
    if not assignment.vllm:  # Its memory pool can't use expandable segments.
        defaults["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    cpus = count_usable_cpus()
    if cpus < (os.cpu_count() or 1) or assignment.gpus > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, cpus // assignment.gpus))
    if not assignment.on_cpu:
        defaults["UNSLOTH_DISABLE_CPU_FALLBACK"] = "1"
    environment = defaults | dict(os.environ)
    for python in reversed(pythons):
        environment["PATH"] = f"{Path(python).parent}{os.pathsep}{environment.get('PATH', os.defpath)}"
        environment["VIRTUAL_ENV"] = str(Path(python).parents[1])
    environment |= task.job.env
    if "PYTHONPATH" in task.job.env:
        environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
    # With more GPUs in sight than were planned for, the Trainer would multiply the batch size.
    return environment | {
        "CUDA_VISIBLE_DEVICES": "" if assignment.on_cpu else visible_devices(assignment, environment),
        "ORCHESTRATE_ATTEMPT": str(assignment.attempt),
        "ORCHESTRATE_GPU_COUNT": str(assignment.gpus),
        "ORCHESTRATE_RUN_ID": task.run_id,
    }
