"""Makes the machine ready to train: packages, the bundle's files, and the user's set-up."""

import os
import stat
import sys
import threading
import zipfile
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.model.folder import folder_digest
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.manifests import download_folder
from orchestrator.store.records import EndReason
from orchestrator.store.run_store import ADAPTER, EVALUATED, MODEL, USER_CODE, split_key
from orchestrator_training.agent.compiler import find_compiler_fault, install_compiler
from orchestrator_training.agent.driver import find_driver_fault
from orchestrator_training.agent.exits import explain_exit
from orchestrator_training.agent.host import (
    count_oom_kills,
    count_usable_cpus,
    find_gpu_fault,
    find_network_fault,
    visible_devices,
)
from orchestrator_training.agent.packages import InstallFailed, training_pythons
from orchestrator_training.agent.processes import AttemptStopped, ChildProcess, CommandRunner, shell_command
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
    # That sampler is compiled on first use, with an nvcc that the image lacks.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "WANDB_RESUME": "allow",
}
_CHOOSE_OTHER_FILES = {"cache_dir", "gguf_file", "subfolder", "use_safetensors", "variant"}
_CHECK_DEVICES = """\
import pathlib, sys
from orchestrator_training.trainer.device import check_devices
from orchestrator_training.trainer.errors import BadHost
try:
    check_devices(int(sys.argv[1]), 0)
except BadHost as fault:
    pathlib.Path(sys.argv[2]).write_text(str(fault))
"""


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
    _blame_the_host(_find_host_fault(spec, rented))
    if rented or job.setup or job.evaluation.tasks or spec.assignment.engine != "trl":
        reporter.update(phase="installing")
    # The job's set-up may be what brings a compiler, so the verdict and the download then wait for it.
    compiler_fault = _mend_compiler(spec, commands, rented)
    if not job.setup:
        _blame_the_host(compiler_fault)
    download = _start_download(spec, reporter) if rented and not compiler_fault else None
    bundled_model = _start_bundle_download(store, spec) if _needs_the_bundled_model(spec, rented) else None
    try:
        prepared = _install(store, spec, reporter, commands, rented)
        if compiler_fault:
            _blame_the_host(find_compiler_fault(spec.folder, prepared.environment))
        if download:
            reporter.update(phase="downloading")
            if download.process.poll() is None:
                _try_the_gpu(prepared, commands)
            commands.wait(download)
    finally:
        if download:
            download.kill()
    if bundled_model:
        reporter.update(phase="downloading")
        prepared = prepared._replace(spec=spec.but(model_folder=bundled_model.result()))
    reporter.update(phase="restoring")
    if not job.command:
        _fetch_adapter_and_rows(store, prepared.spec)
    return prepared


def _install(
    store: Store, spec: AttemptSpec, reporter: Reporter, commands: CommandRunner, rented: bool
) -> PreparedMachine:
    """Install the trainer's packages, unpack the user's code, and run the job's set-up."""
    job = spec.task.job
    try:
        pythons = training_pythons(spec, commands, rented=rented)
    except InstallFailed as error:
        raise AttemptStopped(Ended(reason=EndReason.NEVER_STARTED, evidence=f"{error}\n{reporter.tail()}")) from None
    environment = make_environment(spec, pythons)
    commands.share_environment(environment)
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
    python = pythons[0] if pythons else sys.executable
    return PreparedMachine(spec, python, environment)


def _blame_the_host(fault: str | None) -> None:
    if fault:
        raise AttemptStopped(Ended(reason=EndReason.HOST_FAULT, evidence=fault))


def _find_host_fault(spec: AttemptSpec, rented: bool) -> str | None:
    task = spec.task
    if not spec.assignment.on_cpu:
        fault = find_gpu_fault(spec.assignment, {**os.environ, **task.job.env})
        has_its_own_packages = task.job.command and task.job.image
        if not fault and rented and not has_its_own_packages:
            fault = _find_driver_fault(spec)
        if fault:
            return fault
    if rented and _needs_the_hub(spec) and spec.assignment.checks_speed:
        return find_network_fault(task)
    return None


def _find_driver_fault(spec: AttemptSpec) -> str | None:
    """A provider's next machine is likely to have the same driver, so a vLLM that was only chosen fails to start."""
    fault = find_driver_fault(vllm=spec.assignment.vllm)
    if fault and not spec.task.job.uses_vllm and not find_driver_fault(vllm=False):
        raise AttemptStopped(Ended(reason=EndReason.NEVER_STARTED, evidence=fault))
    return fault


def _mend_compiler(spec: AttemptSpec, commands: CommandRunner, rented: bool) -> str | None:
    """Say what keeps Triton from compiling, after trying to install it. The user's own computer is left as it is."""
    if spec.assignment.on_cpu or spec.task.job.command:
        return None
    environment = make_environment(spec, [])
    fault = find_compiler_fault(spec.folder, environment)
    if not (fault and rented):
        return fault
    install_compiler(spec.folder, environment, commands)
    return find_compiler_fault(spec.folder, environment)


def _needs_the_hub(spec: AttemptSpec) -> bool:
    """Whether the model is on the Hub, and no earlier trial has brought it to this machine."""
    task = spec.task
    return bool(task.model) and not (task.model_digest or task.model_in_bundle or spec.assignment.rented_at)


def _start_download(spec: AttemptSpec, reporter: Reporter) -> ChildProcess | None:
    """Begin to download a model of the Hub, unless the job has options that make the trainer load other files."""
    task = spec.task
    load_options: Any = task.job.train.args.get("model_init_kwargs") or {}
    if task.job.command or not _needs_the_hub(spec) or _CHOOSE_OTHER_FILES & set(load_options):
        return None
    command = [sys.executable, "-P", "-m", "orchestrator_training.agent.download", task.model]
    if task.revision:
        command.append(task.revision)
    return ChildProcess(command, spec.folder, make_environment(spec, []), reporter.log)


def _try_the_gpu(prepared: PreparedMachine, commands: CommandRunner) -> None:
    """Run the trainer's check of the GPU now, so that a bad one is not found only once the download is over."""
    spec = prepared.spec
    if spec.assignment.on_cpu:
        return
    verdict = spec.folder / "gpu-fault"
    command = [prepared.python, "-P", "-c", _CHECK_DEVICES, str(spec.assignment.gpus), str(verdict)]
    commands.run(command, spec.folder, prepared.environment)
    if verdict.exists():
        _blame_the_host(verdict.read_text())


def _needs_the_bundled_model(spec: AttemptSpec, rented: bool) -> bool:
    """The user's own computer has a folder's model at hand, and never a run's."""
    task = spec.task
    return task.model_in_bundle and (rented or not _has_digest(Path(task.model), task.model_digest))


def _start_bundle_download(store: Store, spec: AttemptSpec) -> Future[Path]:
    """Begin to download the bundle's model. It is kept beside the attempt's folder, where a later trial finds it."""
    folder = spec.folder.parent / f"model-{spec.task.model_digest[:12]}"
    ready = folder.with_suffix(".ready")
    result: Future[Path] = Future()

    def download() -> None:
        try:
            if not ready.exists():
                with_retries(partial(download_folder, store, MODEL, folder, spec.task.fingerprint))
                ready.touch()
        except Exception as error:
            result.set_exception(error)
        else:
            result.set_result(folder)

    threading.Thread(target=download, daemon=True).start()
    return result


def _fetch_adapter_and_rows(store: Store, spec: AttemptSpec) -> None:
    """Download the bundle's adapter and rows, and make sure that a model on this computer is the one of the launch."""
    task = spec.task
    if task.model_digest and not spec.model_folder and not _has_digest(Path(task.model), task.model_digest):
        evidence = f"the model in {task.model} has changed since the launch; put it back, or launch a new run"
        raise AttemptStopped(Ended(reason=EndReason.USER_ERROR, evidence=evidence))
    if task.adapter and task.adapter.in_bundle:
        with_retries(partial(download_folder, store, ADAPTER, spec.starting_adapter, task.fingerprint))
    splits = ["train", "eval"]
    if task.evaluates:
        with_retries(partial(download_folder, store, EVALUATED, spec.evaluated, task.fingerprint))
        splits = ["eval"]
    if task.job.evaluation.regression:
        splits.append("regression")
    for split in splits:
        _fetch(store, split_key(split), spec.split(split))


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


def make_environment(spec: AttemptSpec, pythons: list[str]) -> dict[str, str]:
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
