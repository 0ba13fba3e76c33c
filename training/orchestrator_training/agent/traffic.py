"""Counts the machine's traffic with the store, so that the budget can cover it."""

import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from orchestrator.store.base import PART_BYTES, Store, StoreUnavailable, Value
from orchestrator.store.records import Assignment

GIB = 2**30


class MeteredStore(Store):
    def __init__(self, store: Store) -> None:
        self.url, self.poll_s, self.slowest_report_s = store.url, store.poll_s, store.slowest_report_s
        self._store = store
        self._counting = threading.Lock()
        self._writes = self._reads = self._sent_bytes = self._received_bytes = 0

    @property
    def sent_gib(self) -> float:
        return self._sent_bytes / GIB

    def billed_usd(self, assignment: Assignment) -> float:
        """What the store bills. A cluster's other nodes download what the first does."""
        tariff = assignment.tariff
        received_usd = assignment.nodes * self._received_bytes / GIB * tariff.receive_usd_per_gib
        return self._writes * tariff.write_usd + self._reads * tariff.read_usd + received_usd

    def put_many(self, values: Mapping[str, Value]) -> None:
        """It is counted first, so that a heartbeat can tell of an upload that the machine does not outlive."""
        sizes = [len(value) if isinstance(value, bytes) else value.stat().st_size for value in values.values()]
        total_bytes = sum(sizes)
        writes = sum(map(_requests_for, sizes))
        sent_before = _bytes_on_the_wire()
        self._count(writes=writes, sent=total_bytes)
        try:
            self._store.put_many(values)
        except StoreUnavailable:
            # In an outage, each try of a large upload sends next to nothing.
            sent_bytes = _bytes_on_the_wire() - sent_before
            unsent_bytes = max(total_bytes - sent_bytes, 0)
            unmade_writes = (writes - 1) * unsent_bytes // max(total_bytes, 1)
            self._count(writes=-unmade_writes, sent=-unsent_bytes)
            raise

    def get(self, key: str) -> bytes | None:
        value = self._store.get(key)
        self._count(reads=1, received=len(value or b""))
        return value

    def get_file(self, key: str, path: Path) -> bool:
        is_there = self._store.get_file(key, path)
        size = path.stat().st_size if is_there else 0
        self._count(reads=1 + _requests_for(size), received=size)
        return is_there

    def list(self, prefix: str) -> dict[str, int]:
        sizes = self._store.list(prefix)
        self._count(writes=1 + len(sizes) // 1000)
        return sizes

    def delete_many(self, keys: Iterable[str]) -> None:
        self._store.delete_many(keys)

    def create(self) -> None:
        self._store.create()

    def grant(self, seconds: float) -> dict[str, str]:
        return self._store.grant(seconds)

    def _count(self, *, writes: int = 0, reads: int = 0, sent: int = 0, received: int = 0) -> None:
        with self._counting:
            self._writes += writes
            self._reads += reads
            self._sent_bytes += sent
            self._received_bytes += received


def _requests_for(size: int) -> int:
    """An upload in parts also takes one request to begin and one to end."""
    return 1 if size < PART_BYTES else size // PART_BYTES + 3


def _bytes_on_the_wire() -> int:
    counters = psutil.net_io_counters()
    return counters.bytes_sent if counters else 0
