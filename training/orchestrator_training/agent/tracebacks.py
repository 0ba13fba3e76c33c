"""Finds the line of the user's own code at which a run has failed."""

import re
from pathlib import Path

from orchestrator.store.records import SourceLine

_TRACEBACK = "Traceback (most recent call last):"
_PYTHON_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d{1,9})')
_SHELL_ERROR = re.compile(r"(?m)^(?P<file>\S+): (?:line )?(?P<line>\d{1,9}): ")


def find_failing_line(output: str, user_code: Path) -> SourceLine | None:
    """Find the innermost of the user's lines in the last traceback that has any, or in a shell's last error."""
    for text in reversed(output.split(_TRACEBACK)):
        for match in reversed([*_SHELL_ERROR.finditer(text), *_PYTHON_FRAME.finditer(text)]):
            name = _own_file(match["file"], user_code.resolve())
            if name:
                return SourceLine(file=name, line=int(match["line"]))
    return None


def _own_file(typed: str, user_code: Path) -> str | None:
    try:
        path = (user_code / typed).resolve()
        is_own = path.is_relative_to(user_code) and path.is_file() and "site-packages" not in path.parts
    except (OSError, ValueError):
        return None
    return path.relative_to(user_code).as_posix() if is_own else None
