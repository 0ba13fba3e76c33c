"""Our trainer as child processes, one for each GPU."""

import queue
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from orchestrator.store.records import EndReason
from orchestrator_training.agent.processes import ChildProcess, Log, with_rank_prefix
from orchestrator_training.agent.rendezvous import network_variables, rank_variables
from orchestrator_training.agent.torchrun import TorchrunRanks
from orchestrator_training.channel import EVENT, SAVE, UNPAUSE, AttemptSpec, Ended, Event

TRAINER = ("-P", "-u", "-m", "orchestrator_training.trainer")


class Trainer(Protocol):
    """What an attempt needs of whatever trains."""

    events: queue.Queue[Event]

    def exit_status(self) -> int | None:
        """None until it has ended and all its events have been taken."""

    def ask_to_stop(self) -> None: ...

    def ask_to_save(self) -> None: ...

    def unpause(self) -> None:
        """End the pause that the order asked for."""

    def kill(self) -> None: ...


class LocalRanks:
    """The processes of a single machine. They need no launcher, and no port."""

    def __init__(
        self,
        command: Sequence[str],
        spec: AttemptSpec,
        environment: Mapping[str, str],
        channels: Sequence[socket.socket],
        log: Log,
    ) -> None:
        spec.rendezvous_file.unlink(missing_ok=True)
        self._children: list[ChildProcess] = []
        for rank, channel in enumerate(channels):
            with channel:
                own, fd = {**environment, **rank_variables(spec, rank)}, channel.fileno()
                self._children.append(
                    ChildProcess([*command, str(fd)], spec.user_code, own, with_rank_prefix(log, rank), pass_fds=[fd])
                )

    def statuses(self) -> list[int | None]:
        return [child.process.poll() for child in self._children]

    def terminate_first(self) -> None:
        self._children[0].process.terminate()

    def end(self) -> None:
        for child in self._children:
            child.end()


class TrainerProcess:
    def __init__(self, command: Sequence[str], spec: AttemptSpec, environment: Mapping[str, str], log: Log) -> None:
        spec_file = spec.folder / "spec.json"
        spec_file.write_text(spec.model_dump_json(), "utf-8")
        self.events: queue.Queue[Event] = queue.Queue()
        self._status: int | None = None
        self._sockets, theirs = zip(*(socket.socketpair() for _ in range(spec.assignment.gpus)), strict=True)
        start = TorchrunRanks if spec.assignment.nodes > 1 else LocalRanks
        self._ranks = start([*command, str(spec_file)], spec, {**network_variables(spec), **environment}, theirs, log)
        self._readers = [
            threading.Thread(target=self._read_events, args=(ours, rank), daemon=True)
            for rank, ours in enumerate(self._sockets)
        ]
        for reader in self._readers:
            reader.start()

    def exit_status(self) -> int | None:
        if self._status is None:
            statuses = self._ranks.statuses()
            # Once one has failed, the others would wait for it for hours.
            if None in statuses and not any(statuses):
                return None
            self._status = min(filter(None, statuses), default=0)
            self.kill()
            for reader in self._readers:
                reader.join(timeout=2)
        return self._status if self.events.empty() else None

    def ask_to_stop(self) -> None:
        self._ranks.terminate_first()

    def ask_to_save(self) -> None:
        self._send(SAVE)

    def unpause(self) -> None:
        self._send(UNPAUSE)

    def kill(self) -> None:
        self._ranks.end()

    def _send(self, word: bytes) -> None:
        with suppress(OSError):
            self._sockets[0].sendall(word)

    def _read_events(self, channel: socket.socket, rank: int) -> None:
        """The first process speaks for all, but any may be the one that fails."""
        with suppress(OSError), channel.makefile("rb") as lines:
            for event in (EVENT.validate_json(line) for line in lines if line.endswith(b"\n")):
                failed = isinstance(event, Ended) and event.reason not in {EndReason.SUCCEEDED, EndReason.PREEMPTED}
                if rank == 0 or failed:
                    self.events.put(event)
