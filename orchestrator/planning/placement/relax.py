"""What a looser setting would save, or make possible. The planner never applies one by itself."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Offer
from orchestrator.job.spec import Job, Limits, Resources
from orchestrator.model.lookup import Model
from orchestrator.planning.memory.ledger import Ledger, make_ledger, possible_remedies
from orchestrator.planning.memory.remedies import SettingChange, memory_savers, setting
from orchestrator.planning.placement.options import rank_for_launch
from orchestrator.planning.placement.rank import Candidate, Progress, rank
from orchestrator.planning.placement.workload import Workload

MIN_SAVING_SHARE = 0.02
"""A relaxation is shown only if it saves more than this share of the cost to finish."""
HEADROOM = 1.5
"""A limit that is raised to a predicted cost or time gets this many times as much."""

_RESOURCE_KEYS = (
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
_LIMIT_KEYS = ("max_hourly", "budget", "deadline")
_NEEDS_OF_A_COMMAND = {"vram", "gpu_count", "nodes"}
"""What a command needs of its GPUs is for its author to say."""


class Relaxation(Frozen):
    """Looser settings that make a job cheaper, or make it fit at all."""

    settings: tuple[str, ...]
    """As `--set` takes them."""
    offer: Candidate
    """The best offer with those settings."""
    saves_usd: float | None
    """Null if no offer fits without them."""
    changes_result: bool

    @property
    def flags(self) -> str:
        """The settings as they are typed on the command line."""
        return " ".join(f"--set {text}" for text in self.settings)


def find_relaxations(workload: Workload, offers: Sequence[Offer], done: Progress) -> list[Relaxation]:
    """Find the looser settings that are worth suggesting: first those that keep the result, then the cheapest."""
    search = _Search(workload, offers, done)
    current = search.best_offer([])
    changes = list(_possible_changes(workload.job))
    relaxations = []
    for change in changes:
        offer = search.best_offer([change])
        if offer and (current is None or _is_worth_switching(current, offer)):
            relaxations.append(search.describe([change], offer, current))
    if current is None and not relaxations and search.best_offer(changes):
        # No one change is enough, but several together are.
        needed = search.without_needless(changes)
        offer = search.best_offer(needed)
        if offer:
            relaxations.append(search.describe(needed, offer, current))
    return sorted(relaxations, key=lambda relaxation: (relaxation.changes_result, relaxation.offer.usd_to_finish))


def priced_ledger(job: Job, model: Model, offers: Sequence[Offer]) -> Ledger:
    """Make the job's ledger, with the cheapest offer that fits and the cheaper one that each remedy unlocks.

    Offers are compared by the hour, which needs no data.
    """
    ledger = make_ledger(job, model.shape)
    usable = _usable_offers(job, offers)
    cheapest = _cheapest_by_the_hour(job, model, usable)
    cheaper = usable
    if cheapest:
        cheaper = [offer for offer in usable if offer.usd_per_hour < cheapest.usd_per_hour / cheapest.nodes]

    def unlocked_offer(changed_job: Job) -> Offer | None:
        offer = _cheapest_by_the_hour(changed_job, model, cheaper)
        # A price without a tier counts only if no other offer fits, however dear.
        if offer and offer.tier == "unstated" and _cheapest_by_the_hour(changed_job, model, usable) != offer:
            return None
        return offer

    changed_jobs = {
        setting(change.key, change.value): job.changed(change.key, change.value)
        for change in possible_remedies(job, model.shape)
        # An adapter that is trained further keeps its rank.
        if not (model.adapter and change.key == "lora.rank")
    }
    remedies = tuple(
        remedy.but(unlocks=unlocked_offer(changed_jobs[remedy.setting]))
        for remedy in ledger.remedies
        if remedy.setting in changed_jobs
    )
    return ledger.but(cheapest=cheapest, remedies=remedies)


@dataclass(frozen=True)
class _Search:
    """Ranks the same offers again and again, for a job with some of its settings changed."""

    workload: Workload
    offers: Sequence[Offer]
    done: Progress

    def best_offer(self, changes: Sequence[SettingChange]) -> Candidate | None:
        """Give the offer that the run would start on with these changes, if any fits."""
        job = self.workload.job
        for change in changes:
            job = job.changed(change.key, change.value)
        ranking = rank_for_launch(self.workload.but(job=job), _usable_offers(job, self.offers), self.done)
        return next(iter(ranking.candidates), None)

    def without_needless(self, changes: Sequence[SettingChange]) -> Sequence[SettingChange]:
        """Take back the changes without which some offer still fits, the most drastic first."""
        needed = changes
        for change in reversed(changes):
            fewer = [other for other in needed if other is not change]
            if self.best_offer(fewer):
                needed = fewer
        return needed

    def describe(self, changes: Sequence[SettingChange], offer: Candidate, current: Candidate | None) -> Relaxation:
        """Describe the changes that lead to `offer`. `current` is the best offer without them."""
        return Relaxation(
            settings=tuple(self._as_setting(change, changes, offer) for change in changes),
            offer=offer,
            saves_usd=current.usd_to_finish - offer.usd_to_finish if current else None,
            changes_result=any(change.changes_result for change in changes),
        )

    def _as_setting(self, change: SettingChange, changes: Sequence[SettingChange], offer: Candidate) -> str:
        """Write one of the changes as `--set` takes it. A limit is not lifted, but raised to what the offer needs."""
        value = change.value
        if change.key == "limits.max_hourly":
            value = _round_up_to_cents(offer.usd_per_hour)
        elif change.key == "limits.budget":
            value = _round_up_to_cents(self.done.usd + HEADROOM * offer.needed_usd)
        elif change.key == "limits.deadline":
            value = self._deadline_for(offer, changes)
        elif value == ():
            value = "any"
        elif value is None:
            value = "null"
        return setting(change.key, value)

    def _deadline_for(self, offer: Candidate, changes: Sequence[SettingChange]) -> str:
        """Raise the deadline until the run would start on the offer. From two hours on, it is in whole hours."""
        for tries in range(16):
            minutes = math.ceil(self.done.elapsed_s / 60 + HEADROOM * offer.hours * 60 * 1.25**tries)
            if minutes >= 120:
                minutes = 60 * math.ceil(minutes / 60)
            best = self.best_offer([*changes, SettingChange("limits.deadline", timedelta(minutes=minutes))])
            if best and best.id == offer.id:
                break
        if minutes >= 120:
            return f"{minutes // 60}h"
        return f"{minutes}m"


def _possible_changes(job: Job) -> Iterator[SettingChange]:
    """Yield each setting of the job that could be looser, at its loosest, the mildest change first."""
    sections = (("resources", _RESOURCE_KEYS, Resources(community=True)), ("limits", _LIMIT_KEYS, Limits()))
    for section, names, loosest in sections:
        for name in names:
            if job.command and name in _NEEDS_OF_A_COMMAND:
                continue
            change = SettingChange(f"{section}.{name}", getattr(loosest, name))
            if job.get(change.key) != change.value:
                yield change
    if job.train.precision in {"bf16", "fp16"}:
        yield SettingChange("train.precision", "auto")
    if not job.command:
        yield from memory_savers(job)


def _is_worth_switching(current: Candidate, offer: Candidate) -> bool:
    """It must be another offer. Shorter examples cost less on any machine, which is no advice about machines."""
    return offer.id != current.id and offer.usd_to_finish < current.usd_to_finish * (1 - MIN_SAVING_SHARE)


def _usable_offers(job: Job, offers: Sequence[Offer]) -> list[Offer]:
    """Leave out this computer unless the job names it. An empty `resources.providers` means only every cloud."""
    return [offer for offer in offers if offer.rented or offer.provider in job.resources.providers]


def _cheapest_by_the_hour(job: Job, model: Model, offers: Sequence[Offer]) -> Offer | None:
    job = job.but(limits=Limits(max_hourly=job.limits.max_hourly)).changed("resources.objective", "hourly")
    candidates = rank(Workload(job=job, model=model), offers).candidates
    if not candidates:
        return None
    return Offer(**candidates[0].offer_fields())


def _round_up_to_cents(usd: float) -> float:
    return math.ceil(usd * 100) / 100
