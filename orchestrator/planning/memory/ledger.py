"""A job's memory, term by term, and the settings that would lower it."""

from collections.abc import Iterator
from dataclasses import replace

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Offer
from orchestrator.job.batching import Batching
from orchestrator.job.spec import Job, Precision
from orchestrator.model.shape import Shape
from orchestrator.model.weights import PER_LAYER_EMBEDDINGS
from orchestrator.planning.memory.host import checkpoint_gib, conversion_ram_gib, disk_gib, host_ram_gib, merge_ram_gib
from orchestrator.planning.memory.layout import KNOWN_FAMILIES, attention_kernel, can_flatten, is_traced
from orchestrator.planning.memory.network import bytes_between_nodes
from orchestrator.planning.memory.parameters import (
    FP32,
    GIB,
    optimizer_bytes,
    quantized_parameters,
    trainable_parameters,
)
from orchestrator.planning.memory.remedies import Remedy, SettingChange, memory_savers, setting
from orchestrator.planning.memory.step import Phase, StepMemory, total_bytes

# Assumed, not measured: the CUDA context with its kernels' workspaces, and the allocator's fragmentation.
CUDA_OVERHEAD_GIB = 0.75
MARGIN = 0.05

MIN_SAVING_GIB = 0.1
"""A remedy that saves less is not shown."""
MAX_GPUS_PER_NODE = 8
_USUAL_TERMS = ("weights", "gradients", "optimizer", "activations", "loss_head")
"""Every ledger lists these, even where they are 0."""


class Ledger(Frozen):
    """The GPU memory that a job needs, term by term, and the settings that would lower it."""

    parameters: int
    trainable_parameters: int
    exact: bool
    """False if the architecture is unknown, or its parameters are guessed. The figures then err high."""
    micro_batch: int
    max_length: int
    precision: Precision
    terms_gib: dict[str, float]
    """What is alive at the peak. The terms add up to `tensor_peak_gib`."""
    dominant: str
    """The name of the largest term."""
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
    """vLLM's share of a GPU that has just `required_gib`, less the weights that the trainer shares with it."""
    host_ram_gib: float = 0
    """An estimate for the whole machine."""
    disk_gib: int = 0
    checkpoint_gib: float = 0
    cheapest: Offer | None = None
    """The offer with the lowest hourly price that fits."""


def required_gib(step: StepMemory) -> float:
    """Give the usable memory that each GPU must have."""
    if not step.job.uses_vllm:
        return _trainer_gib(step)
    # vLLM takes its share of whatever the GPU has, so both parts must be large enough.
    vllm_share = step.job.grpo.gpu_memory_utilization
    return max(_trainer_gib(step) / (1 - vllm_share), _with_overhead_gib(step.vllm_bytes()) / vllm_share)


def make_ledger(job: Job, shape: Shape) -> Ledger:
    """Account for the least memory that the job can run in: with `micro_batch: auto`, one example at a time."""
    step = smallest_step(job, shape)
    ledger = ledger_of_step(step)
    return ledger.but(remedies=_remedies(step, ledger.dominant))


def ledger_of_step(step: StepMemory) -> Ledger:
    """Account for the memory of a step with given settings, such as those chosen for an offer. It has no remedies."""
    job = step.job
    shape = step.shape
    peaks = {phase: max(moments, key=total_bytes) for phase, moments in step.phases.items()}
    peak_phase = max(peaks, key=lambda phase: total_bytes(peaks[phase]))
    phases_gib = {str(phase): round(total_bytes(moment) / GIB, 3) for phase, moment in peaks.items()}
    if job.merges:
        phases_gib["merge"] = 0.0
    terms = dict.fromkeys(_USUAL_TERMS, 0.0) | peaks[peak_phase]
    terms_gib = {name: round(size / GIB, 3) for name, size in terms.items()}
    dominant = max(terms, key=lambda name: terms[name])
    trained = trainable_parameters(job, shape)
    model_state_bytes = step.frozen_weight_bytes() + (2 * FP32 + optimizer_bytes(job)) * trained
    needed_gib = required_gib(step)
    padded_gib = replace(step, padded=True).peak() / GIB
    vllm_gib = 0.0
    if job.uses_vllm:
        vllm_gib = needed_gib * job.grpo.gpu_memory_utilization - step.shared_bytes() / GIB
    return Ledger(
        parameters=shape.parameters,
        trainable_parameters=trained,
        exact=is_traced(shape),
        micro_batch=step.micro_batch,
        max_length=job.max_length,
        precision=step.precision,
        terms_gib=terms_gib,
        dominant=dominant,
        model_state_gib=round(model_state_bytes / GIB, 2),
        tensor_peak_gib=round(sum(terms_gib.values()), 3),
        required_gib=round(needed_gib, 2),
        notes=tuple(_notes(step)),
        gpu_count=step.gpus,
        nodes=job.resources.nodes,
        network_gib=round(bytes_between_nodes(step) / GIB, 3),
        sharded=step.sharded,
        peak_phase=peak_phase,
        phases_gib=phases_gib,
        padded_peak_gib=round(padded_gib, 3),
        overhead_gib=round(needed_gib - vllm_gib - padded_gib, 2),
        vllm_gib=round(vllm_gib, 2),
        host_ram_gib=round(host_ram_gib(step), 1),
        disk_gib=disk_gib(job, shape),
        checkpoint_gib=round(checkpoint_gib(job, shape), 3),
    )


def smallest_step(job: Job, shape: Shape) -> StepMemory:
    """Describe the step that needs the least memory within the job's settings, on a GPU that has bf16."""
    micro_batch = 1 if job.train.micro_batch == "auto" else job.train.micro_batch
    precision: Precision = "bf16" if job.train.precision == "auto" else job.train.precision
    gpus = job.resources.least_gpus
    sharded = gpus > 1 and not job.cannot_shard and job.resources.parallel != "ddp"
    return StepMemory(job, shape, micro_batch, precision, gpus, sharded, flattened=can_flatten(job, shape))


def possible_remedies(job: Job, shape: Shape) -> Iterator[SettingChange]:
    """Yield the memory savers that go with the job's other settings, and better ways to share out its GPUs."""
    for change in memory_savers(job):
        if job.resources.parallel != "fsdp" or not job.changed(change.key, change.value).cannot_shard:
            yield change
    step = smallest_step(job, shape)
    if job.uses_vllm:
        vllm_gib = _with_overhead_gib(step.vllm_bytes())
        vllm_share = round(vllm_gib / (vllm_gib + _trainer_gib(step)), 2)
        yield SettingChange("grpo.gpu_memory_utilization", min(max(vllm_share, 0.01), 0.99))
    if job.cannot_shard:
        return
    if job.resources.parallel == "ddp":
        yield SettingChange("resources.parallel", "auto")
    elif job.tuning == "full" or step.sharded:
        yield from _more_shards(step)


def _more_shards(step: StepMemory) -> Iterator[SettingChange]:
    """Yield the most GPUs for a node that share the batch evenly or, if the nodes are full, twice the nodes."""
    micro_batches = Batching.of(step.job).divisible // step.micro_batch
    nodes = step.job.resources.nodes
    for gpus_per_node in (MAX_GPUS_PER_NODE, 4, 2):
        gpus = gpus_per_node * nodes
        if gpus > step.gpus and micro_batches % gpus == 0:
            yield SettingChange("resources.gpu_count", gpus_per_node)
            return
    if step.gpus >= MAX_GPUS_PER_NODE and micro_batches % (2 * step.gpus) == 0:
        yield SettingChange("resources.nodes", 2 * nodes)


def _remedies(step: StepMemory, dominant: str) -> tuple[Remedy, ...]:
    """Work out what each remedy saves.

    Those that lower the dominant term come first. Of these and of the rest, those that keep the result come first.
    """
    before_gib = required_gib(step)
    remedies = []
    for change in possible_remedies(step.job, step.shape):
        changed = smallest_step(step.job.changed(change.key, change.value), step.shape)
        after_gib = required_gib(changed)
        saved_gib = before_gib - after_gib
        if saved_gib >= MIN_SAVING_GIB:
            remedy = Remedy(
                setting=setting(change.key, change.value),
                saves_gib=round(saved_gib, 2),
                required_gib=round(after_gib, 2),
                changes_result=change.changes_result,
                moves_dominant=_largest_bytes(changed, dominant) <= 0.9 * _largest_bytes(step, dominant),
            )
            remedies.append(remedy)
    remedies.sort(key=lambda remedy: (not remedy.moves_dominant, remedy.changes_result, -remedy.saves_gib))
    return tuple(remedies)


def _largest_bytes(step: StepMemory, term: str) -> float:
    return max(moment.get(term, 0) for moment in step.moments())


def _trainer_gib(step: StepMemory) -> float:
    return _with_overhead_gib(replace(step, padded=True).peak() - step.shared_bytes())


def _with_overhead_gib(tensor_bytes: float) -> float:
    return tensor_bytes / GIB * (1 + MARGIN) + CUDA_OVERHEAD_GIB


def _notes_on_model(job: Job, shape: Shape) -> Iterator[str]:
    weights = shape.tensors
    if shape.family not in KNOWN_FAMILIES:
        yield f"The architecture {shape.family} is not one that the ledger knows, so its figures are high estimates."
    if not shape.exact:
        yield "No safetensors headers were at hand, so the parameters are high estimates from the model's config."
    if weights.towers:
        yield f"Its towers for images or sound, with {weights.towers:,} parameters, are loaded and not trained."
    unquantized = {
        "the experts": any(linear.experts for linear in shape.linears()),
        "the per-layer embeddings": PER_LAYER_EMBEDDINGS in weights.outside,
    }
    if job.tuning == "qlora" and any(unquantized.values()):
        share = 1 - quantized_parameters(shape) / shape.parameters
        names = " and ".join(name for name, has in unquantized.items() if has)
        yield f"bitsandbytes leaves {names} unquantized, so {share:.0%} of the parameters stay as they are."


def _notes(step: StepMemory) -> Iterator[str]:
    job = step.job
    shape = step.shape
    yield from _notes_on_model(job, shape)
    if attention_kernel(job, shape) == "eager":
        yield "This model's attention is eager, so its memory grows with the square of the length."
    if job.uses_vllm:
        yield f"vLLM takes {job.grpo.gpu_memory_utilization:.0%} of the GPU, which the required figure allows for."
    if step.shared_bytes():
        yield "Unsloth shares the weights with vLLM, so they are within that share, and are counted once."
    if job.merges:
        yield f"The merge uses no GPU, and about {merge_ram_gib(job, shape):.0f} GiB of host memory."
    if job.output.gguf:
        yield f"The GGUF file takes no GPU, and about {conversion_ram_gib(job, shape):.0f} GiB of host memory."
    if job.engine == "unsloth":
        yield "Unsloth is taken to need what TRL does, but with checkpointed activations in host memory."
    untraced = {
        "Unsloth": job.engine == "unsloth",
        "vLLM": job.uses_vllm,
        "int8": job.tuning == "qlora" and job.quantization == "int8",
        "several GPUs": step.gpus > 1,
    }
    names = [name for name, used in untraced.items() if used]
    if names:
        yield f"No trace has checked the ledger's figures for {' or '.join(names)}."
