"""What the user's own runs have measured, and how it replaces the priors. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import geometric_mean, median
from typing import NamedTuple

from pydantic import Field

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import CPU, LOCAL, Offer

NEWEST = 5
"""Of the measurements that concern an offer, the median of this many counts."""
MEASURED_SPREAD, CARRIED_SPREAD = 1.05, 1.4
QUICKEST_STARTUP = 0.25
"""Of the prior. A warm host can be quicker, but the next one need not be warm."""
PRIOR_HOURS = 10
"""A prior rate of losses weighs as much as this many hours on the machine."""


class Measurement(Frozen):
    """Of one attempt. Times are kept as multiples of the prior, so that they carry over to what is similar."""

    job: str
    recipe: str
    """The method, the tuning and the engine."""
    hardware: str
    provider: str
    offer: str
    step_ratio: float | None = None
    startup_ratio: float | None = None
    hours: float = 0
    lost: bool = False


class Pace(NamedTuple):
    ratio: float
    spread: float
    is_measured: bool = False


class Calibration(Frozen):
    """For one job."""

    own_steps: dict[str, float] = Field(default_factory=dict)
    """By hardware, like those of other jobs with the same recipe."""
    similar_steps: dict[str, float] = Field(default_factory=dict)
    startups: dict[str, float] = Field(default_factory=dict)
    """By provider."""
    exposure: dict[str, tuple[float, int]] = Field(default_factory=dict)
    """Hours and losses, by offer."""

    @classmethod
    def of(cls, measurements: Iterable[Measurement], job: str, recipe: str) -> "Calibration":
        """Oldest first."""
        own, similar, startups = (defaultdict[str, list[float]](list) for _ in range(3))
        exposure: dict[str, tuple[float, int]] = {}
        for each in measurements:
            if each.step_ratio and each.recipe == recipe:
                (own if each.job == job else similar)[each.hardware].append(each.step_ratio)
            if each.startup_ratio:
                startups[each.provider].append(each.startup_ratio)
            hours, losses = exposure.get(each.offer, (0, 0))
            exposure[each.offer] = hours + each.hours, losses + each.lost
        return cls(
            own_steps=_typical(own), similar_steps=_typical(similar), startups=_typical(startups), exposure=exposure
        )

    def pace(self, hardware: str, prior_spread: float) -> Pace:
        if hardware in self.own_steps:
            return Pace(self.own_steps[hardware], MEASURED_SPREAD, is_measured=True)
        # How far the prior is off for a job, as by the length of its rows, is much the same on another GPU.
        on_gpus = [ratio for name, ratio in self.own_steps.items() if not name.endswith(CPU)]
        if on_gpus and not hardware.endswith(CPU):
            return Pace(geometric_mean(on_gpus), min(CARRIED_SPREAD, prior_spread))
        return Pace(self.similar_steps.get(hardware, 1), prior_spread)

    def startup_ratio(self, offer: Offer) -> float:
        """A provider that has not been tried is taken to be like those that have, or it could not compete."""
        if not offer.rented:
            return self.startups.get(LOCAL, 1)
        rented = {name: max(ratio, QUICKEST_STARTUP) for name, ratio in self.startups.items() if name != LOCAL}
        return rented.get(offer.provider) or (geometric_mean(rented.values()) if rented else 1)

    def losses_per_hour(self, offer: Offer, prior: float) -> float:
        if (seen := self.exposure.get(offer.id)) is None:
            return prior
        return (prior * PRIOR_HOURS + seen[1]) / (PRIOR_HOURS + seen[0])


def hardware_of(offer: Offer, gpus_used: int) -> str:
    return f"{gpus_used}x {CPU if offer.gpu == CPU else offer.gpu_variant}"


def _typical(ratios: dict[str, list[float]]) -> dict[str, float]:
    return {name: median(each[-NEWEST:]) for name, each in ratios.items()}
