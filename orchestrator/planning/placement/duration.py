"""How long a job would hold a machine, and what it would cost there."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.catalog.offer import Offer
from orchestrator.job.times import Interval
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.host import STORED_BYTES, result_gib, stored_checkpoint_gib
from orchestrator.planning.memory.parameters import GIB
from orchestrator.planning.placement.calibration import StepCorrection, hardware_of
from orchestrator.planning.placement.conversion import conversion_seconds
from orchestrator.planning.placement.evaluations import evaluation_seconds, evaluations_between, review_seconds
from orchestrator.planning.placement.fees import billed_s, tariff_of, transfer_usd_per_gib
from orchestrator.planning.placement.fit import Fit
from orchestrator.planning.placement.lifetimes import slowdown_by_losses
from orchestrator.planning.placement.speed import prior_spread, step_seconds
from orchestrator.planning.placement.workload import Workload
from orchestrator.store.records import Tariff
from orchestrator.store.saving import SaveTerms, best_interval_s, predicted_pause_s

# Priors, until a run has measured them.
BOOT_S = 300
LOCAL_BOOT_S = 20
STARTUP_SPREAD = 1.5
DOWNLOAD_BYTES_PER_S = 100e6
PACKAGES_BYTES = 3e9
"""A guess at the image and the wheels, which `BOOT_S` covers at `DOWNLOAD_BYTES_PER_S`."""
VLLM_PACKAGES_BYTES = 1.1e9
"""The wheels of trl-vllm.txt are this much larger than those of trl.txt, with their CUDA libraries."""
VLLM_START_S = 137
"""From its first line of log to its last, on a T4 in Unsloth's notebook "Qwen2.5 (3B) GRPO"."""
SPOT_LOSSES_PER_HOUR = 0.1
ON_DEMAND_LOSSES_PER_HOUR = 0.01
MIDDLE_INTERRUPTION_RATE = 0.125
"""A published interruption rate scales the prior. This one, the middle of AWS's five bands, leaves it as it is."""
COMMAND_HOURS = 1.0
"""Nothing is known of a user's own command, so offers are compared over this time."""


class Forecast(NamedTuple):
    """How long the rest of a run takes on one kind of machine.

    Nothing in it depends on the price, so that a lower one can never make an offer look slower.
    """

    hours: float
    hours_low: float
    hours_high: float
    billed_hours: float
    startup_s: float
    step_s: float = 0
    spread: float = 1
    """A step may be this many times slower or faster."""
    is_measured: bool = False
    training_s: float = 0
    """The steps alone, without saves or losses."""
    evaluating_s: float = 0
    """All the evaluations that are left."""
    losses_per_hour: float = 0
    save_interval_s: float = math.inf
    """The time between saves, if they cost no transfer."""


class _Pace(NamedTuple):
    """How fast the rest of a run goes on one device, with the correction that went into it."""

    step_s: float
    evaluating_s: float
    correction: StepCorrection


@dataclass(frozen=True)
class Forecaster:
    """Predicts the time and the traffic of what is left of one run."""

    workload: Workload
    steps_left: int
    checkpoint_gib: float
    save_pause_s: float
    chooses_interval: bool
    """Whether `checkpoint.every` is auto."""
    _paces: dict[object, _Pace] = field(default_factory=dict)

    @classmethod
    def of(cls, workload: Workload, steps_done: int = 0) -> "Forecaster":
        """Make the forecaster for a run that has done this many steps."""
        size_gib = stored_checkpoint_gib(workload.job, workload.shape) if workload.shape else workload.checkpoint_gib
        return cls(
            workload,
            steps_left=max(workload.total_steps - steps_done, 0),
            checkpoint_gib=size_gib,
            save_pause_s=predicted_pause_s(size_gib),
            chooses_interval=workload.job.checkpoint.every == Interval(),
        )

    def prior_step_s(self, shape: Shape, offer: Offer, fit: Fit) -> float:
        """Predict the time of a step, without regard to anything that was measured."""
        return step_seconds(self.workload.sized_job, shape, self.workload.known_lengths, offer, fit)

    def prior_startup_s(self, shape: Shape, offer: Offer, fit: Fit, *, restores: bool) -> float:
        """Predict, likewise, the time until the first step, which is what an attempt measures of its start-up."""
        where = self.workload, shape, offer, fit
        first_evaluation_s = 0 if restores else evaluation_seconds(*where) + review_seconds(*where)
        return self._loading_s(shape, offer, fit, restores=restores) + first_evaluation_s

    def _loading_s(self, shape: Shape, offer: Offer, fit: Fit, *, restores: bool) -> float:
        """Predict the time to boot, fetch the model and, if it `restores`, a checkpoint, and start vLLM."""
        vllm_s = VLLM_START_S if fit.vllm else 0
        if not offer.rented:
            return LOCAL_BOOT_S + vllm_s
        download_bytes = self._start_bytes(fit)
        if restores:
            download_bytes += self.checkpoint_gib * GIB
        # A host's line can hold a download back, but a fast one does not make the Hub any faster.
        bytes_per_s = min(DOWNLOAD_BYTES_PER_S, (offer.download_mbit_s or math.inf) * 1e6 / 8)
        return BOOT_S - PACKAGES_BYTES / DOWNLOAD_BYTES_PER_S + download_bytes / bytes_per_s + vllm_s

    def _start_bytes(self, fit: Fit) -> float:
        """Predict what every new machine downloads: the packages and the model."""
        shape = self.workload.shape
        model_bytes = STORED_BYTES * shape.parameters if shape else 0
        return PACKAGES_BYTES + VLLM_PACKAGES_BYTES * fit.vllm + model_bytes

    def forecast(self, offer: Offer, fit: Fit) -> Forecast:
        """Add up the start-up, steps, evaluations and saves, and on spot the start-ups and redone work after losses."""
        shape = self.workload.shape
        if shape is None:
            boot_s = BOOT_S if offer.rented else 0
            return Forecast(COMMAND_HOURS, COMMAND_HOURS, COMMAND_HOURS, COMMAND_HOURS, boot_s)
        step_s, evaluating_s, correction = self._pace(shape, offer, fit)
        startup_ratio = self.workload.calibration.startup_ratio(offer)
        startup_s = startup_ratio * self._loading_s(shape, offer, fit, restores=self._has_begun)
        restart_s = startup_ratio * self._loading_s(shape, offer, fit, restores=True)
        loss_rate = losses_per_hour(self.workload, offer)
        interval_s = self._save_interval_s(step_s, loss_rate)
        if offer.market != "spot":
            # On demand, the prior rate only decides how often to save.
            loss_rate = _host_losses_per_hour(offer)

        training_s = self.steps_left * step_s
        save_factor = 1.0
        if not correction.is_measured:  # A measured step has the saves in it.
            save_factor += self.save_pause_s / interval_s
        loss_factor = slowdown_by_losses(loss_rate, restart_s + min(interval_s, training_s) / 2)
        startup_hours = startup_s * loss_factor / 3600
        training_hours = (training_s * save_factor + evaluating_s) * loss_factor / 3600
        # The conversion depends on the host and its line, so it has the start-up's spread.
        startup_hours += conversion_seconds(self.workload.job, shape, offer) / 3600
        hours = startup_hours + training_hours
        return Forecast(
            hours=hours,
            hours_low=startup_hours / STARTUP_SPREAD + training_hours / correction.spread,
            hours_high=startup_hours * STARTUP_SPREAD + training_hours * correction.spread,
            billed_hours=billed_s(offer, 3600 * hours) / 3600,
            startup_s=startup_s,
            step_s=step_s,
            spread=correction.spread,
            is_measured=correction.is_measured,
            training_s=training_s,
            evaluating_s=evaluating_s,
            losses_per_hour=loss_rate,
            save_interval_s=interval_s,
        )

    def save_costs_usd(self, forecast: Forecast, usd_per_hour: float, usd_per_gib: float) -> tuple[float, float]:
        """Price the transfer of checkpoints, and the further work that is redone because that makes them rarer."""
        usd_per_save = self.checkpoint_gib * usd_per_gib
        training_s = forecast.training_s
        if not self.chooses_interval:
            return training_s / forecast.save_interval_s * usd_per_save, 0
        loss_rate = forecast.losses_per_hour
        save_cost_s = self.save_pause_s + 3600 * usd_per_save / usd_per_hour
        interval_s = best_interval_s(save_cost_s, loss_rate or ON_DEMAND_LOSSES_PER_HOUR)
        transfer_usd = training_s / interval_s * usd_per_save
        if not loss_rate or training_s <= forecast.save_interval_s:
            return transfer_usd, 0.0
        # A loss undoes half an interval on average.
        added_s = min(interval_s, training_s) - forecast.save_interval_s
        return transfer_usd, forecast.hours * loss_rate * added_s / (2 * 3600) * usd_per_hour

    def received_gib(self, forecast: Forecast) -> float:
        """Predict what a node takes from the store: a checkpoint and a model of the user's own, anew after a loss."""
        model = self.workload.model
        model_gib = 0.0
        if model and model.source in {"folder", "run"}:
            model_gib = STORED_BYTES * model.shape.parameters / GIB
        return self._downloads_gib(forecast, model_gib)

    def ingress_gib(self, forecast: Forecast, fit: Fit) -> float:
        """Predict all that a node downloads, from the store or elsewhere."""
        return self._downloads_gib(forecast, self._start_bytes(fit) / GIB)

    def _downloads_gib(self, forecast: Forecast, each_start_gib: float) -> float:
        losses = forecast.hours * forecast.losses_per_hour
        restores = losses
        if self._has_begun or self.workload.checkpoint_gib > 0:
            restores += 1
        return (1 + losses) * each_start_gib + restores * self.checkpoint_gib

    @property
    def _has_begun(self) -> bool:
        return self.steps_left < self.workload.total_steps

    def _pace(self, shape: Shape, offer: Offer, fit: Fit) -> _Pace:
        """Work out the time of a step and of the evaluations, once for each device."""
        device = (offer.gpu_variant, offer.tflops, offer.bandwidth_gb_s, offer.network_gbit_s, fit)
        known = self._paces.get(device)
        if known is None:
            workload = self.workload
            hardware = hardware_of(offer, fit.gpus_used, vllm=fit.vllm)
            correction = workload.calibration.step_correction(hardware, prior_spread(workload.job))
            evaluations = 1 if self._has_begun else 2
            reviewing_s = evaluations * review_seconds(workload, shape, offer, fit)
            if not correction.is_measured:  # A measured step has those along the way in it.
                evaluations += evaluations_between(workload, workload.total_steps - self.steps_left)
            evaluating_s = evaluations * evaluation_seconds(workload, shape, offer, fit)
            known = self._paces[device] = _Pace(
                step_s=correction.ratio * self.prior_step_s(shape, offer, fit),
                # How far a step was off says little of samples and tasks, which generate, and on rows of their own.
                evaluating_s=correction.ratio * evaluating_s + reviewing_s,
                correction=correction,
            )
        return known

    def _save_interval_s(self, step_s: float, loss_rate: float) -> float:
        every = self.workload.job.checkpoint.every
        if every.steps:
            return every.steps * step_s
        return every.seconds or best_interval_s(self.save_pause_s, loss_rate)


def losses_per_hour(workload: Workload, offer: Offer) -> float:
    """Estimate how often a run loses its machine on an offer. The loss of any one node counts."""
    if offer.market != "spot":
        return offer.nodes * ON_DEMAND_LOSSES_PER_HOUR + _host_losses_per_hour(offer)
    interruption_rate = offer.interruption_rate or MIDDLE_INTERRUPTION_RATE
    prior_per_hour = offer.nodes * SPOT_LOSSES_PER_HOUR * interruption_rate / MIDDLE_INTERRUPTION_RATE
    return workload.calibration.losses_per_hour(offer, prior_per_hour + _host_losses_per_hour(offer))


def _host_losses_per_hour(offer: Offer) -> float:
    """Turn a host's score into a rate, by the assumption that it is the chance of lasting an hour."""
    if offer.reliability is None:
        return 0.0
    return offer.nodes * (1 - offer.reliability)


def tariff_for(workload: Workload, offer: Offer) -> Tariff:
    """Give the prices of an offer's traffic with the store, with the cost of delivering this job's result."""
    tariff = tariff_of(offer, workload.store_url)
    if workload.shape is None:
        return tariff
    usd_per_gib = transfer_usd_per_gib(offer, workload.store_url) + tariff.deliver_usd_per_gib
    if workload.job.output.hub_repo:
        usd_per_gib += tariff.publish_usd_per_gib
    return tariff.but(result_usd=result_gib(workload.job, workload.shape) * usd_per_gib)


def save_terms(workload: Workload, offer: Offer) -> SaveTerms:
    """Collect what a machine needs to know to choose how often it saves."""
    return SaveTerms(
        losses_per_hour=losses_per_hour(workload, offer),
        usd_per_hour=offer.usd_per_hour,
        transfer_usd_per_gib=transfer_usd_per_gib(offer, workload.store_url),
        predicted_gib=Forecaster.of(workload).checkpoint_gib,
    )
