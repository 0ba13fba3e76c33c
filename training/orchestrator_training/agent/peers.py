"""The first node's view of the others. It alone reports, saves and decides, and they follow its word in the store."""

import socket
import threading
import time
from contextlib import suppress
from typing import Any

from orchestrator.base.wording import span
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.records import CheckpointRef, EndReason, NodeReport, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.channel import AttemptSpec, Ended

FIRST_WORD_S, SILENCE_S = 900.0, 120.0
LAST_WORD_POLLS, LAST_WORD_S = 4, 10.0
"""How long the others get to say how they ended."""

# What gloo, NCCL and torch's store say when another process has gone.
_SIGNS = (
    *("closed by peer", "reset by peer", "Broken pipe", "DistNetworkError", "DistStoreError", "ncclRemoteError"),
    *("remote process exited", "Watchdog caught collective operation timeout"),
)
_LOST_CONTACT = "it lost contact with another node"
_NO_FAILURE = {None, EndReason.SUCCEEDED, EndReason.CANCELLED, EndReason.PREEMPTED}


def as_a_node(ended: Ended, output: str) -> Ended:
    """An error that only says that another node has gone is not the job's."""
    if ended.reason is EndReason.USER_ERROR and any(sign in f"{ended.evidence}\n{output}" for sign in _SIGNS):
        return Ended(reason=EndReason.HOST_FAULT, evidence=f"{_LOST_CONTACT}: {ended.evidence}")
    return ended


class Peers:
    """With a single node, nothing here does anything."""

    def __init__(self, run: RunStore, spec: AttemptSpec) -> None:
        self._run, self._attempt = run, spec.assignment.attempt
        self._own = NodeReport(at=utc_now())
        self._reports: dict[int, NodeReport | None] = dict.fromkeys(range(1, spec.assignment.nodes))
        self._quiet_s = dict.fromkeys(self._reports, 0.0)
        self._writing = threading.Lock()
        if self._reports:
            threading.Thread(target=self._watch, daemon=True).start()

    def start(self, checkpoint: CheckpointRef | None) -> int | None:
        """Has them restore the same checkpoint and train. Returns the port at which all processes meet."""
        if not self._reports:
            return None
        with socket.create_server(("", 0)) as probe:
            port: int = probe.getsockname()[1]
        self._say(port=port, checkpoint=checkpoint)
        return port

    def pass_on_the_signal(self) -> None:
        self._own = self._own.but(signalled=True)

    def dismiss(self) -> None:
        if self._reports and not self._own.reason:
            self._say(reason=EndReason.CANCELLED)

    @property
    def notice(self) -> Ended | None:
        found = (f"node {node}: {each.notice}" for node, each in self._reports.items() if each and each.notice)
        return next((Ended(reason=EndReason.PREEMPTED, evidence=text) for text in found), None)

    @property
    def failure(self) -> Ended | None:
        """After one, no further step can be taken, and nothing can be saved."""
        if self._own.reason:
            return None
        for node, report in self._reports.items():
            limit_s = SILENCE_S if report else FIRST_WORD_S
            if not (report and report.reason) and self._quiet_s[node] > limit_s:
                return Ended(reason=EndReason.PREEMPTED, evidence=f"node {node} was silent for {span(limit_s)}")
        return next(iter(self._failures()), None)

    def cause_of(self, ended: Ended, output: str) -> Ended:
        """One node's end makes all fail. This finds the node that it began with."""
        if not self._reports or ended.reason not in {EndReason.USER_ERROR, EndReason.HOST_FAULT}:
            return ended
        self.dismiss()
        give_up_at = time.monotonic() + LAST_WORD_S + LAST_WORD_POLLS * self._run.store.poll_s
        while gone := [node for node, each in self._reports.items() if not (each and each.reason)]:
            if time.monotonic() > give_up_at:
                break
            time.sleep(0.1)
        own = as_a_node(ended, output)
        causes = [each for each in (own, *self._failures()) if _LOST_CONTACT not in each.evidence]
        lost = Ended(reason=EndReason.PREEMPTED, evidence=f"node {gone[0]} vanished without notice") if gone else None
        return self.notice or next(iter(causes), None) or lost or own

    def _failures(self) -> list[Ended]:
        return [
            Ended(reason=each.reason, evidence=f"on node {node}, {each.evidence}")
            for node, each in self._reports.items()
            if each and each.reason and each.reason not in _NO_FAILURE
        ]

    def _say(self, **fields: Any) -> None:
        self._own = self._own.but(**fields)
        with_retries(self._write)

    def _write(self) -> None:
        with self._writing:
            self._run.write_node(self._attempt, 0, self._own.but(at=utc_now()))

    def _watch(self) -> None:
        """Only the time in which the store answers counts as a node's silence."""
        store, began_at, due_at, said = self._run.store, time.monotonic(), 0.0, None
        while not (self._own.reason and all(each and each.reason for each in self._reports.values())):
            time.sleep(pause_s := store.poll_s)
            with suppress(StoreUnavailable):
                own, now = self._own, time.monotonic()
                if own != said or now >= due_at:
                    self._write()
                    said, due_at = own, now + store.report_s(now - began_at) - pause_s / 2
                for node in self._reports:
                    report = self._run.node(self._attempt, node)
                    self._quiet_s[node] = self._quiet_s[node] + pause_s if report == self._reports[node] else 0
                    self._reports[node] = report
