"""Sorts offers into candidates, best first, and rejections with their reasons. No I/O."""

import gc
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from pydantic import computed_field

from orchestrator.base.wording import dollars, rate, span
from orchestrator.catalog.gpus import is_gpu
from orchestrator.catalog.offer import Offer
from orchestrator.job.spec import Job, Limits, Precision
from orchestrator.market.facts import provider_class
from orchestrator.planning.memory.host import disk_gib
from orchestrator.planning.placement.duration import Forecast, Forecaster, tariff_for
from orchestrator.planning.placement.fees import (
    disk_usd_per_hour,
    fees_usd_per_hour,
    reporting_usd_per_hour,
    transfer_usd_per_gib,
)
from orchestrator.planning.placement.fit import Fit, fit
from orchestrator.planning.placement.workload import Workload
from orchestrator.store.tariff import Tariff

SOLD_OUT = "stock"
NODES = "resources.nodes"


class Candidate(Offer):
    micro_batch: int
    precision: Precision
    required_gib: float
    gpus_used: int = 1
    sharded: bool = False
    activation_checkpointing: bool = False
    hours: float
    usd_to_finish: float
    """With `disk_usd`, `transfer_usd` and `fees_usd`."""
    disk_usd: float = 0
    transfer_usd: float = 0
    """The machine's traffic with the store, and the result's way to the user and to the Hub."""
    fees_usd: float = 0
    """The machine's address, and the controller's requests to the store."""
    reserve_usd: float = 0
    """What a budget must hold beyond `usd_to_finish`, so that the run could still save if it had to stop."""
    estimate: Literal["predicted", "measured"] = "predicted"
    """Measured if this job has had its steps timed on this hardware."""
    hours_low: float = 0
    hours_high: float = 0
    step_s: float = 0
    spread: float = 1
    """A step may be this many times slower or faster."""
    startup_s: float = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def usd_low(self) -> float:
        return self.usd_to_finish * self.hours_low / self.hours

    @computed_field  # type: ignore[prop-decorator]
    @property
    def usd_high(self) -> float:
        return self.usd_to_finish * self.hours_high / self.hours

    @property
    def needed_usd(self) -> float:
        """The smallest budget in which it finishes."""
        return self.usd_to_finish + self.reserve_usd

    @property
    def held_usd_per_hour(self) -> float:
        """All that is billed by time."""
        return self.usd_per_hour + (self.disk_usd + self.fees_usd) / self.hours

    @property
    def average_usd_per_hour(self) -> float:
        """That, with the predicted traffic spread over the run."""
        return self.held_usd_per_hour + self.transfer_usd / self.hours

    @property
    def fit(self) -> Fit:
        return Fit(*(getattr(self, name) for name in Fit._fields))


class Rejected(Offer):
    reason: str
    key: str | None
    """The job key that rules the offer out, `stock`, or null if the job can't run on that hardware."""
    hours: float | None = None
    """Set if it is too slow for the deadline."""


@dataclass(frozen=True)
class Progress:
    """How far a run has come, for placing what is left of it."""

    steps: int = 0
    usd: float = 0
    elapsed_s: float = 0
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    def due(self, limits: Limits) -> datetime | None:
        return limits.due(self.now - timedelta(seconds=self.elapsed_s))

    def left_s(self, limits: Limits) -> float:
        return (due - self.now).total_seconds() if (due := self.due(limits)) else math.inf


class Ranking(NamedTuple):
    candidates: list[Candidate]
    rejected: list[Rejected]


_ORDER = {
    "cost": itemgetter("usd_to_finish", "hours", "id"),
    "hourly": itemgetter("usd_per_hour", "hours", "id"),
    "time": itemgetter("hours", "usd_to_finish", "id"),
}
_DEVICE = ("gpu_variant", "vram_gib", "gpu_count", "ram_gib", "tflops", "bandwidth_gb_s")
_KIND = (*_DEVICE, "provider", "cloud", "market", "tier", "interruption_rate")
_CLUSTER = ("nodes", "most_nodes", "network_gbit_s")


def rank(workload: Workload, offers: Iterable[Offer], done: Progress | None = None) -> Ranking:
    ranking = _rank(workload, offers, done or Progress())
    if ranking.candidates:
        return ranking
    # A price without a tier may be too low for a secure machine, so it competes with no other. Where there is no
    # other, it is still the best guess at what the job costs.
    doubtful = [each for each in ranking.rejected if each.key == "resources.community" and each.tier == "unstated"]
    retried = _rank(workload.but(job=workload.job.changed("resources.community", True)), doubtful, done or Progress())
    others = [each for each in ranking.rejected if (each.key, each.tier) != ("resources.community", "unstated")]
    return Ranking(retried.candidates, others + retried.rejected)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A ranking makes thousands of objects and no cycle. Looking for one would take a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def _rank(workload: Workload, offers: Iterable[Offer], done: Progress) -> Ranking:
    if (nodes := workload.job.resources.nodes) > 1:
        offers = [offer.times(nodes) for offer in offers]
    verdicts = list(map(_Judge(workload, done).judge, offers))
    fitting = sorted((each for each in verdicts if "reason" not in each), key=_ORDER[workload.job.resources.objective])
    return Ranking(Candidate.trusted(fitting), Rejected.trusted(each for each in verdicts if "reason" in each))


class _Fitting(NamedTuple):
    forecast: Forecast
    disk_usd_per_hour: float
    received_gib: float
    fields: dict[str, Any]


class _Traffic(NamedTuple):
    """Its prices in one place."""

    send_usd_per_gib: float
    tariff: Tariff
    fees_usd_per_hour: float
    reporting_usd_per_hour: float
    reserve_usd: float


class _Judge:
    """Thousands of offers have few kinds of hardware and terms among them, and each kind is worked out once."""

    def __init__(self, workload: Workload, done: Progress) -> None:
        job, wanted = workload.job, workload.job.resources
        self._workload, self._spent_usd, self._left_s = workload, done.usd, done.left_s(job.limits)
        self._max_hourly, self._budget = job.limits.max_hourly or math.inf, job.limits.budget or math.inf
        self._forecaster, self._disk_gib = Forecaster.of(workload, done.steps), disk_gib(job, workload.shape)
        self._is_command, self._tried = workload.shape is None, workload.experience.exposure
        of_the_host = ("provider", "instance") * bool(workload.shortfalls)
        more = ("region", "zone") * bool(wanted.regions) + ("vcpus",) * bool(wanted.cpus)
        more += _CLUSTER * (wanted.nodes > 1)
        self._device_of = itemgetter(*[*_DEVICE, *of_the_host])
        self._kind_of = itemgetter(*[*_KIND, *of_the_host, *more])
        self._fit = partial(fit, job, workload.shape, shortfalls=workload.shortfalls, known_gib={})
        self._fits: dict[object, Fit | str] = {}
        self._kinds: dict[object, _Fitting | tuple[str | None, str]] = {}
        self._traffic: dict[object, _Traffic] = {}

    def judge(self, offer: Offer) -> dict[str, Any]:
        """The fields of a `Candidate` or of a `Rejected`."""
        keys = vars(offer) if type(offer) is Offer else offer.offer_keys()
        kind = (keys["id"], self._kind_of(keys)) if keys["id"] in self._tried else self._kind_of(keys)
        if (verdict := self._kinds.get(kind)) is None:
            verdict = self._kinds[kind] = self._of_its_kind(offer, keys)
        if not isinstance(verdict, _Fitting):
            return _rejected(keys, *verdict)
        (found, disk_rate, received_gib, fields), price = verdict, keys["usd_per_hour"]
        if price > self._max_hourly:
            return _rejected(keys, "limits.max_hourly", f"{rate(price)} is above limits.max_hourly")
        place = keys["cloud"] or keys["provider"], keys["region"]
        if (traffic := self._traffic.get(place)) is None:
            traffic = self._traffic[place] = self._traffic_of(offer)
        usd_per_gib, tariff, fees_rate, reporting_rate, reserve_usd = traffic
        transfer_usd, redone_usd = self._forecaster.saving_usd(found, price, usd_per_gib) if usd_per_gib else (0.0, 0.0)
        transfer_usd += tariff.result_usd + received_gib * tariff.receive_usd_per_gib + found.hours * reporting_rate
        held_rate = price + disk_rate + fees_rate
        usd = found.billed_hours * held_rate + transfer_usd + redone_usd
        least_s, least_usd = 3600 * found.hours, usd + reserve_usd
        # A command's time is unknown, so its limits must only leave room to start.
        if self._is_command:
            least_s, least_usd = found.startup_s, found.startup_s / 3600 * held_rate + transfer_usd + reserve_usd
        if (total := self._spent_usd + least_usd) > self._budget:
            need = "need, with a last save," if reserve_usd else "cost"
            return _rejected(
                keys, "limits.budget", f"the run would {need} about {dollars(total)}, more than limits.budget"
            )
        if least_s > self._left_s:
            return _rejected(keys, "limits.deadline", _too_slow(least_s, self._left_s), least_s / 3600)
        if keys["stock"] == "none":
            return _rejected(keys, SOLD_OUT, "it is sold out at the moment")
        fields = fields | keys
        fields["usd_to_finish"], fields["transfer_usd"], fields["fees_usd"] = usd, transfer_usd, found.hours * fees_rate
        fields["reserve_usd"] = reserve_usd
        return fields

    def _traffic_of(self, offer: Offer) -> _Traffic:
        tariff = tariff_for(self._workload, offer)
        usd_per_gib = transfer_usd_per_gib(offer, self._workload.store_url)
        reserve_usd = max(self._forecaster.size_gib * usd_per_gib - tariff.result_usd, 0)
        return _Traffic(
            usd_per_gib, tariff, fees_usd_per_hour(offer, tariff), reporting_usd_per_hour(tariff), reserve_usd
        )

    def _of_its_kind(self, offer: Offer, keys: dict[str, Any]) -> _Fitting | tuple[str | None, str]:
        if offer.nodes < self._workload.job.resources.nodes:
            most = f"it has {offer.most_nodes} nodes" if offer.most_nodes != 1 else "it is rented one machine at a time"
            return NODES, f"{most}, and resources.nodes asks for more"
        if (fitted := self._fits.get(device := self._device_of(keys))) is None:
            fitted = self._fits[device] = self._fit(offer)
        unwanted = _unwanted(self._workload.job, offer)
        if isinstance(fitted, str):
            # That the job doesn't fit says more than a setting does, unless the user ruled the GPU out.
            return unwanted if unwanted and unwanted[0] == "resources.gpus" else (None, fitted)
        if unwanted:
            return unwanted
        found, disk_rate = self._forecaster.forecast(offer, fitted), disk_usd_per_hour(offer, self._disk_gib)
        fields = {
            **keys,
            **fitted._asdict(),
            "hours": found.hours,
            "usd_to_finish": 0.0,
            "disk_usd": found.hours * disk_rate,
            "transfer_usd": 0.0,
            "fees_usd": 0.0,
            "reserve_usd": 0.0,
            "estimate": "measured" if found.is_measured else "predicted",
            "hours_low": found.hours_low,
            "hours_high": found.hours_high,
            "step_s": found.step_s,
            "spread": found.spread,
            "startup_s": found.startup_s,
        }
        return _Fitting(found, disk_rate, offer.nodes * self._forecaster.received_gib(found), fields)


def _rejected(keys: dict[str, Any], key: str | None, reason: str, hours: float | None = None) -> dict[str, Any]:
    return {**keys, "reason": reason, "key": key, "hours": hours}


def _too_slow(needed_s: float, left_s: float) -> str:
    left = f"leaves {span(left_s)}" if left_s > 0 else "has passed"
    return f"it would take about {span(needed_s)}, and limits.deadline {left}"


def _unwanted(job: Job, offer: Offer) -> tuple[str, str] | None:
    """The key that rules the offer out, and why. They all describe what to rent, so `local` is exempt."""
    wanted = job.resources
    if not offer.rented:
        return None
    if wanted.gpus and not any(is_gpu(name, offer.gpu_variant) for name in wanted.gpus):
        return "resources.gpus", "it is not in resources.gpus"
    if wanted.providers and offer.provider not in wanted.providers:
        return "resources.providers", f"{offer.provider} is not in resources.providers"
    if wanted.vram and offer.vram_gib < wanted.vram:
        return "resources.vram", f"it has {offer.vram_gib:.1f} GiB usable, less than resources.vram"
    why_no_spot = provider_class(offer.provider).why_no_spot
    if wanted.market == "spot" and why_no_spot:
        return "resources.market", f"{why_no_spot}, and resources.market is spot"
    if wanted.market not in {"any", offer.market}:
        return "resources.market", f"it is {offer.market}, and resources.market is {wanted.market}"
    if offer.tier in {"community", "unstated"} and not wanted.community:
        claim = "is" if offer.tier == "community" else "may be"
        return (
            "resources.community",
            f"its price {claim} for third-party hosts, and resources.community is false",
        )
    if wanted.regions and not offer.is_within(wanted.regions):
        where = f"{offer.region} is not" if offer.region else "it is not known to be"
        return "resources.regions", f"{where} in resources.regions"
    if wanted.cpus and offer.vcpus is not None and offer.vcpus < wanted.cpus:
        return "resources.cpus", f"it has {offer.vcpus} vCPUs, fewer than resources.cpus"
    if wanted.ram and offer.ram_gib is not None and offer.ram_gib < wanted.ram:
        return "resources.ram", f"it has {offer.ram_gib:g} GiB of RAM, less than resources.ram"
    return None
