"""A job's memory, term by term, and the settings that would lower it."""

from collections.abc import Iterator
from dataclasses import replace

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Offer
from orchestrator.job.batching import Batching
from orchestrator.job.spec import Job, Precision
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.host import checkpoint_gib, disk_gib, host_ram_gib, merge_ram_gib
from orchestrator.planning.memory.layer import attention_kernel
from orchestrator.planning.memory.parameters import FP32, GIB, optimizer_bytes, trainable_parameters
from orchestrator.planning.memory.remedies import Remedy, Saver, memory_savers, setting
from orchestrator.planning.memory.terms import Phase, Step, bytes_between_nodes

# Assumed, not measured: the CUDA context with its kernels' workspaces, and the allocator's fragmentation.
CUDA_OVERHEAD_GIB = 0.75
MARGIN = 0.05
WORTH_SAYING_GIB = 0.1
MOST_GPUS = 8


class Ledger(Frozen):
    parameters: int
    trainable_parameters: int
    exact: bool
    """False if the architecture is unknown and was sized like a Llama, or has parts that are not counted."""
    micro_batch: int
    max_length: int
    precision: Precision
    terms_gib: dict[str, float]
    """What is alive at the peak. The terms add up to `tensor_peak_gib`."""
    dominant: str
    model_state_gib: float
    """Weights, gradients and optimizer state over all GPUs, which no batch setting changes."""
    tensor_peak_gib: float
    """For batches without padding."""
    required_gib: float
    """`padded_peak_gib`, `overhead_gib` and `vllm_gib` together."""
    remedies: tuple[Remedy, ...] = ()
    notes: tuple[str, ...] = ()
    gpu_count: int = 1
    """The figures are for each of this many GPUs."""
    nodes: int = 1
    """Over which those GPUs are spread. Host memory and disk are for each."""
    network_gib: float = 0
    """What a node sends to the next in a step."""
    sharded: bool = False
    peak_phase: Phase = "training"
    phases_gib: dict[str, float] = {}  # noqa: RUF012 - pydantic copies it
    """The tensor peak of each phase. That of a merge is 0, because it runs on the host."""
    padded_peak_gib: float = 0
    overhead_gib: float = 0
    """CUDA's, and the margin."""
    vllm_gib: float = 0
    """vLLM's share of a GPU that has just `required_gib`."""
    host_ram_gib: float = 0
    """An estimate for the whole machine."""
    disk_gib: int = 0
    checkpoint_gib: float = 0
    cheapest: Offer | None = None
    """The offer with the lowest hourly price that fits."""


def required_gib(step: Step) -> float:
    """The usable memory that each GPU must have."""
    if not step.job.uses_vllm:
        return _trainer_gib(step)
    # vLLM takes its share of whatever the GPU has, so both parts must be large enough.
    share = step.job.grpo.gpu_memory_utilization
    return max(_trainer_gib(step) / (1 - share), _with_overhead_gib(step.vllm_bytes()) / share)


def make_ledger(job: Job, shape: Shape) -> Ledger:
    """The least memory that the job can run in: with `micro_batch: auto`, one example at a time."""
    step = smallest_step(job, shape)
    peaks = {phase: max(moments, key=lambda each: sum(each.values())) for phase, moments in step.phases.items()}
    phase = max(peaks, key=lambda phase: sum(peaks[phase].values()))
    terms = dict.fromkeys(("weights", "gradients", "optimizer", "activations", "loss_head"), 0.0) | peaks[phase]
    terms_gib = {name: round(size / GIB, 3) for name, size in terms.items()}
    dominant = max(terms, key=terms.__getitem__)
    trained, required = trainable_parameters(job, shape), required_gib(step)
    padded_gib = replace(step, padded=True).peak() / GIB
    vllm_gib = required * job.grpo.gpu_memory_utilization * job.uses_vllm
    phases_gib = {str(name): round(sum(moment.values()) / GIB, 3) for name, moment in peaks.items()}
    return Ledger(
        parameters=shape.parameters,
        trainable_parameters=trained,
        exact=shape.exact,
        micro_batch=step.micro_batch,
        max_length=job.max_length,
        precision=step.precision,
        terms_gib=terms_gib,
        dominant=dominant,
        model_state_gib=round((step.frozen_weights() + (2 * FP32 + optimizer_bytes(job)) * trained) / GIB, 2),
        tensor_peak_gib=round(sum(terms_gib.values()), 3),
        required_gib=round(required, 2),
        remedies=_remedies(step, dominant),
        notes=tuple(_caveats(step)),
        gpu_count=step.gpus,
        nodes=job.resources.nodes,
        network_gib=round(bytes_between_nodes(step) / GIB, 3),
        sharded=step.sharded,
        peak_phase=phase,
        phases_gib=phases_gib | ({"merge": 0.0} if job.output.merge else {}),
        padded_peak_gib=round(padded_gib, 3),
        overhead_gib=round(required - vllm_gib - padded_gib, 2),
        vllm_gib=round(vllm_gib, 2),
        host_ram_gib=round(host_ram_gib(step), 1),
        disk_gib=disk_gib(job, shape),
        checkpoint_gib=round(checkpoint_gib(job, shape), 3),
    )


def smallest_step(job: Job, shape: Shape) -> Step:
    micro_batch, precision = job.train.micro_batch, job.train.precision
    gpus = job.resources.least_gpus
    sharded = gpus > 1 and not job.cannot_shard and job.resources.parallel != "ddp"
    micro_batch, precision = 1 if micro_batch == "auto" else micro_batch, "bf16" if precision == "auto" else precision
    return Step(job, shape, micro_batch, precision, gpus, sharded)


def possible_remedies(job: Job, shape: Shape) -> Iterator[Saver]:
    """The memory savers that go with the job's other settings, and better ways to share out its GPUs."""
    for key, value, changes in memory_savers(job):
        if job.resources.parallel != "fsdp" or not job.changed(key, value).cannot_shard:
            yield key, value, changes
    step = smallest_step(job, shape)
    if job.uses_vllm:
        vllm_gib = _with_overhead_gib(step.vllm_bytes())
        share = round(vllm_gib / (vllm_gib + _trainer_gib(step)), 2)
        yield "grpo.gpu_memory_utilization", min(max(share, 0.01), 0.99), False
    if job.cannot_shard:
        return
    if job.resources.parallel == "ddp":
        yield "resources.parallel", "auto", False
    elif job.tuning == "full" or step.sharded:
        share = Batching.of(job).divisible // step.micro_batch
        nodes = job.resources.nodes
        if counts := [each for each in (2, 4, MOST_GPUS) if each * nodes > step.gpus and share % (each * nodes) == 0]:
            yield "resources.gpu_count", counts[-1], False
        elif step.gpus >= MOST_GPUS and share % (2 * step.gpus) == 0:
            yield "resources.nodes", 2 * nodes, False


def _remedies(step: Step, dominant: str) -> tuple[Remedy, ...]:
    """First those that move the dominant term. Of these and of the rest, first those that keep the result."""

    def largest(each: Step) -> float:
        return max(moment.get(dominant, 0) for moment in each.moments())

    required, remedies = required_gib(step), []
    for key, value, changes in possible_remedies(step.job, step.shape):
        other = smallest_step(step.job.changed(key, value), step.shape)
        if (saved := required - (left := required_gib(other))) >= WORTH_SAYING_GIB:
            remedy = Remedy(
                setting=setting(key, value),
                saves_gib=round(saved, 2),
                required_gib=round(left, 2),
                changes_result=changes,
                moves_dominant=largest(other) <= 0.9 * largest(step),
            )
            remedies.append(remedy)
    return tuple(sorted(remedies, key=lambda each: (not each.moves_dominant, each.changes_result, -each.saves_gib)))


def _trainer_gib(step: Step) -> float:
    return _with_overhead_gib(replace(step, padded=True).peak())


def _with_overhead_gib(size: float) -> float:
    return size / GIB * (1 + MARGIN) + CUDA_OVERHEAD_GIB


def _caveats(step: Step) -> Iterator[str]:
    job, shape = step.job, step.shape
    if shape.irregular:
        yield f"Only the regular text layers of this {shape.family} model are counted, so its figures are estimates."
    elif not shape.exact:
        yield f"The architecture {shape.family} is not one that the ledger knows, so its figures are estimates."
    if attention_kernel(job, shape) == "eager":
        yield "This model's attention is eager, so its memory grows with the square of the length."
    if shape.experts and job.tuning == "qlora":
        yield "bitsandbytes leaves the experts unquantized."
    if job.uses_vllm:
        yield f"vLLM takes {job.grpo.gpu_memory_utilization:.0%} of the GPU, which the required figure allows for."
    if job.output.merge:
        yield f"The merge uses no GPU, and about {merge_ram_gib(job, shape):.0f} GiB of host memory."
    if job.engine == "unsloth":
        yield "Unsloth is taken to need what TRL does, but with checkpointed activations in host memory."
    untraced = {
        "Unsloth": job.engine == "unsloth",
        "vLLM": job.uses_vllm,
        "int8": job.tuning == "qlora" and job.quantization == "int8",
        "several GPUs": step.gpus > 1,
    }
    if names := [name for name, used in untraced.items() if used]:
        yield f"No trace has checked the ledger's figures for {' or '.join(names)}."
