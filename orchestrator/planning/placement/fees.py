"""What a machine costs beside its price: its disk, its address, its traffic, the store's requests, and rounding.

The rates are list prices for the cheapest regions in the US, without free tiers.
docs/reference/prices.md has their sources.
"""

import math
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from orchestrator.catalog.offer import Offer
from orchestrator.store.tariff import Tariff

GB_IN_GIB = 2**30 / 1e9
HOURS_IN_MONTH = 730

AWS_BETWEEN_REGIONS_USD_PER_GB, AWS_TO_INTERNET_USD_PER_GB = 0.02, 0.09
S3_WRITE_USD, S3_READ_USD = 0.005 / 1000, 0.0004 / 1000
SKYPILOT_GP3_SPEED_USD_PER_MONTH = (3500 - 3000) * 0.005 + (218 - 125) * 0.04
"""SkyPilot asks AWS for more IOPS and throughput than a volume includes."""
SKYPILOT_IMAGE_GIB = 50
"""Of the disk, for SkyPilot's own system image."""

# A report is a heartbeat, the newest logs and metrics, and a list of the controller's records.
REPORTS_PER_HOUR, WRITES_PER_REPORT = 120, 4
READS_PER_HOUR, CONTROLLER_LISTS_PER_HOUR = 1200, 60


class CloudRates(NamedTuple):
    disk_usd_per_gib_month: float = 0
    address_usd_per_hour: float = 0
    egress_usd_per_gb: float = 0


_RATES = {
    "aws": CloudRates(0.08, 0.005, AWS_TO_INTERNET_USD_PER_GB),
    "azure": CloudRates(19.71 / 128, 0.005, 0.0875),
    "gcp": CloudRates(0.10, 0.005, 0.12),
    "machine.dev": CloudRates(0.08),
    "nebius": CloudRates(0.071),
    "runpod": CloudRates(0.10),
    **dict.fromkeys(("lambda", "kubernetes", "slurm", "ssh"), CloudRates()),
}
_DEAREST = CloudRates(*map(max, zip(*_RATES.values(), strict=True)))
_MORE_DISK_GIB = {"aws": 100, "skypilot": SKYPILOT_IMAGE_GIB, "machine.dev": -100}
"""By provider: room for the system's image, or less what the price includes."""


def _rates_of(offer: Offer) -> CloudRates:
    """A go-between's cloud whose rates are unknown counts with the highest, so that a budget holds."""
    return _RATES.get(offer.cloud or offer.provider, _DEAREST if offer.cloud else CloudRates())


def disk_usd_per_hour(offer: Offer, gib: float) -> float:
    gib = max(gib + _MORE_DISK_GIB.get(offer.provider, 0), 0)
    if offer.cloud == "azure":
        gib = 2 ** math.ceil(math.log2(gib))  # It bills the next larger of its sizes.
    usd_per_month = gib * _rates_of(offer).disk_usd_per_gib_month
    if offer.cloud == "aws":
        usd_per_month += SKYPILOT_GP3_SPEED_USD_PER_MONTH
    return offer.nodes * usd_per_month / HOURS_IN_MONTH


def fees_usd_per_hour(offer: Offer, tariff: Tariff) -> float:
    """The addresses, and the requests that the first node can't count: the controller's and the other nodes'."""
    writes = CONTROLLER_LISTS_PER_HOUR + (offer.nodes - 1) * 2 * REPORTS_PER_HOUR
    requests_usd = writes * tariff.write_usd + offer.nodes * READS_PER_HOUR * tariff.read_usd
    return offer.nodes * _rates_of(offer).address_usd_per_hour + requests_usd


def reporting_usd_per_hour(tariff: Tariff) -> float:
    return REPORTS_PER_HOUR * WRITES_PER_REPORT * tariff.write_usd


def transfer_usd_per_gib(offer: Offer, store_url: str | None) -> float:
    """From the machine to the store."""
    if (offer.cloud or offer.provider) == "aws" and _is_on_aws(offer, store_url):
        return _within_aws_usd_per_gib(offer, store_url)
    return _rates_of(offer).egress_usd_per_gb * GB_IN_GIB


def tariff_of(offer: Offer, store_url: str | None) -> Tariff:
    """Without its `result_usd`. Only S3 on AWS is known to bill for requests and downloads."""
    if not offer.rented:
        return Tariff()
    tariff = Tariff(publish_usd_per_gib=_rates_of(offer).egress_usd_per_gb * GB_IN_GIB)
    if not _is_on_aws(offer, store_url):
        return tariff
    leaving_usd_per_gib = AWS_TO_INTERNET_USD_PER_GB * GB_IN_GIB
    is_inside = (offer.cloud or offer.provider) in {"aws", "machine.dev"}
    return tariff.but(
        write_usd=S3_WRITE_USD,
        read_usd=S3_READ_USD,
        receive_usd_per_gib=_within_aws_usd_per_gib(offer, store_url) if is_inside else leaving_usd_per_gib,
        deliver_usd_per_gib=leaving_usd_per_gib,
    )


def _is_on_aws(offer: Offer, store_url: str | None) -> bool:
    """For AWS's own machines, a store that has yet to be chosen is the bucket that `setup aws` would create there."""
    if store_url is None:
        return (offer.cloud or offer.provider) == "aws"
    return store_url.startswith("s3://") and "endpoint" not in _query(store_url)


def _within_aws_usd_per_gib(offer: Offer, store_url: str | None) -> float:
    is_near = store_url is None or _query(store_url).get("region") == offer.region
    return 0 if is_near else AWS_BETWEEN_REGIONS_USD_PER_GB * GB_IN_GIB


def _query(store_url: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(store_url).query))


def billed_s(offer: Offer, held_s: float) -> float:
    """machine.dev bills by the minute, and the others by the second, AWS for a minute at least."""
    if offer.provider == "machine.dev":
        return 60 * math.ceil(held_s / 60)
    return max(held_s, 60) if offer.provider == "aws" else held_s
