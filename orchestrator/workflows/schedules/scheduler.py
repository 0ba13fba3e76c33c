"""The controller's work on schedules.

A due time is claimed by its key in the database, and a night's runs are added in the transaction that marks it as
running. So it has one launch, however many controllers look, and wherever one is killed.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, time, timedelta
from functools import partial

from orchestrator.base.errors import BadInput
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.base.wording import listed, printable
from orchestrator.control.process.credentials import Credentials
from orchestrator.control.process.service import ENVIRONMENT_FILE
from orchestrator.control.process.worker_pools import WorkerPools, guarded
from orchestrator.market.settings import load_settings
from orchestrator.state.database import Alert, Database
from orchestrator.workflows.schedules.decisions import Close, Start, decide_due_night, new_nights
from orchestrator.workflows.schedules.digest import send_digest
from orchestrator.workflows.schedules.gate import judge
from orchestrator.workflows.schedules.record import Night, Schedule, Schedules
from orchestrator.workflows.schedules.workflow import NightWorkflow
from orchestrator.workflows.workflow import Failed

MOST_FAILURES = 4
RETRY_AFTER = timedelta(minutes=5)
"""A laptop that has just woken may have no network yet."""
WRONG_CLOCK = timedelta(days=1)
DIGEST_LOOK_EVERY = timedelta(seconds=30)

NightWorker = Callable[[Night, Mapping[str, str]], str]
"""Starts or publishes a night, with that environment. It returns what went wrong."""


class Scheduler:
    def __init__(
        self,
        database: Database,
        credentials: Credentials,
        clock: Callable[[], datetime],
        pools: WorkerPools,
        errand: NightWorker,
    ) -> None:
        self._database, self._credentials, self._clock, self._pools = database, credentials, clock, pools
        self._schedules, self._errand = Schedules(database), errand
        self._digest_at, self._digest_looked_at = time(8), clock() - DIGEST_LOOK_EVERY

    def look(self) -> bool:
        """True if anything was done."""
        schedules, now, is_busy = self._schedules.all(), self._clock(), False
        for schedule in schedules:
            is_busy |= guarded(partial(self._look_at, schedule, now))
        # After an outage, the digest waits until it is known what became of the nights.
        is_known = not is_busy and not any(self._pools.is_busy(("start", each.name)) for each in schedules)
        if schedules and is_known and abs(now - self._digest_looked_at) >= DIGEST_LOOK_EVERY:
            with suppress(BadInput):
                self._digest_at = load_settings().digest_at
            self._digest_looked_at = now
            return send_digest(self._schedules, self._digest_at, now)
        return is_busy

    def _look_at(self, schedule: Schedule, now: datetime) -> bool:
        # It takes its keys from a command while that is still remembered.
        self._credentials.of_schedule(schedule.name, schedule.binding)
        has_claimed, open_ = self._claim(schedule, now), self._schedules.open(schedule.name)
        return any(self._tend(schedule, night, open_, now) for night in open_) or has_claimed

    def _claim(self, schedule: Schedule, now: datetime) -> bool:
        if schedule.paused or not (new_nights(schedule, now) or schedule.claimed_until - now > WRONG_CLOCK):
            return False
        with self._database.transaction():
            if (stored := self._schedules.get(schedule.name)) is None or stored.paused:
                return False
            if stored.claimed_until - now > WRONG_CLOCK:
                self._schedules.forget_missed_after(stored.name, now)
            elif stored.claimed_until > now:
                return False
            for night in new_nights(stored, now):
                self._schedules.claim(night)
            self._schedules.put(stored.but(claimed_until=now))
        return True

    def _tend(self, schedule: Schedule, night: Night, open_: list[Night], now: datetime) -> bool:
        if night.state == "running":
            return self._conclude(schedule, night, now)
        if night.state == "publishing":
            return self._send(schedule, night, "publish", now)
        runs = (run for each in open_ for run in self._schedules.runs(each))
        step = decide_due_night(schedule, night, open_, runs, now)
        if isinstance(step, Close):
            return self._schedules.change(night, lambda stored: stored.with_state(step.state, step.reason, now))
        if isinstance(step, Start):
            return self._send(schedule, night, "start", now)
        return bool(step.cancels and self._cancel(schedule, step.cancels))

    def _cancel(self, schedule: Schedule, night: Night) -> bool:
        workflow = NightWorkflow(self._database, schedule, night)
        if all(run.at_rest or run.cancel for run in workflow.runs()):
            return False
        with self._database.transaction():
            self._schedules.change(night, lambda stored: stored.but(reason="the next night replaced it"))
            workflow.cancel()
        return True

    def _send(self, schedule: Schedule, night: Night, work: str, now: datetime) -> bool:
        """The time of the next try is stored first, for a controller that follows a crash."""
        is_early = night.not_before and timedelta(0) < night.not_before - now <= RETRY_AFTER
        key, environment = (work, night.schedule), self._credentials.of_schedule(schedule.name, schedule.binding)
        if is_early or environment is None or self._pools.is_busy(key):
            return False
        if lacking := self._credentials.lacking(schedule.binding, environment):
            self._wait_for(lacking, schedule, night)
            return False
        if self._schedules.change(night, lambda stored: stored.but(not_before=now + RETRY_AFTER)):
            self._pools.start(key, "nights", partial(self._do, night, environment))
        return True

    def _wait_for(self, names: tuple[str, ...], schedule: Schedule, night: Night) -> None:
        reason = (
            f"waiting for the {listed(names, 'and')} that the schedule was added with; keep the same in "
            f"{home() / ENVIRONMENT_FILE}, or add it again with --replace to change its accounts"
        )
        if night.state == "due" and night.reason != reason:
            self._schedules.change(night, lambda stored: stored.but(reason=reason))
        title = f"Schedule {schedule.name} is waiting"
        self._database.add_alert(
            Alert(key=f"{title} {night.due}", kind="waiting", title=title, body=f"It is {reason}.")
        )

    def _do(self, night: Night, environment: Mapping[str, str]) -> bool:
        if error := Masker(environment)(printable(self._errand(night, environment)))[:2000]:
            self._schedules.change(night, partial(_after_a_failure, error, self._clock()))
        return True

    def _conclude(self, schedule: Schedule, night: Night, now: datetime) -> bool:
        """Judge a running night once its work is over."""
        outcome = NightWorkflow(self._database, schedule, night).outcome()
        if outcome is None:
            return False
        if isinstance(outcome, Failed):
            return self._schedules.change(
                night, lambda stored: stored.with_state("failed", stored.reason or outcome.why, now)
            )
        run, metric = outcome.best, schedule.metric or outcome.metric
        marks = (each.mark for each in self._schedules.nights(schedule.name) if each.state == "passed" and each.mark)
        good = (mark for mark in marks if self._database.get(mark.run).rehearsal == run.rehearsal)
        passes, reason, mark = judge(schedule, run, metric, next(good, None))
        judged = night.with_state("publishing" if passes else "held", reason, now).but(result=run.id, mark=mark)
        return self._schedules.change(night, lambda _: judged)


def _after_a_failure(error: str, now: datetime, night: Night) -> Night:
    reason = error if night.state == "due" else night.reason
    if night.failures + 1 < MOST_FAILURES:
        return night.but(failures=night.failures + 1, reason=reason, not_before=now + RETRY_AFTER)
    if night.state == "due":
        return night.with_state("not_started", error, now)
    return night.with_state("passed", f"{night.reason}. It was not published: {error}", now)
