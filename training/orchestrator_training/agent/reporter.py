"""Sends the attempt's heartbeat, logs and metrics to the store, and reads the controller's newest control record."""

import json
import math
import re
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from orchestrator.base.masking import Masker
from orchestrator.base.wording import printable
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.records import Assignment, Control, Heartbeat, Outcome, Phase, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator.store.streams import StreamWriter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.traffic import TrafficMeter
from orchestrator_training.channel import Ended

MAX_LINE_CHARS = 10_000
LINES_KEPT = 200
LINES_SHOWN = 15
EVALUATIONS_KEPT = 20
WORTH_A_REPORT_USD = 0.001
LIST_EVERY_S = 60.0
"""A controller that was killed in the middle of an announcement has left a record without its mark."""

_SCORE = re.compile(r"eval_(.+)(?<!runtime)(?<!per_second)")


class Reporter:
    """Keeps the controller informed of the attempt, and `control` up to date.

    It works on a thread of its own, so that a slow store never delays the answer to a notice.
    """

    def __init__(
        self, store: Store, traffic: TrafficMeter, assignment: Assignment, control: Control, mask: Masker
    ) -> None:
        self.control = control
        self.control_keys: list[str] = []
        self.heartbeat = Heartbeat(at=utc_now())
        self.lines_logged = 0
        self._store = store
        self._run = RunStore(store)
        self._traffic = traffic
        self._assignment = assignment
        self._attempt = assignment.attempt
        self._mask = mask
        self._last_lines: deque[str] = deque(maxlen=LINES_KEPT)
        self._flushed_at = time.monotonic()
        self._listed_at = -math.inf
        self._announcement_mark: bytes | None = None
        self._timed_at = time.monotonic()
        self._startup_s: dict[Phase, float] = defaultdict(float)
        self._unsaved_reasons: dict[str, str] = {}
        self._logs = StreamWriter(store, self._attempt, "logs")
        self._metrics = StreamWriter(store, self._attempt, "metrics")
        self._update_lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_reporting, daemon=True)
        self._thread.start()

    @property
    def assignment(self) -> Assignment:
        """The newest assignment. The controller renews an allowance, and cuts it for a dearer machine or a standby."""
        self._assignment = self.control.assignment_for(self._attempt) or self._assignment
        return self._assignment

    @property
    def seconds_since_heartbeat(self) -> float:
        return time.monotonic() - self._flushed_at

    def update(self, **fields: Any) -> None:
        """Change fields of the next heartbeat."""
        with self._update_lock:
            if self.heartbeat.began_at is None:
                fields["startup_s"] = self._time_the_phase()
                if fields.get("phase") == "training":
                    fields["began_at"] = utc_now()
            self.heartbeat = self.heartbeat.but(**fields)

    def _time_the_phase(self) -> dict[Phase, float]:
        """Add the time since the last call to the present phase, and return the seconds of each phase so far."""
        now = time.monotonic()
        self._startup_s[self.heartbeat.phase] += now - self._timed_at
        self._timed_at = now
        return {phase: round(seconds, 2) for phase, seconds in self._startup_s.items()}

    def log(self, line: str) -> None:
        """Add a line to the attempt's log, without its secrets."""
        line = self.sanitize(line)
        self._logs.add(line)
        self._last_lines.append(line)
        self.lines_logged += 1

    def note(self, text: str) -> None:
        """Log `text`, and have the controller show it to the user."""
        self.log(text)
        with self._update_lock:
            self.heartbeat = self.heartbeat.but(notes=(*self.heartbeat.notes, self.sanitize(text)))

    def record_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Add a step's figures to the metrics. Those of an evaluation also go into the heartbeat."""
        self._metrics.add(json.dumps({"step": step, **metrics}))
        scores = {}
        for name, value in metrics.items():
            if found := _SCORE.fullmatch(name):
                scores[found[1]] = value
        if scores:
            evaluations = dict(self.heartbeat.evaluations)
            evaluations[step] = evaluations.get(step, {}) | scores
            newest = list(evaluations.items())[-EVALUATIONS_KEPT:]
            self.update(evaluations=dict(newest))

    def report_unsaved(self, source: Literal["command", "store"], reason: str) -> None:
        """Tell the user why the work is not being saved. An empty reason takes that back."""
        if reason and source not in self._unsaved_reasons:
            self.log(f"The work is not being saved: {reason}.")
        with self._update_lock:
            if reason:
                self._unsaved_reasons[source] = reason
            else:
                self._unsaved_reasons.pop(source, None)
            reasons = "; ".join(self._unsaved_reasons.values())
            self.heartbeat = self.heartbeat.but(unsaved=self.sanitize(reasons))

    def tail(self, count: int = LINES_SHOWN) -> str:
        """The last lines of the log, as one text."""
        lines = list(self._last_lines.copy())
        return "\n".join(lines[-count:])

    def recent_output(self) -> str:
        """As much of the log as is kept in memory."""
        return self.tail(LINES_KEPT)

    def sanitize(self, text: str) -> str:
        """Make text fit for the store: without secrets or terminal codes, and of limited length."""
        return self._mask(printable(text))[:MAX_LINE_CHARS]

    def holds_a_secret(self, text: str) -> bool:
        return self._mask(text) != text

    def flush(self) -> None:
        """Write the heartbeat now, with the logs and metrics that are unsent. Raises `StoreUnavailable`."""
        with self._flush_lock:
            sent_gib = self._traffic.sent_gib
            self.update(at=utc_now(), sent_gib=sent_gib, traffic_usd=self._traffic.fees_usd(self._assignment))
            heartbeat = self.heartbeat
            try:
                with self._logs.unsent() as logs, self._metrics.unsent() as metrics:
                    self._run.write_heartbeat(self._attempt, heartbeat, logs | metrics)
            except StoreUnavailable:
                # A store that has no room for the logs may have some for this.
                self._run.write_heartbeat(self._attempt, heartbeat)
                self._flushed_at = time.monotonic()
                raise
            self._flushed_at = time.monotonic()

    def withdraw_heartbeat(self) -> bool:
        """Delete the heartbeat, and return whether that worked, which means that the store is only full.

        Without a heartbeat, budgets count the machine's whole allowance, so it may outlast its lease.
        """
        try:
            self._run.delete_heartbeat(self._attempt)
        except StoreUnavailable:
            return False
        self._flushed_at = time.monotonic()
        return True

    def close(self) -> None:
        """Stop the thread that reports."""
        self._closed.set()
        self._thread.join()

    def finish(self, ended: Ended) -> None:
        """Write the last heartbeat, and then the outcome."""
        self.close()
        self.update(is_last=True, had_nothing_to_learn=ended.had_nothing_to_learn)
        with_retries(self.flush)
        evidence = self.sanitize(ended.evidence)
        outcome = Outcome(at=utc_now(), reason=ended.reason, evidence=evidence, heartbeat=self.heartbeat)
        with_retries(partial(self._run.write_outcome, self._attempt, outcome))

    def _keep_reporting(self) -> None:
        began_at = time.monotonic()
        while not self._closed.is_set():
            reported_state = self._urgent_state()
            reported_at = time.monotonic()
            with suppress(StoreUnavailable):
                self.flush()
            self.read_control()
            due_at = reported_at + self._store.report_s(reported_at - began_at)
            while not self._closed.wait(self._store.poll_s) and time.monotonic() < due_at:
                # In a move, two machines are paid for until each has read the controller's next record.
                if self._urgent_state() != reported_state or self.control.standby or self._has_unreported_cost():
                    break
                self.read_control()
                self._poll()

    def read_control(self) -> None:
        """Bring `control` up to date. On S3 a listing costs twelve reads, so a read tells whether one is needed."""
        with suppress(StoreUnavailable):
            mark = None
            if self._store.slowest_report_s:
                mark = self._run.announcement_mark()
                if mark == self._announcement_mark and time.monotonic() - self._listed_at < LIST_EVERY_S:
                    return
            self.control_keys = self._run.list_control()
            self.control = self._run.control(self.control_keys) or self.control
            self._announcement_mark = mark
            self._listed_at = time.monotonic()

    def _urgent_state(self) -> object:
        """The state whose change can't wait for the next report."""
        return self.heartbeat.saved_step, self.heartbeat.unsaved

    def _has_unreported_cost(self) -> bool:
        total_usd = self._traffic.total_usd(self._assignment)
        reported_usd = self._assignment.traffic_usd(self.heartbeat)
        return total_usd - reported_usd > WORTH_A_REPORT_USD

    def _poll(self) -> None:
        """A hook that runs between two reports, as often as the store may be read."""
