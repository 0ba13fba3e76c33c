"""Waits out a store that can't be reached."""

import time
from collections.abc import Callable
from typing import TypeVar

from orchestrator.store.base import StoreUnavailable

RETRY_FOR_S = 600.0
MAX_PAUSE_S = 15.0

T = TypeVar("T")


def with_retries(operation: Callable[[], T]) -> T:
    """Call `operation`, and repeat it for a limited time while the store is unavailable."""
    give_up_at = time.monotonic() + RETRY_FOR_S
    pause_s = 0.1
    while True:
        try:
            return operation()
        except StoreUnavailable:
            if time.monotonic() > give_up_at:
                raise
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, MAX_PAUSE_S)
