"""What SkyPilot's clouds charge beside a machine's price. docs/reference/prices.md has the sources."""

from dataclasses import replace

from orchestrator.market.provider import CloudRates
from orchestrator_providers.aws import Aws
from orchestrator_providers.skypilot.settings import OWN_CLUSTERS

GP3_SPEED_USD_PER_MONTH = (3500 - 3000) * 0.005 + (218 - 125) * 0.04
"""SkyPilot asks AWS for more IOPS and throughput than a volume includes."""

RATES_BY_CLOUD = {
    "aws": replace(Aws.rates, disk_base_usd_per_month=GP3_SPEED_USD_PER_MONTH),
    "azure": CloudRates(
        disk_usd_per_gib_month=19.71 / 128,
        disk_sizes_are_powers_of_two=True,
        address_usd_per_hour=0.005,
        egress_usd_per_gb=0.0875,
    ),
    "gcp": CloudRates(disk_usd_per_gib_month=0.10, address_usd_per_hour=0.005, egress_usd_per_gb=0.12),
    "nebius": CloudRates(disk_usd_per_gib_month=0.071),
    **dict.fromkeys(("lambda", *OWN_CLUSTERS), CloudRates()),
}
