"""A run's logs and metrics, read from its store."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.opening import open_store
from orchestrator.store.streams import StreamReader


class LogLine(NamedTuple):
    attempt: int
    text: str


def log_lines(
    looks: Iterable[Run], store_url: str, attempt: int | None = None, *, follow: bool = False, tail: int | None = None
) -> Iterator[LogLine]:
    store = open_store(store_url)
    readers: dict[int, StreamReader] = {}
    boot_logs: dict[int, list[str]] = {}
    finished: set[int] = set()
    read_at, heard = -math.inf, None
    for latest in looks:
        attempts = [each for each in latest.attempts if attempt in {None, each.number}]
        last_look = not follow or latest.at_rest or bool(attempt and attempts[0].ended_at)
        # Lines come with a heartbeat, and a store may bill each look.
        heartbeats = [followed.heartbeat for followed in attempts]
        pause_s = store.poll_s
        if heartbeats == heard:
            pause_s = max(pause_s, 2 * store.slowest_report_s)
        if not last_look and time.monotonic() - read_at < pause_s:
            continue
        read_at, heard = time.monotonic(), heartbeats
        try:
            if tail is not None:
                readers, boot_logs = _at_the_tail(store, attempts, tail)
                tail = None
            for each in (each for each in attempts if each.number not in finished):
                reader = readers.setdefault(each.number, StreamReader(store, each.number, "logs"))
                yield from (LogLine(each.number, text) for text in reader.new_lines())
                if each.ended_at or last_look:
                    finished.add(each.number)
                    yield from (LogLine(each.number, text) for text in boot_logs.get(each.number, _boot_log(each)))
        except StoreUnavailable:
            if last_look:
                raise
        if last_look:
            return


def _boot_log(attempt: Attempt) -> list[str]:
    """If the agent never spoke, all that there is comes from the provider's console."""
    return [] if attempt.heartbeat else attempt.rental.boot_log.splitlines()


def _at_the_tail(
    store: Store, attempts: list[Attempt], count: int
) -> tuple[dict[int, StreamReader], dict[int, list[str]]]:
    """Readers, and the boot logs of the attempts that have ended, with only the last `count` lines left in all."""
    readers, boot_logs = {}, {}
    for attempt in reversed(attempts):
        if attempt.ended_at:
            boot_logs[attempt.number] = _boot_log(attempt)[-count:] if count else []
            count -= len(boot_logs[attempt.number])
        readers[attempt.number] = StreamReader(store, attempt.number, "logs")
        count -= readers[attempt.number].skip_to_the_last(count)
    return readers, boot_logs


def metrics_by_step(run: Run) -> list[dict[str, float]]:
    """Read the metrics of all attempts. For a step that was done again, the later figures hold."""
    store = open_store(run.store_url)
    by_step: dict[int, dict[str, float]] = {}
    for attempt in run.attempts:
        for entry in map(json.loads, StreamReader(store, attempt.number, "metrics").new_lines()):
            by_step.setdefault(entry["step"], {}).update(entry)
    return [by_step[step] for step in sorted(by_step)]
