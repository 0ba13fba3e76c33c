"""Whether the model has what the job would train, in a form that can be trained."""

from collections.abc import Iterator

from orchestrator.job.load import JobFile
from orchestrator.model.lookup import Model
from orchestrator.model.quantization import BITSANDBYTES, DEQUANTIZED, Quantized
from orchestrator.planning.checks.finding import Finding, error, warning


def check_weights(source: JobFile, model: Model) -> Iterator[Finding]:
    """Check the job against how the model's weights are stored, and against its experts."""
    job = source.job
    if model.quantization:
        yield from _check_quantized(source, model.quantization)
    if job.tuning != "full" and "experts" in job.lora.targets and not model.shape.experts:
        yield error(source.mistake("lora.targets", "names experts, and the model has none", "remove it"))


def _check_quantized(source: JobFile, stored: Quantized) -> Iterator[Finding]:
    job = source.job
    fix = "name the unquantized model that it was made from"
    if stored.made_from:
        fix = f"name the unquantized model, which its card gives as {stored.made_from}"
    stored_as = f"is stored quantized as {stored.method}"
    if stored.method in DEQUANTIZED:
        if job.engine == "unsloth":
            yield error(source.mistake("model", f"{stored_as}, which Unsloth is not known to train", "use engine: trl"))
        elif job.uses_vllm:
            problem = f"the model {stored_as}, and vLLM's copy of it can't take the trained weights"
            yield error(source.mistake("grpo.vllm", problem, f"remove it, or {fix}"))
    elif stored.method == BITSANDBYTES:
        if job.tuning == "full":
            problem = f"{stored_as}, and such weights can't be trained"
            yield error(source.mistake("model", problem, f"{fix}, or write tuning: qlora"))
    elif job.tuning == "lora" and (job.setup or job.image):
        problem = f"{stored_as}, which loads only if your setup or image brings a package for it"
        yield warning(source.mistake("model", problem, f"if it does not, {fix}"), "stops")
    else:
        problem = f"{stored_as}, which the trainer's packages can't train"
        yield error(source.mistake("model", problem, f"{fix}; tuning: qlora quantizes that as it loads"))
