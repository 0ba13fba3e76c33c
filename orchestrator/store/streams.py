"""Lines that grow over time, such as logs, on a store that can't append.

The newest chunk is written again as it grows. Once it is full, the next one begins.
"""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from orchestrator.store.base import Store, Value
from orchestrator.store.run_store import attempt_prefix

CHUNK_BYTES = 64 * 1024
LARGEST_CHUNK_BYTES = 4 * 2**20
"""Output that comes faster than it is sent waits on the disk, in chunks of this size."""

Stream = Literal["logs", "metrics"]


class StreamWriter:
    """Collects an attempt's lines from any thread, until they are sent."""

    def __init__(self, store: Store, attempt: int, stream: Stream) -> None:
        self._store = store
        self._prefix = f"{attempt_prefix(attempt)}{stream}/"
        self._lock = threading.Lock()
        self._full_chunks: list[Value] = []
        self._newest = bytearray()
        self._has_unsent = False
        self._chunk_number: int | None = None
        self._overflow: tempfile.TemporaryDirectory[str] | None = None
        self._overflow_files = 0

    def add(self, line: str) -> None:
        with self._lock:
            self._newest += line.encode(errors="replace") + b"\n"
            self._has_unsent = True
            if len(self._newest) >= LARGEST_CHUNK_BYTES:
                self._full_chunks.append(self._move_to_disk(bytes(self._newest)))
                self._newest.clear()

    @contextmanager
    def unsent(self) -> Iterator[dict[str, Value]]:
        """Give the chunks to put in the store, to one thread at a time. They count as sent unless the block raises."""
        if not self._has_unsent:
            yield {}
            return
        if self._chunk_number is None:
            # An agent that was restarted continues after what it wrote before.
            self._chunk_number = len(self._store.list(self._prefix))
        with self._lock:
            if len(self._newest) >= CHUNK_BYTES:
                self._full_chunks.append(bytes(self._newest))
                self._newest.clear()
            full = self._full_chunks.copy()
            newest = bytes(self._newest)
        chunks = enumerate([*full, newest], self._chunk_number)
        yield {f"{self._prefix}{number:06d}": chunk for number, chunk in chunks if chunk}
        self._chunk_number += len(full)
        with self._lock:
            del self._full_chunks[: len(full)]
            self._has_unsent = bool(self._full_chunks) or len(self._newest) != len(newest)
        for chunk in full:
            if isinstance(chunk, Path):
                chunk.unlink()

    def _move_to_disk(self, chunk: bytes) -> Value:
        """Move a chunk to a temporary file. If the disk is full, it stays in memory."""
        with suppress(OSError):
            self._overflow = self._overflow or tempfile.TemporaryDirectory(prefix="orchestrate-log-")
            self._overflow_files += 1
            path = Path(self._overflow.name, str(self._overflow_files))
            path.write_bytes(chunk)
            return path
        return chunk


class StreamReader:
    """Follows an attempt's lines in the store, with one chunk in memory at a time.

    It notes in `bytes_read` how far it has come in each chunk, so that another reader can go on from there.
    """

    def __init__(self, store: Store, attempt: int, stream: Stream, bytes_read: dict[str, int] | None = None) -> None:
        self._store = store
        self._prefix = f"{attempt_prefix(attempt)}{stream}/"
        self._bytes_read = {} if bytes_read is None else bytes_read

    def new_lines(self) -> Iterator[str]:
        """Read the lines that have arrived since the last call."""
        for key, size in self._store.list(self._prefix).items():
            start = self._bytes_read.get(key, 0)
            if size > start:
                chunk = self._store.get(key) or b""
                self._bytes_read[key] = len(chunk)
                yield from chunk[start:].decode(errors="replace").split("\n")[:-1]

    def skip_to_last_lines(self, count: int) -> int:
        """Count all but that many lines as read. Returns how many are left."""
        left = 0
        for key, size in sorted(self._store.list(self._prefix).items(), reverse=True):
            self._bytes_read[key] = size
            if left < count:
                chunk = self._store.get(key) or b""
                wanted = count - left
                lines = chunk.split(b"\n")[:-1][-wanted:]
                self._bytes_read[key] = len(chunk) - sum(len(line) + 1 for line in lines)
                left += len(lines)
        return left
