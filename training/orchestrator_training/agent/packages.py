"""Finds or makes the Python environment that trains."""

import hashlib
import os
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from orchestrator.job.trackers import reporting_packages
from orchestrator.model.support import engine_support, model_support
from orchestrator_training.agent.driver import CUDA_12_BACKEND, read_old_driver
from orchestrator_training.agent.processes import CommandRunner
from orchestrator_training.boot import PYTHON, find_uv, unmet
from orchestrator_training.channel import AttemptSpec

REQUIREMENTS = Path(__file__).parents[1] / "requirements"

# Makes a second environment see the first one's packages, and gives it the launchers that scripts start with.
_OVERLAY = """\
import pathlib, site, sys, sysconfig, venv
top = pathlib.Path(sys.argv[1])
venv.create(top, symlinks=True)
packages = pathlib.Path(sysconfig.get_path("purelib", "venv", {"base": str(top)}))
(packages / "below.pth").write_text("".join(f"import site; site.addsitedir({p!r})\\n" for p in site.getsitepackages()))
modules = {"pip": "pip", "pip3": "pip", "torchrun": "torch.distributed.run"}
for name, module in {**modules, "accelerate": "accelerate.commands.accelerate_cli"}.items():
    (top / "bin" / name).write_text(f'#!/bin/sh\\nexec "$(dirname "$0")/python" -m {module} "$@"\\n')
    (top / "bin" / name).chmod(0o755)
"""


class InstallFailed(Exception):
    """A command that installs packages has failed. Its output is in the log."""


def training_pythons(spec: AttemptSpec, commands: CommandRunner, *, rented: bool) -> list[str]:
    """Install what is missing, and return the Python that trains, followed by any that it builds on.

    The list is empty if a user's own command is to use what its image or this computer has.
    """
    job = spec.task.job
    if job.command and rented and job.image:
        return []
    if job.command and not rented and not find_spec("torch"):
        return []
    pinned = _pinned_python(spec, commands, rented)
    extras = [name for name in reporting_packages(job) if rented and not find_spec(name)]
    model_pins = _pins_for_model(spec, rented)
    harness = _harness_pins(spec, pinned)
    if not (job.setup or extras or model_pins or harness):
        return [pinned]
    # What the user installs must not change the packages under the agent, or those of the user's own computer.
    overlay = spec.folder / "venv"
    _run_installer([pinned, "-c", _OVERLAY, str(overlay)], spec, commands)
    python = str(overlay / "bin" / "python")
    has_pip = subprocess.run([python, "-c", "import pip"], capture_output=True, check=False).returncode == 0
    if not has_pip:
        extras.append("pip")
    if extras:
        _run_uv(["pip", "install", "-q", "--python", python, *extras], spec, commands)
    if model_pins:
        # uv does not see the packages below, and would install a second torch for these.
        _run_uv(["pip", "install", "-q", "--python", python, "--no-deps", *model_pins, *_backend()], spec, commands)
    if harness:
        commands.log("Installing lm-evaluation-harness.")
        _run_uv(["pip", "install", "-q", "--python", python, "--no-deps", *harness], spec, commands)
    return [python, pinned]


def _harness_pins(spec: AttemptSpec, python: str) -> list[str]:
    """List the packages of lm-evaluation-harness that `python` lacks, if the job has tasks for it."""
    if not spec.task.job.evaluation.tasks:
        return []
    pins = (REQUIREMENTS / "lm-eval.txt").read_text().split()
    if python == sys.executable:
        return unmet(pins)
    stack = (REQUIREMENTS / f"{spec.assignment.stack}.txt").read_text().split()
    present = {pin.partition("==")[0] for pin in stack}
    return [pin for pin in pins if pin.partition("==")[0] not in present]


def _pins_for_model(spec: AttemptSpec, rented: bool) -> list[str]:
    """List the pinned packages that this type of model needs, or is much faster with, and that its engine lacks."""
    assignment = spec.assignment
    if assignment.engine == "trl" and not rented:
        return []
    support = model_support(assignment.engine, spec.task.model_type)
    names = list(support.needs)
    # Unsloth has a copy of fla. In other precisions, as on a T4, transformers' own code is the safer choice.
    if "fla" in support.kernels and assignment.engine == "trl" and assignment.precision == "bf16":
        names.append("fla")
    pins = (pin for name in names for pin in (REQUIREMENTS / f"{name}.txt").read_text().split())
    return [pin for pin in pins if pin.partition("==")[0] not in engine_support(assignment.engine).packages]


def _pinned_python(spec: AttemptSpec, commands: CommandRunner, rented: bool) -> str:
    """Find or make a Python that has the pinned packages of the attempt's engine."""
    engine = spec.assignment.engine
    vllm = spec.assignment.vllm
    unsloth_python = os.environ.get("ORCHESTRATE_UNSLOTH_PYTHON")
    if engine == "unsloth" and unsloth_python:
        return unsloth_python
    # On the user's own computer, TRL is used in whatever version is there.
    if engine == "trl" and not rented and (not vllm or find_spec("vllm")):
        return sys.executable
    stack = spec.assignment.stack
    requirements = REQUIREMENTS / f"{stack}.txt"
    missing = unmet(requirements.read_text().split())
    is_usable = not (rented and _has_torch_beyond_the_driver())
    if is_usable and not missing:
        return sys.executable
    if is_usable and rented and stack == "trl":
        commands.log(f"Installing {len(missing)} packages. A prebuilt `image` skips this.")
        _install_requirements(sys.executable, requirements, spec, commands)
        return sys.executable
    # Unsloth and vLLM pin versions that the agent's own packages have outgrown, and two builds of torch don't mix.
    digest = hashlib.sha256(requirements.read_bytes()).hexdigest()
    parent = spec.folder.parent if rented else _engines_folder()
    folder = parent / f"{stack}-{digest[:12]}"
    python = str(folder / "bin" / "python")
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            commands.log(f"Installing {stack} into an environment of its own.")
            _run_uv(["venv", "-q", "--clear", "-p", PYTHON, str(folder)], spec, commands)
            _install_requirements(python, requirements, spec, commands)
            (folder / "ready").touch()
    return python


def _engines_folder() -> Path:
    from orchestrator.base.home import home

    folder = home() / "engines"
    folder.mkdir(exist_ok=True)
    return folder


def _install_requirements(python: str, requirements: Path, spec: AttemptSpec, commands: CommandRunner) -> None:
    arguments = ["pip", "install", "-q", "--python", python, "--break-system-packages"]
    arguments += ["--requirements", str(requirements), "--excludes", str(REQUIREMENTS / "excluded.txt")]
    _run_uv([*arguments, *_backend()], spec, commands)


def _backend() -> list[str]:
    """Give uv's options for the build of torch's packages that this machine's driver can run."""
    return ["--torch-backend", CUDA_12_BACKEND] if read_old_driver() else []


def _run_uv(arguments: list[str], spec: AttemptSpec, commands: CommandRunner) -> None:
    _run_installer([find_uv(spec.folder.parent), *arguments], spec, commands)


def _run_installer(command: list[str], spec: AttemptSpec, commands: CommandRunner) -> None:
    status = commands.run(command, spec.folder)
    if status:
        raise InstallFailed("the trainer's packages could not be installed")


def _has_torch_beyond_the_driver() -> bool:
    """Whether the image came with a build of torch that this machine's driver is too old for."""
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return False
    return "+cu12" not in version and read_old_driver() is not None
