"""SkyPilot's catalog and the user's own clusters as offers. No I/O."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from orchestrator.catalog.gpus import Gpu, gpu_table, is_gpu
from orchestrator.catalog.offer import CPU, Market, Offer
from orchestrator.convert.skypilot.names import our_gpu
from orchestrator_providers.skypilot.settings import OwnMachine, SkyPilotSettings

PROVIDER = "skypilot"
ON_BOARDS = {"aws", "gcp"}
"""All their A100s and H100s are SXM. Elsewhere, one that does not say so is taken for the slower PCIe card."""


def catalog_offers(cloud: str, catalog: Mapping[str, Any], settings: SkyPilotSettings) -> Iterator[Offer]:
    """Memory comes from our own table, since some of the catalogs give it in the wrong unit."""
    fetched_at = catalog["fetched_at"] and datetime.fromtimestamp(catalog["fetched_at"], UTC)
    for row in catalog["rows"]:
        count, instance, name = float(row["accelerator_count"]), row["instance_type"], row["accelerator_name"]
        is_on_a_board = cloud in ON_BOARDS or "sxm" in str(instance).lower() or str(instance).startswith("Standard_ND")
        if not ((gpu := _gpu(name, is_on_a_board)) and isinstance(instance, str) and count.is_integer()):
            continue
        prices: dict[Market, float] = {"on_demand": row["price"], "spot": catalog["has_spot"] and row["spot_price"]}
        for market in (market for market, usd in prices.items() if (usd or 0) > 0):
            yield Offer.of(
                gpu,
                provider=PROVIDER,
                cloud=cloud,
                instance=f"{instance}+{name}:{count:g}",
                gpu_count=int(count),
                most_nodes=None if catalog["has_clusters"] else 1,
                network_gbit_s=settings.network_gbit_s.get(cloud),
                vcpus=int(row["cpu_count"]) if (row["cpu_count"] or 0) > 0 else None,
                ram_gib=row["memory"] if (row["memory"] or 0) > 0 else None,
                region=row["region"],
                market=market,
                usd_per_hour=prices[market],
                price_source="cached",
                price_as_of=fetched_at.isoformat(timespec="seconds") if fetched_at else None,
                price_reference="SkyPilot's catalog",
            )


def own_offer(machine: OwnMachine, settings: SkyPilotSettings) -> Offer:
    from orchestrator_providers.local.this_machine import cpu_as_gpu

    cloud, _, place = machine.infra.partition("/")
    gpu = _gpu(machine.gpu, is_on_a_board=False) or cpu_as_gpu(machine.cpus, machine.ram)
    return Offer.of(
        gpu,
        provider=PROVIDER,
        cloud=cloud,
        instance=f"{machine.cpus}CPU-{machine.ram:g}GiB" + f"+{machine.gpu}:{machine.gpu_count}" * (gpu.name != CPU),
        gpu_count=0 if gpu.name == CPU else machine.gpu_count,
        most_nodes=machine.nodes,
        network_gbit_s=settings.network_gbit_s.get(cloud),
        vcpus=machine.cpus,
        ram_gib=machine.ram,
        region=place,
        market="on_demand",
        usd_per_hour=machine.usd_per_hour,
        price_source="configured",
    )


def _gpu(name: str, is_on_a_board: bool) -> Gpu | None:
    variants = [gpu for gpu in gpu_table().values() if (known := our_gpu(name)) and is_gpu(known, gpu.variant)]
    return variants[-1 if is_on_a_board else 0] if variants else None
