"""An order as TRL's settings."""

from dataclasses import fields
from typing import Any

from orchestrator.job.batching import Batching
from orchestrator.job.defaults import learning_rate
from orchestrator.job.spec import SWITCH_WORDS
from orchestrator_training.channel import AttemptSpec

# We evaluate, load the model and render the rows ourselves, and the generation batch is given in completions.
_READ_BY_US = {
    "eos_token",
    "eval_strategy",
    "eval_steps",
    "eval_on_start",
    "model_init_kwargs",
    "remove_unused_columns",
    "steps_per_generation",
}


def make_trl_config(kind: Any, spec: AttemptSpec) -> Any:
    """An instance of `kind`, which is the config class of the job's method."""
    task, job, assignment = spec.task, spec.task.job, spec.assignment
    names = {field.name: str(field.type) for field in fields(kind)}
    # transformers renamed this after the last version that Unsloth allows.
    checkpointing = "activation_checkpointing" if "activation_checkpointing" in names else "gradient_checkpointing"
    ours = {
        "output_dir": str(spec.saves),
        "run_name": f"{job.name}-{task.run_id}",
        "max_steps": task.total_steps,
        "per_device_train_batch_size": assignment.micro_batch,
        "gradient_accumulation_steps": job.train.batch_size // (assignment.micro_batch * assignment.processes),
        "learning_rate": learning_rate(job),
        "optim": "adamw_torch_fused" if job.train.optimizer == "adamw" else job.train.optimizer,
        checkpointing: job.train.activation_checkpointing or assignment.activation_checkpointing,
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
        **_for_method(spec),
    }
    if assignment.on_cpu:
        # TRL pads to multiples of 128 for the sake of GPU kernels. On a CPU that is only more work.
        ours |= {"pad_to_multiple_of": None, "dataloader_pin_memory": False}
    if assignment.sharded:
        # Gradients that wait for the last micro-batch would be kept whole.
        each_batch = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        ours |= {"fsdp": True, "fsdp_config": {"version": 2}, "accelerator_config": each_batch}
    # `no` is false for a switch, and a word for a setting such as report_to.
    switches = {name for name, kind in names.items() if "bool" in kind and "str" not in kind}
    theirs = {
        name: SWITCH_WORDS.get(str(value).lower(), value) if name in switches else value
        for name, value in job.train.args.items()
        if name not in _READ_BY_US
    }
    return kind(**ours | theirs)


def _for_method(spec: AttemptSpec) -> dict[str, Any]:
    job = spec.task.job
    if job.method == "sft":
        return {"max_length": job.max_length, "eval_packing": False}
    if job.method == "dpo":
        return {"max_length": job.max_length}
    vllm = {"vllm_mode": "colocate", "vllm_gpu_memory_utilization": job.grpo.gpu_memory_utilization}
    vllm |= {"use_vllm": True, "vllm_max_model_length": job.max_length + job.grpo.max_completion_length}
    return {
        "num_generations": job.grpo.generations,
        "max_completion_length": job.grpo.max_completion_length,
        "generation_batch_size": Batching.of(job).generation_batch,
        **(vllm if spec.assignment.vllm else {}),
    }
