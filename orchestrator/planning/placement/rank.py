"""Sorts offers into candidates, best first, and rejections with their reasons. No I/O."""

import gc
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from pydantic import computed_field

from orchestrator.base.wording import dollars, rate, span
from orchestrator.catalog.builds import least_driver
from orchestrator.catalog.offer import Offer
from orchestrator.job.spec import Job, Limits, Precision
from orchestrator.market.facts import provider_class
from orchestrator.planning.memory.host import disk_gib
from orchestrator.planning.placement.calibration import stock_of
from orchestrator.planning.placement.duration import Forecast, Forecaster, tariff_for
from orchestrator.planning.placement.fees import (
    HOST_RATES,
    disk_usd_per_hour,
    fees_usd_per_hour,
    reporting_usd_per_hour,
    transfer_usd_per_gib,
)
from orchestrator.planning.placement.fit import Fit, NoFit
from orchestrator.planning.placement.fitting import fit_choices
from orchestrator.planning.placement.workload import Workload
from orchestrator.store.records import Tariff

SOLD_OUT = "stock"
"""The key of a rejection that no setting of the job has caused: the provider has no such machine now."""
NODES = "resources.nodes"
"""The key of a rejection for having too few nodes."""


class Candidate(Offer):
    """An offer that fits a job, with the settings, the time and the cost of running it there."""

    micro_batch: int
    precision: Precision
    required_gib: float
    gpus_used: int = 1
    sharded: bool = False
    activation_checkpointing: bool = False
    vllm: bool = False
    flattened: bool = False
    micro_batch_tokens: int = 0
    recomputed_layers: int = 0
    on_cpu: bool = False
    hours: float
    usd_to_finish: float
    """It includes `disk_usd`, `transfer_usd` and `fees_usd`."""
    disk_usd: float = 0
    transfer_usd: float = 0
    """The machine's traffic with the store, and the result's way to the user and to the Hub."""
    fees_usd: float = 0
    """The machine's address, and the controller's requests to the store."""
    reserve_usd: float = 0
    """What a budget must hold beyond `usd_to_finish`, so that the run could still save if it had to stop."""
    hold_usd: float = 0
    """The most that limits.hold_on_failure adds if the run fails. It is a part of `usd_high` alone."""
    estimate: Literal["predicted", "measured"] = "predicted"
    """Measured if this job has had its steps timed on this hardware."""
    hours_low: float = 0
    hours_high: float = 0
    step_s: float = 0
    spread: float = 1
    """A step may be this many times slower or faster."""
    startup_s: float = 0
    evaluating_s: float = 0
    """Of all the evaluations that are left."""
    tokens: int = 0
    """Those that are left to train on, prompts included and padding not. 0 for a user's own command."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def usd_per_million_tokens(self) -> float | None:
        return 1e6 * self.usd_to_finish / self.tokens if self.tokens else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def usd_low(self) -> float:
        return self.usd_to_finish * self.hours_low / self.hours

    @computed_field  # type: ignore[prop-decorator]
    @property
    def usd_high(self) -> float:
        return self.usd_to_finish * self.hours_high / self.hours + self.hold_usd

    @property
    def needed_usd(self) -> float:
        """The smallest budget in which the run finishes there."""
        return self.usd_to_finish + self.reserve_usd

    @property
    def held_usd_per_hour(self) -> float:
        """All that is billed by time: the machine, its disk and its fees."""
        return self.usd_per_hour + (self.disk_usd + self.fees_usd) / self.hours

    @property
    def average_usd_per_hour(self) -> float:
        """`held_usd_per_hour`, with the predicted traffic spread over the run."""
        return self.held_usd_per_hour + self.transfer_usd / self.hours

    @property
    def fit(self) -> Fit:
        """The settings with which the job runs there."""
        return Fit(*(getattr(self, name) for name in Fit._fields))


class Rejected(Offer):
    """An offer that a job can't use, and why."""

    reason: str
    key: str | None
    """The job key that rules the offer out, `stock`, or null if the job can't run on that hardware."""
    hours: float | None = None
    """Set if it is too slow for the deadline."""
    needed_usd: float | None = None
    """Set if it is too dear for the budget: the smallest one that would do."""


@dataclass(frozen=True)
class Progress:
    """How far a run has come, for placing what is left of it."""

    steps: int = 0
    usd: float = 0
    elapsed_s: float = 0
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    def due(self, limits: Limits) -> datetime | None:
        """Give the time of the run's deadline, if it has one."""
        return limits.due(self.now - timedelta(seconds=self.elapsed_s))

    def left_s(self, limits: Limits) -> float:
        """Give the time until the deadline. It is infinite without one."""
        due = self.due(limits)
        if due is None:
            return math.inf
        return (due - self.now).total_seconds()


class Ranking(NamedTuple):
    """The offers that fit a job, best first, and those that don't."""

    candidates: list[Candidate]
    rejected: list[Rejected]


_SORT_KEYS = {
    "cost": itemgetter("usd_to_finish", "hours", "id"),
    "hourly": itemgetter("usd_per_hour", "hours", "id"),
    "time": itemgetter("hours", "usd_to_finish", "id"),
}
"""By `resources.objective`."""
_DEVICE_FIELDS = ("gpu_variant", "vram_gib", "gpu_count", "tflops", "bandwidth_gb_s")
"""Offers that agree in these fit a job in the same way, unless it is sharded."""
_MARKET_FIELDS = (
    *("ram_gib", "provider", "cloud", "market", "tier", "interruption_rate"),
    *("disk_usd_per_gib_month", "most_disk_gib", "download_mbit_s", "reliability", "cuda"),
)
"""Offers that also agree in these are of one kind: they take the same time, or are rejected for the same reason."""
_PLACE_OF = itemgetter("provider", "cloud", "region", *HOST_RATES)
"""Offers that agree in these pay the same for their traffic."""


def rank(workload: Workload, offers: Iterable[Offer], done: Progress | None = None) -> Ranking:
    """Rank the offers that fit a job by its objective, and say why the others don't.

    With `done`, times and costs are for what is left of the run.
    """
    done = done or Progress()
    ranking = _rank(workload, offers, done)
    if ranking.candidates:
        return ranking
    # A price without a tier may be too low for a secure machine, so it competes with no other. Where there is no
    # other, it is still the best guess at what the job costs.
    tierless = [offer for offer in ranking.rejected if _is_rejected_as_tierless(offer)]
    others = [offer for offer in ranking.rejected if not _is_rejected_as_tierless(offer)]
    any_tier = workload.but(job=workload.job.changed("resources.community", True))
    retried = _rank(any_tier, tierless, done)
    return Ranking(retried.candidates, others + retried.rejected)


def _is_rejected_as_tierless(offer: Rejected) -> bool:
    return offer.key == "resources.community" and offer.tier == "unstated"


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A ranking makes thousands of objects and no cycle. Looking for one would take a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def _rank(workload: Workload, offers: Iterable[Offer], done: Progress) -> Ranking:
    resources = workload.job.resources
    if resources.nodes > 1:
        offers = [offer.times(resources.nodes) for offer in offers]
    # For speed, offers stay plain dictionaries of their fields until they are sorted.
    assessed = list(map(_Assessor(workload, done).assess, offers))
    fitting = [fields for fields in assessed if "reason" not in fields]
    rejected = [fields for fields in assessed if "reason" in fields]
    fitting.sort(key=_SORT_KEYS[resources.objective])
    return Ranking(Candidate.trusted(fitting), Rejected.trusted(rejected))


class _FittingKind(NamedTuple):
    """What all offers of a kind that fits have in common."""

    forecast: Forecast
    disk_usd_per_hour: float
    received_gib: float
    ingress_gib: float
    candidate_fields: dict[str, Any]
    """Every field of a `Candidate`. Those of the single offer and of its price are yet to be replaced."""


class _RejectedKind(NamedTuple):
    """Why no offer of a kind can be used."""

    key: str | None
    reason: str


class _TrafficPrices(NamedTuple):
    """What a machine's traffic costs in one region of one cloud, or on one host."""

    send_usd_per_gib: float
    tariff: Tariff
    fees_usd_per_hour: float
    reporting_usd_per_hour: float
    reserve_usd: float


class _Assessor:
    """Prices or rejects offers for one job.

    Thousands of offers have few kinds of hardware and terms among them, so each kind is worked out once.
    """

    def __init__(self, workload: Workload, done: Progress) -> None:
        job = workload.job
        self._workload = workload
        self._hold_hours = workload.job.limits.hold_s / 3600
        self._is_command = workload.shape is None
        self._spent_usd = done.usd
        self._left_s = done.left_s(job.limits)
        self._max_usd_per_hour = job.limits.max_hourly or math.inf
        self._budget_usd = job.limits.budget or math.inf
        self._forecaster = Forecaster.of(workload, done.steps)
        self._disk_gib = disk_gib(job, workload.shape)
        self._lives = workload.calibration.lives
        self._device_of = itemgetter(*_device_fields(workload))
        self._kind_of = itemgetter(*_kind_fields(workload))
        self._known_gib: dict[object, float] = {}
        self._fits: dict[object, list[Fit] | NoFit] = {}
        self._kinds: dict[object, _FittingKind | _RejectedKind] = {}
        self._traffic_prices: dict[object, _TrafficPrices] = {}

    def assess(self, offer: Offer) -> dict[str, Any]:
        """Give the fields of the offer as a `Candidate` or, with a `reason` among them, as a `Rejected`.

        This runs for every offer, so it is written out in one piece and calls little.
        """
        fields = vars(offer) if type(offer) is Offer else offer.offer_fields()
        kind_key = self._kind_of(fields)
        if self._lives and (fields["id"] in self._lives or stock_of(fields) in self._lives):
            kind_key = fields["id"], kind_key  # Its own rate of losses makes it a kind by itself.
        kind = self._kinds.get(kind_key)
        if kind is None:
            kind = self._kinds[kind_key] = self._assess_kind(offer, fields)
        if not isinstance(kind, _FittingKind):
            return _rejected(fields, *kind)
        price = fields["usd_per_hour"]
        if price > self._max_usd_per_hour:
            least = fields["least_bid_usd_per_hour"] or price
            if least > self._max_usd_per_hour:
                return _rejected(fields, "limits.max_hourly", f"{rate(least)} is above limits.max_hourly")
            price = self._max_usd_per_hour

        place = _PLACE_OF(fields)
        traffic_prices = self._traffic_prices.get(place)
        if traffic_prices is None:
            traffic_prices = self._traffic_prices[place] = self._price_traffic(offer)
        forecast, disk_rate, received_gib, ingress_gib, candidate_fields = kind
        send_usd_per_gib, tariff, fees_rate, reporting_rate, reserve_usd = traffic_prices
        hours = forecast.hours
        transfer_usd = redone_usd = 0.0
        if send_usd_per_gib:
            transfer_usd, redone_usd = self._forecaster.save_costs_usd(forecast, price, send_usd_per_gib)
        transfer_usd += tariff.result_usd + received_gib * tariff.receive_usd_per_gib + hours * reporting_rate
        transfer_usd += ingress_gib * tariff.ingress_usd_per_gib
        held_usd_per_hour = price + disk_rate + fees_rate
        usd_to_finish = forecast.billed_hours * held_usd_per_hour + transfer_usd + redone_usd

        if self._is_command:
            # A command's time is unknown, so its limits must only leave room to start.
            needed_s = forecast.startup_s
            needed_usd = needed_s / 3600 * held_usd_per_hour + transfer_usd + reserve_usd
        else:
            needed_s = 3600 * hours
            needed_usd = usd_to_finish + reserve_usd
        total_usd = self._spent_usd + needed_usd
        if total_usd > self._budget_usd:
            return _rejected(fields, "limits.budget", _too_dear(total_usd, reserve_usd)) | {"needed_usd": total_usd}
        if needed_s > self._left_s:
            return _rejected(fields, "limits.deadline", _too_slow(needed_s, self._left_s), needed_s / 3600)
        if fields["stock"] == "none":
            return _rejected(fields, SOLD_OUT, "it is sold out at the moment")

        candidate = candidate_fields | fields
        candidate["usd_per_hour"] = price
        candidate["usd_to_finish"] = usd_to_finish
        candidate["transfer_usd"] = transfer_usd
        candidate["fees_usd"] = hours * fees_rate
        candidate["reserve_usd"] = reserve_usd
        candidate["hold_usd"] = held_usd_per_hour * self._hold_hours
        return candidate

    def _price_traffic(self, offer: Offer) -> _TrafficPrices:
        tariff = tariff_for(self._workload, offer)
        usd_per_gib = transfer_usd_per_gib(offer, self._workload.store_url)
        last_save_usd = self._forecaster.checkpoint_gib * usd_per_gib
        return _TrafficPrices(
            send_usd_per_gib=usd_per_gib,
            tariff=tariff,
            fees_usd_per_hour=fees_usd_per_hour(offer, tariff),
            reporting_usd_per_hour=reporting_usd_per_hour(tariff),
            reserve_usd=max(last_save_usd - tariff.result_usd, 0),
        )

    def _assess_kind(self, offer: Offer, fields: dict[str, Any]) -> _FittingKind | _RejectedKind:
        """Work out all that does not depend on the offer's price, its stock or the prices of its traffic."""
        job = self._workload.job
        if offer.nodes < job.resources.nodes:
            return _RejectedKind(NODES, _too_few_nodes(offer))
        fits = self._fit_choices(offer, fields)
        unwanted = _unwanted(job, offer)
        if unwanted:
            key, reason = unwanted
            # That the job doesn't fit says more than a setting does, unless the user ruled the GPU out.
            if not isinstance(fits, NoFit) or key == "resources.gpus":
                return _RejectedKind(key, reason)
        if isinstance(fits, NoFit):
            return _RejectedKind(None, fits.reason)
        if offer.most_disk_gib is not None and offer.most_disk_gib < self._disk_gib:
            reason = f"its host has {offer.most_disk_gib:.0f} GiB of disk, and the job asks for {self._disk_gib}"
            return _RejectedKind("resources.disk", reason)
        if offer.cuda is not None:
            needs = {choice: least_driver(offer.compute_capability, vllm=choice.vllm).cuda for choice in fits}
            fits = [choice for choice in fits if needs[choice] <= offer.cuda]
            if not fits:
                reason = f"its host's driver is for CUDA {offer.cuda:g}, and the job needs {min(needs.values()):g}"
                return _RejectedKind(None, reason)

        # On one offer, the settings that finish first are the cheapest too.
        forecasts = {choice: self._forecaster.forecast(offer, choice) for choice in fits}
        fitted = min(fits, key=lambda choice: forecasts[choice].hours)
        forecast = forecasts[fitted]
        disk_rate = disk_usd_per_hour(offer, self._disk_gib)
        candidate_fields = {
            **fields,
            **fitted._asdict(),
            "hours": forecast.hours,
            "usd_to_finish": 0.0,
            "disk_usd": forecast.hours * disk_rate,
            "transfer_usd": 0.0,
            "fees_usd": 0.0,
            "reserve_usd": 0.0,
            "hold_usd": 0.0,
            "estimate": "measured" if forecast.is_measured else "predicted",
            "hours_low": forecast.hours_low,
            "hours_high": forecast.hours_high,
            "step_s": forecast.step_s,
            "spread": forecast.spread,
            "startup_s": forecast.startup_s,
            "evaluating_s": forecast.evaluating_s,
            "tokens": round(self._forecaster.steps_left * self._workload.tokens_per_step),
        }
        received_gib = offer.nodes * self._forecaster.received_gib(forecast)
        ingress_gib = offer.nodes * self._forecaster.ingress_gib(forecast, fitted)
        return _FittingKind(forecast, disk_rate, received_gib, ingress_gib, candidate_fields)

    def _fit_choices(self, offer: Offer, fields: dict[str, Any]) -> list[Fit] | NoFit:
        """Search once for each device. Host memory only rules out sharding, so it is first taken to be ample."""
        device = self._device_of(fields), offer.rented
        if device not in self._fits:
            with_any_host = offer if self._workload.shortfalls else offer.but(ram_gib=None)
            self._fits[device] = fit_choices(self._workload, with_any_host, self._known_gib)
        fits = self._fits[device]
        if isinstance(fits, NoFit) or not any(choice.sharded for choice in fits):
            return fits
        host = device, offer.ram_gib
        if host not in self._fits:
            self._fits[host] = fit_choices(self._workload, offer, self._known_gib)
        return self._fits[host]


def _device_fields(workload: Workload) -> list[str]:
    """Name the fields of an offer that decide how this job fits on it."""
    if workload.shortfalls:
        return [*_DEVICE_FIELDS, "provider", "instance", "ram_gib"]  # A shortfall can rule out one type of host.
    return list(_DEVICE_FIELDS)


def _kind_fields(workload: Workload) -> list[str]:
    """Name the fields of an offer that `_assess_kind` depends on, for this job."""
    resources = workload.job.resources
    names = [*_device_fields(workload), *_MARKET_FIELDS]
    if resources.regions:
        names += ["region", "zone"]
    if resources.cpus:
        names.append("vcpus")
    if resources.nodes > 1:
        names += ["nodes", "most_nodes", "network_gbit_s"]
    return names


def _rejected(fields: dict[str, Any], key: str | None, reason: str, hours: float | None = None) -> dict[str, Any]:
    return {**fields, "reason": reason, "key": key, "hours": hours, "needed_usd": None}


def _too_few_nodes(offer: Offer) -> str:
    if offer.most_nodes == 1:
        return "it is rented one machine at a time, and resources.nodes asks for more"
    return f"it has {offer.most_nodes} nodes, and resources.nodes asks for more"


def _too_dear(total_usd: float, reserve_usd: float) -> str:
    if reserve_usd:
        return f"the run would need, with a last save, about {dollars(total_usd)}, more than limits.budget"
    return f"the run would cost about {dollars(total_usd)}, more than limits.budget"


def _too_slow(needed_s: float, left_s: float) -> str:
    left = f"leaves {span(left_s)}" if left_s > 0 else "has passed"
    return f"it would take about {span(needed_s)}, and limits.deadline {left}"


def _unwanted(job: Job, offer: Offer) -> tuple[str, str] | None:
    """Give the key under `resources` that rules the offer out, and why.

    They all describe what to rent, so `local` is exempt.
    """
    wanted = job.resources
    if not offer.rented:
        return None
    if not wanted.allows_gpu(offer.gpu_variant):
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
        return "resources.community", f"its price {claim} for third-party hosts, and resources.community is false"
    if wanted.regions and not offer.is_within(wanted.regions):
        where = f"{offer.region} is not" if offer.region else "it is not known to be"
        return "resources.regions", f"{where} in resources.regions"
    if wanted.cpus and offer.vcpus is not None and offer.vcpus < wanted.cpus:
        return "resources.cpus", f"it has {offer.vcpus} vCPUs, fewer than resources.cpus"
    if wanted.ram and offer.ram_gib is not None and offer.ram_gib < wanted.ram:
        return "resources.ram", f"it has {offer.ram_gib:g} GiB of RAM, less than resources.ram"
    return None
