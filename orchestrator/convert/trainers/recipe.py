"""The settings that both trainers take from transformers' Trainer: batch, length of training, optimizer, schedule."""

import math

from orchestrator.base.errors import quoted
from orchestrator.base.wording import counted
from orchestrator.convert.trainers.conversion import Config, Reasons
from orchestrator.planning.checks.libraries import arguments_of

OWN_KERNELS = "kernels are chosen for each GPU"
OWN_MEMORY = "the plan chooses how to save memory on each GPU"
OWN_SHARDING = "the plan chooses the GPUs, and whether to shard"
OWN_DATA = "rows are read and stored with the run at launch"
OWN_TOKENS = "the tokenizer is the model's own, and the end of a turn is read from the chat template"
OWN_TEMPLATE = "the model's own chat template is used, or a plain one if it has none; chat_template names another"
NO_SYSTEM_PROMPT = "rows get no system prompt but their own; give them a column named system"
ALL_BLOCKS = "all weights are trained in every step, which takes more memory"
USUAL_START = "the adapter starts from PEFT's usual first weights"

LEFT: Reasons = {
    "output_dir overwrite_output_dir": "the result goes to out/NAME, so that it replaces nothing; output.dir moves it",
    "bf16 fp16 bfloat16 float16 tf32 pure_bf16 torch_dtype mixed_precision fp8*": "the precision follows the GPU",
    "*gradient_checkpointing* *activation_checkpointing *_offloading low_cpu_mem_usage": OWN_MEMORY,
    "deepspeed fsdp* ddp* ray_* use_ray *_parallel* dp_* cp_* device_map accelerator_config local_rank": OWN_SHARDING,
    "flash_* *liger* torch_compile* *_kernel *_kernels": OWN_KERNELS,
    "save_* saves_* *resume_from_checkpoint*": "a run saves as often as pays, and resumes by itself",
    "logging_* plot_loss": "every step is logged, and `orchestrate metrics` shows it",
    "*_token *_api_key *_secret": "secrets stay out of a job file; export them, and list their names under secrets",
    "report_to run_name *wandb* *mlflow* *comet* *swanlab* *trackio* use_tensorboard": (
        "curves are kept with the run; for a tracker, set train.args.report_to and name its key under secrets"
    ),
    "eval_* evals_* evaluation_strategy per_device_eval_* do_eval": (
        "held-out rows are scored before and after training, and every evaluation.every steps"
    ),
    "dataloader_* remove_unused_columns group_by_length": OWN_DATA,
    "streaming*": "the data is downloaded whole, so name only the files that you need",
    "trust_remote_code": "the model's own code is not run unless you set train.args.trust_remote_code: true",
    "loraplus_*": "both matrices of the adapter are trained at the same rate",
}

_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw_8bit"),
    "paged_adamw_8bit": "paged_adamw_8bit",
}
_FOLLOW_EVALUATIONS = ("reduce_lr_on_plateau", "greedy")
_SAME_NAMES = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "neftune_noise_alpha")


def carry_batch(config: Config, key: str, rows_per_gpu: int, gpu_keys: tuple[str, ...]) -> None:
    """Carry over the rows of one step. The product of `gpu_keys` is the number of GPUs, if the config has them."""
    counts = [config.whole(name) for name in gpu_keys]
    gpus = math.prod(count for count in counts if count > 0)
    config.put(key, "train.batch_size", rows_per_gpu * gpus)
    if not any(counts):
        config.conversion.todo.append(
            f"train.batch_size is {rows_per_gpu}, as on one GPU. If you used several, multiply it by their number."
        )


def leave_packing(config: Config, key: str) -> None:
    """Say what it means for a step that rows are not packed."""
    if config.switch(key):
        rows = config.conversion.get("train.batch_size")
        config.leave(
            key,
            f"a step has {counted(rows, 'row')}, and no longer {counted(rows, 'sequence')} packed full of rows; "
            "to keep its tokens, raise train.batch_size",
        )


def carry_duration(config: Config, epochs_key: str, default_epochs: float) -> None:
    """Carry over the steps, which win over the epochs in both trainers."""
    steps = config.whole("max_steps")
    if steps > 0:
        config.put("max_steps", "train.steps", steps)
        if config.has(epochs_key):
            config.leave(epochs_key, "max_steps decides how long to train")
    else:
        config.carry_number(epochs_key, "train.epochs", default_epochs)


def carry_warmup(config: Config, default: float) -> None:
    key = "warmup_steps" if config.has("warmup_steps") or config.peek("warmup_ratio") is None else "warmup_ratio"
    config.carry_number(key, "train.warmup", default)


def carry_schedule(config: Config, key: str, default: str) -> None:
    name = config.text(key, default)
    if name not in arguments_of("SFTConfig")["lr_scheduler_type"] or name in _FOLLOW_EVALUATIONS:
        config.leave(key, f"there is no schedule {quoted(name)}, so the rate falls along a cosine")
        name = "cosine"
    else:
        config.carry("lr_scheduler_kwargs", "train.args.lr_scheduler_kwargs")
    config.put(key, "train.args.lr_scheduler_type", name)


def carry_optimizer(config: Config, key: str, name: str, *, is_sharded: bool) -> None:
    """Carry over the optimizer called `name` with its settings, or choose the nearest that there is."""
    ours = _OPTIMIZERS.get(name) or ("adamw_8bit" if name.endswith(("4bit", "8bit", "fp8")) else "adamw")
    if ours != "adamw" and is_sharded and config.conversion.get("tuning") != "qlora":
        ours = "adamw"
        config.leave(key, "a low-bit optimizer can't be sharded here, so adamw is used")
    elif name not in _OPTIMIZERS:
        config.leave(key, f"there is no optimizer {quoted(name)}, so {ours} is used")
    if "adam" not in name:
        config.put(key, "train.learning_rate", None)
        config.leave("learning_rate", f"it was chosen for {quoted(name)}, so the default for {ours} is used")
    if ours != "adamw":
        config.put(key, "train.optimizer", ours)
    for setting in _SAME_NAMES:
        if config.has(setting) or setting in ("adam_beta1", "max_grad_norm"):
            config.carry_number(setting, f"train.args.{setting}")


def carry_dpo_losses(config: Config, key: str, losses: list[str]) -> None:
    known = arguments_of("DPOConfig")["loss_type"]
    for loss in losses:
        if loss not in known:
            config.refuse(
                key, f"asks for the loss {quoted(loss)}, which orchestrate does not have", "use sigmoid, for DPO"
            )
    if losses and losses != ["sigmoid"]:
        config.put(key, "train.args.loss_type", losses)


def carry_evaluation_steps(config: Config) -> None:
    """Carry over the steps between evaluations, unless they are given as a share of the run."""
    if str(config.peek("eval_steps")).isdecimal() and config.has("eval_steps"):
        config.carry_number("eval_steps", "evaluation.every")
