"""Puts a run's deadline and history to the placement policy. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from orchestrator.catalog.offer import Offer
from orchestrator.planning.placement.options import deadline_margin_s, option_of, shortlist
from orchestrator.planning.placement.policy import Choice, Situation, can_be_fallback, choose
from orchestrator.planning.placement.rank import Candidate, Progress, rank
from orchestrator.run.measurements import spells_with
from orchestrator.run.run import Run


@dataclass(frozen=True)
class Pick:
    """The policy's answer, in the ranking's terms."""

    offers: list[Candidate]
    """To try in this order. With none, the run waits or stays."""
    choice: Choice


def at_any_pace(run: Run, offers: Sequence[Offer], done: Progress) -> list[Candidate]:
    """Rank offers with those that are too slow to meet the deadline alone, since they can do a part of the work."""
    return rank(run.workload.but(job=run.job.changed("limits.deadline", None)), offers, done).candidates


def pick(
    run: Run, candidates: Sequence[Candidate], done: Progress, now: datetime, here: Candidate | None = None
) -> Pick | None:
    """Ask the policy what to launch. `here` is the offer of the current attempt. None if it has nothing to say."""
    workload = run.workload
    left_s = done.left_s(run.job.limits)
    guard = deadline_margin_s(candidates)
    steps = workload.total_steps - done.steps
    options = shortlist(workload, candidates, steps, left_s - guard)
    if not options:
        return None
    # The last machine that the run may have must be one that is not taken away.
    if run.job.limits.deadline and run.served_attempts and run.attempts_left <= 1:
        options = [option for option in options if can_be_fallback(option, left_s - guard)] or options

    attempt = run.current
    if here and attempt:
        booting_s = max(here.startup_s - (now - attempt.started_at).total_seconds(), 1)
        has_begun = attempt.last_step > attempt.resumed_from
        own = option_of(workload, here, steps)._replace(startup_s=0 if has_begun else booting_s)
        spells = spells_with(run, attempt, now)
    else:
        own, spells = None, run.spells
    thrifty = run.job.resources.objective == "cost"
    choice = choose(Situation(options, spells, now.timestamp(), left_s, own, thrifty, guard))
    by_id = {candidate.id: candidate for candidate in candidates}
    return Pick([by_id[option.id] for option in choice.tries], choice)
