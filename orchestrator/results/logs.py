"""A run's logs and metrics, read from its store."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orchestrator.run.attempt import Attempt
from orchestrator.run.missing_files import require_files
from orchestrator.run.run import Run
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.opening import open_store
from orchestrator.store.streams import StreamReader


class LogLine(NamedTuple):
    """One line of a run's log, with the number of the attempt that wrote it."""

    attempt: int
    text: str


def log_lines(
    updates: Iterable[Run], store_url: str, attempt: int | None = None, *, follow: bool = False, tail: int | None = None
) -> Iterator[LogLine]:
    """Yield the log of a run, or of one attempt, beginning with its last `tail` lines if that is given.

    `updates` is the run's record, read again and again. With `follow`, new lines come until the run or attempt ends.
    """
    store = open_store(store_url)
    reader = _LogReader(store)
    read_at = -math.inf
    heartbeats_at_last_read = None
    for run in updates:
        require_files(run)
        attempts = [candidate for candidate in run.attempts if attempt in {None, candidate.number}]
        is_last_read = not follow or run.at_rest or bool(attempt and attempts[0].ended_at)
        # Lines come with a heartbeat, and a store may bill each read.
        heartbeats = [followed.heartbeat for followed in attempts]
        pause_s = store.poll_s
        if heartbeats == heartbeats_at_last_read:
            pause_s = max(pause_s, 2 * store.slowest_report_s)
        if not is_last_read and time.monotonic() - read_at < pause_s:
            continue
        read_at = time.monotonic()
        heartbeats_at_last_read = heartbeats
        try:
            if tail is not None:
                reader.skip_to_tail(attempts, tail)
                tail = None
            yield from reader.new_lines(attempts, is_last_read=is_last_read)
        except StoreUnavailable:
            if is_last_read:
                raise
        if is_last_read:
            return


class _LogReader:
    """Remembers how far the log of each attempt has been read."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._streams: dict[int, StreamReader] = {}
        self._shortened_boot_logs: dict[int, list[str]] = {}
        self._finished: set[int] = set()

    def skip_to_tail(self, attempts: list[Attempt], count: int) -> None:
        """Leave only the last `count` lines to be read, of all these attempts together."""
        streams: dict[int, StreamReader] = {}
        boot_logs: dict[int, list[str]] = {}
        for attempt in reversed(attempts):
            if attempt.ended_at:
                boot_logs[attempt.number] = boot_log_lines(attempt)[-count:] if count else []
                count -= len(boot_logs[attempt.number])
            streams[attempt.number] = StreamReader(self._store, attempt.number, "logs")
            count -= streams[attempt.number].skip_to_last_lines(count)
        self._streams = streams
        self._shortened_boot_logs = boot_logs

    def new_lines(self, attempts: list[Attempt], *, is_last_read: bool) -> Iterator[LogLine]:
        """Yield what has not been read yet. An attempt's boot log comes with its last lines."""
        for attempt in attempts:
            number = attempt.number
            if number in self._finished:
                continue
            if number not in self._streams:
                self._streams[number] = StreamReader(self._store, number, "logs")
            for text in self._streams[number].new_lines():
                yield LogLine(number, text)
            if attempt.ended_at or is_last_read:
                self._finished.add(number)
                for text in self._shortened_boot_logs.get(number, boot_log_lines(attempt)):
                    yield LogLine(number, text)


def boot_log_lines(attempt: Attempt) -> list[str]:
    """Give the provider's console output, which is all that there is if the agent never reported."""
    return [] if attempt.heartbeat else attempt.rental.boot_log.splitlines()


def metrics_by_step(run: Run) -> list[dict[str, float]]:
    """Read the metrics of all attempts. For a step that was done again, the later figures hold."""
    require_files(run)
    store = open_store(run.store_url)
    by_step: dict[int, dict[str, float]] = {}
    for attempt in run.attempts:
        for entry in map(json.loads, StreamReader(store, attempt.number, "metrics").new_lines()):
            by_step.setdefault(entry["step"], {}).update(entry)
    return [by_step[step] for step in sorted(by_step)]
