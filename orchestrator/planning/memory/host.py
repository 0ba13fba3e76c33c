"""What a job needs of its machine beside the GPUs: host memory and disk."""

import math

from orchestrator.job.evaluations import keeps_best
from orchestrator.job.gguf import export_bytes, gguf_bytes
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
from orchestrator.planning.memory.step import StepMemory

PROCESS_GIB = 3  # Assumed, not measured: Python, torch and CUDA's libraries, and the rows.
MERGE_SHARD_GIB = 2
STORED_BYTES = 2  # Nearly every model is published in 16 bits.
CONVERTER_BYTES = 12
"""For each weight of the largest tensor, which llama.cpp holds as it is stored, in fp32 and as it is written."""
PACKAGES_GIB = 30
COMMAND_DISK_GIB = 100
CHECKPOINTS_ON_DISK = 4
"""One being uploaded, one waiting, one being written, and the best weights with the result."""


def checkpoint_gib(job: Job, shape: Shape) -> float:
    """Predict the size of a checkpoint: the trained weights in fp32, and their optimizer state."""
    return (FP32 + optimizer_bytes(job)) * trainable_parameters(job, shape) / GIB


def stored_checkpoint_gib(job: Job, shape: Shape) -> float:
    """Predict the size of a checkpoint as it is sent, which is with the best weights so far if the job keeps them."""
    best_gib = FP32 * trainable_parameters(job, shape) / GIB if keeps_best(job) else 0
    return checkpoint_gib(job, shape) + best_gib


def result_gib(job: Job, shape: Shape) -> float:
    """Predict the size of the result: the trained weights, and the merged model and GGUF file of `output`."""
    parameters = trainable_parameters(job, shape)
    if job.output.merge:
        parameters += shape.parameters
    converted_bytes = gguf_bytes(shape.parameters, job.output.gguf) if job.output.gguf else 0
    return (FP32 * parameters + converted_bytes) / GIB


def store_gib(job: Job, shape: Shape) -> float:
    """Predict the most that a run has in its store: the kept checkpoints, the one it resumed from, and the next."""
    size_gib = stored_checkpoint_gib(job, shape)
    return (job.checkpoint.keep + 1) * size_gib + max(size_gib, result_gib(job, shape))


def disk_gib(job: Job, shape: Shape | None) -> int:
    """Size the disk that a machine is asked for, unless `resources.disk` does.

    It has room for the packages, a model that may be published in fp32, its merged copy, the GGUF files, and
    checkpoints in passing.
    """
    if job.resources.disk:
        return math.ceil(job.resources.disk)
    if shape is None:
        return COMMAND_DISK_GIB
    models_gib = FP32 * shape.parameters / GIB
    if job.merges:
        models_gib *= 2
    if job.output.gguf:
        models_gib += export_bytes(shape.parameters, job.output.gguf) / GIB
    return math.ceil(PACKAGES_GIB + models_gib + CHECKPOINTS_ON_DISK * checkpoint_gib(job, shape))


def host_ram_gib(step: StepMemory) -> float:
    """Estimate the host memory that a whole machine needs, for training, or for the merge and the conversion."""
    job = step.job
    shape = step.shape
    processes = step.gpus // job.resources.nodes
    if step.sharded:
        held_gib = sharded_ram_gib(step) + processes * step.frozen_weight_bytes() / GIB
    else:
        # The model goes to the GPU a tensor at a time, but a reference or a checkpoint is read whole.
        loaded_parameters = shape.parameters if has_reference(job) else _largest_tensor(shape)
        loading_gib = max(FP32 * loaded_parameters / GIB, checkpoint_gib(job, shape))
        held_gib = processes * (loading_gib + step.offloaded_bytes() / GIB)
    return max(processes * PROCESS_GIB + held_gib, merge_ram_gib(job, shape), conversion_ram_gib(job, shape))


def sharded_ram_gib(step: StepMemory) -> float:
    """Give the least host memory that sharding needs.

    Each process loads the whole model, and the first gathers each checkpoint. Frozen weights are left out, because
    they can stay mapped from their files, which all processes share.
    """
    job = step.job
    loaded_bytes = FP32 * trainable_parameters(job, step.shape)
    if has_reference(job):
        loaded_bytes *= 2
    processes = step.gpus // job.resources.nodes
    return max(processes * loaded_bytes / GIB, checkpoint_gib(job, step.shape))


def merge_ram_gib(job: Job, shape: Shape) -> float:
    """Estimate the host memory for merging the adapter into the model, which uses no GPU."""
    if not job.merges:
        return 0
    adapted = [linear for kind in shape.tensors.kinds for linear in adapted_linears(job, shape, kind)]
    largest_matrix = max((linear.parameters for linear in adapted), default=0)
    # One matrix in fp32, the adapter's product and their sum.
    held_bytes = FP32 * (trainable_parameters(job, shape) + 3 * largest_matrix)
    # The first edition's merge can't add an adapter to the experts of a shard.
    has_experts = job.defaults == 1 and any(linear.experts for linear in adapted)
    adapts_embeddings = any(target.endswith("embed_tokens") for target in job.lora.targets)
    if has_experts or adapts_embeddings or shape.tensors.prequantized or job.is_on("trust_remote_code"):
        return PROCESS_GIB + (held_bytes + STORED_BYTES * shape.parameters) / GIB
    # A shard is closed by the tensor that fills it, and is copied when it is written.
    shard_gib = MERGE_SHARD_GIB + STORED_BYTES * _largest_tensor(shape) / GIB
    return PROCESS_GIB + held_bytes / GIB + 2 * shard_gib


def _largest_tensor(shape: Shape) -> int:
    """Count the parameters of the largest tensor: the embeddings, the per-layer embeddings or a stack of experts."""
    return max([*shape.tensors.outside.values(), *(linear.parameters for linear in shape.linears())], default=0)


def conversion_ram_gib(job: Job, shape: Shape) -> float:
    """Estimate the host memory for writing a GGUF file, a tensor at a time. A layer's experts are one tensor."""
    if not job.output.gguf:
        return 0
    largest = max(shape.vocab, shape.intermediate * max(shape.experts, 1)) * shape.hidden
    return PROCESS_GIB + CONVERTER_BYTES * max([largest, *shape.tensors.outside.values()]) / GIB
