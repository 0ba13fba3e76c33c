"""The processes of one attempt, one for each GPU. With a single one, nothing here does anything."""

import os
from typing import TypeVar

import torch
from torch import distributed

from orchestrator_training.channel import PATIENCE, Order

T = TypeVar("T")


def join(order: Order) -> None:
    """On one machine they meet in a file, and on several at torchrun's store. accelerate takes up the group."""
    if order.assignment.processes == 1:
        return
    if not order.assignment.on_cpu:
        torch.cuda.set_device(local_rank())
    distributed.init_process_group(
        "gloo" if order.assignment.on_cpu else "nccl",
        init_method="env://" if order.port else f"file://{order.meeting_place}",
        rank=rank(),
        world_size=order.assignment.processes,
        timeout=PATIENCE,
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


def from_each(value: T) -> list[T]:
    values = [value] * count()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def from_first(value: T) -> T:
    """What the first process says, so that all take the same turn."""
    return from_each(value)[0]


def wait_for_all() -> None:
    from_each(None)
