"""Progress of long work. The command shows it as a bar; a program that uses the API sees nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ProgressCallback = Callable[[str, float], None]
"""Takes what is being done, and the share of it that is done."""

METER: ContextVar[ProgressCallback | None] = ContextVar("meter", default=None)


def report(work: str, share: float) -> None:
    if callback := METER.get():
        callback(work, share)


@contextmanager
def metered() -> Iterator[None]:
    """Says that all is done at the end, however that comes."""
    try:
        yield
    finally:
        report("", 1)
