"""What to do next about a run, or about a machine that it has given up. No I/O."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from orchestrator.control.decisions.actions import (
    Action,
    Announce,
    AskToStop,
    ConfirmDeleted,
    Delete,
    EndAttempt,
    EndRun,
    Inherit,
    Launch,
    MarkListed,
    Place,
    RenewToken,
    Reprice,
    RestoreAllowance,
    TakeOver,
    Wait,
    Warn,
)
from orchestrator.control.decisions.holds import awaits_verdict
from orchestrator.control.decisions.tokens import needs_a_new_token
from orchestrator.control.decisions.vllm import may_blame_vllm
from orchestrator.market.provider import BOOT_FAILED, Fault, Machine
from orchestrator.run.attempt import Attempt
from orchestrator.run.events import BudgetNearlySpent, DeleteUnconfirmed
from orchestrator.run.month import NEARLY_SPENT
from orchestrator.run.rental import Rental
from orchestrator.run.run import Run
from orchestrator.store.records import (
    JOBS_FAULT,
    LEASE,
    MACHINES_FAULT,
    OUTCOME_GRACE,
    STANDBY_LIMIT,
    EndReason,
    Outcome,
)

SEND_LIMIT = timedelta(minutes=2)
"""An attempt that has not been launched by then has a stale price and allowance."""
ANSWER_LIMIT = timedelta(minutes=5)
QUEUE_LIMIT = timedelta(minutes=10)
START_LIMIT = timedelta(minutes=20)
WARM_START_LIMIT = timedelta(minutes=2)
"""From the end of an inherited machine's wait to its first heartbeat."""
SILENCE_LIMIT = timedelta(minutes=5)
WATCH_FOR = timedelta(minutes=2)
"""After a gap in its own watch, the controller looks this long before it believes a silence."""
STOP_LIMIT = timedelta(minutes=10)
"""From a cancel or a move to deleting the machine, saved or not."""
DELETE_AGAIN_AFTER = timedelta(seconds=30)
UNCONFIRMED_AFTER = timedelta(minutes=5)
DEAREST_DELIVERY = 1.5
"""Without limits.max_hourly, a machine may cost this many times its quote."""


@dataclass(frozen=True)
class Observation:
    """What the provider and the store say of one attempt.

    Machines are listed before the store is read, so one that is gone has written all it will.
    """

    listed_at: datetime | None = None
    """None if the provider has given no list."""
    machine: Machine | None = None
    store_reachable: bool = True
    outcome: Outcome | None = None
    watched_for: timedelta = timedelta(0)
    """For how long the controller has read the store without a gap."""
    heartbeat_every: timedelta = timedelta(0)
    inspected: Machine | None = None
    """The machine in detail, if there was reason to ask."""
    unlisted_for: timedelta = timedelta(0)

    @property
    def is_running(self) -> bool:
        return self.machine is not None and self.machine.state == "running"

    @property
    def is_billed(self) -> bool:
        """Whether the machine costs its whole price. At some providers, one that is shut down does."""
        return self.is_running or (self.machine is not None and self.machine.is_still_billed)

    def is_absent(self, rental: Rental) -> bool:
        """Whether the machine is missing from a list that would show it by now."""
        if self.listed_at is None or self.machine:
            return False
        if rental.listed or rental.launch_sent_at is None:
            return True
        return (self.listed_at - rental.launch_sent_at).total_seconds() >= rental.visible_within_s

    def is_gone(self, rental: Rental) -> bool:
        """Whether the machine runs nothing any more."""
        return self.machine.state in {"ended", "deleted"} if self.machine else self.is_absent(rental)


def next_action(run: Run, seen: Observation, now: datetime) -> Action:
    """Decide the next step for a run. `seen` is of its current attempt, if it has one."""
    if run.at_rest:
        return Wait()
    if run.current:
        return _watch(run, run.current, seen, now)
    if run.standby:
        return Wait()
    if end := _verdict(run):
        return end
    if run.queued:
        return Inherit() if run.offered else Wait()
    # The old machine counts against the quota, so it goes first. A delete that is stuck does not hold up the run.
    for attempt in run.attempts:
        if attempt is run.latest and awaits_verdict(run):
            continue
        is_going = attempt.rental.billed_until or attempt.rental.delete_accepted or attempt.spared_until
        given_up_at = attempt.delete_due_at if attempt.hold else attempt.given_up_at
        if not is_going and now - (given_up_at or now) < DELETE_AGAIN_AFTER:
            return Wait(soon=True)
    return Place()


def next_for_standby(run: Run, standby: Attempt, seen: Observation, now: datetime) -> Action:
    """Decide the next step of a move."""
    old = run.latest
    assert old, "a standby has an attempt to take over from"
    not_needed = EndAttempt(standby, EndReason.CANCELLED, "it was no longer needed", now)
    # After anything but a loss or the move itself, its settings or its allowance may no longer be right.
    if run.cancel or (old.end_reason and old.end_reason not in {*MACHINES_FAULT, EndReason.MOVED}):
        return not_needed
    action = _watch(run, standby, seen, now)
    if not isinstance(action, Wait):
        return action
    age = now - standby.started_at
    if age > STANDBY_LIMIT - OUTCOME_GRACE or (age > START_LIMIT and not (old.stop_asked_at or old.ended_at)):
        return EndAttempt(standby, EndReason.NEVER_STARTED, f"it had not taken over in {_minutes(age)}", now)
    if old.ended_at:
        return TakeOver(standby)
    if standby.heartbeat and standby.heartbeat.phase == "waiting" and seen.is_running and not old.stop_asked_at:
        return AskToStop(old) if old.last_step < run.workload.total_steps else not_needed
    return Wait(soon=True)


def next_cleanup(run: Run, attempt: Attempt, seen: Observation, now: datetime) -> Action:
    """Decide the next step for the machine of an ended attempt. A delete counts once the provider's list agrees."""
    rental = attempt.rental
    is_deleted = seen.machine.state == "deleted" if seen.machine else seen.is_absent(rental)
    if rental.delete_accepted and is_deleted:
        return ConfirmDeleted(attempt)
    if attempt.spared_until and now < attempt.spared_until and not seen.is_gone(rental):
        return Wait()
    if attempt.is_kept(now) and not seen.is_gone(rental):
        return Wait(soon=True)
    if attempt.is_on_hold(now) and not seen.is_gone(rental):
        return Wait(soon=rental.hold == "awaits_verdict")
    if _delete_is_due(rental, now):
        return Delete(attempt)
    if now - (attempt.delete_due_at or now) < UNCONFIRMED_AFTER:
        return Wait(soon=rental.delete_accepted)
    if rental.name in run.warned:
        return Wait()
    event = DeleteUnconfirmed(at=now, attempt=attempt.number, host=rental.host, usd_per_hour=rental.usd_per_hour)
    return Warn(rental.name, event)


def _watch(run: Run, attempt: Attempt, seen: Observation, now: datetime) -> Action:
    """Judge an attempt that is under way. The first rule that applies decides."""
    rental, machine = attempt.rental, seen.machine
    gone = seen.is_gone(rental)
    if machine and not rental.listed:
        return MarkListed(attempt)
    if machine and machine.usd_per_hour and abs(machine.usd_per_hour / attempt.offer.usd_per_hour - 1) > 0.01:
        cap = run.job.limits.max_hourly or DEAREST_DELIVERY * attempt.offer.usd_per_hour
        return Reprice(attempt, machine.usd_per_hour, too_dear=machine.usd_per_hour > cap and not seen.outcome)
    if seen.outcome:
        return EndAttempt(attempt, seen.outcome.reason, seen.outcome.evidence, min(seen.outcome.at, now), gone)
    if gone and attempt.existed and seen.store_reachable and (machine or _absence_is_sure(attempt, seen, now)):
        return _lost(attempt, seen.inspected or machine, now)
    # The verdict waits for the store, but nothing is gained by paying for a machine that runs nothing.
    if gone and seen.is_billed and _delete_is_due(rental, now):
        return Delete(attempt)

    if run.cancel and (run.cancel == "now" or attempt.heartbeat is None):
        return EndAttempt(attempt, EndReason.CANCELLED, "the run was cancelled", now)
    if run.cancel and not attempt.stop_asked_at:
        return AskToStop(attempt)
    if attempt.stop_asked_at and now - attempt.stop_asked_at > STOP_LIMIT:
        evidence = f"it had not saved {_minutes(STOP_LIMIT)} after it was asked to"
        return EndAttempt(attempt, EndReason.CANCELLED, evidence, now)

    if rental.inherited and not attempt.heartbeat and seen.store_reachable:
        if rental.awaits_its_order and now < rental.inherited.waits_until:
            return Launch(attempt)
        is_overdue = now > rental.inherited.waits_until + WARM_START_LIMIT and seen.watched_for >= WATCH_FOR
        if is_overdue or rental.launch_sent_at is None:
            evidence = f"the machine of run {rental.inherited.run} did not go on to it{_last_words(rental)}"
            return EndAttempt(attempt, EndReason.NEVER_STARTED, evidence, now)

    if rental.launch_sent_at is None:
        if now - attempt.started_at > SEND_LIMIT:
            return EndAttempt(attempt, EndReason.NEVER_STARTED, "it was not sent in time", now, refusal=Fault.TRANSIENT)
        return Launch(attempt)

    # An upload is counted as it begins, and cutting it off would lose the work to save a part of that.
    is_uploading = attempt.heartbeat and attempt.heartbeat.phase in {"uploading", "publishing"}
    allowance = attempt.assignment.allowance if is_uploading else attempt.allowance
    # The agent stops by itself, and then the machine's timer. This is for one where neither works.
    if machine and not gone and allowance.ends_at and now > allowance.ends_at + OUTCOME_GRACE / 2:
        if seen.store_reachable:
            return EndAttempt(attempt, allowance.reason, allowance.evidence, now)
        # It may have succeeded long ago, so the verdict waits for the store. The spending does not.
        return Delete(attempt) if _delete_is_due(rental, now) else Wait()

    # What can't be seen may be our own network's fault, and is no reason to give a machine up.
    if not seen.store_reachable:
        return Wait()
    if attempt.must_announce:
        return Announce(attempt)
    # Not sooner, or each refused move would shorten it anew.
    is_running_out = attempt.whole_allowance and attempt.stops_at and attempt.stops_at - now < STANDBY_LIMIT / 2
    if is_running_out and all(standby.rental.is_deleted for standby in run.attempts[attempt.number :]):
        return RestoreAllowance(attempt)
    if not attempt.heartbeat:
        return _booting(attempt, seen, now)
    return _beating(run, attempt, seen, now)


def _booting(attempt: Attempt, seen: Observation, now: datetime) -> Action:
    """Judge an attempt whose agent has not spoken yet."""
    rental = attempt.rental
    waited = now - attempt.started_at
    gone = seen.is_gone(rental)
    if not attempt.existed and waited > ANSWER_LIMIT and (gone or seen.watched_for >= WATCH_FOR):
        evidence = f"{rental.host} did not answer for {_minutes(ANSWER_LIMIT)}"
        return EndAttempt(attempt, EndReason.NEVER_STARTED, evidence, now, refusal=Fault.TRANSIENT)
    if seen.machine and seen.machine.state == "queued" and waited > QUEUE_LIMIT:
        why = seen.machine.evidence or "there may be no capacity, or no balance"
        evidence = f"it was still queued after {_minutes(QUEUE_LIMIT)}; {why}"
        refusal = seen.machine.refusal or Fault.NO_CAPACITY
        return EndAttempt(attempt, EndReason.NEVER_STARTED, evidence, now, refusal=refusal)
    if BOOT_FAILED in rental.boot_log:
        return EndAttempt(attempt, EndReason.NEVER_STARTED, f"its boot failed{_last_words(rental)}", now)
    if waited > START_LIMIT and seen.watched_for >= WATCH_FOR:
        evidence = f"no heartbeat in {_minutes(START_LIMIT)}{_last_words(rental)}"
        return EndAttempt(attempt, EndReason.NEVER_STARTED, evidence, now)
    # A launch that got no reply is sent again only once its machine would have shown up.
    if gone and not attempt.existed:
        return Launch(attempt)
    return Wait(soon=gone or not rental.listed or waited > START_LIMIT)


def _beating(run: Run, attempt: Attempt, seen: Observation, now: datetime) -> Action:
    """Judge an attempt by how long its heartbeat has stood still."""
    quiet_for = now - (attempt.heard_at or now)
    has_watched = seen.watched_for >= WATCH_FOR
    if quiet_for <= (SILENCE_LIMIT if seen.listed_at else LEASE):
        if needs_a_new_token(attempt, now):
            return RenewToken(attempt)
        return _near_the_budget(run, now) or Wait(soon=seen.is_gone(attempt.rental) and not has_watched)
    if not has_watched:
        return Wait(soon=True)
    # GitHub takes ten minutes to notice that a spot machine has vanished.
    reason = EndReason.PREEMPTED if attempt.offer.market == "spot" else EndReason.HOST_FAULT
    return EndAttempt(attempt, reason, f"no heartbeat for {_minutes(quiet_for)}", now)


def _absence_is_sure(attempt: Attempt, seen: Observation, now: datetime) -> bool:
    """A list can be stale, or another account's. A heartbeat that advances outweighs it, and so does the next list."""
    if attempt.heartbeat:
        return min(now - (attempt.heard_at or now), seen.watched_for) >= 3 * seen.heartbeat_every
    return seen.unlisted_for.total_seconds() >= attempt.rental.visible_within_s


def _delete_is_due(rental: Rental, now: datetime) -> bool:
    return rental.delete_sent_at is None or abs(now - rental.delete_sent_at) >= DELETE_AGAIN_AFTER


def _near_the_budget(run: Run, now: datetime) -> Warn | None:
    budget = run.job.limits.budget
    key = f"budget {budget}"
    if not budget or key in run.warned or run.usd(now) < NEARLY_SPENT * budget:
        return None
    return Warn(key, BudgetNearlySpent(at=now, usd=run.usd(now), budget=budget))


def _lost(attempt: Attempt, machine: Machine | None, now: datetime) -> EndAttempt:
    """Tell why a machine has gone without writing an outcome."""
    interrupted = machine.interrupted if machine else None
    said = f": {machine.evidence}" if machine and machine.evidence else ""
    # If no controller was watching, its last sign of life is the best guess at when it went.
    at = min(attempt.last_alive_at, now)
    allowance = attempt.assignment.allowance
    if allowance.ends_at and at >= allowance.ends_at:
        return EndAttempt(attempt, allowance.reason, allowance.evidence, at, gone=True)
    if attempt.heartbeat is None and machine and machine.refusal:
        return EndAttempt(attempt, EndReason.NEVER_STARTED, machine.evidence, at, gone=True, refusal=machine.refusal)
    if attempt.heartbeat is None and not interrupted:
        evidence = f"the machine ended before the agent ran{said}{_last_words(attempt.rental)}"
        return EndAttempt(attempt, EndReason.NEVER_STARTED, evidence, at, gone=True)
    if interrupted is False:
        return EndAttempt(attempt, EndReason.HOST_FAULT, f"the machine ended without an outcome{said}", at, gone=True)
    return EndAttempt(attempt, EndReason.PREEMPTED, f"the machine vanished without notice{said}", at, gone=True)


def _last_words(rental: Rental) -> str:
    return "".join(f"\n{line}" for line in rental.boot_log.partition(BOOT_FAILED)[0].splitlines()[-8:])


def _verdict(run: Run) -> EndRun | None:
    """Tell how a run without a machine ends, if it does."""
    last = run.recent_attempts[-1] if run.recent_attempts else None
    if last and last.end_reason is EndReason.SUCCEEDED:
        publication = last.heartbeat.publication if last.heartbeat else None
        if publication and publication.error:
            again = f"`orchestrate publish {run.id}` tries again, without training."
            return EndRun("succeeded", EndReason.SUCCEEDED, f"{publication.error}\n{again}")
        return EndRun("succeeded", EndReason.SUCCEEDED)
    if run.cancel == "for_other_trials":
        return EndRun("stopped", EndReason.BUDGET, "the sweep's budget went to the trials that were nearer their end")
    if run.cancel:
        return EndRun("cancelled", EndReason.CANCELLED, run.stopped_early)
    if last is None or last.end_reason is None:
        return None
    reason = last.end_reason
    # Other runs may since have released what they had reserved of the month's budget, and a move what it had kept.
    allowance = last.assignment.allowance
    was_a_share = allowance.monthly or allowance.usd_is_monthly or allowance.is_partial
    if reason is EndReason.DEADLINE or (reason is EndReason.BUDGET and not was_a_share):
        raise_it = f"raise it with `orchestrate resume {run.id} --set limits.{reason}=...`"
        return EndRun("stopped", reason, f"{last.evidence}; {raise_it}")
    # An inherited machine's time limit was another trial's.
    if reason is EndReason.TIME_LIMIT and not last.rental.inherited:
        return EndRun("stopped", reason, last.evidence)
    if reason in JOBS_FAULT and not may_blame_vllm(run, last):
        return EndRun("failed", reason, last.evidence)
    last_two = [attempt.end_reason for attempt in run.served_attempts[-2:]]
    if last_two == [EndReason.HUNG, EndReason.HUNG] and not last.has_saved:
        return EndRun("failed", reason, f"it hung again on another machine: {last.evidence}")
    if run.attempts_left <= 0:
        message = f"limits.max_attempts is reached; the last attempt ended because {last.evidence}"
        return EndRun("stopped", "max_attempts", message)
    return None


def _minutes(duration: timedelta) -> str:
    return f"{duration.total_seconds() / 60:.0f} minutes"
