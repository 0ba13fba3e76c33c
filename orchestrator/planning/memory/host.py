"""What a job needs of its machine beside the GPUs: host memory and disk."""

import math

from orchestrator.job.spec import Job
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.parameters import (
    FP32,
    GIB,
    adapted_linears,
    has_reference,
    optimizer_bytes,
    trainable_parameters,
)
from orchestrator.planning.memory.terms import Step

PROCESS_GIB = 3  # Assumed, not measured: Python, torch and CUDA's libraries, and the rows.
MERGE_SHARD_GIB = 2
STORED_BYTES = 2  # Nearly every model is published in 16 bits.
PACKAGES_GIB = 30
COMMAND_DISK_GIB = 100
CHECKPOINTS_ON_DISK = 4
"""One being uploaded, one waiting, one being written, and the best weights with the result."""


def checkpoint_gib(job: Job, shape: Shape) -> float:
    return (FP32 + optimizer_bytes(job)) * trainable_parameters(job, shape) / GIB


def result_gib(job: Job, shape: Shape) -> float:
    return FP32 * (trainable_parameters(job, shape) + job.output.merge * shape.parameters) / GIB


def store_gib(job: Job, shape: Shape) -> float:
    """The most that a run has in its store: the kept checkpoints, the one that it resumed from, and the next."""
    size_gib = checkpoint_gib(job, shape)
    return (job.checkpoint.keep + 1) * size_gib + max(size_gib, result_gib(job, shape))


def disk_gib(job: Job, shape: Shape | None) -> int:
    """Room for the packages, a model that may be published in fp32, its merged copy, and the checkpoints in passing."""
    if job.resources.disk or shape is None:
        return math.ceil(job.resources.disk or COMMAND_DISK_GIB)
    models_gib = (FP32 + FP32 * job.output.merge) * shape.parameters / GIB
    return math.ceil(PACKAGES_GIB + models_gib + CHECKPOINTS_ON_DISK * checkpoint_gib(job, shape))


def host_ram_gib(step: Step) -> float:
    """An estimate for the whole machine. The merge starts once training has ended."""
    job, shape, gpus = step.job, step.shape, step.gpus // step.job.resources.nodes
    if step.sharded:
        held = sharded_ram_gib(step) + gpus * step.frozen_weights() / GIB
    else:
        # The model goes to the GPU a tensor at a time, but a reference or a checkpoint is read whole.
        loading = FP32 * (shape.parameters if has_reference(job) else shape.embedding_parameters) / GIB
        held = gpus * (max(loading, checkpoint_gib(job, shape)) + step.offloaded_bytes() / GIB)
    return max(gpus * PROCESS_GIB + held, merge_ram_gib(job, shape))


def sharded_ram_gib(step: Step) -> float:
    """The least that sharding needs: each process loads the whole model, and the first gathers each checkpoint.

    Frozen weights are left out, because they can stay mapped from their files, which all processes share.
    """
    loaded = FP32 * trainable_parameters(step.job, step.shape) * (1 + has_reference(step.job))
    return max(step.gpus // step.job.resources.nodes * loaded / GIB, checkpoint_gib(step.job, step.shape))


def merge_ram_gib(job: Job, shape: Shape) -> float:
    """The merge uses no GPU."""
    if not job.output.merge:
        return 0
    adapted = adapted_linears(job, shape)
    # One matrix in fp32, the adapter's product and their sum.
    held = FP32 * (trainable_parameters(job, shape) + 3 * max((each.parameters for each in adapted), default=0))
    if any(each.experts for each in adapted) or job.is_on("trust_remote_code"):
        return PROCESS_GIB + (held + STORED_BYTES * shape.parameters) / GIB
    # A shard is closed by the tensor that fills it, and is copied when it is written.
    return PROCESS_GIB + held / GIB + 2 * (MERGE_SHARD_GIB + STORED_BYTES * shape.embedding_parameters / GIB)
