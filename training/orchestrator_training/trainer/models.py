"""Loads the model that training starts from. It is never a checkpoint, or DPO's reference would move."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed

from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.merge import count_embedded_tokens, grow_embeddings, merge

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Start(NamedTuple):
    """Where the model that training starts from is."""

    source: str
    revision: str | None
    adapter: Path | None


class Loaded(NamedTuple):
    """A model that is ready to be handed to TRL."""

    model: Any
    new_adapter: Any
    """The settings of one that TRL is to add."""
    starting_adapter: Path | None
    vocabulary_grew: bool


def starting_point(spec: AttemptSpec) -> Start:
    start = Start(str(spec.model_folder or spec.task.model), spec.task.revision, _starting_adapter(spec))
    if not (start.adapter and spec.task.job.tuning == "full"):
        return start
    if ranks.local_rank() == 0:
        merge(start.source, start.revision, start.adapter, spec.folder / "base", load_options(spec))
    ranks.wait_for_all()
    return Start(str(spec.folder / "base"), None, None)


def load(spec: AttemptSpec, start: Start, highest_id: int, tokenizer_size: int) -> Loaded:
    """`highest_id` is that of the tokens in the rows. A model that has no embedding for it gets more."""
    job, (source, revision, adapter) = spec.task.job, start
    if spec.assignment.engine == "unsloth":
        from orchestrator_training.trainer import unsloth_models

        model = unsloth_models.load_base(spec, source, revision, weights_dtype(spec), load_options(spec))
    else:
        on_gpu = not (spec.assignment.on_cpu or spec.assignment.sharded)
        options = {"device_map": {"": ranks.local_rank() if on_gpu else "cpu"}, **_quantization(spec)}
        options |= load_options(spec) | {"revision": revision, "dtype": weights_dtype(spec)}
        model = AutoModelForCausalLM.from_pretrained(source, **options)
        _keep_trainable(model)
    size = model.get_input_embeddings().weight.shape[0]
    # New embeddings are drawn at random, and each attempt must draw the same.
    set_seed(job.train.seed)
    grow_embeddings(model, max(tokenizer_size * (highest_id >= size), count_embedded_tokens(adapter) if adapter else 0))
    has_grown = model.get_input_embeddings().weight.shape[0] != size
    if job.tuning == "full":
        return Loaded(model, None, None, has_grown)
    if spec.assignment.engine == "unsloth":
        return Loaded(unsloth_models.with_adapter(spec, model, adapter, load_options(spec)), None, adapter, has_grown)
    if adapter is None:
        return Loaded(model, new_adapter_config(spec), None, has_grown)
    model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
    for module in model.modules():
        if isinstance(getattr(module, "lora_dropout", None), torch.nn.ModuleDict):
            module.lora_dropout["default"] = torch.nn.Dropout(job.lora.dropout)
    return Loaded(model, None, adapter, has_grown)


def load_options(spec: AttemptSpec) -> dict[str, Any]:
    """What the user wants passed to `from_pretrained`, such as attn_implementation."""
    job = spec.task.job
    theirs: Any = job.train.args.get("model_init_kwargs") or {}
    return {"trust_remote_code": bool(job.is_on("trust_remote_code")), **theirs}


def _keep_trainable(model: Any) -> None:
    """On a CPU with AVX-512 bf16, the first evaluation would repack 4-bit weights for a kernel without gradients."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _starting_adapter(spec: AttemptSpec) -> Path | None:
    if (adapter := spec.task.adapter) is None:
        return None
    if adapter.in_bundle:
        return spec.starting_adapter
    wanted = ["adapter_*", "tokenizer*", "chat_template*", "special_tokens_map.json", "generation_config.json"]
    return Path(snapshot_download(adapter.name, revision=adapter.revision, allow_patterns=wanted))


def weights_dtype(spec: AttemptSpec) -> Any:
    """Weights that are trained stay in fp32, or updates at a rate of 1e-6 would be rounded away."""
    return torch.float32 if spec.task.job.tuning == "full" else _DTYPES[spec.assignment.precision]


def _quantization(spec: AttemptSpec) -> dict[str, Any]:
    job = spec.task.job
    if job.tuning != "qlora":
        return {}
    if job.quantization == "int8":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=weights_dtype(spec),
    )
    return {"quantization_config": nf4}


def new_adapter_config(spec: AttemptSpec) -> Any:
    lora = spec.task.job.lora
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules="all-linear" if lora.targets == ("all-linear",) else list(lora.targets),
        modules_to_save=list(lora.train_fully or ()) or None,
    )
