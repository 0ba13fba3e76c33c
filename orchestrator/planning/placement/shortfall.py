"""What it proves when a job runs out of memory although the ledger said that it would fit."""

from typing import Literal

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import CPU, Offer

LARGER_MEMORY_RATIO = 1.1
"""A GPU or a host must have this much more memory to count as a larger one."""


class Footprint(Frozen):
    """The memory that an attempt had and was predicted to need, and the settings behind that prediction."""

    gpu: str
    room_gib: float
    """The usable memory of one GPU."""
    required_gib: float
    """The ledger's prediction. It is 0 for a user's own command."""
    micro_batch: int
    activation_checkpointing: bool
    sharded: bool
    instance: str
    ram_gib: float | None

    def is_leaner_than(self, other: "Footprint") -> bool:
        """Whether these settings need clearly less memory, by half the micro-batch or by one more way to save it."""
        if 2 * self.micro_batch <= other.micro_batch:
            return True
        adds_checkpointing = self.activation_checkpointing and not other.activation_checkpointing
        adds_sharding = self.sharded and not other.sharded
        return (adds_checkpointing or adds_sharding) and self.micro_batch <= other.micro_batch


class Shortfall(Frozen):
    """One time that a job ran out of memory."""

    memory: Literal["device", "host"]
    """On a CPU, the host is the device."""
    footprint: Footprint

    def concerns(self, offer: Offer) -> bool:
        """Whether it bears on the offer. A shortfall on a CPU says nothing of a GPU, nor the reverse."""
        return (offer.gpu == CPU) == (self.footprint.gpu == CPU)

    def rules_out(self, other: Footprint) -> bool:
        """Whether an attempt with that footprint would run out of memory too."""
        failed = self.footprint
        if self.memory == "host":
            if failed.ram_gib and other.ram_gib:
                return other.ram_gib < LARGER_MEMORY_RATIO * failed.ram_gib
            return other.instance == failed.instance
        # The job took more than there was, so the ledger's figures are scaled up to that. A command has none.
        needed_gib = failed.room_gib
        if failed.required_gib:
            needed_gib *= other.required_gib / failed.required_gib
        if not other.is_leaner_than(failed):
            needed_gib *= LARGER_MEMORY_RATIO
        return needed_gib > other.room_gib

    def __str__(self) -> str:
        failed = self.footprint
        if self.memory == "host":
            size = f"{failed.ram_gib:g} GiB" if failed.ram_gib else "that"
            return f"the job ran out of host memory with {size} of {failed.instance}"
        batch = f" at micro-batch {failed.micro_batch}" if failed.required_gib else ""
        return f"the job ran out of memory{batch} in the {failed.room_gib:.1f} GiB of a {failed.gpu}"
