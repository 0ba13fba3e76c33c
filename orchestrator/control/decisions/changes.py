"""How a run's record changes with each thing that happens, and which event says so. No I/O.

Each function takes the run as it is stored now, and returns the changed copy.
"""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from orchestrator.base.wording import first_line
from orchestrator.catalog.offer import CPU
from orchestrator.control.decisions import allowances, holds, reuse
from orchestrator.control.decisions.actions import EndAttempt, EndRun, Reprice, Warn
from orchestrator.control.decisions.vllm import may_blame_vllm
from orchestrator.control.decisions.watchdog import Observation
from orchestrator.market.provider import Fault
from orchestrator.planning.placement.shortfall import Shortfall
from orchestrator.run import events
from orchestrator.run.attempt import Attempt
from orchestrator.run.events import LONG_WAIT, Event, WaitReason
from orchestrator.run.measurements import spells_with, with_heartbeat
from orchestrator.run.run import Run
from orchestrator.store.records import KEEP_LIMIT, OUT_OF_MEMORY, Allowance, CheckpointRef, EndReason, Heartbeat

ORDER_READ_WITHIN = timedelta(seconds=30)
"""A machine is not passed on in this last part of its wait, since its order might come too late."""


def placed(run: Run, attempt: Attempt, now: datetime) -> Run:
    """Add an attempt that has yet to be launched."""
    if not attempt.is_tentative:
        return _begun(run.but(attempts=(*run.attempts, attempt)), attempt, now)
    # A name is an idempotency key to its provider, so it is never used twice, though the number may be.
    attempt = attempt.with_rental(name=f"{attempt.rental.name}t{run.tentative_launches}")
    return run.but(attempts=(*run.attempts, attempt), tentative_launches=run.tentative_launches + 1)


def inherited(run: Run, start: reuse.WarmStart, now: datetime) -> Run:
    """Take a trial out of its sweep's queue, and onto a warm machine."""
    run = reuse.with_budget(run, start.budget).but(queued=False, offered=None)
    return placed(run, start.attempt, now)


def passed_on(run: Run, number: int, to_run: str, now: datetime) -> Run:
    """Record that another run has inherited an attempt's machine."""
    run = run.replacing(reuse.passed_on(run.attempt(number), now))
    return run.with_events(events.MachinePassedOn(at=now, attempt=number, to_run=to_run))


def released(run: Run, now: datetime) -> Run:
    """Stop keeping a machine for a next trial or for `exec`, so that it is deleted."""
    kept = run.kept_attempt(now)
    return run.with_rental(kept.number, kept_until=now) if kept else run.without_hold(now)


def moving(run: Run, standby: Attempt, allowance: Allowance, now: datetime) -> Run:
    """Add a standby, and leave the current attempt only `allowance`."""
    old = run.current
    if old and allowance != old.assignment.allowance:
        run = run.with_attempt(
            old.number,
            assignment=old.assignment.but(allowance=allowance),
            whole_allowance=old.whole_allowance or old.assignment.allowance,
            must_announce=True,
        )
    return placed(run, standby.but(is_tentative=True), now)


def leaving(run: Run, attempt: Attempt, now: datetime) -> Run:
    """Ask an attempt to stop for a move that has no standby."""
    run = run.with_attempt(attempt.number, stop_asked_at=now, must_announce=True)
    return run.with_events(events.LeavingWithoutStandby(at=now, attempt=attempt.number))


def taken_over(run: Run, standby: Attempt, resume: tuple[CheckpointRef, ...], now: datetime) -> Run:
    """Make the standby the current attempt, which goes on from `resume`."""
    attempt = run.attempt(standby.number)
    assignment = attempt.assignment.but(resume=resume, usd_before=run.usd(now) - attempt.usd(now))
    run = run.with_attempt(attempt.number, standby_for="", assignment=assignment, must_announce=attempt.existed)
    if not attempt.existed:
        return run
    return run.with_events(events.StandbyTookOver(at=now, offer=attempt.offer.label, purpose=standby.standby_for))


def accepted(run: Run, attempt: Attempt, now: datetime, **rental_changes: Any) -> Run:
    """Record that the provider has made an attempt's machine."""
    last = _last_served(run)
    run = run.with_rental(attempt.number, accepted=True, **rental_changes)
    if attempt.rental.accepted:
        return run
    if attempt.is_tentative:
        run = _begun(run.with_attempt(attempt.number, must_announce=True), attempt, now)
    if attempt.is_standby or last is None or last.end_reason is None:
        return run
    return run.with_events(
        events.MachineReplaced(at=now, offer=attempt.offer.label, ended_attempt=last.number, reason=last.end_reason)
    )


def repriced(run: Run, reprice: Reprice, now: datetime) -> Run:
    """Put an attempt at the price that is really charged, and end it if that is too dear."""
    attempt = run.attempt(reprice.attempt.number)
    event = events.Repriced(
        at=now,
        attempt=attempt.number,
        host=attempt.rental.host,
        usd_per_hour=reprice.usd_per_hour,
        quoted_usd_per_hour=attempt.offer.usd_per_hour,
    )
    run = run.replacing(allowances.repriced(attempt, reprice.usd_per_hour))
    if not reprice.too_dear:
        return run.with_events(event)
    reason = EndReason.HOST_FAULT if attempt.heartbeat else EndReason.NEVER_STARTED
    return ended(run, EndAttempt(attempt, reason, event.evidence, now, refusal=Fault.UNSUPPORTED), now)


def heard(run: Run, number: int, heartbeat: Heartbeat, now: datetime) -> Run:
    """Record a heartbeat, and tell what is new in it."""
    attempt = run.attempt(number)
    if heartbeat == attempt.heartbeat:
        return run
    before = attempt.heartbeat or Heartbeat(at=now)
    news: list[Event] = [events.Noted(at=now, note=note) for note in heartbeat.notes[len(before.notes) :]]
    if heartbeat.resumed_from is not None and before.resumed_from is None:
        restored = _restored(run, number, heartbeat.resumed_from, now)
        if restored.step or restored.lost_steps:
            news.append(restored)
    if heartbeat.receipt and not before.receipt:
        news.append(events.ReceiptGiven(at=now, receipt=heartbeat.receipt))
    return run.replacing(with_heartbeat(attempt, heartbeat).but(heard_at=now)).with_events(*news)


def ended(run: Run, end: EndAttempt, now: datetime) -> Run:
    """End an attempt, and keep what it has shown of its market and of the job's needs."""
    attempt = run.attempt(end.attempt.number)
    if end.reason is EndReason.CANCELLED and attempt.stop_asked_at and not run.cancel:
        end = replace(end, reason=EndReason.MOVED)
    if attempt.heartbeat and attempt.heartbeat.publication:
        # Its result was in the store already.
        end = replace(end, reason=EndReason.SUCCEEDED)
    if attempt.rental.inherited and not attempt.heartbeat and end.reason is EndReason.NEVER_STARTED:
        # An order that did not arrive is no try at the work, and uses up none of the run's attempts.
        end = replace(end, refusal=Fault.TRANSIENT)
    if run.sweep and attempt.heartbeat and attempt.waits_until and not end.gone:
        kept_until = min(attempt.waits_until, now + KEEP_LIMIT) - ORDER_READ_WITHIN
        attempt = attempt.with_rental(kept_until=kept_until if kept_until > now else None)
    attempt = holds.awaiting_the_verdict(run, attempt, end, now).but(
        ended_at=max(end.at, attempt.started_at),
        given_up_at=now,
        end_reason=end.reason,
        evidence=end.evidence,
        refusal=end.refusal,
    )
    attempt = _with_its_bill(attempt, end, now)
    run = run.replacing(attempt).but(spells=spells_with(run, attempt, now))
    if attempt.is_tentative and attempt.rental.is_deleted and end.refusal is Fault.NO_CAPACITY:
        return run.but(attempts=run.attempts[:-1])
    news: list[Event] = []
    if may_blame_vllm(run, attempt):
        run = run.but(workload=run.workload.but(vllm_failed=True))
        news.append(events.VllmGivenUp(at=now))
    elif not attempt.is_standby:
        run = _with_its_needs(run, attempt)
    was_refused = bool(end.refusal) and not attempt.is_standby
    event = events.AttemptEnded(
        at=now,
        attempt=attempt.number,
        step=attempt.last_step,
        reason=end.reason,
        evidence=end.evidence if was_refused else first_line(end.evidence),
        was_standby=attempt.is_standby,
        was_refused=was_refused,
        drill=attempt.heartbeat.drill if attempt.heartbeat else None,
    )
    return run.with_events(event, *news)


def deleting(run: Run, attempt: Attempt, seen: Observation, now: datetime) -> Run:
    """Record that a delete is about to be sent, and what the provider's list says of the machine's bill."""
    attempt = run.attempt(attempt.number)
    if attempt.rental.cleanup == "passed_on":
        return run
    attempt = attempt.with_rental(cleanup="terminating", delete_sent_at=now)
    if attempt.hold and attempt.rental.kept_until:
        attempt = attempt.with_rental(kept_until=min(attempt.rental.kept_until, now))
    if seen.is_billed:
        # Also one that was taken for gone, or for never made.
        attempt = attempt.with_rental(billed_until=None, held_until=None, delete_accepted=False)
    if attempt.rental.delete_accepted:
        return run.replacing(attempt)
    if seen.machine and seen.machine.keeps_its_disk:
        attempt = attempt.with_rental(disk_kept_until=now)
    if attempt.rental.billed_until is None:
        is_free = seen.is_gone(attempt.rental) and not seen.is_billed
        attempt = attempt.gone(now) if is_free else attempt.with_rental(alive_at=now)
    return run.replacing(attempt)


def deleted(run: Run, attempt: Attempt, now: datetime) -> Run:
    """Record that a machine is gone for good."""
    attempt = run.attempt(attempt.number)
    gone_by = attempt.rental.delete_sent_at or now
    if attempt.given_up_at and gone_by < attempt.given_up_at:
        # A delete can be sent before any provider has set a wrong clock right. The list that confirms it has.
        gone_by = now
    attempt = attempt.gone(gone_by).with_rental(cleanup="confirmed")
    run = run.replacing(attempt)
    overrun_usd = attempt.overrun_usd(now)
    if not overrun_usd:
        return run
    return run.with_events(events.DeletedLate(at=now, attempt=attempt.number, overrun_usd=overrun_usd))


def warned(run: Run, warn: Warn) -> Run:
    """Give a warning, and remember that it has been given."""
    return run.but(warned=(*run.warned, warn.key)).with_events(warn.event)


def rested(run: Run, end: EndRun, now: datetime) -> Run:
    """Bring a run to rest."""
    run = holds.after_the_verdict(run, end, now)
    run = run.but(state=end.state, cause=end.cause, verdict=end.message, ended_at=now)
    run = run.but(usd_to_finish=end.usd_to_finish, queued=False, offered=None, waiting=None, waiting_since=None)
    if end.state == "succeeded":
        run = run.but(kept_since=now)
    if end.state not in ("succeeded", "failed", "stopped"):
        return run
    event = events.RunEnded(at=now, state=end.state, step=run.last_step, usd=run.usd(now), why=first_line(end.message))
    held = run.attempt_on_hold(now)
    if held and held.rental.kept_until:
        hold = events.HeldMachine(run=run.id, until=held.rental.kept_until, usd_per_hour=held.rental.usd_per_hour)
        event = event.but(hold=hold)
    return run.with_events(event)


def handed_over(run: Run, now: datetime) -> Run:
    """Stand down. The run's machines are the other controller's now, and so is what they cost from here on."""
    current = run.current
    if current and current.rental.inherited and not current.rental.launch_sent_at:
        run = ended(run, EndAttempt(current, EndReason.CANCELLED, "another computer has taken the run over", now), now)
    for attempt in run.attempts:
        rental = attempt.rental
        run = run.with_rental(
            attempt.number, billed_until=rental.billed_until or now, held_until=rental.held_until or now
        )
    return rested(run, EndRun("stopped", "adopted", "another computer has taken the run over"), now)


def waiting(run: Run, reason: WaitReason | None, now: datetime) -> Run:
    """Record what a run is waiting for, or with None that its wait is over. A run at rest stays as it is."""
    if run.at_rest or (reason is None and run.waiting is None):
        return run
    if reason is None:
        return run.but(waiting=None, waiting_since=None)
    since = run.waiting_since or now
    if not reason.is_like(run.waiting):
        run = run.with_events(events.Waiting(at=now, reason=reason))
    if reason != run.waiting:
        run = run.but(waiting=reason, waiting_since=since)
    key = f"waiting {sum(not attempt.refusal for attempt in run.attempts)}"
    if reason.kind == "spot_capacity" or now - since < LONG_WAIT or key in run.warned:
        return run
    return warned(run, Warn(key, events.Waiting(at=now, reason=reason, is_long=True)))


def _begun(run: Run, attempt: Attempt, now: datetime) -> Run:
    offer = attempt.offer
    started = events.AttemptStarted(
        at=now,
        attempt=attempt.number,
        offer=offer.label,
        usd_per_hour=offer.usd_per_hour if offer.rented else None,
        standby_for=attempt.standby_for,
        is_rehearsed=run.rehearsal and offer.rented,
        machine_of=attempt.rental.inherited.run if attempt.rental.inherited else "",
    )
    if attempt.is_standby:
        return run.with_events(started)
    last = _last_served(run)
    if attempt.footprint and last and last.end_reason in OUT_OF_MEMORY and not run.job.command:
        recomputes = attempt.footprint.activation_checkpointing and not run.job.train.activation_checkpointing
        is_chosen = run.job.train.activation_checkpointing == "auto"
        started = started.but(
            smaller_micro_batch=attempt.footprint.micro_batch,
            adds_activation_checkpointing=recomputes,
            micro_batch_tokens=attempt.assignment.micro_batch_tokens,
            recomputed_layers=attempt.assignment.recomputed_layers if is_chosen else 0,
        )
    return run.but(state="running", waiting=None, waiting_since=None).with_events(started)


def _restored(run: Run, number: int, step: int, now: datetime) -> events.Restored:
    earlier = [attempt for attempt in run.attempts[: number - 1] if attempt.has_restored]
    if step and run.job.command and not any(attempt.counts_steps for attempt in earlier):
        return events.Restored(at=now, step=step, lost_steps=None)
    lost_steps = max(earlier[-1].last_step - step, 0) if earlier else 0
    return events.Restored(at=now, step=step, lost_steps=lost_steps)


def _with_its_bill(attempt: Attempt, end: EndAttempt, now: datetime) -> Attempt:
    free = attempt.with_rental(billed_until=attempt.started_at, held_until=attempt.started_at)
    # A refusal says nothing of an earlier call whose reply was lost, or of a job that sits in a queue.
    refused_launches = 0 if end.refusal in {None, Fault.TRANSIENT} else 1
    if not attempt.existed and attempt.rental.launches <= refused_launches:
        return free.with_rental(cleanup="confirmed")
    if end.refusal and not attempt.existed:
        return attempt.with_rental(billed_until=attempt.started_at)
    if end.refusal in {Fault.NO_CAPACITY, Fault.BUSY}:
        return free
    return attempt.gone(now) if end.gone else attempt


def _with_its_needs(run: Run, attempt: Attempt) -> Run:
    """Add to the workload what an ended attempt has shown of the job's memory and of its checkpoints' size."""
    workload = run.workload
    if attempt.end_reason in OUT_OF_MEMORY and attempt.footprint:
        on_the_host = attempt.end_reason is EndReason.HOST_OUT_OF_MEMORY and attempt.footprint.gpu != CPU
        shortfall = Shortfall(memory="host" if on_the_host else "device", footprint=attempt.footprint)
        workload = workload.but(shortfalls=(*workload.shortfalls, shortfall))
    if run.job.command and attempt.heartbeat and attempt.heartbeat.checkpoint_gib:
        workload = workload.but(checkpoint_gib=attempt.heartbeat.checkpoint_gib)
    return run.but(workload=workload)


def _last_served(run: Run) -> Attempt | None:
    return next((attempt for attempt in reversed(run.served_attempts) if attempt.ended_at), None)
