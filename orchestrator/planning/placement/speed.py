"""How long a step takes on a GPU, from its compute and its memory bandwidth.

benchmarks/speed_model.py fits `COEFFICIENTS` to published runs, and gives the errors behind `prior_spread`.
"""

import math
import operator
from functools import lru_cache
from itertools import cycle, islice
from typing import NamedTuple

from orchestrator.catalog.offer import CPU, Offer
from orchestrator.job.batching import Batching, Layout, layout_of, sides
from orchestrator.job.spec import Job
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.network import bytes_between_nodes
from orchestrator.planning.memory.parameters import NF4_BYTES, quantized_parameters, trainable_parameters
from orchestrator.planning.memory.step import generated_tokens
from orchestrator.planning.placement.fit import Fit
from orchestrator.planning.placement.lengths import Lengths

# No published run covers these.
FP32_SLOWDOWN = 8  # fp32 leaves the tensor cores idle
DDP_EFFICIENCY = 0.9
FSDP_EFFICIENCY = 0.75

# Both are seconds for one layer and one generated token. They come from Qwen's "Qwen2.5 Speed Benchmark": 0.5B to 7B
# in bf16 on an A100 80GB, one row at a time and no adapter, with transformers 4.46 and vLLM 0.6.3.
GENERATE_LAYER_S = 0.89e-3
"""How long transformers' `generate` takes to launch a layer's kernels: 0.88 to 0.90 ms at every size.

The GPU works meanwhile, so a token takes the longer of the two.
"""
VLLM_LAYER_S = 0.14e-3
"""What vLLM takes beyond reading the weights: 0.11 to 0.16 ms. `generate` is taken to be no faster."""

# From `_gemm_4bit_use_custom_cuda` in bitsandbytes 0.50.2, which transformers and vLLM's plugin both reach, and from
# `fast_linear_forward` in Unsloth 2026.10.9.
FUSED_ROWS = 16
"""Up to this many rows, most 4-bit matrices are multiplied by a kernel that writes no 16-bit copy.

It reads a quarter of the bytes and works more on each. No published time says what that gains over 16 bits, so it
is taken to gain nothing.
"""
UNFUSED_CAPABILITY = 10.0  # On a B200, only the widest matrices get that kernel.
UNSLOTH_FUSED_CAPABILITY = 7.5  # Unsloth's own decoding asks for it on a T4 alone.

ADAM_BYTES = 32
"""For each parameter: the weight, its gradient and two moments, read and written in fp32."""

ASSUMED_GBIT_S = 10.0
"""SkyPilot's catalog names no network speed."""


class StepTimeTerms(NamedTuple):
    """The parts of a step's time, in seconds at the GPU's peak rates. `COEFFICIENTS` has a factor for each."""

    arithmetic: float
    activations: float
    """Moving each layer's activations once a pass, for kernels that are not fused."""
    fused_activations: float
    dequantizing: float
    """Moving the weights once a pass."""
    streaming: float
    """Reading the weights, and the optimizer's step. It is taken to run at the full bandwidth."""


COEFFICIENTS = StepTimeTerms(
    arithmetic=1.41, activations=75.26, fused_activations=1.0, dequantizing=8.17, streaming=1.0
)


def prior_spread(job: Job) -> float:
    """Give how many times slower or faster than predicted a step may be.

    Only SFT without Unsloth has published rates.
    """
    if job.method == "grpo":
        return 3.0
    if job.method == "sft" and job.engine == "trl":
        return 1.5
    return 2.0


def step_seconds(job: Job, shape: Shape, lengths: Lengths, offer: Offer, fit: Fit) -> float:
    """Predict the time of one optimizer step on an offer, with all the GPUs that `fit` uses."""
    one_gpu_s = _passes_seconds(job, shape, lengths, offer, fit) + generation_seconds(job, shape, lengths, offer, fit)
    if fit.gpus_used == 1 or offer.gpu == CPU:
        return one_gpu_s
    return _shared_seconds(one_gpu_s, offer, fit) + network_seconds(job, shape, lengths, offer, fit)


def generation_seconds(job: Job, shape: Shape, lengths: Lengths, offer: Offer, fit: Fit) -> float:
    """Predict how long a step spends sampling GRPO's completions, summed over its GPUs."""
    rows = job.train.batch_size / fit.gpus_used
    return _decoding_seconds(job, shape, lengths, offer, fit, rows) * fit.gpus_used


def answering_seconds(job: Job, shape: Shape, lengths: Lengths, offer: Offer, fit: Fit, prompts: int) -> float:
    """Predict how long an evaluation takes to answer this many prompts, a generation batch at a time."""
    at_once = Batching.of(job).generation_batch
    rows = min(at_once / fit.gpus_used, prompts)
    round_s = _decoding_seconds(job, shape, lengths, offer, fit, rows)
    return math.ceil(prompts / at_once) * _shared_seconds(round_s * fit.gpus_used, offer, fit)


def scoring_seconds(job: Job, shape: Shape, lengths: Lengths, offer: Offer, fit: Fit, examples: int) -> float:
    """Predict how long an evaluation takes to score this many examples, in one of the passes that a step has."""
    if job.engine == "unsloth":
        fit = fit._replace(micro_batch=1, micro_batch_tokens=0)  # Its models give only a batch's mean loss.
    pass_s = _passes_seconds(job, shape, lengths, offer, fit) / _passes(job, shape, fit)
    return examples / job.train.batch_size * _shared_seconds(pass_s, offer, fit)


def _passes_seconds(job: Job, shape: Shape, lengths: Lengths, offer: Offer, fit: Fit) -> float:
    """Predict the time of a step without generation, for the whole batch on one GPU."""
    terms = step_terms(job, shape, lengths, offer, fit)
    working_s: float = sum(map(operator.mul, COEFFICIENTS, terms), 0.0)
    # A GPU can't work faster than Python launches its kernels, which takes a pass no less than it takes `generate`.
    layer_passes = micro_batches(job, lengths, fit) * _passes(job, shape, fit) * shape.layers
    return max(working_s, layer_passes * GENERATE_LAYER_S)


def _shared_seconds(one_gpu_s: float, offer: Offer, fit: Fit) -> float:
    """Give the time that all the GPUs take for what takes one of them this long."""
    if fit.gpus_used == 1 or offer.gpu == CPU:
        return one_gpu_s
    efficiency = FSDP_EFFICIENCY if fit.sharded else DDP_EFFICIENCY
    return one_gpu_s / fit.gpus_used / efficiency


def _decoding_seconds(job: Job, shape: Shape, lengths: Lengths, offer: Offer, fit: Fit, rows: float) -> float:
    """Predict how long one GPU takes to generate whole completions for this many rows at once."""
    generated = generated_tokens(job)
    if not generated:
        return 0
    # For each token, it reads the weights that its rows reach, and their cache.
    cache_bytes = 4 * shape.attention_layers * shape.kv_width * rows * (lengths.mean + generated / 2)
    moved_bytes = 2 * shape.read_parameters(rows) + cache_bytes + _dequantizing_bytes(job, shape, offer, fit, rows)
    token_s = moved_bytes / (offer.bandwidth_gb_s * 1e9) + shape.layers * VLLM_LAYER_S
    if not fit.vllm:
        token_s = max(token_s, shape.layers * GENERATE_LAYER_S)
    return generated * token_s


def _dequantizing_bytes(job: Job, shape: Shape, offer: Offer, fit: Fit, rows: float) -> float:
    """Count what a quantized base moves for one generated token, beyond what one in 16 bits does."""
    is_copy_unquantized = fit.vllm and job.engine == "trl"
    if job.tuning != "qlora" or is_copy_unquantized:
        return 0
    if job.quantization == "int8":
        return COEFFICIENTS.dequantizing * _dequantized_bytes(shape)  # No better figure is known than training's.
    has_fused_kernel = offer.gpu != CPU and offer.compute_capability != UNFUSED_CAPABILITY
    if job.engine == "unsloth" and not fit.vllm:
        has_fused_kernel = offer.compute_capability == UNSLOTH_FUSED_CAPABILITY
    if has_fused_kernel and rows <= FUSED_ROWS:
        return 0
    # Each matrix is read in 4 bits and written in 16, before the product reads it as it would any other.
    return (NF4_BYTES + 2) * quantized_parameters(shape)


def _dequantized_bytes(shape: Shape) -> float:
    """Count a pass's weights as the coefficient was fitted to them, less the routed experts, which stay in 16 bits."""
    return 2 * shape.read_parameters(tokens=0)


def step_terms(job: Job, shape: Shape, lengths: Lengths, offer: Offer, fit: Fit) -> StepTimeTerms:
    """Work out the parts of a step's time, for the whole batch on one GPU and without generation."""
    tokens = computed_tokens(job, lengths, fit)
    passes = _passes(job, shape, fit)
    attended = (lengths.attended or lengths.mean / sides(job)) + generated_tokens(job)
    attention_flops = 2 * shape.attention_layers * shape.query_width * attended
    multiplications = passes
    optimizer_bytes = 0
    if job.tuning == "full":
        multiplications += 1  # for the weights' gradients
        optimizer_bytes = ADAM_BYTES * trainable_parameters(job, shape)
    flops = tokens * (2 * shape.active_parameters * multiplications + attention_flops * (passes + 1))
    if fit.flattened:
        # The head scores only the trained tokens, and always computes their logits again for the backward pass.
        head_multiplications = multiplications - fit.recomputed_layers / shape.layers + 1
        trained_share = 1 if job.method == "grpo" else lengths.trained_share
        flops += 2 * shape.embedding_parameters * tokens * (trained_share * head_multiplications - multiplications)
    if fit.precision == "fp32" and offer.gpu != CPU:
        flops *= FP32_SLOWDOWN

    width = shape.hidden + shape.intermediate * (shape.computed_experts or 1)
    activation_bytes = 2 * shape.layers * width * tokens * passes
    # Each pass of each micro-batch reads the weights anew.
    batches = micro_batches(job, lengths, fit)
    weight_bytes = 2 * shape.read_parameters(tokens / batches) * passes * batches
    bytes_per_s = offer.bandwidth_gb_s * 1e9
    terms = StepTimeTerms(
        arithmetic=flops / (offer.tflops * 1e12),
        activations=activation_bytes / bytes_per_s,
        fused_activations=0.0,
        dequantizing=_dequantized_bytes(shape) * passes * batches / bytes_per_s if job.tuning == "qlora" else 0.0,
        streaming=(weight_bytes + optimizer_bytes) / bytes_per_s,
    )
    if job.engine == "unsloth":
        return terms._replace(activations=0.0, fused_activations=terms.activations)
    return terms


def computed_tokens(job: Job, lengths: Lengths, fit: Fit) -> float:
    """Predict the tokens that a step computes, with their padding."""
    length = lengths.mean
    if fit.micro_batch_tokens and not fit.flattened:
        length *= _sorted_step(job, lengths, fit).computed_per_real_token
    elif not fit.flattened:
        # The longest of n rows is about sqrt(2 ln n) deviations above the mean.
        length += lengths.deviation * math.sqrt(2 * math.log(fit.micro_batch))
        length = min(length, max(lengths.mean, sides(job) * job.max_length))
    return job.train.batch_size * (length + generated_tokens(job))


def micro_batches(job: Job, lengths: Lengths, fit: Fit) -> float:
    """Predict the micro-batches of a step, over all GPUs. One that goes in several passes counts for each."""
    if not fit.micro_batch_tokens:
        return job.train.batch_size / fit.micro_batch
    if not fit.flattened:
        return _sorted_step(job, lengths, fit).passes
    tokens_per_gpu = computed_tokens(job, lengths, fit) / fit.gpus_used
    # A micro-batch ends half an example short of its budget, unless it is the step's only one.
    filled = max(fit.micro_batch_tokens - lengths.mean / 2, lengths.mean, 1)
    per_gpu = 1 if tokens_per_gpu <= fit.micro_batch_tokens else math.ceil(tokens_per_gpu / filled)
    return min(per_gpu * fit.gpus_used, job.train.batch_size)


class _SortedStep(NamedTuple):
    """What the average step computes, over all GPUs, if its rows are sorted and padded."""

    passes: float
    computed_per_real_token: float


def _sorted_step(job: Job, lengths: Lengths, fit: Fit) -> _SortedStep:
    sample = lengths.sample or ((max(round(lengths.mean / sides(job)), 1),) * sides(job),)
    layout = layout_of(job, flattened=False, budget=fit.micro_batch_tokens)
    return _cut_sample(sample, job.train.batch_size, fit.gpus_used, fit.micro_batch_tokens, layout)


@lru_cache(maxsize=1024)
def _cut_sample(
    sample: tuple[tuple[int, ...], ...], batch_size: int, gpus: int, budget: int, layout: Layout
) -> _SortedStep:
    """Deal the sample into steps, and cut each as the trainer does."""
    # It brings numpy, which the commands that only follow a run can do without.
    from orchestrator.job.cutting import cut_step, pass_tokens

    steps = math.ceil(len(sample) / batch_size)
    examples = cycle(sample)
    real_tokens = 0
    passes: list[int] = []
    for _ in range(steps):
        shares = [list(islice(examples, max(batch_size // gpus, 1))) for _ in range(gpus)]
        real_tokens += sum(sum(example) for share in shares for example in share)
        for micro_batch in cut_step(shares, budget, layout):
            passes += pass_tokens(shares, micro_batch, layout).ravel().tolist()
    return _SortedStep(len(passes) / steps, sum(passes) / real_tokens)


def _passes(job: Job, shape: Shape, fit: Fit) -> float:
    """Count the passes through the layers: forward, backward, those that are recomputed, and DPO's reference."""
    reference = 1 if job.method == "dpo" else 0
    return 2 + fit.recomputed_layers / shape.layers + reference


def network_seconds(job: Job, shape: Shape, lengths: Lengths, offer: Offer, fit: Fit) -> float:
    """Predict how long one optimizer step spends sending between nodes. None of it overlaps with computing."""
    if not offer.rented:
        return 0
    bits_per_s = 1e9 * (offer.network_gbit_s or ASSUMED_GBIT_S)
    per_gpu = micro_batches(job, lengths, fit) / fit.gpus_used
    return 8 * bytes_between_nodes(fit.as_step(job, shape), per_gpu) / bits_per_s
