"""What it proves when a job runs out of memory although the ledger said that it would fit."""

from typing import Literal

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import CPU, Offer

LARGER = 1.1
"""A GPU or a host must have this much more memory to count as a larger one."""


class Footprint(Frozen):
    """How an attempt was fitted to its machine."""

    gpu: str
    room_gib: float
    required_gib: float
    micro_batch: int
    activation_checkpointing: bool
    sharded: bool
    instance: str
    ram_gib: float | None

    def is_leaner_than(self, other: "Footprint") -> bool:
        if 2 * self.micro_batch <= other.micro_batch:
            return True
        newly_saves = self.activation_checkpointing > other.activation_checkpointing or self.sharded > other.sharded
        return newly_saves and self.micro_batch <= other.micro_batch


class Shortfall(Frozen):
    memory: Literal["device", "host"]
    """On a CPU, the host is the device."""
    footprint: Footprint

    def concerns(self, offer: Offer) -> bool:
        return (offer.gpu == CPU) == (self.footprint.gpu == CPU)

    def rules_out(self, other: Footprint) -> bool:
        failed = self.footprint
        if self.memory == "host":
            if failed.ram_gib and other.ram_gib:
                return other.ram_gib < LARGER * failed.ram_gib
            return other.instance == failed.instance
        # The job took more than there was, so the ledger's figures are scaled up to that. A command has none.
        share = other.required_gib / failed.required_gib if failed.required_gib else 1
        return share * failed.room_gib * (1 if other.is_leaner_than(failed) else LARGER) > other.room_gib

    def __str__(self) -> str:
        failed = self.footprint
        if self.memory == "host":
            size = f"{failed.ram_gib:g} GiB" if failed.ram_gib else "that"
            return f"the job ran out of host memory with {size} of {failed.instance}"
        batch = f" at micro-batch {failed.micro_batch}" if failed.required_gib else ""
        return f"the job ran out of memory{batch} in the {failed.room_gib:.1f} GiB of a {failed.gpu}"
