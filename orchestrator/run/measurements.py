"""What an attempt teaches later placements. No I/O."""

from datetime import datetime, timedelta

from orchestrator.market.provider import Fault
from orchestrator.planning.placement.experience import Measurement, hardware_of
from orchestrator.planning.placement.outlook import FORGOTTEN_AFTER_S, Spell, with_refusal
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store.records import MACHINES_FAULT, EndReason, Heartbeat

REMEMBERED_FOR = timedelta(days=30)
LEAST_STEPS = 5
"""The first steps are slow."""
SPAN_TO_TIME = timedelta(minutes=10)
"""Over this long, heartbeats time the steps together with the saves and evaluations between them."""
MOST_SPELLS = 500


def timed(attempt: Attempt, heartbeat: Heartbeat) -> Attempt:
    """With a new heartbeat."""
    heard = attempt.but(heartbeat=heartbeat)
    steps = heard.last_step - heard.resumed_from
    if not (heartbeat.seconds_per_step and steps and heard.last_step > attempt.last_step):
        return heard
    if attempt.first_step_at:
        return heard.but(last_step_at=heartbeat.at)
    trained = timedelta(seconds=steps * heartbeat.seconds_per_step)
    # If nobody saw it begin, all its pauses would pass for start-up.
    prior_s = attempt.prior_startup_s if trained < SPAN_TO_TIME else None
    return heard.but(first_step_at=heartbeat.at - trained, last_step_at=heartbeat.at, prior_startup_s=prior_s)


def measured_step_s(attempt: Attempt) -> float | None:
    beat, first, last = attempt.heartbeat, attempt.first_step_at, attempt.last_step_at
    if not (beat and beat.seconds_per_step and first and last):
        return None
    steps = attempt.last_step - attempt.resumed_from
    if last - first >= SPAN_TO_TIME and steps > 0:
        return max(beat.seconds_per_step, (last - first).total_seconds() / steps)
    return beat.seconds_per_step if steps >= LEAST_STEPS else None


def measurement_of(run: Run, attempt: Attempt, now: datetime) -> Measurement | None:
    """A rehearsal's times are this computer's, and its losses are drills."""
    if run.rehearsal or attempt.heartbeat is None:
        return None
    step_s, began = measured_step_s(attempt), attempt.first_step_at
    startup_s = max((began - attempt.started_at).total_seconds(), 1) if began else None
    return Measurement(
        job=run.workload.speed_key,
        recipe=run.workload.recipe,
        hardware=hardware_of(attempt.offer, attempt.assignment.processes),
        provider=attempt.offer.provider,
        offer=attempt.offer.id,
        step_ratio=step_s / attempt.prior_step_s if step_s and attempt.prior_step_s else None,
        startup_ratio=startup_s / attempt.prior_startup_s if startup_s and attempt.prior_startup_s else None,
        hours=max(((attempt.ended_at or now) - attempt.started_at) / timedelta(hours=1), 0),
        lost=attempt.end_reason is EndReason.PREEMPTED,
    )


def spells_with(run: Run, attempt: Attempt, now: datetime) -> tuple[Spell, ...]:
    """The run's, and what this attempt has shown of its market."""
    spells = [each for each in run.spells[-MOST_SPELLS:] if each.until_s > now.timestamp() - FORGOTTEN_AFTER_S]
    if attempt.refusal is Fault.NO_CAPACITY:
        return tuple(with_refusal(spells, attempt.offer.id, now.timestamp()))
    if not attempt.refusal:
        times = attempt.started_at.timestamp(), (attempt.ended_at or now).timestamp()
        spells.append(Spell(attempt.offer.id, "lost" if attempt.end_reason in MACHINES_FAULT else "held", *times))
    return tuple(spells)
