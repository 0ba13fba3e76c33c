"""Tries the GPU before a model is downloaded for it."""

import torch

from orchestrator_training.trainer.connection import BadHost

SIDE = 64


def check_devices(count: int, rank: int) -> None:
    if not torch.cuda.is_available():
        raise BadHost("PyTorch can't use this machine's GPU; its driver may be too old, or torch a CPU build")
    if torch.cuda.device_count() < count:
        raise BadHost(f"PyTorch sees {torch.cuda.device_count()} of this machine's {count} GPUs")
    check_kernel(f"cuda:{rank}")


def check_kernel(device: str) -> None:
    try:
        ones = torch.ones(SIDE, SIDE, device=device)
        total = (ones @ ones).sum().item()
    except RuntimeError as error:
        raise BadHost(f"the GPU can't run a kernel: {error}") from None
    if total != SIDE**3:
        raise BadHost(f"the GPU multiplies wrongly: {total} for {SIDE**3}")
