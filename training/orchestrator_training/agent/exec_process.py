"""The process of one command of `orchestrate exec`. It yields to the trainer, and is no part of its work."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, ClassVar, Literal

import psutil

from orchestrator.base.masking import Masker
from orchestrator.base.wording import printable
from orchestrator.store.commands import MOST_OUTPUT_BYTES
from orchestrator_training.agent.own_io import OWN_IO
from orchestrator_training.agent.processes import SHELL_SIGNAL_OFFSET

MARKER = "ORCHESTRATE_EXEC_ID"
"""It is in the environment of all that a command starts, also of what leaves its session."""
NICENESS = 10
END_GRACE_S = 2.0
READ_BYTES = 2**16

Stream = Literal["stdout", "stderr"]


class ExecProcess:
    """Runs a program without a shell, and collects its output up to a limit. Raises `OSError` if it can't start."""

    _sessions: ClassVar[set[int]] = set()

    def __init__(
        self, command_id: str, arguments: Sequence[str], folder: Path, environment: Mapping[str, str], mask: Masker
    ) -> None:
        self.has_too_much_output = False
        self._id = command_id
        self._mask = mask
        self._unsent: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        self._room_bytes = MOST_OUTPUT_BYTES
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder,
            env={**environment, MARKER: command_id},
            start_new_session=True,
        )
        pid = self._process.pid
        self._sessions.add(pid)
        with suppress(OSError):
            os.setpriority(os.PRIO_PGRP, pid, NICENESS)
        # Short of memory, the kernel should kill this before the trainer.
        with suppress(OSError):
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
        pipes = {"stdout": self._process.stdout, "stderr": self._process.stderr}
        self._readers = [threading.Thread(target=self._read, args=named, daemon=True) for named in pipes.items()]
        for reader in self._readers:
            reader.start()

    @classmethod
    def owns(cls, process: psutil.Process) -> bool:
        """Whether a process belongs to any command."""
        with suppress(psutil.Error, OSError):
            return os.getsid(process.pid) in cls._sessions or MARKER in process.environ()
        return False

    def exit_code(self) -> int | None:
        """Give its exit code as a shell would, or None while it runs."""
        with OWN_IO.paused():
            status = self._process.poll()
        if status is None:
            return None
        return status if status >= 0 else SHELL_SIGNAL_OFFSET - status

    def end(self) -> None:
        """End it with all that it has started, and read the rest of its output."""
        self._signal(signal.SIGTERM)
        kill_at = time.monotonic() + END_GRACE_S
        while self.exit_code() is None and time.monotonic() < kill_at:
            time.sleep(0.02)
        self._signal(signal.SIGKILL)
        for reader in self._readers:
            reader.join(END_GRACE_S)
        self.exit_code()
        self._sessions.discard(self._process.pid)

    def take_lines(self, stream: Stream) -> str:
        """Take the whole lines that have come. Secrets are masked by the line, so none lies across two calls."""
        with self._lock:
            unsent = self._unsent[stream]
            lines = unsent[: unsent.rfind(b"\n") + 1]
            del unsent[: len(lines)]
        return self._mask(printable(lines.decode(errors="replace")))

    def take_the_rest(self, stream: Stream, *, was_cut_off: bool) -> str:
        """Take all that is left once it has ended. If it `was_cut_off`, that may have been within a secret."""
        with self._lock:
            rest = printable(self._unsent[stream].decode(errors="replace"))
        return self._mask.cut_off(rest) if was_cut_off else self._mask(rest)

    def _read(self, stream: Stream, pipe: IO[bytes]) -> None:
        with pipe:
            while not self.has_too_much_output:
                block = os.read(pipe.fileno(), READ_BYTES)
                if not block:
                    return
                with self._lock:
                    self._unsent[stream] += block[: max(self._room_bytes, 0)]
                    self._room_bytes -= len(block)
                    self.has_too_much_output = self._room_bytes < 0

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_outside_the_group = os.getpgid(process.pid) != self._process.pid
                if is_outside_the_group and process.environ().get(MARKER) == self._id:
                    process.send_signal(number)
