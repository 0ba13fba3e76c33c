"""The metrics and the log's end of the runs that this process has shown lately.

A page asks for them every few seconds, and a store may bill for each request or limit them. So what has been read is
kept, and the store is asked only when there may be more, and only for that.
"""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Generic, TypeVar

from orchestrator.results.logs import LogLine, boot_log_lines
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store.base import StoreError, StoreUnavailable
from orchestrator.store.opening import open_store
from orchestrator.store.streams import Stream, StreamReader

RUNS_KEPT = 12
DRAWN_METRICS = ("step", "loss", "reward", "eval_loss", "eval_reward")
TAIL_LINES = 2001
"""One more than a page shows, which tells whether there are earlier ones."""
SKIP_AHEAD_AFTER_S = 300.0
"""A log that nobody has followed for this long may have grown by far more than its tail."""

Item = TypeVar("Item")
Entry = dict[str, float]


class _KeptStream(Generic[Item]):
    """What has been read of one attempt's stream: all of it, or with `tail` that many lines of its end."""

    def __init__(
        self, stream: Stream, parse: Callable[[Iterable[str]], Iterable[Item]], tail: int | None = None
    ) -> None:
        self.items: deque[Item] = deque(maxlen=tail)
        self._stream = stream
        self._parse = parse
        self._bytes_read: dict[str, int] = {}
        self._news: object = None
        self._read_at = -math.inf
        self._pause_s = 0.0
        self._error = ""
        self._lock = threading.Lock()

    def catch_up(self, store_url: str, attempt: Attempt) -> None:
        """Read what may have been added. Raises `StoreUnavailable`, and does so again until the next try is due."""
        # Lines come with a heartbeat. Without a controller the record gets none, so time alone is a reason too.
        news = attempt.heartbeat, attempt.ended_at, attempt.rental.cleanup
        with self._lock:
            is_complete = attempt.ended_at is not None and not self._error
            is_overdue = not is_complete and time.monotonic() - self._read_at >= self._pause_s
            if news != self._news or is_overdue:
                try:
                    self._read(store_url, attempt.number)
                    self._error = ""
                except StoreError as error:
                    self._error = str(error)
                self._news = news
                self._read_at = time.monotonic()
            if self._error:
                raise StoreUnavailable(self._error)

    def _read(self, store_url: str, attempt: int) -> None:
        store = open_store(store_url)
        self._pause_s = max(store.poll_s, 2 * store.slowest_report_s)
        reader = StreamReader(store, attempt, self._stream, self._bytes_read)
        if self.items.maxlen and (self._error or time.monotonic() - self._read_at > SKIP_AHEAD_AFTER_S):
            self.items.clear()
            reader.skip_to_last_lines(self.items.maxlen)
        for item in self._parse(reader.new_lines()):
            self.items.append(item)


class KeptRun:
    """The streams of one run. Any thread may use it."""

    def __init__(self) -> None:
        self._metrics: dict[int, _KeptStream[Entry]] = {}
        self._logs: dict[int, _KeptStream[str]] = {}

    def read_metrics(self, run: Run) -> None:
        """Bring `metrics` up to date. Raises `StoreUnavailable`, and keeps what has come until then."""
        for attempt in run.attempts:
            if attempt.heartbeat:
                stream = self._metrics.setdefault(attempt.number, _KeptStream("metrics", _parse_metrics))
                stream.catch_up(run.store_url, attempt)

    @property
    def metrics(self) -> dict[int, deque[Entry]]:
        """The `DRAWN_METRICS` that have been read so far, by attempt. It does not wait for a reading under way."""
        return {number: stream.items.copy() for number, stream in self._metrics.copy().items()}

    def read_log_tail(self, run: Run) -> list[LogLine]:
        """Give the last `TAIL_LINES` of all attempts together. Raises `StoreUnavailable`."""
        lines: list[LogLine] = []
        for attempt in reversed(run.attempts):
            if len(lines) >= TAIL_LINES:
                break
            stream = self._logs.setdefault(attempt.number, _KeptStream("logs", iter, TAIL_LINES))
            stream.catch_up(run.store_url, attempt)
            lines[:0] = (LogLine(attempt.number, text) for text in (*stream.items.copy(), *boot_log_lines(attempt)))
        return lines[-TAIL_LINES:]


def kept_run(run: Run) -> KeptRun:
    """Give what this process has read of a run."""
    return _kept_at(run.store_url)


@lru_cache(RUNS_KEPT)
def _kept_at(_store_url: str) -> KeptRun:
    return KeptRun()


def _parse_metrics(lines: Iterable[str]) -> Iterator[Entry]:
    """Pick what is drawn from each line. A damaged one is left out."""
    for line in lines:
        with suppress(ValueError):
            entry = json.loads(line)
            yield {name: entry[name] for name in DRAWN_METRICS if name in entry}
