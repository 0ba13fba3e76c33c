"""What a training step sends between the nodes of a cluster."""

from orchestrator.planning.memory.parameters import FP32, compute_bytes, has_reference, trainable_parameters
from orchestrator.planning.memory.step import StepMemory


def bytes_between_nodes(step: StepMemory, micro_batches: float | None = None) -> float:
    """Count what a step sends from one node to the next. It follows from the algorithms, and is not measured.

    `micro_batches` are those of one GPU. Without them, every row is taken to be the longest.
    """
    job = step.job
    if job.resources.nodes == 1:
        return 0
    # In a ring over all GPUs, each gather or scatter sends nearly the whole tensor over every link.
    sent_share = (step.gpus - 1) / step.gpus
    trained = trainable_parameters(job, step.shape)
    if not step.sharded:
        return sent_share * 2 * FP32 * trained
    # For each micro-batch the weights are gathered going forward and going back, and the gradients are scattered.
    gathers = 2
    if job.method == "dpo" or has_reference(job):
        gathers += 1  # for the reference's pass
    micro_batches = micro_batches or job.train.batch_size // (step.micro_batch * step.gpus)
    return sent_share * compute_bytes(step.precision) * micro_batches * (gathers * step.shape.parameters + trained)
