"""Loads a model with Unsloth, which must have been imported before transformers and TRL."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from unsloth import FastLanguageModel

from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer.adapters import choose_targets, read_adapter_config
from orchestrator_training.trainer.lora_settings import peft_settings
from orchestrator_training.trainer.weights import load_weights


def load_base(spec: AttemptSpec, source: str, revision: str | None, dtype: Any, options: dict[str, Any]) -> Any:
    """Load the base model, with vLLM beside it if the attempt uses that."""
    job = spec.task.job
    quantization = job.quantization if job.tuning == "qlora" else None
    max_tokens = job.max_length
    if job.method == "grpo":
        max_tokens += job.grpo.max_completion_length
    vllm_options: dict[str, Any] = {}
    if spec.assignment.vllm:
        vllm_options = {
            "fast_inference": True,
            "gpu_memory_utilization": job.grpo.gpu_memory_utilization,
            "max_lora_rank": job.lora.rank,
        }
        if revision:
            # With vLLM, Unsloth would drop the revision.
            source = snapshot_download(source, revision=revision, ignore_patterns=["*/*", "*.bin"])
            revision = None
    # Its tokenizer is not used, since it changes the templates of some models.
    model, _ = FastLanguageModel.from_pretrained(
        source,
        revision=revision,
        # It would otherwise swap in a quantized copy of its own, which the pinned revision says nothing of.
        use_exact_model_name=True,
        max_seq_length=max_tokens,
        dtype=dtype,
        load_in_4bit=quantization == "nf4",
        load_in_8bit=quantization == "int8",
        full_finetuning=job.tuning == "full",
        use_gradient_checkpointing=_checkpointing(spec),
        random_state=job.train.seed,
        **vllm_options,
        **options,
    )
    return model


def add_adapter(spec: AttemptSpec, model: Any, adapter: Path | None, options: dict[str, Any]) -> Any:
    """Give the model an adapter of the job's shape, with the weights of `adapter` if there is one."""
    job = spec.task.job
    lora = job.lora
    targets = choose_targets(model, lora.targets)
    if adapter:
        saved = read_adapter_config(model, adapter)
        # A job that was stored before it had this key says false.
        lora = lora.but(rslora=saved.use_rslora)
        for name in (*targets, "rank_pattern", "alpha_pattern"):
            value = getattr(saved, name)
            targets[name] = sorted(value) if isinstance(value, set) else value
    # Given None, Unsloth would add the routed experts.
    targets["target_parameters"] = targets["target_parameters"] or []
    if os.environ.get("UNSLOTH_USE_NEW_MODEL") == "1" and not spec.assignment.vllm:
        # Otherwise its generic path filters the targets by their names. exclude_modules keeps the towers out.
        targets["finetune_vision_layers"] = True
    model = FastLanguageModel.get_peft_model(
        model,
        use_gradient_checkpointing=_checkpointing(spec),
        random_state=job.train.seed,
        **peft_settings(lora, model),
        **targets,
    )
    if adapter:
        load_weights(model, adapter, options)
    return model


def _checkpointing(spec: AttemptSpec) -> str | bool:
    return "unsloth" if spec.assignment.activation_checkpointing else False
