"""Makes the machine ready to train: packages, the bundle's files, and the user's set-up."""

import os
import shutil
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
    gpus_to_use,
)
from orchestrator_training.agent.packages import InstallFailed, training_pythons
from orchestrator_training.agent.processes import AttemptStopped, CommandRunner
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.channel import AttemptSpec, Ended

_DEFAULTS = {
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
    spec: AttemptSpec
    python: str | None
    environment: dict[str, str]


def prepare(
    store: Store, spec: AttemptSpec, reporter: Reporter, commands: CommandRunner, *, rented: bool
) -> PreparedMachine:
    """Raises `Stopped` if training can't begin."""
    job = spec.task.job
    spec.user_code.mkdir(parents=True, exist_ok=True)
    if fault := _host_fault(spec, rented):
        raise AttemptStopped(Ended(reason=EndReason.HOST_FAULT, evidence=fault))
    if rented or job.setup or spec.assignment.engine != "trl":
        reporter.update(phase="installing")
    try:
        pythons = training_pythons(spec, commands, rented=rented)
    except InstallFailed as error:
        raise AttemptStopped(Ended(reason=EndReason.NEVER_STARTED, evidence=f"{error}\n{reporter.tail()}")) from None
    environment = _environment(spec, pythons)
    if spec.task.has_user_code:
        _fetch(store, USER_CODE, archive := spec.folder / "user.zip")
        _unpack(archive, spec.user_code)
    kills = count_oom_kills()
    if job.setup and (status := commands.run(shell_command(job.setup), spec.user_code, environment)):
        raise AttemptStopped(
            explain_exit(
                "setup", status, said=None, stop=None, last_lines=reporter.tail(), oom_killed=count_oom_kills() > kills
            )
        )
    reporter.update(phase="restoring")
    spec = spec if job.command else _fetch_model_and_rows(store, spec, rented)
    return PreparedMachine(spec, next(iter(pythons), None), environment)


def shell_command(command: str) -> list[str]:
    """One that fails if any part of the command does, also in front of a `| tee`."""
    return [bash, "-eo", "pipefail", "-c", command] if (bash := shutil.which("bash")) else ["/bin/sh", "-ec", command]


def _host_fault(spec: AttemptSpec, rented: bool) -> str | None:
    task, assignment = spec.task, spec.assignment
    if not assignment.on_cpu and (fault := find_gpu_fault(assignment, {**os.environ, **task.job.env})):
        return fault
    from_hub = task.model and not (task.model_digest or task.model_in_bundle)
    return find_network_fault(task) if rented and from_hub and assignment.checks_speed else None


def _fetch_model_and_rows(store: Store, spec: AttemptSpec, rented: bool) -> AttemptSpec:
    task = spec.task
    if rented and task.model_in_bundle:
        spec = spec.but(model_folder=spec.folder / "model")
        with_retries(partial(download_folder, store, MODEL, spec.folder / "model", task.fingerprint))
    elif task.model_digest and not (Path(task.model).is_dir() and folder_digest(Path(task.model)) == task.model_digest):
        evidence = f"the model in {task.model} has changed since the launch; put it back, or launch a new run"
        raise AttemptStopped(Ended(reason=EndReason.USER_ERROR, evidence=evidence))
    if task.adapter and task.adapter.in_bundle:
        with_retries(partial(download_folder, store, ADAPTER, spec.starting_adapter, task.fingerprint))
    for name in ("train", "eval", *(["regression"] if task.job.evaluation.regression else [])):
        _fetch(store, split_key(name), spec.split(name))
    return spec


def _fetch(store: Store, key: str, path: Path) -> None:
    if not with_retries(partial(store.get_file, key, path)):
        raise StoreUnavailable(f"{key} is missing from the store")


def _unpack(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            Path(archive.extract(entry, folder)).chmod(0o755 if entry.external_attr >> 16 & 0o100 else 0o644)


def _environment(spec: AttemptSpec, pythons: list[str]) -> dict[str, str]:
    task, assignment = spec.task, spec.assignment
    defaults = {**_DEFAULTS, "WANDB_RUN_ID": task.run_id}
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
        "CUDA_VISIBLE_DEVICES": "" if assignment.on_cpu else gpus_to_use(assignment, environment),
        "ORCHESTRATE_ATTEMPT": str(assignment.attempt),
        "ORCHESTRATE_GPU_COUNT": str(assignment.gpus),
        "ORCHESTRATE_RUN_ID": task.run_id,
    }
