"""What a looser setting would save, or make possible. The planner never applies one by itself."""

import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Offer
from orchestrator.job.spec import Job, Limits, Resources
from orchestrator.model.lookup import Model
from orchestrator.planning.memory.ledger import Ledger, make_ledger, possible_remedies
from orchestrator.planning.memory.remedies import memory_savers, setting
from orchestrator.planning.placement.options import rank_for_launch
from orchestrator.planning.placement.rank import Candidate, Progress, rank
from orchestrator.planning.placement.workload import Workload

WORTH_SAYING = 0.02  # of the cost to finish

_CHOICES = (
    "community",
    "market",
    "regions",
    "gpus",
    "providers",
    "vram",
    "cpus",
    "ram",
    "gpu_count",
    "nodes",
    "parallel",
)
_LIMITS = ("max_hourly", "budget", "deadline")


class Relaxation(Frozen):
    settings: tuple[str, ...]
    """As `--set` takes them."""
    offer: Candidate
    """The best offer with those settings."""
    saves_usd: float | None
    """Null if no offer fits without them."""
    changes_result: bool

    @property
    def flags(self) -> str:
        return " ".join(f"--set {each}" for each in self.settings)


class _Change(NamedTuple):
    key: str
    value: Any
    changes_result: bool = False


def relaxations(workload: Workload, offers: Sequence[Offer], done: Progress | None = None) -> list[Relaxation]:
    done = done or Progress()

    def best(changes: Sequence[_Change]) -> Candidate | None:
        job = workload.job
        for change in changes:
            job = job.changed(change.key, change.value)
        # Lifting resources.providers means every cloud. It does not mean this machine.
        usable = [offer for offer in offers if offer.rented or offer.provider in job.resources.providers]
        return next(iter(rank_for_launch(workload.but(job=job), usable, done)[0].candidates), None)

    def as_setting(change: _Change, among: Sequence[_Change], offer: Candidate) -> str:
        """A deadline is raised until the run would dare to start on the offer."""
        if change.key != "limits.deadline":
            return _as_setting(change, offer, done)
        for tries in range(16):
            minutes = math.ceil(done.elapsed_s / 60 + 1.5 * offer.hours * 60 * 1.25**tries)
            minutes = minutes if minutes < 120 else 60 * math.ceil(minutes / 60)
            found = best([*among, _Change(change.key, timedelta(minutes=minutes))])
            if found and found.id == offer.id:
                break
        return setting(change.key, f"{minutes}m" if minutes < 120 else f"{minutes // 60}h")

    current = best([])
    changes = list(_changes(workload.job))
    found = [([change], offer) for change in changes if (offer := best([change]))]
    if current:
        # Shorter examples cost less on any machine, which is no advice about machines.
        found = [
            (each, offer)
            for each, offer in found
            if offer.id != current.id and offer.usd_to_finish < current.usd_to_finish * (1 - WORTH_SAYING)
        ]
    elif not found and best(changes):
        # No one change is enough. Take back those that are not needed, the most drastic first.
        for change in reversed(changes.copy()):
            if best(fewer := [each for each in changes if each is not change]):
                changes = fewer
        found = [(changes, offer)] if (offer := best(changes)) else []
    results = [
        Relaxation(
            settings=tuple(as_setting(change, each, offer) for change in each),
            offer=offer,
            saves_usd=current.usd_to_finish - offer.usd_to_finish if current else None,
            changes_result=any(change.changes_result for change in each),
        )
        for each, offer in found
    ]
    return sorted(results, key=lambda each: (each.changes_result, each.offer.usd_to_finish))


def priced_ledger(job: Job, model: Model, offers: Sequence[Offer]) -> Ledger:
    """With the cheapest offer that fits, and that which each remedy unlocks. By the hour, which needs no data."""

    def cheapest(job: Job, among: Sequence[Offer]) -> Offer | None:
        by_the_hour = job.but(limits=Limits(max_hourly=job.limits.max_hourly)).changed("resources.objective", "hourly")
        found = rank(Workload(job=by_the_hour, model=model), among).candidates
        return Offer(**found[0].offer_keys()) if found else None

    def unlocked(job: Job) -> Offer | None:
        found = cheapest(job, cheaper)
        # A price without a tier counts only if no other offer fits, however dear.
        if found and found.tier == "unstated" and cheapest(job, usable) != found:
            return None
        return found

    ledger = make_ledger(job, model.shape)
    usable = [offer for offer in offers if offer.rented or offer.provider in job.resources.providers]
    now = cheapest(job, usable)
    cheaper = [offer for offer in usable if now is None or offer.usd_per_hour < now.usd_per_hour / now.nodes]
    jobs = {
        setting(key, value): job.changed(key, value)
        for key, value, _ in possible_remedies(job, model.shape)
        # An adapter that is trained further keeps its rank.
        if not (model.adapter and key == "lora.rank")
    }
    remedies = (each.but(unlocks=unlocked(jobs[each.setting])) for each in ledger.remedies if each.setting in jobs)
    return ledger.but(cheapest=now, remedies=tuple(remedies))


def _changes(job: Job) -> Iterator[_Change]:
    for section, names, default in (("resources", _CHOICES, Resources()), ("limits", _LIMITS, Limits())):
        for name in names:
            loosest = True if name == "community" else getattr(default, name)
            # What a command needs of its GPUs is for its author to say.
            if job.get(f"{section}.{name}") != loosest and not (job.command and name in {"vram", "gpu_count", "nodes"}):
                yield _Change(f"{section}.{name}", loosest)
    if job.train.precision in {"bf16", "fp16"}:
        yield _Change("train.precision", "auto")
    if not job.command:
        yield from (_Change(*saver) for saver in memory_savers(job))


def _as_setting(change: _Change, offer: Candidate, done: Progress) -> str:
    """A limit is not lifted, but raised to what the offer needs. Predictions get half as much again."""
    match change.key:
        case "limits.max_hourly":
            return setting(change.key, math.ceil(offer.usd_per_hour * 100) / 100)
        case "limits.budget":
            return setting(change.key, math.ceil((done.usd + 1.5 * offer.needed_usd) * 100) / 100)
    return setting(change.key, {(): "any", None: "null"}.get(change.value, change.value))
