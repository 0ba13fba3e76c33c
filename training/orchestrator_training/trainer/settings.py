"""Turns an attempt's spec into TRL's config."""

from dataclasses import fields
from typing import Any

from orchestrator.job.batching import Batching
from orchestrator.job.defaults import learning_rate
from orchestrator.job.values import SWITCH_WORDS
from orchestrator_training.channel import AttemptSpec

# We evaluate, load the model and render the rows ourselves, and the generation batch is given in completions.
_READ_BY_US = {
    "chat_template_kwargs",
    "eos_token",
    "eval_strategy",
    "eval_steps",
    "eval_on_start",
    "model_init_kwargs",
    "remove_unused_columns",
    "steps_per_generation",
}


def make_trl_config(config_class: Any, spec: AttemptSpec) -> Any:
    """Make the config of the job's method from our settings, with the job's `train.args` over them."""
    task = spec.task
    job = task.job
    assignment = spec.assignment
    field_types = {field.name: str(field.type) for field in fields(config_class)}
    # transformers renamed this after the last version that Unsloth allows.
    checkpointing = "activation_checkpointing"
    if checkpointing not in field_types:
        checkpointing = "gradient_checkpointing"
    rows_per_process = job.train.batch_size // assignment.processes
    # With a budget of tokens, the trainer cuts a process's rows into micro-batches itself.
    rows_per_batch = rows_per_process if assignment.micro_batch_tokens else assignment.micro_batch
    settings = {
        "output_dir": str(spec.saves),
        "run_name": f"{job.name}-{task.run_id}",
        "max_steps": task.total_steps,
        "per_device_train_batch_size": rows_per_batch,
        "gradient_accumulation_steps": rows_per_process // rows_per_batch,
        "learning_rate": learning_rate(job),
        "optim": "adamw_torch_fused" if job.train.optimizer == "adamw" else job.train.optimizer,
        checkpointing: assignment.activation_checkpointing and not assignment.flattened,
        "warmup_steps": job.train.warmup or 0,
        # TRL's default, which Unsloth changes.
        "weight_decay": 0.0,
        "seed": job.train.seed,
        "use_cpu": assignment.on_cpu,
        "bf16": assignment.precision == "bf16",
        "fp16": assignment.precision == "fp16",
        # Saves are the callback's to schedule, because a resumed Trainer ignores a changed save_steps.
        "save_strategy": "no",
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": "none",
        "ddp_find_unused_parameters": False,
        # TRL pads to multiples of 128 for the sake of cuDNN's attention, which is not used.
        "pad_to_multiple_of": None,
        "dataloader_pin_memory": not assignment.on_cpu,
        **_method_settings(spec),
    }
    if assignment.sharded:
        # Gradients that wait for the last micro-batch would be kept whole.
        accelerator = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}, "accelerator_config": accelerator}
    # `no` is false for a switch, and a word for a setting such as report_to.
    switches = {name for name, type_name in field_types.items() if "bool" in type_name and "str" not in type_name}
    for name, value in job.train.args.items():
        if name in _READ_BY_US:
            continue
        settings[name] = SWITCH_WORDS.get(str(value).lower(), value) if name in switches else value
    return config_class(**settings)


def _method_settings(spec: AttemptSpec) -> dict[str, Any]:
    job = spec.task.job
    if job.method == "sft":
        return {"max_length": job.max_length, "eval_packing": False}
    if job.method == "dpo":
        return {"max_length": job.max_length}
    settings: dict[str, Any] = {
        "num_generations": job.grpo.generations,
        "max_completion_length": job.grpo.max_completion_length,
        "generation_batch_size": Batching.of(job).generation_batch,
    }
    if spec.assignment.vllm:
        settings |= {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_gpu_memory_utilization": job.grpo.gpu_memory_utilization,
            "vllm_max_model_length": job.max_length + job.grpo.max_completion_length,
        }
    return settings
