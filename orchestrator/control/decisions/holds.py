"""When a failed machine is held for `exec`, and when it is given up. No I/O.

The agent chooses the end of the hold, within its allowance, so the machine needs no controller to keep to it. Whether
the run is tried again is the controller's to say, and a machine that is not the run's last is deleted as any other.
"""

from datetime import datetime, timedelta

from orchestrator.control.decisions.actions import EndAttempt, EndRun
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store.records import WORTH_A_HOLD, EndReason

HEARD_WITHIN = timedelta(seconds=30)
"""A hold is not confirmed in this last part of a machine's wait, since the word might come too late."""


def awaiting_the_verdict(run: Run, attempt: Attempt, end: EndAttempt, now: datetime) -> Attempt:
    """Put off the delete of an ending attempt's machine, if its agent stays and the run may end with it."""
    hold = attempt.hold
    is_last = not (run.cancel or run.standby)
    if hold is None or not is_last or end.gone or end.reason not in WORTH_A_HOLD or hold.unconfirmed_until <= now:
        return attempt
    # A machine's word can't keep it for longer than the job has asked for.
    until = min(hold.until, now + timedelta(seconds=attempt.assignment.hold_s))
    return attempt.with_rental(hold="awaits_verdict", kept_until=until)


def awaits_verdict(run: Run) -> bool:
    """Whether a failed machine waits to hear if its run is tried again."""
    latest = run.latest
    return latest is not None and latest.rental.hold == "awaits_verdict" and latest.rental.cleanup == "pending"


def after_the_verdict(run: Run, end: EndRun, now: datetime) -> Run:
    """Open the hold of a run that comes to rest, or give its machine up."""
    attempt = run.latest
    if not (attempt and attempt.hold and awaits_verdict(run)):
        return run
    hold = attempt.hold
    is_heard = hold.unconfirmed_until == hold.until or now + HEARD_WITHIN < hold.unconfirmed_until
    # A sweep tries a trial again, with another share, once its machine is gone.
    goes_on = end.cause == "adopted" or (run.sweep and end.cause is EndReason.BUDGET)
    if attempt.is_on_hold(now) and is_heard and not (goes_on or run.cancel):
        return run.with_rental(attempt.number, hold="open")
    return run.without_hold(now)
