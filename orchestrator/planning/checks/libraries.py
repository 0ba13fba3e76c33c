"""What the pinned transformers and TRL take, and what became of the arguments that they once took."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from orchestrator.base.wording import closest

RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "include_tokens_per_second": "include_num_input_tokens_seen",
    "max_seq_length": "max_length",
    "no_cuda": "use_cpu",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "push_to_hub_token": "hub_token",
    "tokenizer": "processing_class",
    "use_liger": "use_liger_kernel",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "warmup_ratio": "warmup_steps",
}
"""The value keeps its meaning under the new name. A float below 1 in warmup_steps is a ratio."""

RESHAPED = {
    "dispatch_batches": "move it into accelerator_config",
    "fsdp_min_num_params": "move it into fsdp_config, as min_num_params",
    "fsdp_transformer_layer_cls_to_wrap": "move it into fsdp_config, as transformer_layer_cls_to_wrap",
    "group_by_length": 'write train_sampling_strategy="group_by_length"',
    "include_inputs_for_metrics": 'write include_for_metrics=["inputs"]',
    "logging_dir": "set the variable TENSORBOARD_LOGGING_DIR",
    "max_completion_length": "use max_length, which counts the prompt and the completion",
    "max_prompt_length": "remove it, and leave out the prompts that are too long",
    "push_to_hub_model_id": "write hub_model_id, with the namespace",
    "push_to_hub_organization": "make it part of hub_model_id",
    "split_batches": "move it into accelerator_config",
    "torchdynamo": "write torch_compile_backend",
}

HARMLESS = {"fp16_backend", "fp16_opt_level", "half_precision_backend", "overwrite_output_dir", "save_safetensors"}
"""These were removed, and leaving them out changes nothing that is learned."""

GONE = {
    "AdamW": "use torch.optim.AdamW",
    "ConstantLengthDataset": "set packing=True in SFTConfig",
    "DataCollatorForCompletionOnlyLM": "give the data as prompt and completion, of which SFTTrainer trains the second",
    "setup_chat_format": "set chat_template_path in SFTConfig",
}
"""Classes and functions."""

LOADING = {"torch_dtype": "dtype", "use_auth_token": "token"}
"""Renamed in `from_pretrained`."""


@cache
def table() -> dict[str, Any]:
    """training/library_table.py writes it."""
    return dict(json.loads(files(__package__).joinpath("libraries.json").read_text("utf-8")))


def arguments_of(name: str) -> dict[str, Any] | None:
    """Each argument of a config or a trainer, with the kind of its value."""
    if name in table()["configs"]:
        return {**table()["shared"], **table()["configs"][name]}
    return dict.fromkeys(table()["trainers"][name], "") if name in table()["trainers"] else None


def pinned_versions() -> str:
    return "transformers {transformers} and TRL {trl}".format(**table()["versions"])


def suggest_fix(argument: str, name: str) -> str:
    """What to do about an argument that the class `name` does not take."""
    taken = arguments_of(name) or {}
    if RENAMED.get(argument) in taken:
        return f"write {RENAMED[argument]}"
    config = "TrainingArguments" if name == "Trainer" else name.replace("Trainer", "Config")
    if name != config and (moved := RENAMED.get(argument, argument)) in (arguments_of(config) or ()):
        return f"give it to {config}" + f", as {moved}" * (moved != argument)
    if argument in RESHAPED:
        return RESHAPED[argument]
    if name == "TrainingArguments" and RENAMED.get(argument, argument) in table()["configs"]["SFTConfig"]:
        return "use SFTConfig, which has it"
    guess = None if argument in HARMLESS else closest(argument, taken)
    return f"remove it, or did you mean {guess}?" if guess else "remove it"
