"""This computer as an offer."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

import psutil

from orchestrator.catalog.gpus import Gpu, canonical_gpu, gpu_table, is_gpu
from orchestrator.catalog.offer import CPU, LOCAL, Offer
from orchestrator.convert.skypilot.names import NODE_IPS

# Rough figures, used only to predict a run's time until its first step has been measured.
CPU_TFLOPS_PER_CORE = 0.06
CPU_BANDWIDTH_GB_S = 10
RAM_SHARE = 0.8


def local_offer(environment: Mapping[str, str] = os.environ) -> Offer:
    cores, ram_gib = os.cpu_count() or 1, psutil.virtual_memory().total / 2**30
    gpus = _visible_gpus(environment)
    device = gpus[0] if gpus else cpu_as_gpu(cores, ram_gib)
    return Offer.of(
        device,
        provider=LOCAL,
        instance=device.name.lower(),
        gpu_count=len(list(takewhile(device.__eq__, gpus))),
        most_nodes=len(node_addresses(environment)) or (1 if gpus else None),
        vcpus=cores,
        ram_gib=round(ram_gib, 1),
        market="on_demand",
        usd_per_hour=0,
        price_source="free",
    )


def node_addresses(environment: Mapping[str, str]) -> list[str]:
    """Empty unless this computer is the first of a cluster of like ones, as in an exported SkyPilot task."""
    return environment.get(NODE_IPS, "").split()


def cpu_as_gpu(cores: int, ram_gib: float) -> Gpu:
    return Gpu(CPU, CPU, RAM_SHARE * ram_gib, 0, CPU_TFLOPS_PER_CORE * cores, CPU_BANDWIDTH_GB_S)


def _visible_gpus(environment: Mapping[str, str]) -> list[Gpu]:
    """In the trainer's order. nvidia-smi answers in a fraction of the time that torch takes."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in {"", "-1"}:
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        replies = [
            subprocess.run([*query, *one], capture_output=True, text=True, check=True, timeout=10, env=environment)
            for one in ([[f"--id={index.strip()}"] for index in visible.split(",")] if visible else [[]])
        ]
        return [_gpu(line) for reply in replies for line in reply.stdout.splitlines()]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def _gpu(line: str) -> Gpu:
    name, mib, capability = (part.strip() for part in line.split(","))
    # The driver keeps about 3% for itself.
    vram_gib, compute_capability = 0.97 * float(mib) / 1024, float(capability)
    known = canonical_gpu(name)
    for gpu in gpu_table().values():
        if known and is_gpu(known, gpu.variant):
            return gpu
    name = name.removeprefix("NVIDIA ").removeprefix("GeForce ")
    return replace(gpu_table()["T4"], name=name, variant=name, vram_gib=vram_gib, compute_capability=compute_capability)
