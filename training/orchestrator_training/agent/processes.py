"""Starts other programs, with their output in the attempt's log."""

import os
import shutil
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
MAX_READ_CHARS = 2**16
"""How much of one line is read. The log keeps less, and the rest is passed over."""

Log = Callable[[str], None]
ShareEnvironment = Callable[[dict[str, str]], None]


class AttemptStopped(Exception):
    """The attempt must end, though the agent was in the middle of something, such as an install or an upload."""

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
        self._is_killed = False
        assert self.process.stdout
        self._reader = log_lines(self.process.stdout, log)

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def terminate(self) -> None:
        """Send the group SIGTERM. A `tee` is spared, so that a script behind it can print while it saves."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == self.process.pid and process.name() != "tee":
                    process.terminate()

    def kill(self) -> int:
        """Kill what is left of the group, and return the process's exit status."""
        if not self._is_killed:
            self._is_killed = True
            self.signal_group(signal.SIGKILL)
            # A daemon that it started may hold the pipe open, so the wait for its end is limited.
            self._reader.join(timeout=2)
        return self.process.wait()


def log_lines(output: IO[str], log: Log) -> threading.Thread:
    """Start a thread that copies the lines of `output` to the log. It ends with the output."""

    def read() -> None:
        with output:
            is_rest_of_line = False
            for line in iter(partial(output.readline, MAX_READ_CHARS), ""):
                if line.strip() and not is_rest_of_line:
                    log(line.rstrip())
                is_rest_of_line = not line.endswith("\n")

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    return reader


def with_rank_prefix(log: Log, rank: int) -> Log:
    """Make a log that puts the rank in front of each line, for any process but the first."""
    if rank == 0:
        return log
    return lambda line: log(f"[{rank}] {line}")


def shell_command(command: str) -> list[str]:
    """Wrap a command in a shell that fails if any part of it does, also in front of a `| tee`."""
    bash = shutil.which("bash")
    if bash:
        return [bash, "-eo", "pipefail", "-c", command]
    return ["/bin/sh", "-ec", command]


@dataclass(frozen=True)
class CommandRunner:
    """Runs the commands that come before and after training: installs, the set-up, the merge and the conversion."""

    log: Log
    reason_to_stop: Callable[[], Ended | None]
    share_environment: ShareEnvironment = lambda environment: None
    """It is told the trainer's variables as soon as they are known, which is before the set-up can fail."""

    def run(self, command: Sequence[str], folder: Path, environment: Mapping[str, str] = os.environ) -> int:
        """Run a command, and return its exit status. Raises `AttemptStopped` once there is a reason to stop."""
        return self.wait(ChildProcess(command, folder, environment, self.log))

    def wait(self, child: ChildProcess) -> int:
        """Wait for a command that is running already, in the same way."""
        try:
            while child.process.poll() is None:
                self._raise_if_stopped()
                time.sleep(0.05)
        finally:
            status = child.kill()
        if status:
            # A machine that is taken away ends its processes too.
            self._raise_if_stopped()
        return status

    def _raise_if_stopped(self) -> None:
        stop = self.reason_to_stop()
        if stop:
            raise AttemptStopped(stop)
