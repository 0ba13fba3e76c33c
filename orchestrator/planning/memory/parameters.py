"""Which parameters a job trains, and the bytes that they and the frozen ones take."""

import math
import re

from orchestrator.job.spec import Job, Precision
from orchestrator.model.shape import Shape
from orchestrator.model.weights import EMBEDDINGS, HEADS, LayerKind, Linear

GIB = 2**30
FP32 = 4
NF4_BYTES = 0.516  # four bits and the doubly quantized scales

# PEFT takes the names that experts had before transformers fused them, except in these families.
_EXPERT_NAMES = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "w1": "gate_up_proj", "w2": "down_proj"}
_EXPERTS_WITHOUT_NAMES = {"gemma4_text", "gpt_oss", "llama4_text", "nemotron_h", "qwen3_5_moe_text"}
# PEFT refuses an adapter on the out_proj of these.
_MAMBA_FAMILIES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
_FP32_ROUTERS = {"glm4_moe", "nemotron_h"}
_OF_ONE_LAYER = re.compile(r"(?:.*\.)?(\d+)(?:\.(.+))?")


def compute_bytes(precision: Precision) -> int:
    """Give the bytes of one value in the precision that the job computes in."""
    return FP32 if precision == "fp32" else 2


def adapted_linears(job: Job, shape: Shape, kind: LayerKind) -> list[Linear]:
    """List the matrices that get an adapter in a kind of layer."""
    if job.tuning == "full":
        return []
    adapted = _targeted(job, shape, kind)
    if not adapted and not any(_targeted(job, shape, other) for other in shape.tensors.kinds):
        # A name that we can't place, as in a family that we don't know, is sized as if it meant every matrix.
        adapted = list(kind.linears)
    whole = [name for name in job.lora.train_fully or () if not _OF_ONE_LAYER.fullmatch(name)]
    return [linear for linear in adapted if not any(_is_within(linear.path, name) for name in whole)]


def _targeted(job: Job, shape: Shape, kind: LayerKind) -> list[Linear]:
    names = {target.rpartition(".")[2] for target in job.lora.targets}
    if "all-linear" in names and job.defaults == 1 and not shape.weights:
        return list(kind.linears)  # The first edition's trainer lets PEFT add the routers and the experts.
    fused_names = {_EXPERT_NAMES.get(name, name) for name in names}
    if shape.weights and shape.family in _EXPERTS_WITHOUT_NAMES:
        fused_names = set()

    def is_targeted(linear: Linear) -> bool:
        if linear.experts:
            return "experts" in names or linear.name in fused_names
        is_refused = linear.name == "out_proj" and shape.family in _MAMBA_FAMILIES
        return linear.name in names or ("all-linear" in names and linear.block != "router" and not is_refused)

    return list(filter(is_targeted, kind.linears))


def adapter_parameters(job: Job, linear: Linear) -> int:
    """Count the parameters of the adapter on one matrix, over all its experts."""
    rank = job.lora.rank
    if linear.experts and linear.name == "gate_up_proj" and "experts" not in job.lora.targets:
        rank *= 2  # PEFT doubles the rank where the names of two matrices stand for the fused one.
    magnitudes = linear.outputs if job.lora.dora else 0
    return (rank * (linear.inputs + linear.outputs) + magnitudes) * max(linear.experts, 1)


def whole_tensors(job: Job, kind: LayerKind) -> dict[str, int]:
    """Name the tensors of a kind of layer that `lora.train_fully` covers, each with the number of layers."""
    layers: dict[str, set[int]] = {}
    for name in job.lora.train_fully or ():
        one = _OF_ONE_LAYER.fullmatch(name)
        module = one[2] if one else name
        positions = {int(one[1])}.intersection(kind.positions) if one else set(kind.positions)
        for path in kind.tensors:
            if positions and (module is None or _is_within(path, module)):
                layers.setdefault(path, set()).update(positions)
    return {path: len(positions) for path, positions in layers.items()}


def _is_within(path: str, module: str) -> bool:
    return f".{module}." in f".{path}."


def trains_whole(job: Job, modules: tuple[str, ...]) -> bool:
    """Whether a module outside the layers, which has one of these names, is trained with all its weights."""
    return job.tuning == "full" or any(name.rpartition(".")[2] in modules for name in job.lora.train_fully or ())


def whole_tables(job: Job, shape: Shape) -> int:
    """Count how many of the embeddings and the head are trained. Two that are tied stay one."""
    tables = trains_whole(job, EMBEDDINGS) + trains_whole(job, HEADS)
    return min(tables, 1) if shape.tied_head else tables


def trainable_parameters(job: Job, shape: Shape) -> int:
    """Count the parameters that are trained: all but the towers, or the adapters and the copies beside them."""
    weights = shape.tensors
    if job.tuning == "full":
        return weights.parameters - weights.towers
    trained = 0
    for kind in weights.kinds:
        trained += kind.count * sum(adapter_parameters(job, linear) for linear in adapted_linears(job, shape, kind))
    if not job.lora.train_fully:
        return trained
    for kind in weights.kinds:
        trained += sum(layers * math.prod(kind.tensors[path]) for path, layers in whole_tensors(job, kind).items())
    others = (name for name in weights.outside if name not in EMBEDDINGS + HEADS and trains_whole(job, (name,)))
    return (
        trained + whole_tables(job, shape) * shape.embedding_parameters + sum(weights.outside[name] for name in others)
    )


def optimizer_bytes(job: Job) -> int:
    """Give the bytes of optimizer state for each trained parameter."""
    return 8 if job.train.optimizer == "adamw" else 2


def frozen_bytes(job: Job, shape: Shape, precision: Precision) -> float:
    """Count the bytes of the weights that are not trained, as they are held on the GPU."""
    if job.tuning == "full":
        return FP32 * shape.tensors.towers
    quantized = quantized_parameters(shape) if job.tuning == "qlora" else 0
    quantized_bytes = NF4_BYTES if job.quantization == "nf4" else 1
    in_fp32 = 0
    if shape.weights and shape.family in _FP32_ROUTERS:
        kinds = shape.weights.kinds
        in_fp32 = sum(kind.count * linear.parameters for kind in kinds for linear in kind.blocks.get("router", ()))
    others = shape.parameters - quantized - in_fp32
    return quantized_bytes * quantized + FP32 * in_fp32 + compute_bytes(precision) * others


def quantized_parameters(shape: Shape) -> int:
    """Count the parameters that QLoRA quantizes: no embeddings, head, towers, routed experts or router."""
    weights = shape.tensors
    return weights.prequantized or sum(
        kind.count * linear.parameters
        for kind in weights.kinds
        for linear in kind.linears
        if linear.block not in {"experts", "router"}
    )


def has_reference(job: Job) -> bool:
    """Whether a second model is loaded as the reference. With an adapter, TRL switches the adapter off instead."""
    if job.tuning != "full":
        return False
    if job.method == "dpo":
        return not job.is_on("precompute_ref_log_probs")
    return job.method == "grpo" and bool(job.train.args.get("beta"))
