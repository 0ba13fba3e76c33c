"""What a machine costs beside its price: its disk, its address, its traffic, the store's requests, and rounding.

An offer may carry its host's rates. Otherwise its provider's class gives them, and S3's are here. Those are list prices
for the cheapest regions in the US, without free tiers. docs/reference/prices.md has their sources.
"""

import math
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from orchestrator.catalog.offer import Offer
from orchestrator.market.facts import cloud_rates, provider_class
from orchestrator.market.provider import CloudRates
from orchestrator.store.records import Tariff

GB_IN_GIB = 2**30 / 1e9
HOURS_IN_MONTH = 730
HOST_RATES = ("disk_usd_per_gib_month", "ingress_usd_per_gb", "egress_usd_per_gb")
"""The fields of `CloudRates` that an offer can have too."""

S3_BETWEEN_REGIONS_USD_PER_GB = 0.02
S3_TO_INTERNET_USD_PER_GB = 0.09
S3_WRITE_USD = 0.005 / 1000
S3_READ_USD = 0.0004 / 1000
S3_STORAGE_USD_PER_GIB_MONTH = 0.023
"""For storage, AWS's GB has 2**30 bytes."""

REPORTS_PER_HOUR = 120
WRITES_PER_REPORT = 3
"""A report is a heartbeat, and the newest logs and metrics."""
READS_PER_HOUR = 1200
"""Of one key that is watched."""
LISTS_PER_HOUR = 60
"""Of the control records, by the controller and by each node."""


class StoragePrice(NamedTuple):
    """What a store charges for what it keeps."""

    usd_per_gib_month: float
    source: str


def storage_price(store_url: str) -> StoragePrice | None:
    """Give a store's price if it is known. The Hub's depends on the plan, and on all else that the account holds."""
    if not _is_s3_on_aws(store_url, CloudRates()):
        return None
    source = f"S3 Standard's list price in us-east-1, ${S3_STORAGE_USD_PER_GIB_MONTH} a GiB"
    return StoragePrice(S3_STORAGE_USD_PER_GIB_MONTH, source)


def disk_usd_per_hour(offer: Offer, gib: float) -> float:
    """Price the disks of all nodes, for a job that asks for `gib` on each."""
    rates = _rates_of(offer)
    billed_gib = max(gib + provider_class(offer.provider).extra_disk_gib, 0)
    if rates.disk_sizes_are_powers_of_two:
        billed_gib = 2 ** math.ceil(math.log2(billed_gib))
    usd_per_month = billed_gib * rates.disk_usd_per_gib_month + rates.disk_base_usd_per_month
    usd_per_month += provider_class(offer.provider).disk_speed_usd_per_month(offer.instance, gib)
    return offer.nodes * usd_per_month / HOURS_IN_MONTH


def fees_usd_per_hour(offer: Offer, tariff: Tariff) -> float:
    """Price the addresses, and the requests that the first node can't count: the controller's and the other nodes'."""
    other_nodes = offer.nodes - 1
    writes = LISTS_PER_HOUR + other_nodes * (REPORTS_PER_HOUR + LISTS_PER_HOUR)
    # The controller watches the heartbeat, and each other node watches the first and the announcements.
    reads = (1 + 2 * other_nodes) * READS_PER_HOUR
    requests_usd = writes * tariff.write_usd + reads * tariff.read_usd
    return offer.nodes * _rates_of(offer).address_usd_per_hour + requests_usd


def reporting_usd_per_hour(tariff: Tariff) -> float:
    """Price the first node's reports to the store, and its watch for the controller's announcements."""
    writes = REPORTS_PER_HOUR * WRITES_PER_REPORT + LISTS_PER_HOUR
    return writes * tariff.write_usd + READS_PER_HOUR * tariff.read_usd


def transfer_usd_per_gib(offer: Offer, store_url: str | None) -> float:
    """Price the data that goes from the machine to the store."""
    rates = _rates_of(offer)
    if rates.is_billed_by_aws and _is_s3_on_aws(store_url, rates):
        return _within_aws_usd_per_gib(offer, store_url)
    return rates.egress_usd_per_gb * GB_IN_GIB


def tariff_of(offer: Offer, store_url: str | None) -> Tariff:
    """Price a machine's traffic, all but `result_usd`. Only S3 on AWS is known to bill for requests and downloads."""
    if not offer.rented:
        return Tariff()
    rates = _rates_of(offer)
    tariff = Tariff(
        publish_usd_per_gib=rates.egress_usd_per_gb * GB_IN_GIB,
        ingress_usd_per_gib=rates.ingress_usd_per_gb * GB_IN_GIB,
    )
    if not _is_s3_on_aws(store_url, rates):
        return tariff
    leaving_usd_per_gib = S3_TO_INTERNET_USD_PER_GB * GB_IN_GIB
    receive_usd_per_gib = _within_aws_usd_per_gib(offer, store_url) if rates.runs_inside_aws else leaving_usd_per_gib
    return tariff.but(
        write_usd=S3_WRITE_USD,
        read_usd=S3_READ_USD,
        receive_usd_per_gib=receive_usd_per_gib,
        deliver_usd_per_gib=leaving_usd_per_gib,
    )


def billed_s(offer: Offer, held_s: float) -> float:
    """Round the time for which a machine is held as its provider does."""
    return provider_class(offer.provider).billed_s(held_s)


def _rates_of(offer: Offer) -> CloudRates:
    rates = cloud_rates(offer.provider, offer.cloud)
    own_rates = {name: getattr(offer, name) for name in HOST_RATES if getattr(offer, name) is not None}
    return replace(rates, **own_rates) if own_rates else rates


def _is_s3_on_aws(store_url: str | None, rates: CloudRates) -> bool:
    # For a machine that AWS bills, a store that has yet to be chosen is the bucket that `setup` would create there.
    if store_url is None:
        return rates.is_billed_by_aws
    return store_url.startswith("s3://") and "endpoint" not in _query(store_url)


def _within_aws_usd_per_gib(offer: Offer, store_url: str | None) -> float:
    if store_url is None or _query(store_url).get("region") == offer.region:
        return 0
    return S3_BETWEEN_REGIONS_USD_PER_GB * GB_IN_GIB


def _query(store_url: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(store_url).query))
