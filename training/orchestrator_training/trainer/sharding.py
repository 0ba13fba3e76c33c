"""Turns FSDP's shards into whole tensors and back, so that a checkpoint resumes on any number of GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from orchestrator_training.trainer import ranks


def enable_on_cpu(trainer: Any) -> None:
    """Turn FSDP on for a CPU, where a rehearsal runs. It works there, though accelerate does not offer it."""
    state = trainer.accelerator.state
    plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    if state.mixed_precision != "no":
        plugin.set_mixed_precision(state.mixed_precision)
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = plugin
    trainer.is_fsdp_enabled = True


def reshard(model: Any) -> None:
    """Have all modules show their shards. After a forward pass alone, some still show 16-bit working copies."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def loading_into_shards(model: Any) -> Iterator[None]:
    """Have `load_state_dict` take whole tensors for a model that may be sharded. Each process brings its own."""

    def split(_module: Any, state: dict[str, Any], *_: Any) -> None:
        for name, like in model.named_parameters(remove_duplicate=False):
            if name in state and isinstance(like, DTensor):
                state[name] = distribute_tensor(state[name], like.device_mesh, like.placements, src_data_rank=None)

    reshard(model)
    with model.register_load_state_dict_pre_hook(split):
        yield


def share_held(model: Any) -> float:
    """The share of the model's weights that this process holds."""
    held = total = 0
    for parameter in model.parameters():
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        held += local.numel()
        total += parameter.numel()
    return held / total


def gather_tensor(value: Any) -> Any:
    """Put a sharded tensor together for the first process. The others get None, and all must call this together."""
    if not isinstance(value, DTensor):
        return value
    gathered = value.detach().full_tensor()
    return gathered.cpu() if ranks.is_first() else None


def gather_optimizer_state(optimizer: Any) -> dict[str, Any]:
    """Return the optimizer's state, with each tensor put together as `gather_tensor` does."""
    saved: dict[str, Any] = optimizer.state_dict()
    gathered = {}
    for index, state in saved["state"].items():
        gathered[index] = {name: gather_tensor(value) for name, value in state.items()}
    return saved | {"state": gathered}


def shard_like(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Split each tensor of a saved optimizer state as its parameter is split."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, state in saved["state"].items():
        like = parameters[index]
        if isinstance(like, DTensor):
            for name, value in state.items():
                if torch.is_tensor(value) and value.shape == like.shape:
                    state[name] = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    return saved
