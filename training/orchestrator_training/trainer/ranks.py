"""The processes of one attempt, one for each GPU. With a single one, nothing here does anything."""

import os
from typing import TypeVar

import torch
from torch import distributed

from orchestrator_training.channel import PEER_TIMEOUT, AttemptSpec

T = TypeVar("T")


def join(spec: AttemptSpec) -> None:
    """On one machine they meet in a file, and on several at torchrun's store. accelerate takes up the group."""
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
    """On its own node."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def is_first() -> bool:
    return rank() == 0


def count() -> int:
    return int(distributed.get_world_size()) if distributed.is_initialized() else 1


def all_gather(value: T) -> list[T]:
    values = [value] * count()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def from_first(value: T) -> T:
    """What the first process says, so that all take the same turn."""
    return all_gather(value)[0]


def wait_for_all() -> None:
    all_gather(None)
