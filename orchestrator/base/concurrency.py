"""Makes several calls in parallel, within a time limit."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def gather(calls: Mapping[K, Callable[[], T]], limit_s: float) -> dict[K, T | Exception]:
    """Run the calls in parallel, and return each one's result or the exception that it raised.

    A call that has not returned within the limit gets a `TimeoutError`.
    """
    results: dict[K, T | Exception] = {}

    def run(key: K) -> None:
        try:
            results[key] = calls[key]()
        except Exception as error:
            results[key] = error

    # A thread pool would keep the process from exiting until a stuck call had returned.
    threads = [threading.Thread(target=run, args=(key,), daemon=True) for key in calls]
    give_up_at = time.monotonic() + limit_s
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(give_up_at - time.monotonic(), 0))
    return {key: results.get(key, TimeoutError(f"no answer in {limit_s:g} s")) for key in calls}


def gather_or_raise(calls: Mapping[K, Callable[[], T]], limit_s: float = 120) -> dict[K, T]:
    """Run the calls in parallel, and return all their results. Raises what any of them raised."""
    results: dict[K, T] = {}
    for key, result in gather(calls, limit_s).items():
        if isinstance(result, Exception):
            raise result
        results[key] = result
    return results
