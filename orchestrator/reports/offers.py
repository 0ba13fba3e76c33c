"""Which of many offers to show, and what to say of them, on pages and on the terminal alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime
from typing import NamedTuple, TypeVar

from orchestrator.base.wording import counted, dollars, rate, span
from orchestrator.catalog.offer import Offer
from orchestrator.planning.placement.plan import Plan, nearest_miss
from orchestrator.planning.placement.rank import Candidate, Rejected
from orchestrator.planning.placement.relax import Relaxation

OBJECTIVES = {"cost": "cheapest to finish", "hourly": "lowest hourly price", "time": "fastest"}
OFFER_HEADER = ("provider", "GPU", "where", "market", "price")
"""The titles of `OfferCells`."""
CHANGES_RESULT = "changes what is learned"
MOST_GPUS_NAMED = 4
"""In one row of rejections."""

AnOffer = TypeVar("AnOffer", bound=Offer)


class OfferCells(NamedTuple):
    """What every table of offers says of one."""

    provider: str
    gpu: str
    where: str
    market: str
    price: str


class Column(NamedTuple):
    """A column of a table, with a cell for each row."""

    title: str
    cells: list[str]


def describe_saving(relaxation: Relaxation) -> str:
    text = f"saves {dollars(relaxation.saves_usd or 0)} on {relaxation.offer.label}"
    if relaxation.changes_result:
        text += f"; {CHANGES_RESULT}"
    return text


def describe_micro_batch(offer: Candidate) -> str:
    size = counted(offer.micro_batch, "row")
    if offer.micro_batch_tokens:
        size = f"up to {offer.micro_batch_tokens:,} tokens"
    padding = "without padding" if offer.flattened else "with padding"
    recomputed = counted(offer.recomputed_layers, "layer") if offer.recomputed_layers else "nothing"
    return f"It trains {size} at a time {padding}, in {offer.required_gib:.1f} GiB, and recomputes {recomputed}."


def best_of_each_kind(offers: Iterable[AnOffer]) -> list[AnOffer]:
    """Keep the first of the ranked offers for each seller, GPU, tier and market."""
    best: dict[tuple[object, ...], AnOffer] = {}
    for offer in offers:
        best.setdefault(_kind_of(offer), offer)
    return list(best.values())


def _kind_of(offer: Offer) -> tuple[object, ...]:
    return offer.seller, offer.gpu_variant, offer.tier, offer.market


def is_over_a_limit(offer: Rejected) -> bool:
    """Whether the job fits on an offer, and only its budget, deadline or hourly price rules that out."""
    return bool(offer.key and offer.key.startswith("limits."))


def offers_over_a_limit(plan: Plan, *, everything: bool) -> list[Rejected]:
    """List those of each kind that has no candidate, or `everything`. The nearest to the budget comes first."""
    over = sorted(filter(is_over_a_limit, plan.rejected), key=_nearness)
    if everything:
        return over
    fitting = set(map(_kind_of, plan.candidates))
    return [offer for offer in best_of_each_kind(over) if _kind_of(offer) not in fitting]


def _nearness(offer: Rejected) -> tuple[float, float, float]:
    return offer.needed_usd or math.inf, offer.hours or math.inf, offer.usd_per_hour


def limit_rows(plan: Plan) -> list[tuple[str, str]]:
    """Sum up what `rejection_rows` leaves out: the offers that a limit rules out, of GPUs that also have candidates."""
    fitting = {candidate.gpu for candidate in plan.candidates}
    gpus_by_key: dict[str | None, dict[str, None]] = defaultdict(dict)
    for offer in offers_over_a_limit(plan, everything=False):
        if offer.gpu in fitting:
            gpus_by_key[offer.key][offer.gpu] = None
    return [(_name_some(list(gpus)), f"other offers are ruled out by {key}") for key, gpus in gpus_by_key.items()]


def rejection_rows(plan: Plan, *, everything: bool) -> list[tuple[str, str]]:
    """List what was rejected and why: GPUs that share a reason, or with `everything` each offer.

    A GPU is listed if it has no candidate, or none alone. Its reason is that of its offer that came nearest.
    """
    if everything:
        return [(offer.label, offer.reason) for offer in plan.rejected]
    offers_by_gpu: dict[str, list[Rejected]] = defaultdict(list)
    for offer in sorted(plan.rejected, key=lambda offer: offer.vram_gib):
        offers_by_gpu[offer.gpu].append(offer)
    for gpu in {candidate.gpu for candidate in plan.candidates} & offers_by_gpu.keys():
        rejected = offers_by_gpu.pop(gpu)
        single = [offer for offer in rejected if offer.gpu_count * offer.nodes == 1 and offer.key is None]
        needs_several = all(candidate.gpus_used > 1 for candidate in plan.candidates if candidate.gpu == gpu)
        if single and needs_several:
            offers_by_gpu = {f"one {gpu}": single, **offers_by_gpu}
    gpus_by_reason: dict[str, list[str]] = defaultdict(list)
    for gpu, rejected in offers_by_gpu.items():
        nearest = nearest_miss(rejected)
        if nearest:
            gpus_by_reason[nearest.reason].append(gpu)
    return [(_name_some(gpus), reason) for reason, gpus in gpus_by_reason.items()]


def _name_some(gpus: Sequence[str]) -> str:
    """Name so few GPUs that their reason has room beside them."""
    if len(gpus) <= MOST_GPUS_NAMED:
        return ", ".join(gpus)
    named = gpus[: MOST_GPUS_NAMED - 1]
    return f"{', '.join(named)} and {len(gpus) - len(named)} more"


def offer_cells(offer: Offer) -> OfferCells:
    """Describe an offer for a table. A star after its provider refers to `footnotes`."""
    provider = f"{offer.provider}*" if offer.needs else offer.provider
    market = offer.market.replace("_", "-") if offer.rented else ""
    return OfferCells(provider, offer.hardware, offer.place, market, rate(offer.usd_per_hour))


def price_source_column(offers: Sequence[Offer]) -> Column:
    """Say where each price is from, and how old it is. If all are from the snapshot, the title says so."""
    if {offer.price_source for offer in offers} == {"snapshot"}:
        return Column("snapshot age", [_price_age(offer) for offer in offers])
    return Column("price is", [_price_source(offer) for offer in offers])


def _price_source(offer: Offer) -> str:
    if offer.price_source in {"live", "free"}:
        return offer.price_source
    return f"{offer.price_source}, {_price_age(offer)}"


def _price_age(offer: Offer) -> str:
    """Say how old a price is. It is dated with a moment, a day or a month."""
    if offer.price_as_of is None:
        return "undated"
    now = datetime.now(UTC)
    if "T" in offer.price_as_of:
        return span((now - datetime.fromisoformat(offer.price_as_of)).total_seconds())
    # A month counts from its first day.
    day = date.fromisoformat(f"{offer.price_as_of}-01"[:10])
    days = (now.date() - day).days
    if days >= 60:
        return counted(days // 30, "month")
    return counted(max(days, 0), "day")


def footnotes(offers: Iterable[Offer]) -> list[str]:
    """Say which providers can't be rented yet, and what each needs."""
    return sorted({f"* {offer.provider} can only be rehearsed now: {offer.needs}." for offer in offers if offer.needs})


class TokenPrice(NamedTuple):
    """The cost of a million trained tokens, and how many there are, in words."""

    usd: str
    tokens: str


def token_price(plan: Plan, offer: Candidate) -> TokenPrice:
    """Word the price on one of a plan's offers. Completions, and rows not read, count at their longest."""
    usd = dollars(offer.usd_per_million_tokens or 0)
    tokens = counted(offer.tokens, "token")
    if plan.method == "grpo" or not plan.train_rows:
        return TokenPrice(f"{usd} or more", f"at most {tokens}")
    return TokenPrice(usd, tokens)
