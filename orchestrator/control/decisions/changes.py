"""How a run's record changes with each thing that happens, and what the user is told of it. No I/O."""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from orchestrator.base.wording import counted, dollars, rate
from orchestrator.catalog.offer import CPU
from orchestrator.control.decisions import allowances
from orchestrator.control.decisions.actions import EndAttempt, EndRun, Reprice, Warn
from orchestrator.control.decisions.watchdog import Observation
from orchestrator.market.provider import Fault
from orchestrator.planning.placement.shortfall import Shortfall
from orchestrator.run.attempt import Attempt
from orchestrator.run.measurements import spells_with, timed
from orchestrator.run.run import WAITING_FOR_SPOT, Run
from orchestrator.store.records import OUT_OF_MEMORY, Allowance, CheckpointRef, EndReason, Heartbeat

LONG_WAIT = timedelta(minutes=15)


def placed(run: Run, attempt: Attempt, now: datetime) -> Run:
    if not attempt.is_tentative:
        return _begun(run.but(attempts=(*run.attempts, attempt)), attempt, now)
    # A name is an idempotency key to its provider, so it is never used twice, though the number may be.
    attempt = attempt.but(machine=f"{attempt.machine}t{run.tentative_launches}")
    return run.but(attempts=(*run.attempts, attempt), tentative_launches=run.tentative_launches + 1)


def moving(run: Run, standby: Attempt, allowance: Allowance, now: datetime) -> Run:
    """`allowance` is the current attempt's from here on."""
    if (old := run.current) and allowance != old.assignment.allowance:
        whole, assignment = old.whole_allowance or old.assignment.allowance, old.assignment.but(allowance=allowance)
        run = run.with_attempt(old.number, assignment=assignment, whole_allowance=whole, must_announce=True)
    return placed(run, standby.but(is_tentative=True), now)


def leaving(run: Run, attempt: Attempt, now: datetime) -> Run:
    run = run.with_attempt(attempt.number, stop_asked_at=now, must_announce=True)
    return run.telling(
        now, f"Attempt {attempt.number} would miss the deadline, and the budget has no room for two machines at once."
    )


def taken_over(run: Run, standby: Attempt, resume: tuple[CheckpointRef, ...], now: datetime) -> Run:
    attempt, purpose = run.attempts[standby.number - 1], standby.standby_for
    assignment = attempt.assignment.but(resume=resume, usd_before=run.usd(now) - attempt.usd(now))
    run = run.with_attempt(attempt.number, standby_for="", assignment=assignment, must_announce=attempt.existed)
    return run.telling(now, f"Moved to {attempt.offer.label} {purpose}.", alert="moved") if attempt.existed else run


def _begun(run: Run, attempt: Attempt, now: datetime) -> Run:
    offer = attempt.offer
    where = f"{offer.label} at {rate(offer.usd_per_hour)}" if offer.rented else offer.label
    if attempt.is_standby:
        return run.telling(
            now, f"Attempt {attempt.number}: {where} is getting ready to take over, {attempt.standby_for}."
        )
    played = ", rehearsed on this machine" if run.rehearsal and offer.rented else ""
    repair = ""
    if attempt.footprint and (last := _last_served(run)) and last.end_reason in OUT_OF_MEMORY and not run.job.command:
        recomputing = attempt.footprint.activation_checkpointing and not run.job.train.activation_checkpointing
        repair = f", at micro-batch {attempt.footprint.micro_batch}" + " with activation checkpointing" * recomputing
    run = run.but(state="running", message="", waiting_since=None)
    return run.telling(now, f"Attempt {attempt.number}: {where}{played}{repair}.")


def accepted(run: Run, attempt: Attempt, now: datetime, **more: Any) -> Run:
    """The provider has made the machine."""
    run, last = run.with_attempt(attempt.number, accepted=True, **more), _last_served(run)
    if attempt.is_tentative and not attempt.accepted:
        run = _begun(run.with_attempt(attempt.number, must_announce=True), attempt, now)
    if attempt.accepted or attempt.is_standby or last is None or last.end_reason is None:
        return run
    text = f"Moved to {attempt.offer.label} after attempt {last.number} ({last.end_reason.replace('_', ' ')})."
    return run.telling(now, text, alert="moved")


def repriced(run: Run, reprice: Reprice, now: datetime) -> Run:
    attempt = run.attempts[reprice.attempt.number - 1]
    said = f"{attempt.host} charges {rate(reprice.usd_per_hour)}, and had quoted {rate(attempt.offer.usd_per_hour)}"
    run = run.replacing(allowances.repriced(attempt, reprice.usd_per_hour))
    if not reprice.too_dear:
        return run.telling(now, f"Attempt {attempt.number}: {said}.")
    reason = EndReason.HOST_FAULT if attempt.heartbeat else EndReason.NEVER_STARTED
    return ended(run, EndAttempt(attempt, reason, said, now, refusal=Fault.UNSUPPORTED), now)


def heard(run: Run, number: int, heartbeat: Heartbeat, now: datetime) -> Run:
    attempt = run.attempts[number - 1]
    before = attempt.heartbeat
    if heartbeat == before:
        return run
    news = list(heartbeat.notes[len(before.notes) if before else 0 :])
    if heartbeat.resumed_from is not None and (before is None or before.resumed_from is None):
        step = heartbeat.resumed_from
        earlier = [
            each for each in run.attempts[: number - 1] if each.heartbeat and each.heartbeat.resumed_from is not None
        ]
        lost = earlier[-1].last_step - step if earlier else 0
        redone = f"{counted(lost, 'step')} must be done again" if lost > 0 else "no step was lost"
        if step and run.job.command and not any(each.heartbeat and each.heartbeat.total_steps for each in earlier):
            news.append(f"Restored checkpoint {step}. Whatever the command did after saving it is done again.")
        elif step:
            news.append(f"Resumed from the checkpoint of step {step}; {redone}.")
        elif lost > 0:
            news.append(f"Starting over, because there is no whole checkpoint; {redone}.")
    if heartbeat.receipt and not (before and before.receipt):
        news.append(str(heartbeat.receipt))
    return run.replacing(timed(attempt, heartbeat).but(heard_at=now)).telling(now, *news)


def ended(run: Run, end: EndAttempt, now: datetime) -> Run:
    attempt = run.attempts[end.attempt.number - 1]
    if end.reason is EndReason.CANCELLED and attempt.stop_asked_at and not run.cancel:
        end = replace(end, reason=EndReason.MOVED)
    if attempt.heartbeat and attempt.heartbeat.publication:
        # Its result was in the store already.
        end = replace(end, reason=EndReason.SUCCEEDED)
    attempt = attempt.but(
        ended_at=max(end.at, attempt.started_at),
        given_up_at=now,
        end_reason=end.reason,
        evidence=end.evidence,
        refusal=end.refusal,
    )
    run = run.replacing(attempt := _with_its_bill(attempt, end, now))
    run = run.but(spells=spells_with(run, attempt, now))
    if attempt.is_tentative and attempt.cleanup == "confirmed" and end.refusal is Fault.NO_CAPACITY:
        return run.but(attempts=run.attempts[:-1])
    if attempt.is_standby:
        return run.telling(now, f"The move to attempt {attempt.number} is off: {_first_line(end.evidence)}.")
    if end.reason in OUT_OF_MEMORY and (footprint := attempt.footprint):
        on_the_host = end.reason is EndReason.HOST_OUT_OF_MEMORY and footprint.gpu != CPU
        shortfall = Shortfall(memory="host" if on_the_host else "device", footprint=footprint)
        run = run.but(workload=run.workload.but(shortfalls=(*run.workload.shortfalls, shortfall)))
    if run.job.command and attempt.heartbeat and attempt.heartbeat.checkpoint_gib:
        run = run.but(workload=run.workload.but(checkpoint_gib=attempt.heartbeat.checkpoint_gib))
    if end.reason is EndReason.SUCCEEDED:
        return run.telling(now, f"Attempt {attempt.number} finished the training.")
    if end.refusal:
        return run.telling(now, f"Attempt {attempt.number} was refused: {end.evidence}")
    cause = _first_line(end.evidence)
    if attempt.heartbeat and attempt.heartbeat.drill:
        cause += f", as --{'preempt' if attempt.heartbeat.drill.notice else 'kill'}-at asked"
    reason = end.reason.replace("_", " ")
    return run.telling(now, f"Attempt {attempt.number} ended at step {attempt.last_step} ({reason}): {cause}.")


def deleting(run: Run, attempt: Attempt, seen: Observation, now: datetime) -> Run:
    attempt = run.attempts[attempt.number - 1].but(cleanup="terminating", delete_sent_at=now)
    if seen.is_running:
        # Also one that was taken for gone, or for never made.
        attempt = attempt.but(billed_until=None, held_until=None, delete_accepted=False)
    if seen.machine and seen.machine.keeps_its_disk and not attempt.delete_accepted:
        attempt = attempt.but(disk_kept_until=now)
    if attempt.billed_until is None and not attempt.delete_accepted:
        attempt = attempt.gone(now) if seen.is_gone(attempt) else attempt.but(alive_at=now)
    return run.replacing(attempt)


def deleted(run: Run, attempt: Attempt, now: datetime) -> Run:
    attempt = run.attempts[attempt.number - 1]
    gone_by = attempt.delete_sent_at or now
    if attempt.given_up_at and gone_by < attempt.given_up_at:
        # A delete can be sent before any provider has set a wrong clock right. The list that confirms it has.
        gone_by = now
    attempt = attempt.gone(gone_by).but(cleanup="confirmed")
    if not (usd := attempt.overrun_usd(now)):
        return run.replacing(attempt)
    text = f"The machine of attempt {attempt.number} is deleted. It cost {dollars(usd)} after it should have been."
    return run.replacing(attempt).telling(now, text)


def warned(run: Run, warn: Warn, now: datetime) -> Run:
    return run.but(warned=(*run.warned, warn.key)).telling(now, warn.text, alert=warn.alert)


def rested(run: Run, rest: EndRun, now: datetime) -> Run:
    run = run.but(state=rest.state, cause=rest.cause, message=rest.message, waiting_since=None, ended_at=now)
    run = run.but(usd_to_finish=rest.usd_to_finish, queued=False)
    if rest.state not in ("succeeded", "failed", "stopped"):
        return run
    step, why = run.latest.last_step if run.latest else 0, rest.message.partition("\n")[0]
    text = f"The run {rest.state} at step {step}, for {dollars(run.usd(now))}" + (f": {why}" if why else ".")
    return run.telling(now, text, alert=rest.state)


def handed_over(run: Run, now: datetime) -> Run:
    """Its machines are the other controller's now, and so is what they cost from here on."""
    attempts = (
        each.but(billed_until=each.billed_until or now, held_until=each.held_until or now) for each in run.attempts
    )
    rest = EndRun("stopped", "adopted", "another computer has taken the run over")
    return rested(run.but(attempts=tuple(attempts)), rest, now)


def waiting(run: Run, message: str, now: datetime) -> Run:
    """An empty message means that the wait is over. A run at rest keeps its verdict."""
    if run.at_rest:
        return run
    if run.message != message:
        since = (run.waiting_since or now) if message else None
        # An error that differs only in its details, such as a request's id, is no news.
        is_news = message and message.partition(":")[0] != run.message.partition(":")[0]
        run = run.but(message=message, waiting_since=since).telling(now, *([message] if is_news else []))
    key = f"waiting {sum(not each.refusal for each in run.attempts)}"
    if message.startswith(WAITING_FOR_SPOT):
        return run
    if run.waiting_since and now - run.waiting_since >= LONG_WAIT and key not in run.warned:
        return warned(run, Warn(key, "waiting", f"It has been so for 15 minutes. {message}"), now)
    return run


def _with_its_bill(attempt: Attempt, end: EndAttempt, now: datetime) -> Attempt:
    free = {"billed_until": attempt.started_at, "held_until": attempt.started_at}
    # A refusal says nothing of an earlier call whose reply was lost, or of a job that sits in a queue.
    is_refused = end.refusal not in {None, Fault.TRANSIENT}
    if not attempt.existed and attempt.launches <= is_refused:
        return attempt.but(cleanup="confirmed", **free)
    if end.refusal and not attempt.existed:
        return attempt.but(billed_until=attempt.started_at)
    if end.refusal in {Fault.NO_CAPACITY, Fault.BUSY}:
        return attempt.but(**free)
    return attempt.gone(now) if end.gone else attempt


def _last_served(run: Run) -> Attempt | None:
    return next((each for each in reversed(run.recent_attempts) if each.ended_at and not each.refusal), None)


def _first_line(evidence: str) -> str:
    return evidence.partition("\n")[0].rstrip(".")
