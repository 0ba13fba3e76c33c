"""Work in the background, sorted by what it waits for, so that one slow service holds up no other."""

import logging
import threading
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

log = logging.getLogger(__name__)


class WorkerPools:
    """Thread pools that are made on first use, and that run one piece of work for each key at a time."""

    def __init__(self, threads: int = 0) -> None:
        """Each pool has up to that many. With 0, work is done at once, by the caller."""
        self.news = threading.Event()
        """Set when some work has ended with a result that other work may follow from."""
        self._threads = threads
        self._pools: dict[Hashable, ThreadPoolExecutor] = {}
        self._busy: set[Hashable] = set()

    @property
    def in_background(self) -> bool:
        return self._threads > 0

    @property
    def idle(self) -> bool:
        return not self._busy

    def is_busy(self, key: Hashable) -> bool:
        return key in self._busy

    def start(self, key: Hashable, pool: Hashable, work: Callable[[], object]) -> None:
        """Start work in a pool, unless the last work of that key is not done. Only one thread may call this."""
        if not self._threads:
            self._do(key, work)
        elif key not in self._busy:
            self._busy.add(key)
            if pool not in self._pools:
                self._pools[pool] = ThreadPoolExecutor(self._threads)
            self._pools[pool].submit(self._do, key, work)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def _do(self, key: Hashable, work: Callable[[], object]) -> None:
        result = None
        try:
            result = work()
        except Exception as error:
            # The message could hold a secret, and work that knows the secrets logs its own errors.
            log.error("%s failed with %s", key, type(error).__name__)
        finally:
            self._busy.discard(key)
        if result:
            self.news.set()


def guarded(chore: Callable[[], bool]) -> bool:
    """Do a chore, and return whether it has done anything. An error is logged, so that it holds no other up."""
    try:
        return chore()
    except Exception as error:
        _complain(type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        return False


@cache
def _complain(kind: str, where: str) -> None:
    """Log an error once, and without the message, which could hold a secret."""
    log.error("%s\n%s", kind, where)
