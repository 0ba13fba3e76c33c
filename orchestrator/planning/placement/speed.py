"""How long a step takes on a GPU, from its compute and its memory bandwidth.

benchmarks/speed_model.py fits `COEFFICIENTS` to published runs, and gives the errors behind `spread`.
"""

import operator
from typing import NamedTuple

from orchestrator.catalog.offer import CPU, Offer
from orchestrator.job.spec import Job
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.terms import Step, bytes_between_nodes
from orchestrator.planning.placement.fit import Fit

# No published run covers these.
FP32_SLOWDOWN = 8  # fp32 leaves the tensor cores idle
DDP_SHARE, FSDP_SHARE = 0.9, 0.75

ADAM_BYTES = 32
"""For each parameter: the weight, its gradient and two moments, read and written in fp32."""

ASSUMED_GBIT_S = 10.0
"""SkyPilot's catalog names no network speed."""


class StepTimeTerms(NamedTuple):
    """Seconds of a step at the GPU's peak rates, or what each is multiplied by."""

    arithmetic: float
    activations: float
    """Moving each layer's activations once a pass, for kernels that are not fused."""
    fused_activations: float
    dequantizing: float
    """Moving the weights once a pass."""
    streaming: float
    """Reading the weights and the cache, and the optimizer's step. It is taken to run at the full bandwidth."""


COEFFICIENTS = StepTimeTerms(
    arithmetic=1.41, activations=75.26, fused_activations=1.0, dequantizing=8.17, streaming=1.0
)


def spread(job: Job) -> float:
    """A step may be this many times slower or faster than predicted. Only SFT without Unsloth has published rates."""
    return 3.0 if job.method == "grpo" else 1.5 if (job.method, job.engine) == ("sft", "trl") else 2.0


def step_seconds(job: Job, shape: Shape, tokens_per_example: float, offer: Offer, fit: Fit) -> float:
    seconds: float = sum(map(operator.mul, COEFFICIENTS, step_terms(job, shape, tokens_per_example, offer, fit)), 0.0)
    if fit.gpus_used == 1 or offer.gpu == CPU:
        return seconds
    sending_s = network_seconds(Step(job, shape, fit.micro_batch, fit.precision, fit.gpus_used, fit.sharded), offer)
    return seconds / fit.gpus_used / (FSDP_SHARE if fit.sharded else DDP_SHARE) + sending_s


def step_terms(job: Job, shape: Shape, tokens_per_example: float, offer: Offer, fit: Fit) -> StepTimeTerms:
    """For the whole batch on one GPU. A DPO example's tokens are those of both answers."""
    generated = job.grpo.max_completion_length if job.method == "grpo" else 0
    length = tokens_per_example + generated
    tokens = length * job.train.batch_size
    # Forward, backward, the recomputed forward, and DPO's reference. Weight gradients are one more multiplication.
    passes = 2 + fit.activation_checkpointing + (job.method == "dpo")
    attention = 2 * shape.layers * shape.query_width * length / (2 if job.method == "dpo" else 1)
    flops = tokens * (2 * shape.active_parameters * (passes + (job.tuning == "full")) + attention * (passes + 1))
    if fit.precision == "fp32" and offer.gpu != CPU:
        flops *= FP32_SLOWDOWN
    width = shape.hidden + shape.intermediate * (shape.active_experts or 1)
    activations = 2 * shape.layers * width * tokens * passes
    # Each pass of each micro-batch reads all the weights, and so does each generated token, on every GPU.
    weights = 2 * shape.parameters * (passes * job.train.batch_size / fit.micro_batch + generated * fit.gpus_used)
    cache = 4 * shape.layers * shape.kv_width * (length - generated / 2) * generated * job.train.batch_size
    optimizer = ADAM_BYTES * shape.parameters * (job.tuning == "full")
    fused, bandwidth = job.engine == "unsloth", offer.bandwidth_gb_s * 1e9
    return StepTimeTerms(
        arithmetic=flops / (offer.tflops * 1e12),
        activations=activations * (not fused) / bandwidth,
        fused_activations=activations * fused / bandwidth,
        dequantizing=weights * (job.tuning == "qlora") / bandwidth,
        streaming=(weights + cache + optimizer) / bandwidth,
    )


def network_seconds(step: Step, offer: Offer) -> float:
    """For one optimizer step. None of it is taken to overlap with computing."""
    return 8 * bytes_between_nodes(step) / (1e9 * (offer.network_gbit_s or ASSUMED_GBIT_S)) if offer.rented else 0
