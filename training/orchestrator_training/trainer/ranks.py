"""The processes of one attempt, one for each GPU. With a single one, nothing here does anything."""

import os
from typing import TypeVar

import torch
from torch import distributed

from orchestrator_training.channel import PEER_TIMEOUT, AttemptSpec

T = TypeVar("T")


def join_group(spec: AttemptSpec) -> None:
    """Join torch's process group, which accelerate then takes up.

    On one machine the processes meet in a file, and on several at torchrun's store.
    """
    if spec.assignment.processes == 1:
        return
    if not spec.assignment.on_cpu:
        torch.cuda.set_device(local_rank())
    distributed.init_process_group(
        "gloo" if spec.assignment.on_cpu else "nccl",
        init_method="env://" if spec.port else f"file://{spec.rendezvous_file}",
        rank=rank(),
        world_size=spec.assignment.processes,
        timeout=PEER_TIMEOUT,
    )


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def local_rank() -> int:
    """This process's rank on its own node."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def is_first() -> bool:
    return rank() == 0


def world_size() -> int:
    return int(distributed.get_world_size()) if distributed.is_initialized() else 1


def all_gather(value: T) -> list[T]:
    """Return every process's `value`, by rank. All must call this together."""
    values = [value] * world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def from_first(value: T) -> T:
    """Return the first process's `value`, so that all decide alike. All must call this together."""
    return all_gather(value)[0]


def wait_for_all() -> None:
    all_gather(None)
