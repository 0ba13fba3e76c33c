"""Sends the attempt's heartbeat, logs and metrics to the store, and brings back the controller's word."""

import json
import re
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from orchestrator.base.masking import Masker
from orchestrator.base.wording import printable
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.records import Assignment, Control, Heartbeat, Outcome, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator.store.streams import StreamWriter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.traffic import MeteredStore
from orchestrator_training.channel import Ended

LONGEST_LINE = 10_000
LINES_KEPT, LINES_SHOWN = 200, 15
EVALUATIONS_KEPT = 20
WORTH_A_REPORT_USD = 0.001

_SCORE = re.compile(r"eval_(.+)(?<!runtime)(?<!per_second)")


class Reporter:
    """It works on a thread of its own, so that a slow store never delays the answer to a notice."""

    def __init__(self, store: MeteredStore, assignment: Assignment, control: Control, mask: Masker) -> None:
        self.control = control
        self.heartbeat = Heartbeat(at=utc_now())
        self.last_lines: deque[str] = deque(maxlen=LINES_KEPT)
        self.lines_logged = 0
        self._flushed_at = time.monotonic()
        self._unsaved: dict[str, str] = {}
        self._store, self._run = store, RunStore(store)
        self._assignment, self._attempt = assignment, assignment.attempt
        self._sent_before_gib = self._onward_usd = 0.0
        # If the provider has restarted this machine, the attempt has had traffic already.
        with suppress(StoreUnavailable):
            if before := self._run.heartbeat(self._attempt):
                self._sent_before_gib, self._onward_usd = before.sent_gib, before.traffic_usd or 0
        self._mask = mask
        self._logs = StreamWriter(store, self._attempt, "logs")
        self._metrics = StreamWriter(store, self._attempt, "metrics")
        self._updating = threading.Lock()
        self._flushing = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_reporting, daemon=True)
        self._thread.start()

    def update(self, **fields: Any) -> None:
        with self._updating:
            if fields.get("phase") == "training" and self.heartbeat.began_at is None:
                fields["began_at"] = utc_now()
            self.heartbeat = self.heartbeat.but(**fields)

    @property
    def assignment(self) -> Assignment:
        """The newest. The controller renews an allowance, and shortens it for a dearer machine or a standby."""
        self._assignment = self.control.expects(self._attempt) or self._assignment
        return self._assignment

    @property
    def traffic_usd(self) -> float:
        return self._assignment.traffic_usd(self.heartbeat.but(**self._traffic()))

    def count_onward(self, usd: float) -> None:
        """Count traffic that does not pass between this machine and the store."""
        self._onward_usd += usd

    def _traffic(self) -> dict[str, float]:
        billed_usd = self._store.billed_usd(self._assignment)
        return {"sent_gib": self._sent_before_gib + self._store.sent_gib, "traffic_usd": billed_usd + self._onward_usd}

    def report_unsaved(self, source: Literal["command", "store"], reason: str) -> None:
        """Tell the user why the work is not being saved. An empty reason takes that back."""
        if reason and source not in self._unsaved:
            self.log(f"The work is not being saved: {reason}.")
        with self._updating:
            self._unsaved = {name: text for name, text in {**self._unsaved, source: reason}.items() if text}
            self.heartbeat = self.heartbeat.but(unsaved=self.sanitize("; ".join(self._unsaved.values())))

    def withdraw_heartbeat(self) -> bool:
        """Whether the store is only full. Without its heartbeat, budgets count the machine's whole allowance."""
        try:
            self._run.delete_heartbeat(self._attempt)
        except StoreUnavailable:
            return False
        self._flushed_at = time.monotonic()
        return True

    def sanitize(self, text: str) -> str:
        return self._mask(printable(text))[:LONGEST_LINE]

    def holds_a_secret(self, text: str) -> bool:
        return self._mask(text) != text

    @property
    def unheard_s(self) -> float:
        return time.monotonic() - self._flushed_at

    def tail(self) -> str:
        return "\n".join(list(self.last_lines.copy())[-LINES_SHOWN:])

    def log(self, line: str) -> None:
        self._logs.add(line := self.sanitize(line))
        self.last_lines.append(line)
        self.lines_logged += 1

    def note(self, text: str) -> None:
        """Log `text`, and have the controller show it to the user."""
        self.log(text)
        with self._updating:
            self.heartbeat = self.heartbeat.but(notes=(*self.heartbeat.notes, self.sanitize(text)))

    def measure(self, step: int, metrics: dict[str, float]) -> None:
        self._metrics.add(json.dumps({"step": step, **metrics}))
        if scores := {found[1]: value for name, value in metrics.items() if (found := _SCORE.fullmatch(name))}:
            known = self.heartbeat.evaluations
            self.update(evaluations=dict([*(known | {step: known.get(step, {}) | scores}).items()][-EVALUATIONS_KEPT:]))

    def flush(self) -> None:
        with self._flushing:
            self.update(at=utc_now(), **self._traffic())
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

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def finish(self, ended: Ended) -> None:
        self.close()
        self.update(is_last=True)
        with_retries(self.flush)
        outcome = Outcome(
            at=utc_now(), reason=ended.reason, evidence=self.sanitize(ended.evidence), heartbeat=self.heartbeat
        )
        with_retries(partial(self._run.write_outcome, self._attempt, outcome))

    def _keep_reporting(self) -> None:
        began_at = time.monotonic()
        while not self._closed.is_set():
            news, reported_at = self._news(), time.monotonic()
            with suppress(StoreUnavailable):
                self.flush()
            with suppress(StoreUnavailable):
                self.control = self._run.control() or self.control
            due_at = reported_at + self._store.report_s(reported_at - began_at)
            while not self._closed.wait(self._store.poll_s) and time.monotonic() < due_at:
                # In a move, two machines are paid for until each has heard the controller's next word.
                if self._news() != news or self.control.standby or self._has_costly_news():
                    break
                self._listen()

    def _news(self) -> object:
        """What can't wait for the next report."""
        return self.heartbeat.saved_step, self.heartbeat.unsaved

    def _has_costly_news(self) -> bool:
        return self.traffic_usd - self._assignment.traffic_usd(self.heartbeat) > WORTH_A_REPORT_USD

    def _listen(self) -> None:
        """Between two reports, it runs as often as the store may be read."""
