"""Counts the agent's I/O, which is a sign of progress, without that of readings and of `exec`, which is none."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

LONGEST_PAUSE_S = 30.0
"""A reading that is stuck for longer must not hide a download that is going on."""


class OwnIo:
    """The agent's own count, to which Linux adds that of each child once it has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._uncounted_bytes = 0
        self._bytes_at_pause = 0
        self._pauses = 0
        self._paused_until = 0.0

    def count_bytes(self) -> int:
        with self._lock:
            is_paused = time.monotonic() < self._paused_until
            return (self._bytes_at_pause if is_paused else count_io_bytes(psutil.Process())) - self._uncounted_bytes

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out all that is read and written meanwhile."""
        with self._lock:
            self._pauses += 1
            if self._pauses == 1:
                self._bytes_at_pause = count_io_bytes(psutil.Process())
                self._paused_until = time.monotonic() + LONGEST_PAUSE_S
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                if not self._pauses:
                    self._uncounted_bytes += count_io_bytes(psutil.Process()) - self._bytes_at_pause
                    self._paused_until = 0


OWN_IO = OwnIo()


def count_io_bytes(process: psutil.Process) -> int:
    """Count what a process has read and written. Only Linux tells."""
    if sys.platform == "linux":
        with suppress(psutil.Error, OSError, ValueError, AttributeError):
            counters = process.io_counters()
            return int(counters.read_chars + counters.write_chars + counters.read_bytes)
    return 0
