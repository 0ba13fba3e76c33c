"""EC2's prices: from its APIs with credentials, and from its public feeds without."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from orchestrator.base.concurrency import at_once
from orchestrator.catalog.gpus import gpu_table
from orchestrator.catalog.offer import Offer, Offers
from orchestrator.market.prices import TIME_LIMIT_S
from orchestrator.market.provider import Fault, ProviderError
from orchestrator.store.records import utc_now
from orchestrator_providers.aws.client import Clients, aws_errors
from orchestrator_providers.http import Service
from orchestrator_providers.snapshot import snapshot_offers

# The middle of each of the Spot Advisor's bands: under 5%, to 10%, to 15%, to 20%, and above.
_INTERRUPTION_RATES = (0.025, 0.075, 0.125, 0.175, 0.25)
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}

Prices = dict[tuple[str, str | None], float]
"""By instance type and zone."""


def live_offers(clients: Clients) -> Offers:
    """A region or a source that fails is named, and the rest is used."""
    settings, snapshot = clients.settings, snapshot_offers(__package__)
    types = {offer.instance: offer for offer in snapshot}
    with aws_errors():
        keyed = clients.has_credentials()
    calls: dict[tuple[str, str], Callable[[], Any]] = {
        ("interruption rates", ""): partial(_feed, settings.advisor_feed)
    }
    if keyed:
        calls |= {("spot prices", region): partial(_spot, clients, region, list(types)) for region in settings.regions}
        calls |= {
            ("on-demand prices", region): partial(_on_demand, clients, region, list(types))
            for region in settings.regions
        }
    else:
        calls["spot prices", ""] = partial(_feed, settings.spot_feed)
    answers = at_once(calls, TIME_LIMIT_S - 3)
    failures = {key: answer for key, answer in answers.items() if isinstance(answer, Exception)}
    if all(key in failures for key in calls if key[0] == "spot prices"):
        raise next(error for key, error in failures.items() if key[0] == "spot prices")
    found = {key: answer for key, answer in answers.items() if key not in failures}
    offers: list[Offer] = []
    for region in settings.regions:
        spot: Any = (
            found.get(("spot prices", region), {}) if keyed else _spot_from_feed(found["spot prices", ""], region)
        )
        for (instance, zone), usd in spot.items():
            if instance in types:
                rate = _interruption_rate(found.get(("interruption rates", "")), region, instance)
                offers.append(_offer(types[instance], region, zone, "spot", usd).but(interruption_rate=rate))
        on_demand: Any = found.get(("on-demand prices", region))
        if not on_demand:
            offers += [each for each in snapshot if (each.region, each.market) == (region, "on_demand")]
            continue
        # A zone that has a spot price for a type sells that type. One offer for each lets a launch move on.
        for (instance, _), usd in on_demand.items():
            zones = [zone for kind, zone in spot if kind == instance] or [None]
            offers += [_offer(types[instance], region, zone, "on_demand", usd) for zone in zones]
    notes = (
        f"aws gave no {what}{f' for {region}' if region else ''}: {error}" for (what, region), error in failures.items()
    )
    return Offers(offers=tuple(offers), notes=tuple(notes))


def _offer(kind: Offer, region: str, zone: str | None, market: str, usd: float) -> Offer:
    return Offer.of(
        gpu_table()[kind.gpu_variant],
        **{name: getattr(kind, name) for name in ("provider", "instance", "gpu_count", "vcpus", "ram_gib")},
        region=region,
        zone=zone,
        market=market,
        usd_per_hour=usd,
        price_source="live",
        price_as_of=utc_now().isoformat(timespec="seconds"),
    )


def _spot(clients: Clients, region: str, types: list[str]) -> Prices:
    query = {"InstanceTypes": types, "ProductDescriptions": ["Linux/UNIX"], "StartTime": utc_now()}
    with aws_errors():
        history = list(clients.pages("ec2", region, "describe_spot_price_history", "SpotPriceHistory", **query))
    history.sort(key=lambda entry: entry["Timestamp"])
    return {(entry["InstanceType"], entry["AvailabilityZone"]): float(entry["SpotPrice"]) for entry in history}


def _on_demand(clients: Clients, region: str, types: list[str]) -> Prices:
    terms = [
        {"Type": "TERM_MATCH", "Field": field, "Value": value}
        for field, value in (_PLAIN_LINUX | {"regionCode": region}).items()
    ]
    terms.append({"Type": "ANY_OF", "Field": "instanceType", "Value": ",".join(types)})
    with aws_errors():
        products = list(
            clients.pages("pricing", "us-east-1", "get_products", "PriceList", ServiceCode="AmazonEC2", Filters=terms)
        )
    prices: Prices = {}
    for product in map(json.loads, products):
        instance = product["product"]["attributes"]["instanceType"]
        # Reserved capacity is listed at $0 beside the real rate.
        if instance in types and (usd := max(_hourly_rates(product), default=0)):
            prices[instance, None] = max(usd, prices.get((instance, None), 0))
    return prices


def _hourly_rates(product: dict[str, Any]) -> Iterator[float]:
    for term in product["terms"].get("OnDemand", {}).values():
        for dimension in term["priceDimensions"].values():
            yield float(dimension["pricePerUnit"].get("USD", 0))


def _feed(url: str) -> Any:
    feed = Service(
        "AWS's public feed",
        "",
        {},
        lambda reply: ProviderError(Fault.TRANSIENT, f"its feed answered {reply.status_code}"),
    )
    with feed.client:
        return feed.json("GET", url)


def _spot_from_feed(feed: Any, region: str) -> Prices:
    prices: Prices = {}
    families = (
        family for each in feed["config"]["regions"] if each["region"] == region for family in each["instanceTypes"]
    )
    for size in (size for family in families for size in family["sizes"]):
        for column in size["valueColumns"]:
            with suppress(ValueError):  # such as N/A*
                if column["name"] == "linux":
                    prices[size["size"], None] = float(column["prices"]["USD"])
    return prices


def _interruption_rate(advisor: Any, region: str, instance: str) -> float | None:
    with suppress(LookupError, TypeError):
        return _INTERRUPTION_RATES[int(advisor["spot_advisor"][region]["Linux"][instance]["r"])]
    return None
