"""File locks that show whether a process lives. Unlike a process id, an inherited lock can't come to mean another."""

import fcntl
from pathlib import Path
from typing import BinaryIO


def try_lock(file: BinaryIO, kind: int = fcntl.LOCK_EX) -> bool:
    """Lock a file without waiting. Returns False if someone else holds it."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(path: Path) -> bool:
    """Tell whether a process holds a file's lock. Two who ask at once don't take each other for the holder."""
    try:
        with path.open("rb") as file:
            return not try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
