"""Our trainer as child processes, one for each GPU."""

import queue
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from orchestrator.store.records import EndReason
from orchestrator_training.agent.children import Child, Log, rank_log
from orchestrator_training.agent.meeting import for_a_process, interfaces
from orchestrator_training.agent.torchrun import Torchrun
from orchestrator_training.channel import CARRY_ON, EVENT, SAVE, Ended, Event, Order

TRAINER = ("-P", "-u", "-m", "orchestrator_training.trainer")


class Trainer(Protocol):
    """What an attempt needs of whatever trains."""

    events: queue.Queue[Event]

    def exit_status(self) -> int | None:
        """None until it has ended and all its events have been taken."""

    def ask_to_stop(self) -> None: ...

    def ask_to_save(self) -> None: ...

    def carry_on(self) -> None:
        """End the pause that the order asked for."""

    def kill(self) -> None: ...


class Siblings:
    """The processes of a single machine. They need no launcher, and no port."""

    def __init__(
        self,
        command: Sequence[str],
        order: Order,
        environment: Mapping[str, str],
        channels: Sequence[socket.socket],
        log: Log,
    ) -> None:
        order.meeting_place.unlink(missing_ok=True)
        self._children: list[Child] = []
        for rank, channel in enumerate(channels):
            with channel:
                own, fd = {**environment, **for_a_process(order, rank)}, channel.fileno()
                self._children.append(
                    Child([*command, str(fd)], order.user_code, own, rank_log(log, rank), pass_fds=[fd])
                )

    def statuses(self) -> list[int | None]:
        return [child.process.poll() for child in self._children]

    def terminate_first(self) -> None:
        self._children[0].process.terminate()

    def end(self) -> None:
        for child in self._children:
            child.end()


class TrainerProcess:
    def __init__(self, command: Sequence[str], order: Order, environment: Mapping[str, str], log: Log) -> None:
        order_file = order.folder / "order.json"
        order_file.write_text(order.model_dump_json(), "utf-8")
        self.events: queue.Queue[Event] = queue.Queue()
        self._status: int | None = None
        self._sockets, theirs = zip(*(socket.socketpair() for _ in range(order.assignment.gpus)), strict=True)
        start = Torchrun if order.assignment.nodes > 1 else Siblings
        self._ranks = start([*command, str(order_file)], order, {**interfaces(order), **environment}, theirs, log)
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

    def carry_on(self) -> None:
        self._send(CARRY_ON)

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
