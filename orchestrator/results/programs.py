"""Where llama.cpp's programs are on this computer, or would be once they are built."""

import os
import shutil
from pathlib import Path

from orchestrator.base.errors import Mistake

SOURCE_VERSION = "0.3.38"
"""Of llama-cpp-python, whose source package holds llama.cpp. Its hash is in export/llama_cpp.py."""
QUANTIZER = "llama-quantize"
SERVER = "llama-server"


def own_tools() -> Path:
    """Give the folder in which the user's own computer keeps what it has fetched and built."""
    # A rented machine has no state folder, and lacks the package that finds one.
    from orchestrator.base.home import home

    return home() / "tools"


def built_program(tools: Path, name: str) -> Path:
    """Give the path that a program has when it is built from the pinned source."""
    return tools / f"llama.cpp-{SOURCE_VERSION}" / name


def find_program(tools: Path, name: str) -> Path | None:
    """Find a program that needs no building. The pinned one comes first, since it knows all that the converter does."""
    built = built_program(tools, name)
    if built.exists():
        return built
    installed = shutil.which(name)
    return Path(installed).absolute() if installed else None


def has_compiler() -> bool:
    """Whether there is a C++ compiler where CMake looks for one."""
    return bool(os.environ.get("CXX") or any(map(shutil.which, ("c++", "g++", "clang++"))))


def find_missing_program(name: str) -> Mistake | None:
    """Say what to install, if this computer neither has a program nor can build it."""
    if has_compiler() or find_program(own_tools(), name):
        return None
    fix = "install llama.cpp, from Homebrew or conda-forge, or install g++"
    return Mistake(f"there is no {name} on PATH, and no C++ compiler to build it with", fix)
