"""The controller's work on the stores: it lets checkpoints and data expire, and finishes an `rm` that was cut off."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.credentials import Credentials
from orchestrator.control.process.worker_pools import WorkerPools
from orchestrator.control.requests import Request
from orchestrator.market.settings import CONFIG_NAME, Settings, load_settings, settings_path
from orchestrator.retention.deleting import can_spare_checkpoints, completion_of, delete_files, read_own_contents
from orchestrator.retention.dependants import dependants_of
from orchestrator.retention.requests import ExpireRun
from orchestrator.retention.rules import is_due
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.opening import open_store, variables_of_store

SEARCH_EVERY_S = 3600

_CANDIDATES = """
SELECT id, json_extract(document, '$.kept_since'), coalesce(removed, expired) IS NOT NULL FROM (
    SELECT number, id, document,
        json_extract(document, '$.removed.is_done') AS removed, json_extract(document, '$.expired.is_done') AS expired
    FROM runs WHERE settled
)
WHERE coalesce(removed, expired, json_extract(document, '$.state') != 'succeeded') = 0 ORDER BY number
"""

log = logging.getLogger(__name__)


class Expiry:
    """Searches for work when the controller starts and then hourly, and does it in the background, run by run."""

    def __init__(
        self,
        database: Database,
        credentials: Credentials,
        clock: Clock,
        pools: WorkerPools,
        settings: Callable[[], Settings] = load_settings,
    ) -> None:
        self._database, self._credentials, self._clock, self._pools = database, credentials, clock, pools
        self._settings = settings
        self._searched_s = -math.inf
        self._queue: deque[str] = deque()
        self._losing_machines: set[str] = set()
        """The runs that were removed while they had a machine."""

    def look(self) -> bool:
        """Start the next piece of work, if there is any. Returns whether there was."""
        unsettled = {run.id for run in self._database.unsettled() if run.removed}
        self._queue.extend(self._losing_machines - unsettled)
        self._losing_machines = unsettled
        if self._pools.is_busy("expiry") or self._credentials.for_alerts is None:
            return False
        if self._queue:
            self._pools.start("expiry", "expiry", partial(self._tend, self._queue.popleft()))
            return True
        if self._clock.elapsed_s() - self._searched_s < SEARCH_EVERY_S:
            return False
        self._searched_s = self._clock.elapsed_s()
        self._pools.start("expiry", "expiry", self._search)
        return True

    def _search(self) -> bool:
        keep_for = self._keep_for()
        now = self._clock()
        for run_id, kept_since, is_marked in self._database.query(_CANDIDATES):
            if is_marked or (kept_since and keep_for and datetime.fromisoformat(kept_since) + keep_for <= now):
                self._queue.append(run_id)
            elif not kept_since:
                # Its owner may never have heard of keep_for, so its whole time begins now.
                self._database.update(run_id, partial(_kept_from, now), durable=False)
        return True

    def _tend(self, run_id: str) -> bool:
        run = self._database.get(run_id)
        environment = self._credentials.of_run(run)
        if environment is None or run.cause == "adopted":
            return True
        # A client would fall back on some other login.
        lacking = self._credentials.lacking(run.id, run.binding, environment)
        if any(name.startswith(variables_of_store(run.store_url)) for name in lacking):
            return True
        try:
            store = open_store(run.store_url, environment)
            keep_for = keep_for_of(run, self._keep_for())
            if keep_for and is_due(run, dependants_of(self._database, run), keep_for, self._clock()):
                if read_own_contents(run, store).listed and not can_spare_checkpoints(run, store):
                    return True
                run = self._apply(ExpireRun(run=run.id, keep_for=keep_for), run)
            if run.removed or run.expired:
                self._database.secure()
                delete_files(run, store)
                self._apply(completion_of(run), run)
        except BadInput:
            log.info("The files of run %s are left to the computer that has taken it over.", run.id)
        except OrchestrateError as error:
            log.warning("The files of run %s stay for now: %s", run.id, Masker(environment)(str(error)))
        return True

    def _apply(self, request: Request, run: Run) -> Run:
        with self._database.transaction():
            request.apply(self._database, self._clock())
        return self._database.get(run.id)

    def _keep_for(self) -> timedelta | None:
        """Nothing expires while config.yaml can't be read, since it may say never."""
        try:
            return self._settings().keep_for
        except BadInput:
            return None


def keep_for_of(run: Run, controllers: timedelta | None) -> timedelta | None:
    """Give the longer `keep_for`: the controller's, or that of the config.yaml with which the run was launched."""
    named = run.binding.config if run.binding else None
    path = Path(named or home() / CONFIG_NAME)
    if controllers is None or run.remote or path == settings_path() or not os.path.lexists(path):
        return controllers
    try:
        own = load_settings(path).keep_for
    except BadInput:
        return None
    return max(own, controllers) if own else None


def _kept_from(now: datetime, run: Run) -> Run:
    return run.but(kept_since=run.kept_since or max(now, run.ended_at or now))
