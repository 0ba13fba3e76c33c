"""Which of many offers to show, and what to say of their prices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime
from typing import TypeVar

from orchestrator.base.wording import counted, dollars, rate, span
from orchestrator.catalog.offer import Offer
from orchestrator.planning.placement.plan import Plan, nearest_miss
from orchestrator.planning.placement.rank import Rejected
from orchestrator.planning.placement.relax import Relaxation

OBJECTIVES = {"cost": "cheapest to finish", "hourly": "lowest hourly price", "time": "fastest"}
TERMS = ("provider", "GPU", "where", "market", "price")
CHANGES_RESULT = "changes what is learned"

AnOffer = TypeVar("AnOffer", bound=Offer)


def saving_of(relaxation: Relaxation) -> str:
    caveat = f"; {CHANGES_RESULT}" if relaxation.changes_result else ""
    return f"saves {dollars(relaxation.saves_usd or 0)} on {relaxation.offer.label}{caveat}"


def best_of_each_kind(offers: Iterable[AnOffer]) -> list[AnOffer]:
    best: dict[tuple[object, ...], AnOffer] = {}
    for offer in offers:
        best.setdefault((offer.seller, offer.gpu_variant, offer.tier, offer.market), offer)
    return list(best.values())


def rejections_by_gpu(plan: Plan) -> list[tuple[str, str]]:
    """Each GPU that has no candidate, or none alone, with the reason of its offer that came nearest."""
    offers: dict[str, list[Rejected]] = defaultdict(list)
    for offer in sorted(plan.rejected, key=lambda each: each.vram_gib):
        offers[offer.gpu].append(offer)
    for gpu in {candidate.gpu for candidate in plan.candidates} & offers.keys():
        alone = [each for each in offers.pop(gpu) if each.gpu_count * each.nodes == 1 and each.key is None]
        if alone and all(each.gpus_used > 1 for each in plan.candidates if each.gpu == gpu):
            offers = {f"one {gpu}": alone, **offers}
    gpus: dict[str, list[str]] = defaultdict(list)
    for gpu, rejected in offers.items():
        if nearest := nearest_miss(rejected):
            gpus[nearest.reason].append(gpu)
    return [(", ".join(names), reason) for reason, names in gpus.items()]


def terms_of(offer: Offer) -> tuple[str, ...]:
    market = offer.market.replace("_", "-") if offer.rented else ""
    return offer.provider + "*" * bool(offer.needs), offer.hardware, offer.place, market, rate(offer.usd_per_hour)


def provenance(offers: Sequence[Offer]) -> list[str]:
    """A column that says where each price is from, with its heading first. A source that all share goes there."""
    sources = {offer.price_source for offer in offers}
    if sources == {"snapshot"}:
        return ["snapshot age", *map(_age, offers)]
    return [
        "price is",
        *(each.price_source + ("" if each.price_source in {"live", "free"} else f", {_age(each)}") for each in offers),
    ]


def _age(offer: Offer) -> str:
    if offer.price_as_of is None:
        return "undated"
    if "T" in offer.price_as_of:
        return span((datetime.now(UTC) - datetime.fromisoformat(offer.price_as_of)).total_seconds())
    days = (datetime.now(UTC).date() - date.fromisoformat(f"{offer.price_as_of}-01"[:10])).days
    return counted(days // 30, "month") if days >= 60 else counted(max(days, 0), "day")


def footnotes(offers: Iterable[Offer]) -> list[str]:
    return sorted({f"* {offer.provider} can only be rehearsed now: {offer.needs}." for offer in offers if offer.needs})
