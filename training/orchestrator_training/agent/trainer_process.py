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
from orchestrator_training.channel import EVENT, SAVE, AttemptSpec, Ended, Event

TRAINER = ("-P", "-u", "-m", "orchestrator_training.trainer")


class Trainer(Protocol):
    """What an attempt needs of whatever trains."""

    events: queue.Queue[Event]

    def exit_status(self) -> int | None:
        """Return its exit status, or None until it has ended and all its events have been taken."""

    def ask_to_stop(self) -> None: ...

    def ask_to_save(self) -> None: ...

    def kill(self) -> None: ...


class LocalRanks:
    """The trainer's processes on a single machine. They need no launcher, and no port."""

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
                descriptor = channel.fileno()
                child = ChildProcess(
                    [*command, str(descriptor)],
                    spec.user_code,
                    {**environment, **rank_variables(spec, rank)},
                    with_rank_prefix(log, rank),
                    pass_fds=[descriptor],
                )
                self._children.append(child)

    def statuses(self) -> list[int | None]:
        """Each process's exit status, or None while it runs."""
        return [child.process.poll() for child in self._children]

    def terminate_first(self) -> None:
        self._children[0].process.terminate()

    def kill(self) -> None:
        for child in self._children:
            child.kill()


class TrainerProcess:
    """Starts our trainer on each GPU of this node, and speaks to its processes as to one."""

    def __init__(self, command: Sequence[str], spec: AttemptSpec, environment: Mapping[str, str], log: Log) -> None:
        spec_file = spec.folder / "spec.json"
        spec_file.write_text(spec.model_dump_json(), "utf-8")
        self.events: queue.Queue[Event] = queue.Queue()
        self._status: int | None = None
        pairs = [socket.socketpair() for _ in range(spec.assignment.gpus)]
        self._sockets, trainer_sockets = zip(*pairs, strict=True)
        environment = {**network_variables(spec), **environment}
        ranks_class = TorchrunRanks if spec.assignment.nodes > 1 else LocalRanks
        self._ranks = ranks_class([*command, str(spec_file)], spec, environment, trainer_sockets, log)
        self._readers = [
            threading.Thread(target=self._read_events, args=(channel, rank), daemon=True)
            for rank, channel in enumerate(self._sockets)
        ]
        for reader in self._readers:
            reader.start()

    def exit_status(self) -> int | None:
        if self._status is None:
            statuses = self._ranks.statuses()
            # Once one has failed, the others would wait for it for hours.
            if None in statuses and not any(statuses):
                return None
            failures = [status for status in statuses if status]
            self._status = min(failures, default=0)
            self.kill()
            for reader in self._readers:
                reader.join(timeout=2)
        return self._status if self.events.empty() else None

    def ask_to_stop(self) -> None:
        self._ranks.terminate_first()

    def ask_to_save(self) -> None:
        with suppress(OSError):
            self._sockets[0].sendall(SAVE)

    def kill(self) -> None:
        self._ranks.kill()

    def _read_events(self, channel: socket.socket, rank: int) -> None:
        """Queue one process's events. The first speaks for all, but any may be the one that fails."""
        with suppress(OSError), channel.makefile("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n"):
                    continue
                event = EVENT.validate_json(line)
                if rank == 0 or _is_failure(event):
                    self.events.put(event)


def _is_failure(event: Event) -> bool:
    return isinstance(event, Ended) and event.reason not in {EndReason.SUCCEEDED, EndReason.PREEMPTED}
