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

RANK_SCRIPT = Path(__file__).with_name("rank.py")


class TorchrunRanks:
    """The trainer's processes on one node of a cluster.

    torchrun restarts nothing: after a failure, the controller decides on the next attempt and its checkpoint.
    """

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
        address = str(self._folder / "socket")
        self._server = socket.create_server(address, family=socket.AF_UNIX)
        self._server.setblocking(False)
        python = command[0]
        options = (
            "--max-restarts=0",
            f"--rdzv-conf=timeout={PEER_TIMEOUT.total_seconds():.0f}",
            # If it gets a machine's SIGTERM itself, it must leave time for the last save.
            f"--shutdown-timeout={STOP_GRACE_S:.0f}",
            f"--log-dir={spec.folder / 'torchrun'}",
            "--no-python",
        )
        rank_command = [python, "-I", "-S", str(RANK_SCRIPT), address, *command]
        self._launcher = ChildProcess(
            [python, "-P", "-m", "torch.distributed.run", *options, *rank_command],
            spec.user_code,
            {**environment, **torchrun_variables(spec)},
            log,
        )

    def statuses(self) -> list[int | None]:
        """Each process's exit status, or None while it runs. If torchrun ends first, that is the one failure."""
        self._accept_ranks()
        statuses = [rank.status for rank in self._ranks]
        if None in statuses and not any(statuses):
            launcher_status = self._launcher.process.poll()
            if launcher_status is not None:
                return [launcher_status or 1]
        return statuses

    def terminate_first(self) -> None:
        if not self._ranks[0].terminate():
            self._launcher.signal_group(signal.SIGKILL)

    def kill(self) -> None:
        self._close_server()
        for rank in self._ranks:
            rank.kill()
        self._launcher.kill()

    def _accept_ranks(self) -> None:
        with suppress(OSError, ValueError):
            while not all(rank.is_connected for rank in self._ranks):
                connection, _ = self._server.accept()
                connection.setblocking(True)
                local_rank = int(connection.recv(16))
                self._ranks[local_rank].connect(connection)
            self._close_server()

    def _close_server(self) -> None:
        self._server.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class _Rank:
    """The agent's end of rank.py."""

    def __init__(self, channel: socket.socket, log: Log) -> None:
        self.status: int | None = None
        self._channel = channel
        self._log = log
        self._connection: socket.socket | None = None
        self._trainer: psutil.Process | None = None
        self._reader: threading.Thread | None = None

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def connect(self, connection: socket.socket) -> None:
        """Hand rank.py the trainer's channel, and a pipe for its output."""
        self._connection = connection
        read_end, write_end = os.pipe()
        self._reader = log_lines(os.fdopen(read_end, encoding="utf-8", errors="replace"), self._log)
        threading.Thread(target=self._read_pid_and_status, args=(connection,), daemon=True).start()
        try:
            socket.send_fds(connection, [b"."], [self._channel.fileno(), write_end])
        finally:
            os.close(write_end)
            self._channel.close()

    def terminate(self) -> bool:
        """Send the trainer SIGTERM. Returns False if it has not started yet."""
        if self._trainer:
            with suppress(psutil.Error):
                self._trainer.terminate()
        return self._trainer is not None

    def kill(self) -> None:
        self._channel.close()
        if self._trainer:
            with suppress(psutil.Error):
                self._trainer.kill()
        if self._connection:
            with self._connection, suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
        reader = self._reader
        if reader:
            self._reader = None
            reader.join(timeout=2)

    def _read_pid_and_status(self, connection: socket.socket) -> None:
        status: int = -signal.SIGKILL
        with suppress(OSError, ValueError), connection.makefile("rb") as lines:
            with suppress(psutil.Error):
                self._trainer = psutil.Process(int(lines.readline()))
            status = int(lines.readline())
        self.status = status
