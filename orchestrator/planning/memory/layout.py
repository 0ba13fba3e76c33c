"""How a job's rows are laid out in a micro-batch: end to end or padded, and filled by tokens or by rows."""

from orchestrator.job.spec import Job
from orchestrator.model.shape import PLAIN_FAMILIES, Shape

FLAT_FAMILIES = frozenset(
    {"gemma", "gemma3_text", "gpt2", "granite", "llama", "mistral", "mixtral", "olmo2", "olmo3", "phi3"}
    | {"qwen2", "qwen3", "qwen3_moe", "smollm3"}
)
"""In these, tokens meet only in SDPA attention, and tests/training/test_flattening.py checks the gradient of each.

Linear attention, Mamba and convolutions would carry one row's state into the next, and Bloom's ALiBi its positions.
Qwen2-MoE keeps its sliding window in the mask alone.
"""
KNOWN_FAMILIES = PLAIN_FAMILIES.union(
    {"gemma3n_text", "gemma4_text", "glm4_moe", "gpt_oss", "llama4_text", "nemotron_h"},
    {"qwen3_5_moe_text", "qwen3_5_text"},
)
"""The ledger follows the code of these, and benchmarks/ledger_traces.csv has their peaks."""
_NEED_TRL_BATCHES = (
    "activation_checkpointing_kwargs",
    "label_smoothing_factor",
    "packing",
    "pad_to_multiple_of",
    "padding_free",
    "torch_compile",
    "trust_remote_code",
    "use_liger_kernel",
)
"""With one of these in `train.args`, TRL's batches and layers are left as they are."""


def is_traced(shape: Shape) -> bool:
    """Whether the ledger knows which tensors the model's layers keep. It needs their own sizes for that."""
    return shape.exact and shape.family in KNOWN_FAMILIES


def attention_kernel(job: Job, shape: Shape) -> str:
    """Name the attention implementation that transformers will use, such as `sdpa` or `eager`."""
    options = job.train.args.get("model_init_kwargs")
    if isinstance(options, dict) and options.get("attn_implementation"):
        return str(options["attn_implementation"])
    return "eager" if shape.eager_attention else "sdpa"


def can_flatten(job: Job, shape: Shape) -> bool:
    """Whether the job's rows can be laid end to end without seeing each other."""
    is_tested = shape.family in FLAT_FAMILIES and not shape.irregular
    return _batches_are_ours(job) and is_tested and attention_kernel(job, shape) == "sdpa"


def fills_by_tokens(job: Job) -> bool:
    """Whether micro-batches are filled up to a budget of tokens. GRPO's are made before their lengths are known."""
    return _batches_are_ours(job) and job.method != "grpo" and job.train.micro_batch == "auto"


def _batches_are_ours(job: Job) -> bool:
    # A run of the first edition keeps the trainer that it was launched with, which pads every batch.
    if job.defaults == 1 or job.engine != "trl":
        return False
    return not any(job.train.args.get(name) and job.is_on(name) is not False for name in _NEED_TRL_BATCHES)
