"""What a provider must do. Implementations register in the `orchestrator.providers` entry-point group."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, ClassVar, Literal

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.catalog.builds import DriverNeed, least_driver
from orchestrator.catalog.offer import Offer, Offers
from orchestrator.market.hosting import ControllerHost
from orchestrator.market.settings import Settings

BOOT_FAILED = "ORCHESTRATE BOOT FAILED"
"""A machine prints this line if it could not start the agent."""


class Fault(StrEnum):
    """Why a call to a provider failed, in the terms that decide what the controller does next."""

    NO_CAPACITY = "no_capacity"
    UNSUPPORTED = "unsupported"
    """This offer can't be had by this account, now or later."""
    QUOTA = "quota"
    BUSY = "busy"
    """A quota that our own machines are using, or have just stopped using."""
    CREDENTIALS = "credentials"
    BALANCE = "balance"
    TRANSIENT = "transient"
    """The call may or may not have taken effect. Every other fault means that it did not."""
    OUR_BUG = "our_bug"


class ProviderError(OrchestrateError):
    """A call to a provider failed. `fix` is what the user can do about it, if that is known."""

    def __init__(self, fault: Fault, message: str, fix: str = "") -> None:
        super().__init__(f"{message}; {fix}" if fix else message)
        self.fault = fault
        self.problem = message
        self.fix = fix


@dataclass(frozen=True)
class Account:
    """What a provider is built from."""

    settings: Settings
    environment: Mapping[str, str] = field(repr=False)
    """Where credentials are read from. It is the user's command's, and not the controller's own."""
    owner: str
    """Marks the machines of this state folder, so that no other is ever listed or deleted."""


@dataclass(frozen=True)
class CloudRates:
    """What a cloud charges beside a machine's hourly price. By default that is nothing."""

    disk_usd_per_gib_month: float = 0
    disk_base_usd_per_month: float = 0
    """For each disk, whatever its size."""
    disk_sizes_are_powers_of_two: bool = False
    """Whether a disk is billed as the next larger such size."""
    address_usd_per_hour: float = 0
    ingress_usd_per_gb: float = 0
    """For all that a machine downloads, from anywhere."""
    egress_usd_per_gb: float = 0
    runs_inside_aws: bool = False
    """Whether its machines are in AWS's regions, where downloads from S3 cost less."""
    is_billed_by_aws: bool = False
    """Whether they are in the user's own AWS account, where uploads to S3 cost less too."""
    reclaimed_first_hour_is_free: bool = False
    """Whether a spot machine costs nothing if the cloud ends it in its first hour. It is then not deleted."""


@dataclass(frozen=True)
class LaunchRequest:
    """All that a provider needs to start the machine for one attempt."""

    name: str
    """Unique to the attempt, and made of lower-case letters, digits and hyphens."""
    offer: Offer
    store_url: str
    attempt: int
    ends_at: datetime | None = None
    """When the machine must end by itself, whatever runs on it. Every rented machine has one."""
    disk_gib: int = 50
    image: str | None = None
    regions: tuple[str, ...] = ()
    """Where the job may run, for an offer that leaves the region to the buyer."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For the machine's environment: the job's secrets and the store's credentials."""
    caller_environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The environment of the command that launched the run. It must never leave this computer."""
    max_usd_per_hour: float | None = None
    """For a provider whose price may rise while the machine runs."""
    least_cpus: int | None = None
    least_ram_gib: float | None = None
    """This and `least_cpus` are for a provider whose offers leave the host open."""
    nodes: int = 1
    """Above 1 only for an offer whose `most_nodes` allows it. Each runs the agent, with `--node` and `--first-node`."""
    stack: str = "trl"
    """The set of pinned packages that the attempt trains with, by which a published image is chosen."""
    exec_signer: str = ""
    """The public key whose commands of `exec` the machine obeys. It must not reach the machine through the store."""

    @property
    def least_driver(self) -> DriverNeed:
        """The oldest NVIDIA driver on which this attempt runs, for a provider that can choose a host by it."""
        return least_driver(self.offer.compute_capability, vllm=self.stack.endswith("-vllm"))


MachineState = Literal["queued", "running", "ended", "deleted"]
"""`running` includes starting, and costs money. An `ended` machine runs nothing, but has yet to be deleted."""


@dataclass(frozen=True)
class Machine:
    """One machine, as its provider reports it."""

    name: str
    state: MachineState
    evidence: str = ""
    """What the provider says about why it ended."""
    interrupted: bool | None = None
    """Whether the provider took it away. None if that is unknown."""
    log: str = ""
    """The end of its console. Only `Provider.inspect` fills this."""
    usd_per_hour: float | None = None
    """What it is charged at, if the provider says."""
    id: str | None = None
    """Its name on the bill, if the provider has `bills`."""
    refusal: Fault | None = None
    """Set on one that has `ended` without starting, or is `queued` for another reason than a lack of capacity."""
    keeps_its_disk: bool = False
    """True for one that has `ended`, and whose disk is billed until it is deleted."""
    is_still_billed: bool = False
    """True for one that has `ended`, and costs as much as a running one until it is deleted."""


@dataclass(frozen=True)
class Bill:
    """What a provider has charged for one machine."""

    usd: float
    until: datetime
    """The end of the last period that it covers."""


class Check(Frozen):
    """One finding of `doctor`."""

    subject: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class SetupOption:
    """An option that a provider adds to `orchestrate setup`."""

    name: str
    """Its keyword in `orchestrator.setup`, and its key in the options that `Provider.setup` is given."""
    flag: str
    help: str
    default: tuple[()] | Literal[False] | None = None
    """Also its kind: `()` for one that can be repeated, False for a switch, and None for one text."""
    metavar: str | None = None


SetupOptions = Mapping[str, Any]
"""The value of each of a provider's `setup_options`, by name."""


class Provider(ABC):
    """Rents machines from one service.

    Four methods make a provider, and all else is optional. Calls fail with `ProviderError`. The class attributes and
    class methods are read without an account, so importing the class must be quick.
    """

    variables: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the environment variables that it reads. Runs that agree on them share one instance."""
    secret_variables: ClassVar[tuple[str, ...]] = ()
    """The variables that hold its login, which an exported schedule needs as secrets."""
    login_files: ClassVar[tuple[str, ...]] = ()
    """The files or folders that may hold its login, such as `.config/acme`. They are left out of a job's code."""
    setup_options: ClassVar[tuple[SetupOption, ...]] = ()
    """What its `setup` can be told."""
    store_advice: ClassVar[str | None] = None
    """How a user who has no store gets its `own_store`, as a clause that starts with a verb."""
    rates: ClassVar[CloudRates] = CloudRates()
    """The rates for its offers that name no `cloud`."""
    rates_by_cloud: ClassVar[Mapping[str, CloudRates]] = {}
    """The rates for each `cloud` that its offers name, if it is a go-between."""
    extra_disk_gib: ClassVar[float] = 0
    """The disk that is billed beyond the job's: room for the system's image, or less what the price includes."""
    rations_prices: ClassVar[bool] = False
    """Whether two calls of `offers` at once would exceed a quota. This computer's commands then share one."""
    why_no_spot: ClassVar[str | None] = None
    """What a job that asks for spot machines is told, if it sells none."""
    cluster_advice: ClassVar[str | None] = None
    """The sentence that tells a job which finds no cluster how to rent one here."""
    network_setting: ClassVar[str | None] = None
    """The key in config.yaml that gives the speed between its nodes."""
    poll_s = 3.0
    """How often `machines` may be called."""
    visible_within_s = 60.0
    """How long a new machine may be missing from `machines`. A launch without a reply waits this long."""
    longest_s = math.inf
    """How long one machine can be kept."""

    def __init__(self, account: Account) -> None:
        self.account = account

    @abstractmethod
    def offers(self) -> Offers:
        """List what is for sale now."""

    @abstractmethod
    def launch(self, request: LaunchRequest) -> None:
        """Start a machine that runs the agent. A second call with the same name starts no other."""

    @abstractmethod
    def machines(self) -> list[Machine]:
        """List the account owner's machines and nobody else's. One that is deleted may be left out."""

    @abstractmethod
    def terminate(self, name: str) -> None:
        """Delete a machine and the secrets that were made for it. One that is already gone is no error."""

    @classmethod
    def billed_s(cls, held_s: float) -> float:
        """Round the time for which a machine is held to the time that is billed."""
        return held_s

    @classmethod
    def disk_speed_usd_per_month(cls, instance: str, disk_gib: float) -> float:
        """Price the throughput that it buys for the disk of a job that asks for `disk_gib`."""
        return 0

    @classmethod
    def quota_family(cls, instance: str, market: str) -> str:
        """Name the group of instance types that share a quota with this one, in one region and market."""
        return instance

    def missing(self) -> str | None:
        """Say what the user must do before a launch can work. It contacts nothing."""
        return None

    def saved_login(self) -> dict[str, str]:
        """Give a login that is kept in a file as the variables that would hold it, for a remote controller."""
        return {}

    def bundled_offers(self) -> Offers:
        """List the offers whose prices are known without asking."""
        return Offers()

    def inspect(self, name: str) -> Machine | None:
        """Look up one machine, with the details that are too costly to list."""
        return None

    def bills(self, since: datetime) -> dict[str, Bill]:
        """Fetch what each machine has been charged from then on, with its disk, by its `id`."""
        return {}

    def clock_skew_s(self) -> float | None:
        """Tell how far its clock was ahead of this computer's in its latest reply."""
        return None

    def leftovers(self) -> set[str]:
        """List the names of our machines whose secrets are still stored, whether or not they exist."""
        return set()

    def own_store(self) -> str | None:
        """Give the URL of a store that its `setup` has made."""
        return None

    def reaches(self, store_url: str) -> bool:
        """Tell whether its `launch` gives a machine access to this store, so that the store need grant none."""
        return False

    def store_access(self, request: LaunchRequest) -> dict[str, str]:
        """Make the secrets that `launch` adds for a store that it `reaches`, for a machine that runs already."""
        return {}

    def controller_host(self, store_url: str) -> ControllerHost | None:
        """Give the way to host the remote controller of that store, if it has one. It contacts nothing."""
        return None

    def preview(self, request: LaunchRequest) -> list[dict[str, Any]]:
        """List the calls that `launch` would make, without any secret. It contacts nothing."""
        return []

    def checks(self) -> Iterator[Check]:
        """Check whatever would keep a launch from working. It is asked only if nothing is `missing`."""
        yield Check(subject="account", result="ok", detail=f"{len(self.machines())} of our machines are listed")

    def setup(self, options: SetupOptions) -> Iterator[str]:
        """Prepare the account, and say what is done as it happens. It can be run again."""
        yield "There is nothing to set up."
