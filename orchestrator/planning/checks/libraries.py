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
"""The new name of each argument. The value keeps its meaning: a float below 1 in warmup_steps is a ratio."""

RESHAPED = {
    "attn_implementation": "move it into model_init_kwargs",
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
"""What to do about arguments for which a new name is not enough."""

HARMLESS = {"fp16_backend", "fp16_opt_level", "half_precision_backend", "overwrite_output_dir", "save_safetensors"}
"""These were removed, and leaving them out changes nothing that is learned."""

GONE = {
    "AdamW": "use torch.optim.AdamW",
    "ConstantLengthDataset": "set packing=True in SFTConfig",
    "DataCollatorForCompletionOnlyLM": "give the data as prompt and completion, of which SFTTrainer trains the second",
    "setup_chat_format": "set chat_template_path in SFTConfig",
}
"""What to use in place of classes and functions that were removed."""

RENAMED_IN_LOADING = {"torch_dtype": "dtype", "use_auth_token": "token"}
"""The new names of arguments of `from_pretrained`."""

GONE_FROM_LOADING = {
    "load_in_4bit": "write quantization_config=BitsAndBytesConfig(load_in_4bit=...)",
    "load_in_8bit": "write quantization_config=BitsAndBytesConfig(load_in_8bit=...)",
    "use_flash_attention_2": 'write attn_implementation="flash_attention_2"',
}
"""What to do about arguments that `from_pretrained` no longer takes."""


@cache
def library_table() -> dict[str, Any]:
    """Read what the pinned libraries export and take. training/library_table.py writes it."""
    return dict(json.loads(files(__package__).joinpath("libraries.json").read_text("utf-8")))


def is_config(class_name: str | None) -> bool:
    return class_name in library_table()["configs"]


def arguments_of(class_name: str) -> dict[str, Any]:
    """Give each argument of a config or a trainer, with the kind of its value. Any other class has none."""
    table = library_table()
    if is_config(class_name):
        return {**table["shared"], **table["configs"][class_name]}
    return dict.fromkeys(table["trainers"].get(class_name, ()), "")


def pinned_versions() -> str:
    """Name the pinned versions of both libraries, for a message."""
    return "transformers {transformers} and TRL {trl}".format(**library_table()["versions"])


def suggest_fix(argument: str, class_name: str) -> str:
    """Say what to do about an argument that a class does not take."""
    taken = arguments_of(class_name)
    if RENAMED.get(argument) in taken:
        return f"write {RENAMED[argument]}"
    current_name = RENAMED.get(argument, argument)
    config = "TrainingArguments" if class_name == "Trainer" else class_name.replace("Trainer", "Config")
    if class_name != config and current_name in arguments_of(config):
        if current_name == argument:
            return f"give it to {config}"
        return f"give it to {config}, as {current_name}"
    if argument in RESHAPED:
        return RESHAPED[argument]
    if class_name == "TrainingArguments" and current_name in library_table()["configs"]["SFTConfig"]:
        return "use SFTConfig, which has it"
    guess = closest(argument, taken)
    if guess and argument not in HARMLESS:
        return f"remove it, or did you mean {guess}?"
    return "remove it"
