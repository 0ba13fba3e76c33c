"""Keeps a machine after its attempt has failed, for as long as limits.hold_on_failure and its allowance let it."""

import threading
import time
from contextlib import suppress
from datetime import timedelta

from orchestrator.store.base import StoreUnavailable
from orchestrator.store.records import JOBS_FAULT, KEEP_LIMIT, WORTH_A_HOLD, Hold, utc_now
from orchestrator.store.run_store import RunStore, is_released
from orchestrator_training.agent.notices import Notices
from orchestrator_training.agent.peers import SILENCE_S
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.store_token import StoreToken
from orchestrator_training.agent.traffic import TrafficMeter
from orchestrator_training.channel import AttemptSpec, Ended

CHECK_EVERY_S = 0.2


def choose_hold(
    ended: Ended, spec: AttemptSpec, reporter: Reporter, notices: Notices, token: StoreToken
) -> Hold | None:
    """Decide until when the first node stays after an attempt that has ended so, if it does."""
    assignment = reporter.assignment
    control = reporter.control
    if not assignment.hold_s or ended.reason not in WORTH_A_HOLD or notices.notice:
        return None
    if not control.current_assignment(assignment.attempt) or control.cancel or control.standby:
        return None
    now = utc_now()
    until = now + timedelta(seconds=min(assignment.hold_s, token.left_s))
    # The reserve was for a last save, and now pays for the output of commands.
    heartbeat = reporter.heartbeat
    allowance = assignment.allowance_after(assignment.traffic_usd(heartbeat) + assignment.reserve_usd(heartbeat))
    until = min(until, allowance.ends_at or until)
    if until <= now:
        return None
    may_be_vllms_fault = assignment.vllm and not spec.task.job.uses_vllm
    if ended.reason in JOBS_FAULT and not may_be_vllms_fault:
        return Hold(until=until, unconfirmed_until=until)
    return Hold(until=until, unconfirmed_until=min(until, now + KEEP_LIMIT))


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
        current = reporter.control.current
        if notices.notice or is_released(reporter.control_keys, attempt):
            return True
        if current and current.attempt != attempt:
            return True
        # The control record names no attempt once the run is at rest.
        until = hold.unconfirmed_until if current else hold.until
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
