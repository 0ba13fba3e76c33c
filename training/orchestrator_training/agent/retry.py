"""Waiting out a store that can't be reached."""

import time
from collections.abc import Callable
from typing import TypeVar

from orchestrator.store.base import StoreUnavailable

PATIENCE_S = 600.0
LONGEST_PAUSE_S = 15.0

T = TypeVar("T")


def with_retries(operation: Callable[[], T]) -> T:
    """The result of `operation`, which is repeated while the store is unavailable, for a limited time."""
    give_up_at = time.monotonic() + PATIENCE_S
    pause_s = 0.1
    while True:
        try:
            return operation()
        except StoreUnavailable:
            if time.monotonic() > give_up_at:
                raise
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
