"""The first node's view of the others. It alone reports, saves and decides, and they follow its report in the store."""

import socket
import threading
import time
from contextlib import suppress
from typing import Any

from orchestrator.base.wording import span
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.readings import MachineReading
from orchestrator.store.records import CheckpointRef, EndReason, NodeReport, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.channel import AttemptSpec, Ended

FIRST_REPORT_S = 900.0
SILENCE_S = 120.0
LAST_REPORT_S = 10.0
"""With `LAST_REPORT_POLLS` polls of the store, how long the others get to say how they ended."""
LAST_REPORT_POLLS = 4

# What gloo, NCCL and torch's store say when another process has gone.
_LOST_CONTACT_ERRORS = (
    "closed by peer",
    "reset by peer",
    "Broken pipe",
    "DistNetworkError",
    "DistStoreError",
    "ncclRemoteError",
    "remote process exited",
    "Watchdog caught collective operation timeout",
)
_NOT_FAILURES = {EndReason.SUCCEEDED, EndReason.CANCELLED, EndReason.PREEMPTED}


def reclassify_lost_contact(ended: Ended, output: str) -> Ended:
    """Turn an error that only says that another node has gone into a host fault, since it is not the job's."""
    text = f"{ended.evidence}\n{output}"
    if ended.reason is EndReason.USER_ERROR and any(error in text for error in _LOST_CONTACT_ERRORS):
        evidence = f"it lost contact with another node: {ended.evidence}"
        return Ended(reason=EndReason.HOST_FAULT, evidence=evidence, lost_contact=True)
    return ended


class Peers:
    """Starts, watches and dismisses the other nodes of a cluster. With a single node, it does nothing."""

    def __init__(self, run: RunStore, spec: AttemptSpec) -> None:
        self._run = run
        self._attempt = spec.assignment.attempt
        self._own_report = NodeReport(at=utc_now())
        self._reports: dict[int, NodeReport | None] = dict.fromkeys(range(1, spec.assignment.nodes))
        self._silent_s = dict.fromkeys(self._reports, 0.0)
        self._write_lock = threading.Lock()
        if self._reports:
            threading.Thread(target=self._watch, daemon=True).start()

    def start(self, checkpoint: CheckpointRef | None) -> int | None:
        """Have the others restore the same checkpoint and train. Returns the port at which all processes meet."""
        if not self._reports:
            return None
        with socket.create_server(("", 0)) as probe:
            port: int = probe.getsockname()[1]
        self._announce(port=port, checkpoint=checkpoint)
        return port

    def forward_stop_signal(self) -> None:
        """Have the others send the user's command the signal to stop, as this node has."""
        self._own_report = self._own_report.but(signalled=True)

    def dismiss(self) -> None:
        """Tell the others that this node has ended, so that they end too."""
        if self._reports and not self._own_report.reason:
            self._announce(reason=EndReason.CANCELLED)

    def readings(self) -> list[MachineReading | None]:
        """Give the latest reading of each other node."""
        return [report.reading if report else None for report in self._reports.values()]

    @property
    def preemption(self) -> Ended | None:
        """The notice that another node has been given, if any."""
        for node, report in self._reports.items():
            if report and report.notice:
                return Ended(reason=EndReason.PREEMPTED, evidence=f"node {node}: {report.notice}")
        return None

    @property
    def failure(self) -> Ended | None:
        """The failure or the silence of another node. After one, no step can be taken, and nothing can be saved."""
        if self._own_report.reason:
            return None
        for node in self._running_nodes():
            limit_s = SILENCE_S if self._reports[node] else FIRST_REPORT_S
            if self._silent_s[node] > limit_s:
                return Ended(reason=EndReason.PREEMPTED, evidence=f"node {node} was silent for {span(limit_s)}")
        return next(iter(self._failures()), None)

    def find_root_cause(self, ended: Ended, output: str) -> Ended:
        """Trace this node's failure to the node that it began with, since one node's end makes all fail."""
        if not self._reports or ended.reason not in {EndReason.USER_ERROR, EndReason.HOST_FAULT}:
            return ended
        self.dismiss()
        vanished = self._wait_for_last_reports()
        preemption = self.preemption
        if preemption:
            return preemption
        own = reclassify_lost_contact(ended, output)
        for failure in (own, *self._failures()):
            if not failure.lost_contact:
                return failure
        if vanished:
            return Ended(reason=EndReason.PREEMPTED, evidence=f"node {vanished[0]} vanished without notice")
        return own

    def _wait_for_last_reports(self) -> list[int]:
        """Wait for the others to say how they ended, and return those that have not."""
        give_up_at = time.monotonic() + LAST_REPORT_S + LAST_REPORT_POLLS * self._run.store.poll_s
        while True:
            running = self._running_nodes()
            if not running or time.monotonic() > give_up_at:
                return running
            time.sleep(0.1)

    def _running_nodes(self) -> list[int]:
        """The nodes that have not reported their end."""
        return [node for node, report in self._reports.items() if not (report and report.reason)]

    def _failures(self) -> list[Ended]:
        return [
            Ended(
                reason=report.reason,
                evidence=f"on node {node}, {report.evidence}",
                lost_contact=report.lost_contact,
                had_nothing_to_learn=report.had_nothing_to_learn,
            )
            for node, report in self._reports.items()
            if report and report.reason and report.reason not in _NOT_FAILURES
        ]

    def _announce(self, **fields: Any) -> None:
        self._own_report = self._own_report.but(**fields)
        with_retries(self._write_report)

    def _write_report(self) -> None:
        with self._write_lock:
            self._run.write_node(self._attempt, 0, self._own_report.but(at=utc_now()))

    def _watch(self) -> None:
        """Keep writing this node's report and reading the others', until all have ended."""
        store = self._run.store
        began_at = time.monotonic()
        due_at = 0.0
        written: NodeReport | None = None
        while not self._own_report.reason or self._running_nodes():
            pause_s = store.poll_s
            time.sleep(pause_s)
            # Only the time in which the store answers counts as a node's silence.
            with suppress(StoreUnavailable):
                own = self._own_report
                now = time.monotonic()
                if own != written or now >= due_at:
                    self._write_report()
                    written = own
                    due_at = now + store.report_s(now - began_at) - pause_s / 2
                for node in self._reports:
                    report = self._run.node(self._attempt, node)
                    if report == self._reports[node]:
                        self._silent_s[node] += pause_s
                    else:
                        self._silent_s[node] = 0
                    self._reports[node] = report
