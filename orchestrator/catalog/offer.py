"""One machine that can be had at one price."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.gpus import Gpu

LOCAL = "local"
CPU = "CPU"

Market = Literal["spot", "on_demand"]


class Offer(Frozen):
    id: str
    provider: str
    cloud: str | None = None
    """Whose machine it is, if the provider is a go-between."""
    instance: str
    gpu: str
    gpu_variant: str
    gpu_count: int
    """In each node."""
    nodes: int = 1
    most_nodes: int | None = 1
    """How many such machines can be had as one cluster. Null for any number."""
    network_gbit_s: float | None = None
    """Between them."""
    vram_gib: float
    """Usable memory of one GPU, or of the host when `gpu` is `CPU`."""
    compute_capability: float
    tflops: float
    bandwidth_gb_s: float
    vcpus: int | None = None
    ram_gib: float | None = None
    region: str | None = None
    """`any` if the buyer chooses it, and null if the price does not say."""
    zone: str | None = None
    tier: Literal["secure", "community", "unstated"] | None = None
    market: Market
    usd_per_hour: float
    """For the whole machine, or all nodes."""
    price_source: Literal["live", "cached", "snapshot", "configured", "free"]
    price_as_of: str | None = None
    """An ISO time, date or month, or null if the source gives none."""
    price_reference: str | None = None
    stock: Literal["none", "low", "medium", "high"] | None = None
    """The provider's hint, if it gives one."""
    interruption_rate: float | None = None
    """The share of such spot machines that the provider says it took back in the last month."""
    needs: str | None = None
    """Why this offer can't be launched now, such as an account that is not set up."""

    @classmethod
    def of(cls, gpu: Gpu, **terms: Any) -> Self:
        """An offer for a GPU from the table. Its id is made of what tells it from the others."""
        parts = (terms.get(key) for key in ("provider", "cloud", "instance", "region", "zone", "tier", "market"))
        return cls(
            id=":".join(part for part in parts if part).replace(" ", "-"),
            gpu=gpu.name,
            gpu_variant=gpu.variant,
            vram_gib=round(gpu.vram_gib, 2),
            compute_capability=gpu.compute_capability,
            tflops=gpu.tflops,
            bandwidth_gb_s=gpu.bandwidth_gb_s,
            **terms,
        )

    @property
    def rented(self) -> bool:
        return self.provider != LOCAL

    @property
    def seller(self) -> tuple[str, str | None]:
        """One account pays for all its offers."""
        return self.provider, self.cloud

    @property
    def pool(self) -> tuple[str | None, ...]:
        """Offers in one pool tend to be taken away together."""
        return (self.cloud or self.provider, self.region, self.zone, self.tier, self.market)

    @property
    def hardware(self) -> str:
        each = f"{self.gpu_count}x {self.gpu_variant}" if self.gpu_count > 1 else self.gpu_variant
        return f"{self.nodes} nodes of {each}" if self.nodes > 1 else each

    @property
    def place(self) -> str:
        if self.cloud:
            return "/".join(filter(None, (self.cloud, self.region, self.zone)))
        if self.tier:
            return "tier unstated" if self.tier == "unstated" else self.tier
        return "any region" if self.region == "any" else self.zone or self.region or ""

    @property
    def label(self) -> str:
        if not self.rented:
            return f"this machine's {self.gpu}"
        where = f" ({self.place})" if self.place else ""
        return f"{self.provider} {self.hardware} {self.market.replace('_', '-')}{where}"

    def is_within(self, places: Iterable[str]) -> bool:
        """Whether it is in one of these clouds, regions or zones. One that names no region is not known to be."""
        own = {each.casefold() for each in (self.cloud, self.region, self.zone) if each}
        return self.region == "any" or any(place.casefold() in own for place in places)

    def times(self, nodes: int) -> Self:
        """A cluster of such machines, or the offer as it is if there is none."""
        if nodes == self.nodes or nodes > (self.most_nodes or nodes):
            return self
        return self.but(nodes=nodes, usd_per_hour=self.usd_per_hour * nodes / self.nodes)

    def offer_keys(self) -> dict[str, Any]:
        """The offer's own fields, for the models that add to them."""
        return {name: getattr(self, name) for name in Offer.model_fields}


def quota_family(instance: str, market: str) -> str:
    """An AWS quota counts the vCPUs of all instance types with one first letter. On spot, P5 has its own."""
    return "p5" if market == "spot" and instance.startswith("p5") else instance[:1]


class Offers(Frozen):
    offers: tuple[Offer, ...] = ()
    notes: tuple[str, ...] = ()
    """What a reader of the list should know, such as a GPU that is sold but has no published price."""
    unreachable: tuple[str, ...] = ()
    """The providers that did not answer, or for only some of their clouds."""
