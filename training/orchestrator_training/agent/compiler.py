"""The C compiler and Python's headers, with which Triton builds a module before its first kernel."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from orchestrator.base.wording import first_line
from orchestrator_training.agent.processes import CommandRunner

COMPILE_S = 120


def find_compiler_fault(folder: Path, environment: Mapping[str, str]) -> str | None:
    """Build a module the way that Triton does, and say what is lacking if that fails."""
    path = environment.get("PATH", os.defpath)
    compiler = environment.get("CC") or shutil.which("gcc", path=path) or shutil.which("clang", path=path)
    if not compiler:
        return "it has no C compiler, which Triton's kernels need; install gcc, or name an `image` that has it"
    source = folder / "probe.c"
    source.write_text("#include <Python.h>\n")
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, str(source), "-shared", "-fPIC", f"-I{headers}", "-o", str(source.with_suffix(".so"))]
    try:
        built = subprocess.run(command, capture_output=True, env=environment, timeout=COMPILE_S, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"its C compiler, which Triton's kernels need, does not run: {error}"
    if built.returncode == 0:
        return None
    errors = [line for line in built.stderr.decode(errors="replace").splitlines() if "error" in line]
    said = first_line("\n".join(errors)).removeprefix(str(folder) + os.sep)
    return f"it can't compile against Python's headers, as Triton's kernels must; install python3-dev: {said}"


def install_compiler(folder: Path, environment: Mapping[str, str], commands: CommandRunner) -> None:
    """Install gcc and the headers."""
    packages = ["gcc", "libc6-dev"]
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        packages.append(f"python3.{sys.version_info.minor}-dev")
    install_with_apt(packages, "Triton's kernels", folder, environment, commands)


def install_with_apt(
    packages: list[str], purpose: str, folder: Path, environment: Mapping[str, str], commands: CommandRunner
) -> None:
    """Install packages, where the system has apt and lets us use it. A failure is left in the log."""
    path = environment.get("PATH", os.defpath)
    is_root = os.geteuid() == 0
    if not shutil.which("apt-get", path=path) or not (is_root or shutil.which("sudo", path=path)):
        return
    commands.log(f"Installing {', '.join(packages)} for {purpose}.")
    # A machine that has just booted may be running its own upgrades.
    apt = "DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120"
    script = f"{apt} update; {apt} install -y --no-install-recommends {shlex.join(packages)}"
    as_root = [] if is_root else ["sudo", "-n"]
    commands.run([*as_root, "/bin/sh", "-c", script], folder, environment)
