"""Gets a folder into the store, for as long as the attempt may go on."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.manifests import delete_folder, upload_folder
from orchestrator_training.agent.processes import AttemptStopped
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import MAX_PAUSE_S
from orchestrator_training.channel import Ended

REPORT_FAILURE_AFTER_S = 10.0
PAUSE_FACTOR = 4
"""A failed try is followed by a pause this many times as long, because each try is billed as transfer."""


class Uploader:
    """Uploads folders, and tries again until the store takes them or there is a `reason_to_give_up`."""

    def __init__(
        self, store: Store, fingerprint: str, reporter: Reporter, reason_to_give_up: Callable[[], Ended | None]
    ) -> None:
        self._store = store
        self._fingerprint = fingerprint
        self._reporter = reporter
        self._reason_to_give_up = reason_to_give_up
        self._failing_since: float | None = None

    def upload(self, prefix: str, folder: Path, step: int, is_outdated: Callable[[], bool]) -> bool:
        """Upload a folder. Returns False if it was outdated before the store took it. Raises `AttemptStopped`."""
        pause_s = 0.1
        while True:
            began_at = time.monotonic()
            try:
                upload_folder(self._store, prefix, folder, step, self._fingerprint)
            except StoreUnavailable as error:
                self._report_failure(error, began_at)
                # In a full store, what has arrived would leave no room even for a heartbeat.
                with suppress(StoreUnavailable):
                    delete_folder(self._store, prefix)
                try_s = time.monotonic() - began_at
                self._pause(max(pause_s, PAUSE_FACTOR * try_s), error)
                pause_s = min(2 * pause_s, MAX_PAUSE_S)
                if is_outdated():
                    return False
            else:
                self._failing_since = None
                self._reporter.report_unsaved("store", "")
                return True

    def _report_failure(self, error: StoreUnavailable, began_at: float) -> None:
        self._failing_since = self._failing_since or began_at
        if time.monotonic() - self._failing_since >= REPORT_FAILURE_AFTER_S:
            self._reporter.report_unsaved("store", f"the store does not take it: {error}")

    def _pause(self, seconds: float, error: StoreUnavailable) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            end = self._reason_to_give_up()
            if end:
                raise AttemptStopped(end.but(evidence=f"{end.evidence}, and the store did not take its work: {error}"))
            time.sleep(0.1)
