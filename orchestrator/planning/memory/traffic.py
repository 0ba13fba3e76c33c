"""What a step sends from one node to the next. It is counted from the algorithms, and not measured."""

from orchestrator.planning.memory.parameters import FP32, has_reference, trainable_parameters
from orchestrator.planning.memory.terms import Step


def bytes_between_nodes(step: Step) -> float:
    """In a ring over all GPUs, each gather or scatter sends nearly the whole tensor over every link."""
    job, shape = step.job, step.shape
    if job.resources.nodes == 1:
        return 0
    ring, trained = (step.gpus - 1) / step.gpus, trainable_parameters(job, shape)
    if not step.sharded:
        return ring * 2 * FP32 * trained
    # For each micro-batch the weights are gathered going forward and going back, and the gradients are scattered.
    width, gathers = FP32 if step.precision == "fp32" else 2, 2 + (job.method == "dpo" or has_reference(job))
    micro_batches = job.train.batch_size // (step.micro_batch * step.gpus)
    return ring * width * micro_batches * (gathers * shape.parameters + trained)
