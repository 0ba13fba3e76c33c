"""Progress of long work. The command shows it as a bar; a program that uses the API sees nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ProgressCallback = Callable[[str, float], None]
"""Takes what is being done, and the share of it that is done."""

PROGRESS_CALLBACK: ContextVar[ProgressCallback | None] = ContextVar("meter", default=None)


def report(work: str, share: float) -> None:
    """Tell the progress bar, if there is one, what is being done and what share of it is done."""
    if callback := PROGRESS_CALLBACK.get():
        callback(work, share)


@contextmanager
def progress_scope() -> Iterator[None]:
    """Report that all is done when the block ends, however it ends."""
    try:
        yield
    finally:
        report("", 1)
