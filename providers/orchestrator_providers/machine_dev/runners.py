"""The runners that machine.dev sells, what the user says they cost, and the label that asks for one."""

import re
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from orchestrator.base.wording import listed
from orchestrator.catalog.gpus import gpu_table
from orchestrator.catalog.offer import Market, Offer, Offers
from orchestrator.job.spec import Section
from orchestrator.job.values import DollarsPerHour, Line, Positive, Url, one_of, several
from orchestrator.market.provider import Fault, LaunchRequest, ProviderError
from orchestrator_providers.booting import METADATA_URL
from orchestrator_providers.snapshot import snapshot_offers

Runner = Literal["T4", "L4", "A10G", "L40S"]
REPOSITORY = r"^[A-Za-z0-9][\w-]*/[\w.-]*\w[\w.-]*$"
INCLUDED_DISK_GB = 100

# Runners are AWS instances. Only the T4 with 4 vCPUs has been seen; the others follow AWS's sizes.
_RAM_GIB_PER_CPU = {"T4": 4, "L4": 4, "A10G": 4, "L40S": 8}
_AWS_REGION = re.compile(r"[a-z]{2}-(central|(north|south)?(east|west)|north|south)-\d")


def _digits_as_number(value: Any) -> Any:
    return int(value) if str(value).isdecimal() else value


class Rate(Section):
    """What the user says that one kind of runner costs."""

    gpu: Annotated[Runner, one_of(Runner)]
    market: Annotated[Market, one_of(Market)]
    usd_per_hour: DollarsPerHour
    cpus: Annotated[Literal[4, 8, 16], BeforeValidator(_digits_as_number)] = 4
    as_of: date | None = None


class MachineDevSettings(Section):
    """providers.machine.dev in config.yaml."""

    repository: str | None = Field(None, pattern=REPOSITORY)
    ref: Line | None = None
    """Default: the repository's default branch."""
    rates: tuple[Rate, ...] = ()
    public: bool = False
    """Whether the repository may be a public one."""
    shared_secrets: Annotated[tuple[Line, ...], several()] = ()
    """Other secrets of the repository that runners may be sent."""
    endpoint: Url = "https://api.github.com"
    metadata_url: Url = METADATA_URL
    poll_s: Positive = 3


def runner_offers(rates: tuple[Rate, ...]) -> Offers:
    """Offer the runners that have a rate of the user's, or a published one. A note names the others."""
    offers = {offer.id: offer for offer in snapshot_offers(__package__)}
    for rate in rates:
        ram_gib = rate.cpus * _RAM_GIB_PER_CPU[rate.gpu]
        offer = Offer.of(
            gpu_table()[rate.gpu],
            provider="machine.dev",
            instance=f"gpu={rate.gpu.lower()}/cpu={rate.cpus}/ram={ram_gib}",
            gpu_count=1,
            vcpus=rate.cpus,
            ram_gib=ram_gib,
            region="any",
            market=rate.market,
            usd_per_hour=rate.usd_per_hour,
            price_source="configured",
            price_as_of=rate.as_of.isoformat() if rate.as_of else None,
            price_reference="config.yaml",
        )
        offers[offer.id] = offer
    unpriced = [gpu for gpu in _RAM_GIB_PER_CPU if all(offer.gpu != gpu for offer in offers.values())]
    notes = []
    if unpriced:
        notes.append(f"machine.dev also sells the {listed(unpriced, 'and')}, at rates that you can add to config.yaml.")
    return Offers(offers=tuple(offers.values()), notes=tuple(notes))


def runner_label(request: LaunchRequest, runner_id: str) -> str:
    """Write the label that asks for a runner. The id keeps a job from taking one that was started for another."""
    parts = [
        f"id={runner_id}",
        *request.offer.instance.split("/"),
        "architecture=x64",
        f"tenancy={request.offer.market}",
    ]
    if request.regions:
        # The job's list may also name other providers' places. A zone stands for its region.
        matches = [_AWS_REGION.match(place.lower()) for place in request.regions]
        regions = dict.fromkeys(match[0] for match in matches if match)
        if not regions:
            raise ProviderError(Fault.UNSUPPORTED, "machine.dev runs in AWS regions, and resources.regions names none")
        parts.append(f"regions={','.join(regions)}")
    if request.disk_gib > INCLUDED_DISK_GB:
        parts.append(f"disk_size={request.disk_gib}")
    for part in parts:
        if not re.fullmatch(r"[a-z_]+=[a-z0-9_,-]+", part):
            raise ProviderError(Fault.OUR_BUG, f"{part!r} can't be part of a runner label")
    return "/".join(["machine", *parts])
