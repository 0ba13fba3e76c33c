"""Finds or makes the Python environment that trains."""

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from orchestrator.job.trackers import reporting_packages
from orchestrator_training.agent.processes import CommandRunner
from orchestrator_training.boot import PYTHON, find_uv, unmet
from orchestrator_training.channel import AttemptSpec

REQUIREMENTS = Path(__file__).parents[1] / "requirements"
CUDA_13_DRIVER = 580
"""The pinned torch, as PyPI has it, is built for CUDA 13."""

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
    pass


def training_pythons(spec: AttemptSpec, commands: CommandRunner, *, rented: bool) -> list[str]:
    """The one to use, then any that it builds on. None if a command is to use what its image or this computer has."""
    job = spec.task.job
    if job.command and (job.image if rented else not find_spec("torch")):
        return []
    pinned = _pinned(spec, commands, rented)
    extras = [name for name in reporting_packages(job) if rented and not find_spec(name)]
    if not (job.setup or extras):
        return [pinned]
    # What the user installs must not change the packages under the agent, or those of the user's own computer.
    overlay = spec.folder / "venv"
    _install([pinned, "-c", _OVERLAY, str(overlay)], spec, commands)
    python = str(overlay / "bin" / "python")
    if subprocess.run([python, "-c", "import pip"], capture_output=True, check=False).returncode:
        extras.append("pip")
    if extras:
        _install([find_uv(spec.folder.parent), "pip", "install", "-q", "--python", python, *extras], spec, commands)
    return [python, pinned]


def _pinned(spec: AttemptSpec, commands: CommandRunner, rented: bool) -> str:
    engine, vllm = spec.assignment.engine, spec.assignment.vllm
    if engine == "unsloth" and (own := os.environ.get("ORCHESTRATE_UNSLOTH_PYTHON")):
        return own
    requirements = REQUIREMENTS / f"{engine}{'-vllm' * vllm}.txt"
    takes_what_is_here = engine == "trl" and not rented and (not vllm or find_spec("vllm"))
    if takes_what_is_here or not (missing := unmet(requirements.read_text().split())):
        return sys.executable
    if rented and requirements.stem == "trl":
        commands.log(f"Installing {len(missing)} packages. A prebuilt `image` skips this.")
        _install_into(sys.executable, requirements, spec, commands)
        return sys.executable
    # Unsloth and vLLM pin versions that the agent's own packages have outgrown.
    name = f"{requirements.stem}-{hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]}"
    folder = (spec.folder.parent if rented else _engines()) / name
    python = str(folder / "bin" / "python")
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            commands.log(f"Installing {requirements.stem} into an environment of its own.")
            _install([find_uv(spec.folder.parent), "venv", "-q", "--clear", "-p", PYTHON, str(folder)], spec, commands)
            _install_into(python, requirements, spec, commands)
            (folder / "ready").touch()
    return python


def _engines() -> Path:
    from orchestrator.base.home import home

    (folder := home() / "engines").mkdir(exist_ok=True)
    return folder


def _install_into(python: str, requirements: Path, spec: AttemptSpec, commands: CommandRunner) -> None:
    command = [find_uv(spec.folder.parent), "pip", "install", "-q", "--python", python, "--break-system-packages"]
    command += ["--requirements", str(requirements), *(["--torch-backend", "auto"] if _driver_is_old() else [])]
    _install(command, spec, commands)


def _install(command: list[str], spec: AttemptSpec, commands: CommandRunner) -> None:
    if commands.run(command, spec.folder):
        raise InstallFailed("the trainer's packages could not be installed")


def _driver_is_old() -> bool:
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return int(subprocess.check_output(query, text=True, timeout=30).split(".")[0]) < CUDA_13_DRIVER
    return False
