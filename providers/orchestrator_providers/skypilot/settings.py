"""providers.skypilot in config.yaml."""

from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from orchestrator.base.errors import quoted
from orchestrator.base.wording import listed
from orchestrator.catalog.gpus import canonical_gpu, gpu_names
from orchestrator.catalog.offer import CPU
from orchestrator.convert.skypilot.names import cloud_name
from orchestrator.job.spec import Section
from orchestrator.job.values import DollarsPerHour, Gibibytes, InvalidValue, Line, Positive, Whole, several

OWN_CLUSTERS = ("kubernetes", "slurm", "ssh")
"""These have no price list, so the user describes their machines."""
WITH_IDENTITIES = ("aws", "azure", "gcp", *OWN_CLUSTERS)
"""On these clouds a node ends itself without any key of the user's."""
LEFT_OUT = {"vast": "SkyPilot ignores the GPU and the price that are asked for there, and its hosts are third parties"}


def _read_infra(text: str) -> str:
    cloud, _, rest = text.partition("/")
    if cloud_name(cloud) not in OWN_CLUSTERS or not rest:
        raise InvalidValue(
            f"{quoted(text)} names no cluster of your own", "write it like slurm/NAME or kubernetes/CONTEXT"
        )
    return f"{cloud_name(cloud)}/{rest}"


def _read_gpu(text: str) -> str:
    if text.upper() != CPU and not canonical_gpu(text):
        raise InvalidValue(
            f"{quoted(text)} is not a GPU that orchestrate knows", f"use one of {listed([*gpu_names(), CPU])}"
        )
    return text


class Obstacle(NamedTuple):
    """Why no machine is rented on a cloud, and what the user can do about it, if anything."""

    problem: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.problem}; {self.fix}" if self.fix else self.problem


class OwnMachine(Section):
    """One kind of machine in a cluster of the user's own."""

    infra: Annotated[Line, AfterValidator(_read_infra)]
    gpu: Annotated[Line, AfterValidator(_read_gpu)]
    """As `sky gpus list` spells it."""
    gpu_count: Whole = Field(1, ge=1)
    usd_per_hour: DollarsPerHour
    nodes: Whole = Field(1, ge=1)
    cpus: Whole = Field(4, ge=1)
    ram: Gibibytes = 16
    python: Line = "python3"


class SkyPilotSettings(Section):
    """SkyPilot's Python, the clouds to use, and what SkyPilot can't know of them."""

    python: Line | None = None
    clouds: Annotated[tuple[Annotated[str, BeforeValidator(cloud_name)], ...], several()] = ()
    machines: tuple[OwnMachine, ...] = ()
    network_gbit_s: dict[Annotated[str, BeforeValidator(cloud_name)], Positive] = Field(default_factory=dict)
    node_keys: dict[Annotated[str, BeforeValidator(cloud_name)], Line] = Field(default_factory=dict)
    poll_s: Positive = 20
    linger_s: Whole = Field(180, ge=0)

    def obstacle(self, cloud: str) -> Obstacle | None:
        """Say why no machine is rented on that cloud, if there is a reason."""
        if cloud in LEFT_OUT:
            return Obstacle(f"{cloud} is left out: {LEFT_OUT[cloud]}")
        if cloud in WITH_IDENTITIES or cloud in self.node_keys:
            return None
        return Obstacle(
            f"{cloud} is left out, because a node there needs a key to end itself",
            f"make one for that alone, and name its file under providers.skypilot.node_keys.{cloud} in config.yaml",
        )
