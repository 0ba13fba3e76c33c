"""Settings of the adapter that PEFT, Unsloth or vLLM would refuse for this model, or pass over in silence."""

from collections.abc import Iterator

from orchestrator.base.wording import closest, listed
from orchestrator.job.load import JobFile
from orchestrator.job.spec import Job
from orchestrator.model.lookup import Model
from orchestrator.model.shape import Shape
from orchestrator.planning.checks.finding import Finding, error
from orchestrator.planning.memory.parameters import adapted_linears, whole_tensors
from orchestrator.planning.placement.adapters import beyond_vllm


def check_adapter(source: JobFile, model: Model) -> Iterator[Finding]:
    """Check the `lora` settings against the model's layers, the engine and the quantization."""
    job = source.job
    if job.tuning == "full":
        return
    for name in job.lora.train_fully or ():
        yield from _check_whole_layer(source, model, name)
    yield from _check_experts(source, model.shape)
    if job.lora.dora and job.tuning == "qlora" and job.quantization == "int8":
        yield error(source.mistake("lora.dora", "fails in PEFT on an 8-bit base", "set quantization: nf4"))
    if job.engine == "trl" and any(target.endswith("lm_head") for target in job.lora.targets):
        problem = "TRL can't train an adapter on lm_head"
        yield error(source.mistake("lora.targets", problem, "name it under lora.train_fully instead"))
    obstacle = beyond_vllm(job, model.shape)
    if job.uses_vllm and obstacle:
        yield error(source.mistake("grpo.vllm", f"vLLM can't generate with {obstacle}", "write auto"))


def _check_whole_layer(source: JobFile, model: Model, name: str) -> Iterator[Finding]:
    job = source.job
    weights = model.shape.tensors
    outside = {*weights.outside, "lm_head"}
    last = name.rpartition(".")[2]
    alone = job.changed("lora.train_fully", (name,))
    covered = {path for kind in weights.kinds for path in whole_tensors(alone, kind)}
    quantized = {linear.path for linear in model.shape.linears() if linear.block not in {"experts", "router"}}
    if model.shape.exact and not (covered or last in outside or model.adapter):
        modules = {part for kind in weights.kinds for path in kind.tensors for part in path.split(".")}
        choices = sorted(outside | modules - {"bias", "biases"})
        guess = closest(name, choices)
        fix = f"did you mean {guess}?" if guess else f"choose from {listed(choices)}"
        yield error(source.mistake("lora.train_fully", f"the model has no layer {name}", fix), "degrades")
    elif covered & quantized and (job.tuning == "qlora" or weights.prequantized):
        problem = f"{name} is quantized, and such weights can't be trained"
        yield error(
            source.mistake("lora.train_fully", problem, "remove it, or use tuning: lora on an unquantized model")
        )
    elif job.engine == "unsloth" and last not in {"embed_tokens", "lm_head"} and "norm" not in last:
        problem = f"Unsloth trains only embed_tokens, lm_head and norms whole, and not {name}"
        yield error(source.mistake("lora.train_fully", problem, "remove it, or write engine: trl"))


def _check_experts(source: JobFile, shape: Shape) -> Iterator[Finding]:
    """Find what PEFT lacks for the matrices of routed experts, which are stacked in one tensor."""
    job = source.job
    adapted = _adapted_experts(job, shape)
    if not adapted:
        return
    for key in ("lora.dora", "lora.dropout"):
        if job.get(key):
            fix = "remove it, or write lora.targets: all-linear, which leaves the routed experts alone"
            yield error(source.mistake(key, "PEFT does not have it for an adapter on routed experts", fix))
    halves = {"gate_proj", "up_proj"}.intersection(job.lora.targets)
    if "gate_up_proj" in adapted and len(halves) == 1:
        problem = "the experts' gate_proj and up_proj are one matrix"
        yield error(source.mistake("lora.targets", problem, "name both of them, or neither"))


def _adapted_experts(job: Job, shape: Shape) -> set[str]:
    if not shape.exact or job.engine != "trl":
        return set()
    linears = (linear for kind in shape.tensors.kinds for linear in adapted_linears(job, shape, kind))
    return {linear.name for linear in linears if linear.experts}
