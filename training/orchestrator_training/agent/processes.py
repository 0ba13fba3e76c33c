"""Starting other programs, with their output in the attempt's log."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil

from orchestrator_training.channel import Ended

STOP_GRACE_S = 300.0
"""How long a trainer that was asked to stop may take over its step and its save."""
SHELL_SIGNAL_OFFSET = 128
"""A shell reports the end of a program by signal N as this plus N."""
LONGEST_READ = 2**16
"""Characters of one line. The log keeps fewer, and the rest is passed over."""

Log = Callable[[str], None]


class AttemptStopped(Exception):
    """The attempt had to end while a step of its own was at work."""

    def __init__(self, ended: Ended) -> None:
        super().__init__(ended.evidence)
        self.ended = ended


class ChildProcess:
    """A process in a group of its own, so that what it starts ends with it."""

    def __init__(
        self, command: Sequence[str], folder: Path, environment: Mapping[str, str], log: Log, **options: Any
    ) -> None:
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=environment,
            encoding="utf-8",
            errors="replace",
            process_group=0,
            **options,
        )
        # Short of memory, the kernel should kill this, and leave the agent to say so.
        with suppress(OSError):
            Path(f"/proc/{self.process.pid}/oom_score_adj").write_text("500")
        self._ended = False
        assert self.process.stdout
        self._reader = log_lines(self.process.stdout, log)

    def signal_all(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def terminate(self) -> None:
        """SIGTERM for all but a `tee`, whose end would break the pipe of a script that prints while it saves."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == self.process.pid and process.name() != "tee":
                    process.terminate()

    def end(self) -> int:
        """Kill what is left of it, and return its status."""
        if not self._ended:
            self._ended = True
            self.signal_all(signal.SIGKILL)
            # A daemon that it started may hold the pipe open, so the wait for its end is limited.
            self._reader.join(timeout=2)
        return self.process.wait()


def log_lines(output: IO[str], log: Log) -> threading.Thread:
    """Returns the thread that does so, which ends with the output."""

    def read() -> None:
        with output:
            is_rest = False
            for line in iter(partial(output.readline, LONGEST_READ), ""):
                if line.strip() and not is_rest:
                    log(line.rstrip())
                is_rest = not line.endswith("\n")

    (reader := threading.Thread(target=read, daemon=True)).start()
    return reader


def with_rank_prefix(log: Log, rank: int) -> Log:
    return log if rank == 0 else lambda line: log(f"[{rank}] {line}")


@dataclass(frozen=True)
class CommandRunner:
    """Runs the commands that come before and after training."""

    log: Log
    reason_to_stop: Callable[[], Ended | None]

    def run(self, command: Sequence[str], folder: Path, environment: Mapping[str, str] = os.environ) -> int:
        child = ChildProcess(command, folder, environment, self.log)
        try:
            while child.process.poll() is None:
                if stop := self.reason_to_stop():
                    raise AttemptStopped(stop)
                time.sleep(0.05)
        finally:
            status = child.end()
        # A machine that is taken away ends its processes too.
        if status and (stop := self.reason_to_stop()):
            raise AttemptStopped(stop)
        return status


def describe_exit(status: int) -> str:
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
