"""This node's share of a trainer that spans several, started by torchrun."""

import os
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator_training.agent.processes import STOP_GRACE_S, ChildProcess, Log, log_lines, with_rank_prefix
from orchestrator_training.agent.rendezvous import torchrun_variables
from orchestrator_training.channel import PEER_TIMEOUT, AttemptSpec

RANK = Path(__file__).with_name("rank.py")


class TorchrunRanks:
    """It restarts nothing: after a failure, the controller decides on the next attempt and its checkpoint."""

    def __init__(
        self,
        command: Sequence[str],
        spec: AttemptSpec,
        environment: Mapping[str, str],
        channels: Sequence[socket.socket],
        log: Log,
    ) -> None:
        self._ranks = [_Rank(channel, with_rank_prefix(log, number)) for number, channel in enumerate(channels)]
        # The attempt's own folder can be too long for a socket's address.
        self._folder = Path(tempfile.mkdtemp(prefix="ranks"))
        self._door = socket.create_server(address := str(self._folder / "door"), family=socket.AF_UNIX)
        self._door.setblocking(False)
        python = command[0]
        options = (
            "--max-restarts=0",
            f"--rdzv-conf=timeout={PEER_TIMEOUT.total_seconds():.0f}",
            # If it gets a machine's SIGTERM itself, it must leave time for the last save.
            f"--shutdown-timeout={STOP_GRACE_S:.0f}",
            f"--log-dir={spec.folder / 'torchrun'}",
            "--no-python",
        )
        self._launcher = ChildProcess(
            [python, "-P", "-m", "torch.distributed.run", *options, python, "-I", "-S", str(RANK), address, *command],
            spec.user_code,
            {**environment, **torchrun_variables(spec)},
            log,
        )

    def statuses(self) -> list[int | None]:
        self._admit()
        found = [rank.status for rank in self._ranks]
        if None in found and not any(found) and (status := self._launcher.process.poll()) is not None:
            return [status or 1]
        return found

    def terminate_first(self) -> None:
        if not self._ranks[0].terminate():
            self._launcher.signal_all(signal.SIGKILL)

    def end(self) -> None:
        self._close_the_door()
        for rank in self._ranks:
            rank.end()
        self._launcher.end()

    def _admit(self) -> None:
        with suppress(OSError, ValueError):
            while not all(rank.has_arrived for rank in self._ranks):
                (caller := self._door.accept()[0]).setblocking(True)
                self._ranks[int(caller.recv(16))].attend(caller)
            self._close_the_door()

    def _close_the_door(self) -> None:
        self._door.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class _Rank:
    """The agent's end of rank.py."""

    def __init__(self, channel: socket.socket, log: Log) -> None:
        self.status: int | None = None
        self._channel, self._log = channel, log
        self._caller: socket.socket | None = None
        self._trainer: psutil.Process | None = None
        self._reader: threading.Thread | None = None

    @property
    def has_arrived(self) -> bool:
        return self._caller is not None

    def attend(self, caller: socket.socket) -> None:
        self._caller = caller
        output, theirs = os.pipe()
        self._reader = log_lines(os.fdopen(output, encoding="utf-8", errors="replace"), self._log)
        threading.Thread(target=self._listen, args=(caller,), daemon=True).start()
        try:
            socket.send_fds(caller, [b"."], [self._channel.fileno(), theirs])
        finally:
            os.close(theirs)
            self._channel.close()

    def terminate(self) -> bool:
        """False if the trainer has not started yet."""
        if self._trainer:
            with suppress(psutil.Error):
                self._trainer.terminate()
        return self._trainer is not None

    def end(self) -> None:
        self._channel.close()
        if self._trainer:
            with suppress(psutil.Error):
                self._trainer.kill()
        if self._caller:
            with self._caller, suppress(OSError):
                self._caller.shutdown(socket.SHUT_RDWR)
        if reader := self._reader:
            self._reader = None
            reader.join(timeout=2)

    def _listen(self, caller: socket.socket) -> None:
        status: int = -signal.SIGKILL
        with suppress(OSError, ValueError), caller.makefile("rb") as lines:
            with suppress(psutil.Error):
                self._trainer = psutil.Process(int(lines.readline()))
            status = int(lines.readline())
        self.status = status
