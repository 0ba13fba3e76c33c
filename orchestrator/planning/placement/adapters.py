"""Which adapters vLLM can generate with."""

from orchestrator.job.spec import Job
from orchestrator.model.shape import Shape


def beyond_vllm(job: Job, shape: Shape) -> str | None:
    """Name what vLLM would not be given of the job's adapter, if there is anything."""
    if job.tuning == "full":
        return None
    lora = job.lora
    adapts_embeddings = any(target.endswith("embed_tokens") for target in lora.targets)
    if job.engine == "unsloth":
        # Unsloth hands over the low-rank matrices alone, and trains the embeddings whole if they are a target.
        if lora.train_fully or adapts_embeddings:
            return "layers that Unsloth trains whole"
        return "Unsloth's DoRA" if lora.dora else None
    if shape.tied_head and (len(lora.whole_tables) == 1 or adapts_embeddings):
        return "a head that is trained apart from the embeddings it is tied to"
    return None
