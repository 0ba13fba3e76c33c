"""How long a job would hold a machine, and what it would cost there."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.catalog.offer import Offer
from orchestrator.job.times import Interval
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.host import STORED_BYTES, checkpoint_gib, result_gib
from orchestrator.planning.placement.experience import Pace, hardware_of
from orchestrator.planning.placement.fees import billed_s, tariff_of, transfer_usd_per_gib
from orchestrator.planning.placement.fit import Fit
from orchestrator.planning.placement.speed import spread, step_seconds
from orchestrator.planning.placement.workload import Workload
from orchestrator.store.saving import SaveTerms, best_interval_s, predicted_pause_s
from orchestrator.store.tariff import Tariff

# Priors, until a run has measured them.
BOOT_S = 300
LOCAL_BOOT_S = 20
STARTUP_SPREAD = 1.5
DOWNLOAD_BYTES_PER_S = 100e6
SPOT_LOSSES_PER_HOUR = 0.1
ON_DEMAND_LOSSES_PER_HOUR = 0.01
MIDDLE_RATE = 0.125
"""A published interruption rate scales the prior. This one, the middle of AWS's five bands, leaves it as it is."""
COMMAND_HOURS = 1.0
"""Nothing is known of a user's own command, so offers are compared over this time."""


class Forecast(NamedTuple):
    """All that does not depend on the price, so that a lower one can never make an offer look slower."""

    hours: float
    hours_low: float
    hours_high: float
    billed_hours: float
    startup_s: float
    step_s: float = 0
    spread: float = 1
    is_measured: bool = False
    training_s: float = 0
    losses_per_hour: float = 0
    interval_s: float = math.inf
    """Between saves, where they cost no transfer."""


@dataclass(frozen=True)
class Forecaster:
    """For what is left of one run."""

    workload: Workload
    steps: int
    size_gib: float
    """Of a checkpoint."""
    pause_s: float
    saves_by_itself: bool
    _paces: dict[object, tuple[Pace, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, workload: Workload, steps_done: int = 0) -> "Forecaster":
        size_gib = checkpoint_gib(workload.job, workload.shape) if workload.shape else workload.checkpoint_gib
        steps = max(workload.total_steps - steps_done, 0)
        return cls(workload, steps, size_gib, predicted_pause_s(size_gib), workload.job.checkpoint.every == Interval())

    def prior_step_s(self, shape: Shape, offer: Offer, fit: Fit) -> float:
        return step_seconds(self.workload.job, shape, self.workload.tokens_per_example, offer, fit)

    def prior_startup_s(self, shape: Shape, offer: Offer, *, restores: bool) -> float:
        if not offer.rented:
            return LOCAL_BOOT_S
        return BOOT_S + (2 * shape.parameters + restores * self.size_gib * 2**30) / DOWNLOAD_BYTES_PER_S

    def forecast(self, offer: Offer, fit: Fit) -> Forecast:
        """Start-up, steps and saves, and on spot the expected start-ups and redone work after losses."""
        workload, every = self.workload, self.workload.job.checkpoint.every
        if (shape := workload.shape) is None:
            return Forecast(COMMAND_HOURS, COMMAND_HOURS, COMMAND_HOURS, COMMAND_HOURS, BOOT_S * offer.rented)
        device = (offer.gpu_variant, offer.tflops, offer.bandwidth_gb_s, offer.network_gbit_s, fit)
        if (known := self._paces.get(device)) is None:
            pace = workload.calibration.pace(hardware_of(offer, fit.gpus_used), spread(workload.job))
            known = self._paces[device] = pace, pace.ratio * self.prior_step_s(shape, offer, fit)
        (pace, step_s), ratio = known, workload.calibration.startup_ratio(offer)
        restart_s = ratio * self.prior_startup_s(shape, offer, restores=True)
        startup_s = ratio * self.prior_startup_s(shape, offer, restores=self.steps < workload.total_steps)
        save_s, losses = self.pause_s, losses_per_hour(workload, offer)
        interval_s = every.steps * step_s if every.steps else every.seconds or best_interval_s(save_s, losses)
        losses *= offer.market == "spot"
        # A measured pace has the saves in it.
        training_s, with_saves = self.steps * step_s, 1 if pace.is_measured else 1 + save_s / interval_s
        redoing = 1 + losses / 3600 * (restart_s + min(interval_s, training_s) / 2)
        starting, training = startup_s * redoing / 3600, training_s * with_saves * redoing / 3600
        return Forecast(
            hours=(hours := starting + training),
            hours_low=starting / STARTUP_SPREAD + training / pace.spread,
            hours_high=starting * STARTUP_SPREAD + training * pace.spread,
            billed_hours=billed_s(offer, 3600 * hours) / 3600,
            startup_s=startup_s,
            step_s=step_s,
            spread=pace.spread,
            is_measured=pace.is_measured,
            training_s=training_s,
            losses_per_hour=losses,
            interval_s=interval_s,
        )

    def saving_usd(self, found: Forecast, usd_per_hour: float, usd_per_gib: float) -> tuple[float, float]:
        """The transfer of checkpoints, and the further work that is redone because that makes them rarer."""
        usd_per_save, training_s, planned_s = self.size_gib * usd_per_gib, found.training_s, found.interval_s
        if not self.saves_by_itself:
            return training_s / planned_s * usd_per_save, 0
        losses = found.losses_per_hour
        cost_s = self.pause_s + 3600 * usd_per_save / usd_per_hour
        interval_s = best_interval_s(cost_s, losses or ON_DEMAND_LOSSES_PER_HOUR)
        more_s = min(interval_s, training_s) - planned_s if losses and training_s > planned_s else 0
        return training_s / interval_s * usd_per_save, found.hours * losses * more_s / 7200 * usd_per_hour

    def received_gib(self, found: Forecast) -> float:
        """What a node takes from the store: the checkpoint and a model of the user's own, anew after each loss."""
        model, losses = self.workload.model, found.hours * found.losses_per_hour
        model_gib = STORED_BYTES * model.shape.parameters / 2**30 if model and model.source == "folder" else 0
        resumes = self.steps < self.workload.total_steps or self.workload.checkpoint_gib > 0
        return (1 + losses) * model_gib + (resumes + losses) * self.size_gib


def losses_per_hour(workload: Workload, offer: Offer) -> float:
    if offer.market != "spot":
        return offer.nodes * ON_DEMAND_LOSSES_PER_HOUR
    prior = offer.nodes * SPOT_LOSSES_PER_HOUR * (offer.interruption_rate or MIDDLE_RATE) / MIDDLE_RATE
    return workload.calibration.losses_per_hour(offer, prior)


def tariff_for(workload: Workload, offer: Offer) -> Tariff:
    job, tariff = workload.job, tariff_of(offer, workload.store_url)
    usd_per_gib = transfer_usd_per_gib(offer, workload.store_url) + tariff.deliver_usd_per_gib
    if job.output.hub_repo:
        usd_per_gib += tariff.publish_usd_per_gib
    return tariff.but(result_usd=result_gib(job, workload.shape) * usd_per_gib) if workload.shape else tariff


def save_terms(workload: Workload, offer: Offer) -> SaveTerms:
    return SaveTerms(
        losses_per_hour=losses_per_hour(workload, offer),
        usd_per_hour=offer.usd_per_hour,
        transfer_usd_per_gib=transfer_usd_per_gib(offer, workload.store_url),
        predicted_gib=Forecaster.of(workload).size_gib,
    )
