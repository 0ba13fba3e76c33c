"""Turns FSDP's shards into whole tensors and back, so that a checkpoint resumes on any number of GPUs."""

from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from orchestrator_training.trainer import ranks


def enable_on_cpu(trainer: Any) -> None:
    """accelerate offers FSDP to accelerators only. It works on a CPU too, which is where a rehearsal runs."""
    state, plugin = trainer.accelerator.state, FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    if state.mixed_precision != "no":
        plugin.set_mixed_precision(state.mixed_precision)
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin, trainer.is_fsdp_enabled = plugin, True


def reshard(model: Any) -> None:
    """After a forward pass without a backward one, some modules still show their 16-bit working copies."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def share_held(model: Any) -> float:
    held = sum((each.to_local() if isinstance(each, DTensor) else each).numel() for each in model.parameters())
    return float(held / sum(each.numel() for each in model.parameters()))


def gather_tensor(value: Any) -> Any:
    """All processes must call this together. Only the first gets the tensor."""
    if not isinstance(value, DTensor):
        return value
    gathered = value.detach().full_tensor()
    return gathered.cpu() if ranks.is_first() else None


def gather_optimizer_state(optimizer: Any) -> dict[str, Any]:
    saved: dict[str, Any] = optimizer.state_dict()
    state = {
        index: {name: gather_tensor(value) for name, value in each.items()} for index, each in saved["state"].items()
    }
    return saved | {"state": state}


def shard_like(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """`saved`, with each tensor split as its parameter is."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, state in saved["state"].items():
        if isinstance(like := parameters[index], DTensor):
            for name, value in state.items():
                if torch.is_tensor(value) and value.shape == like.shape:
                    state[name] = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    return saved
