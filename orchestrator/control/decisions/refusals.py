"""Which offers a run leaves alone after a refusal or a loss. No I/O."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from orchestrator.catalog.offer import Offer, quota_family
from orchestrator.market.provider import Fault
from orchestrator.planning.placement.rank import Candidate
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store.records import MACHINES_FAULT

COOL_DOWN = timedelta(minutes=15)
"""A pool that took a machine back is avoided for this long, if there is any other."""
FIRST_PAUSE, LONGEST_PAUSE = timedelta(minutes=2), timedelta(minutes=30)
"""An offer without capacity is left alone for a time that doubles with each refusal."""
BUSY_PAUSE = timedelta(minutes=5)
FRUITLESS_LIMIT = 3


def was_never_sent(attempt: Attempt) -> bool:
    return attempt.refusal is Fault.TRANSIENT and not attempt.launches


def fruitless(run: Run) -> list[Attempt]:
    """The latest attempts that had a machine and left no new checkpoint."""
    streak: list[Attempt] = []
    for attempt in run.recent_attempts:
        if attempt.saved_step > attempt.resumed_from:
            streak = []
        elif attempt.end_reason in MACHINES_FAULT and not attempt.refusal:
            streak.append(attempt)
    return streak


def bars(refused: Attempt, offer: Offer, served: set[str]) -> bool:
    """Whether a refusal holds for `offer` until the user has done something about it."""
    theirs = refused.offer
    match refused.refusal:
        case Fault.UNSUPPORTED:
            return theirs.id == offer.id
        case Fault.QUOTA:
            pools = {
                (each.seller, each.region, each.market, quota_family(each.instance, each.market))
                for each in (theirs, offer)
            }
            return len(pools) == 1 and (offer.vcpus or 0) >= (theirs.vcpus or 0)
        case Fault.CREDENTIALS | Fault.BALANCE:
            # An account that has worked is waited for, since a login can be renewed and a balance topped up.
            return theirs.seller == offer.seller and (offer.provider not in served or offer.cloud is not None)
        case Fault.OUR_BUG:
            return theirs.provider == offer.provider
    return False


def pauses(refused: Attempt, offer: Offer, times: Mapping[str, int], now: datetime) -> bool:
    """A lack of capacity pauses one offer, and an outage or a queue behind our own jobs all of the provider's."""
    # After a time in a queue, the pause counts from the delete.
    since = now - (refused.delete_sent_at or refused.started_at)
    if refused.refusal is Fault.TRANSIENT:
        return refused.offer.provider == offer.provider and now - refused.started_at < COOL_DOWN
    is_behind_our_own = refused.refusal is Fault.BUSY and refused.existed
    of_the_account = refused.refusal in {Fault.CREDENTIALS, Fault.BALANCE} or is_behind_our_own
    if refused.offer.id != offer.id and not (of_the_account and refused.offer.seller == offer.seller):
        return False
    if refused.refusal is Fault.BUSY:
        return since < BUSY_PAUSE
    return since < min(FIRST_PAUSE * (1 << min(times[refused.offer.id] - 1, 8)), LONGEST_PAUSE)


def coolest(run: Run, candidates: Sequence[Candidate], now: datetime) -> Candidate:
    """The best candidate outside the pools that lately lost a machine, or else in the one that did so first."""
    losses = (attempt for attempt in run.attempts if attempt.end_reason in MACHINES_FAULT and not attempt.refusal)
    lost_at = {each.offer.pool: each.ended_at for each in losses if each.ended_at and now - each.ended_at < COOL_DOWN}
    return min(candidates, key=lambda candidate: lost_at.get(candidate.pool, now - COOL_DOWN))
