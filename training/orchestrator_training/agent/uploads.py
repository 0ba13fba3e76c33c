"""Gets a folder into the store, for as long as the attempt may go on."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.manifests import delete_folder, upload_folder
from orchestrator_training.agent.processes import AttemptStopped
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import LONGEST_PAUSE_S
from orchestrator_training.channel import Ended

COMPLAIN_AFTER_S = 10.0
PAUSE_OVER_TRY = 4
"""Each try is billed as transfer, so a long one is followed by a long pause."""


class Uploader:
    def __init__(self, store: Store, fingerprint: str, reporter: Reporter, the_end: Callable[[], Ended | None]) -> None:
        """`the_end` says why the attempt can wait no longer, once that is so."""
        self._store, self._fingerprint, self._reporter, self._the_end = store, fingerprint, reporter, the_end
        self._failing_since: float | None = None

    def send(self, prefix: str, folder: Path, step: int, is_outdated: Callable[[], bool] = lambda: False) -> bool:
        """False if it was outdated before the store took it. Raises `Stopped`."""
        pause_s = 0.1
        while True:
            began_at = time.monotonic()
            try:
                upload_folder(self._store, prefix, folder, step, self._fingerprint)
            except StoreUnavailable as error:
                self._note(error, began_at)
                # In a full store, what has arrived would leave no room even for a heartbeat.
                with suppress(StoreUnavailable):
                    delete_folder(self._store, prefix)
                self._pause(max(pause_s, PAUSE_OVER_TRY * (time.monotonic() - began_at)), error)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
                if is_outdated():
                    return False
            else:
                self._failing_since = None
                self._reporter.report_unsaved("store", "")
                return True

    def _note(self, error: StoreUnavailable, began_at: float) -> None:
        self._failing_since = self._failing_since or began_at
        if time.monotonic() - self._failing_since >= COMPLAIN_AFTER_S:
            self._reporter.report_unsaved("store", f"the store does not take it: {error}")

    def _pause(self, seconds: float, error: StoreUnavailable) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            if end := self._the_end():
                raise AttemptStopped(end.but(evidence=f"{end.evidence}, and the store did not take its work: {error}"))
            time.sleep(0.1)
