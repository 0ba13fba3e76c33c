"""The controller's work on schedules.

A due time is claimed by its key in the database, and a night's runs are added in the transaction that marks it as
running. So it has one launch, however many controllers look, and wherever one is killed.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, time, timedelta
from functools import partial

from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.base.wording import listed, printable
from orchestrator.control.process.credentials import Credentials, schedule_key
from orchestrator.control.process.service import ENVIRONMENT_FILE
from orchestrator.control.process.worker_pools import WorkerPools, guarded
from orchestrator.market.settings import Settings, load_settings
from orchestrator.state.alerts import Alert
from orchestrator.state.database import Database
from orchestrator.workflows.schedules.decisions import Close, Start, decide_due_night, new_nights
from orchestrator.workflows.schedules.digest import send_digest
from orchestrator.workflows.schedules.gate import judge
from orchestrator.workflows.schedules.record import Night, NightScore, Schedule, Schedules
from orchestrator.workflows.schedules.times import due_times
from orchestrator.workflows.schedules.workflow import NightWorkflow
from orchestrator.workflows.workflow import Failed

MOST_FAILURES = 4
RETRY_AFTER = timedelta(minutes=5)
"""A laptop that has just woken may have no network yet."""
WRONG_CLOCK = timedelta(days=1)
"""Due times that are claimed further ahead than this were claimed by a clock that was wrong."""
DIGEST_LOOK_EVERY = timedelta(seconds=30)

NightWorker = Callable[[Night, Mapping[str, str]], None]
"""Starts or publishes a night, with that environment. It raises `OrchestrateError` if that fails."""


class Scheduler:
    """Claims the schedules' due times, has their nights started, judged and published, and sends the digest."""

    def __init__(
        self,
        database: Database,
        credentials: Credentials,
        clock: Callable[[], datetime],
        pools: WorkerPools,
        worker: NightWorker,
    ) -> None:
        self._database = database
        self._credentials = credentials
        self._clock = clock
        self._pools = pools
        self._worker = worker
        self._schedules = Schedules(database)
        self._digest_at = time(8)
        self._digest_looked_at = clock() - DIGEST_LOOK_EVERY

    def look(self) -> bool:
        """Take the next step of every schedule. Returns whether anything was done."""
        schedules = self._schedules.all()
        now = self._clock()
        did_something = False
        for schedule in schedules:
            did_something |= guarded(partial(self._look_at, schedule, now))
        if did_something:
            return True
        # After an outage, the digest waits until it is known what became of the nights.
        if not schedules or any(self._pools.is_busy(("start", schedule.name)) for schedule in schedules):
            return False
        return self._send_digest_if_due(now)

    def _send_digest_if_due(self, now: datetime) -> bool:
        if abs(now - self._digest_looked_at) < DIGEST_LOOK_EVERY:
            return False
        with suppress(BadInput):
            self._digest_at = load_settings().digest_at
        self._digest_looked_at = now
        return send_digest(self._schedules, self._digest_at, now)

    def _look_at(self, schedule: Schedule, now: datetime) -> bool:
        # It takes its keys from a command while that is still remembered.
        self._credentials.of_schedule(schedule.name, schedule.binding)
        has_claimed = self._claim(schedule, now)
        open_nights = self._schedules.open(schedule.name)
        has_advanced = any(self._advance(schedule, night, open_nights, now) for night in open_nights)
        return has_claimed or has_advanced

    def _claim(self, schedule: Schedule, now: datetime) -> bool:
        """Add the nights that have come due. Returns whether the schedule was changed."""
        if schedule.paused or not (new_nights(schedule, now) or schedule.claimed_until - now > WRONG_CLOCK):
            return False
        with self._database.transaction():
            stored = self._schedules.get(schedule.name)
            if stored is None or stored.paused:
                return False
            if stored.claimed_until - now > WRONG_CLOCK:
                self._schedules.forget_missed_after(stored.name, now)
            elif stored.claimed_until > now:
                return False
            for night in new_nights(stored, now):
                self._schedules.claim(night)
            self._schedules.put(stored.but(claimed_until=now))
        return True

    def _advance(self, schedule: Schedule, night: Night, open_nights: list[Night], now: datetime) -> bool:
        if night.state == "running":
            return self._conclude(schedule, night, now)
        if night.state == "publishing":
            return self._hand_to_worker(schedule, night, "publish", now)
        runs = (run for open_night in open_nights for run in self._schedules.runs(open_night))
        step = decide_due_night(schedule, night, open_nights, runs, now)
        if isinstance(step, Close):
            return self._schedules.change(night, lambda stored: stored.with_state(step.state, step.reason, now))
        if isinstance(step, Start):
            return self._hand_to_worker(schedule, night, "start", now)
        if step.cancels:
            return self._cancel(schedule, step.cancels)
        return False

    def _cancel(self, schedule: Schedule, night: Night) -> bool:
        workflow = NightWorkflow(self._database, schedule, night)
        if all(run.at_rest or run.cancel for run in workflow.runs()):
            return False
        with self._database.transaction():
            self._schedules.change(night, lambda stored: stored.but(reason="the next night replaced it"))
            workflow.cancel()
        return True

    def _hand_to_worker(self, schedule: Schedule, night: Night, work: str, now: datetime) -> bool:
        """Have a night started or published in the background, unless that has to wait."""
        is_too_early = night.not_before and timedelta(0) < night.not_before - now <= RETRY_AFTER
        key = (work, night.schedule)
        environment = self._credentials.of_schedule(schedule.name, schedule.binding)
        if is_too_early or environment is None or self._pools.is_busy(key):
            return False
        lacking = self._credentials.lacking(schedule_key(schedule.name), schedule.binding, environment)
        if lacking:
            self._report_lacking_accounts(lacking, schedule, night)
            return False
        # The time of the next try is stored first, for a controller that follows a crash.
        if self._schedules.change(night, lambda stored: stored.but(not_before=now + RETRY_AFTER)):
            self._pools.start(key, "nights", partial(self._run_worker, night, environment))
        return True

    def _report_lacking_accounts(self, names: tuple[str, ...], schedule: Schedule, night: Night) -> None:
        reason = (
            f"waiting for the {listed(names, 'and')} that the schedule was added with; keep the same in "
            f"{home() / ENVIRONMENT_FILE}, or add it again with --replace to change its accounts"
        )
        if schedule.remote:
            reason = (
                f"waiting for the {listed(names, 'and')} that the schedule was added with, sealed for a key "
                "that this controller lacks; add it again with --replace"
            )
        if night.state == "due" and night.reason != reason:
            self._schedules.change(night, lambda stored: stored.but(reason=reason))
        title = f"Schedule {schedule.name} is waiting"
        alert = Alert(key=f"{title} {night.due}", kind="waiting", title=title, body=f"It is {reason}.")
        self._database.add_alert(alert)

    def _run_worker(self, night: Night, environment: Mapping[str, str]) -> bool:
        try:
            self._worker(night, environment)
        except OrchestrateError as error:
            message = Masker(environment)(printable(str(error)))[:2000]
            self._schedules.change(night, partial(_count_failure, message, self._clock()))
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
        run = outcome.best
        last_good = self._last_good_score(schedule, rehearsal=run.rehearsal)
        verdict = judge(schedule, run, schedule.metric or outcome.metric, last_good)
        judged = night.with_state("publishing" if verdict.passes else "held", verdict.reason, now)
        return self._schedules.change(night, lambda _: judged.but(result=run.id, mark=verdict.score))

    def _last_good_score(self, schedule: Schedule, *, rehearsal: bool) -> NightScore | None:
        """Find the score of the newest night that passed. Rehearsals and real nights are never compared."""
        for night in self._schedules.nights(schedule.name):
            if night.state == "passed" and night.mark and self._database.get(night.mark.run).rehearsal == rehearsal:
                return night.mark
        return None


def next_duty(database: Database, settings: Settings, now: datetime) -> datetime | None:
    """Tell when a schedule is next due, or the digest of one, which is when a controller has to be there."""
    schedules = Schedules(database)
    every = schedules.all()
    active = [schedule for schedule in every if not schedule.paused]
    duties = [next(due_times(schedule.cron, schedule.tz, min(schedule.claimed_until, now))) for schedule in active]
    if settings.notify and (active or any(schedules.unreported(schedule.name) for schedule in every)):
        daily = f"{settings.digest_at.minute} {settings.digest_at.hour} * * *"
        duties.append(next(due_times(daily, every[0].tz, now)))
    return min(duties, default=None)


def _count_failure(error: str, now: datetime, night: Night) -> Night:
    """Have a night that could not be started or published tried again later, or end it after too many tries."""
    reason = error if night.state == "due" else night.reason
    if night.failures + 1 < MOST_FAILURES:
        return night.but(failures=night.failures + 1, reason=reason, not_before=now + RETRY_AFTER)
    if night.state == "due":
        return night.with_state("not_started", error, now)
    return night.with_state("passed", f"{night.reason}. It was not published: {error}", now)
