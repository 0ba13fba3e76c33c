"""Keeps a machine after its attempt has failed, for as long as limits.hold_on_failure and its allowance let it."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta

from orchestrator.job.spec import Job
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.records import (
    JOBS_FAULT,
    KEEP_LIMIT,
    WORTH_A_HOLD,
    Control,
    EndReason,
    Heartbeat,
    Hold,
    utc_now,
)
from orchestrator.store.run_store import RunStore, is_released
from orchestrator_training.agent.notices import Notices
from orchestrator_training.agent.peers import SILENCE_S
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.traffic import TrafficMeter

CHECK_EVERY_S = 0.2


def choose_hold(
    reason: EndReason,
    attempt: int,
    job: Job,
    control: Control,
    heartbeat: Heartbeat,
    token_left_s: float,
    now: datetime,
) -> Hold | None:
    """Decide until when the first node stays after its attempt, if it does. No I/O."""
    assignment = control.current_assignment(attempt)
    if not (assignment and assignment.hold_s and reason in WORTH_A_HOLD) or control.cancel or control.standby:
        return None
    until = now + timedelta(seconds=min(assignment.hold_s, token_left_s))
    # The reserve was for a last save, and now pays for the output of commands.
    allowance = assignment.allowance_after(assignment.traffic_usd(heartbeat) + assignment.reserve_usd(heartbeat))
    until = min(until, allowance.ends_at or until)
    if until <= now:
        return None
    may_be_vllms_fault = assignment.vllm and not job.uses_vllm
    if reason in JOBS_FAULT and not may_be_vllms_fault:
        return Hold(until=until, unconfirmed_until=until)
    return Hold(until=until, unconfirmed_until=min(until, now + KEEP_LIMIT))


def end_of(hold: Hold, attempt: int, control: Control, control_keys: Iterable[str]) -> datetime | None:
    """Tell when a hold ends, by the controller's last word. Returns None if it has been given up. No I/O."""
    if is_released(control_keys, attempt):
        return None
    # The control record names no attempt once the run is at rest.
    if control.current is None:
        return hold.until
    return hold.unconfirmed_until if control.current.attempt == attempt else None


def hold_of_the_first_node(run: RunStore, reporter: Reporter, notices: Notices) -> Hold | None:
    """Wait for the first node's outcome, for as long as it shows signs of life, and give its hold."""
    attempt = reporter.assignment.attempt
    heartbeat = None
    heard_at = time.monotonic()
    while reporter.assignment.hold_s and not notices.notice and time.monotonic() - heard_at < SILENCE_S:
        with suppress(StoreUnavailable):
            latest = run.heartbeat(attempt)
            if latest and latest.is_last:
                return latest.hold
            if latest != heartbeat:
                heartbeat = latest
                heard_at = time.monotonic()
        time.sleep(run.store.poll_s)
    return None


def wait_out(hold: Hold, run: RunStore, reporter: Reporter, notices: Notices, traffic: TrafficMeter) -> None:
    """Return when the hold is over, or has been given up. Neither a store that hangs nor a clock extends it."""
    attempt = reporter.assignment.attempt
    began_at = utc_now()
    began_s = time.monotonic()

    def is_over() -> bool:
        until = end_of(hold, attempt, reporter.control, reporter.control_keys)
        if notices.notice or until is None:
            return True
        assignment = reporter.assignment
        until = min(until, assignment.allowance_after(traffic.total_usd(assignment)).ends_at or until)
        return time.monotonic() - began_s >= (until - began_at).total_seconds()

    def read_the_store() -> None:
        while not is_over():
            reporter.read_control()
            time.sleep(run.store.poll_s)

    threading.Thread(target=read_the_store, daemon=True).start()
    while not is_over():
        time.sleep(CHECK_EVERY_S)
