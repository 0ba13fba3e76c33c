"""Mistakes that no single value shows."""

import math
import re
from collections.abc import Iterator

from orchestrator.base.masking import looks_secret
from orchestrator.job.batching import Batching
from orchestrator.job.defaults import TRL_NAMES, with_defaults
from orchestrator.job.explain import OTHER_NAMES, KeyMistake
from orchestrator.job.spec import Job

Conflict = tuple[KeyMistake, tuple[str, ...]]

# TRL settings that a job key controls. Set twice, the plan would describe another run than the trainer's.
_HAS_A_KEY = OTHER_NAMES | {
    "activation_checkpointing": "train.activation_checkpointing",
    "auto_find_batch_size": "train.micro_batch",
    "bf16": "train.precision",
    "fp16": "train.precision",
    "fsdp": "resources.parallel",
    "gradient_accumulation_steps": "train.batch_size",
    "hub_model_id": "output.hub_repo",
    "hub_private_repo": "output.private",
    "hub_token": "secrets",
    "learning_rate": "train.learning_rate",
    "load_best_model_at_end": "evaluation.patience",
    "max_completion_length": "grpo.max_completion_length",
    "max_length": "train.max_length",
    "push_to_hub": "output.hub_repo",
    "save_strategy": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "seed": "train.seed",
}
_BREAKS_RESUME = {
    "ignore_data_skip",
    "restore_callback_states_from_checkpoint",
    "resume_from_checkpoint",
    "save_only_model",
    "enable_jit_checkpoint",
    "sync_ref_model",
}
_NOT_FOR_A_COMMAND = (
    "model",
    "chat_template",
    "method",
    "tuning",
    "quantization",
    "engine",
    "lora",
    "data",
    "train",
    "grpo",
    "evaluation",
)


def find_conflicts(job: Job) -> Iterator[Conflict]:
    """Each conflict, with the other keys that it rests on."""
    train = job.train
    if job.command is not None:
        yield from _command_conflicts(job)
    else:
        yield from _batch_conflicts(job)
        yield from _engine_conflicts(job)
        if job.model is None:
            fix = "add a Hugging Face id or a folder, such as model: Qwen/Qwen2.5-3B-Instruct"
            yield KeyMistake(("model",), "is missing", fix), ("command",)
        if job.data.train is None:
            yield KeyMistake(("data", "train"), "is missing", "add data: {train: FILE}"), ("command",)
    if train.steps is not None and train.epochs not in {None, "auto"}:
        yield KeyMistake(("train", "epochs"), "is set as well as train.steps", "keep one of them"), ()
    if job.data.eval is not None and job.data.holdout:
        yield KeyMistake(("data", "holdout"), "is set as well as data.eval", "keep one of them"), ()
    if job.evaluation.min_delta < 0:
        yield KeyMistake(("evaluation", "min_delta"), "is negative", "give the size of the change, such as 0.01"), ()
    if job.output.merge and (job.tuning == "full" or job.command):
        yield KeyMistake(("output", "merge"), "is set, and there is no adapter to merge", "remove it"), ("tuning",)
    if "all-linear" in job.lora.targets and len(job.lora.targets) > 1:
        yield KeyMistake(("lora", "targets"), "mixes all-linear with names", "keep one or the other"), ()
    if job.lora.train_fully and job.tuning == "full":
        yield KeyMistake(("lora", "train_fully"), "is set, and every weight is trained", "remove it"), ("tuning",)
    for table in set(job.lora.train_fully or ()) & set(job.lora.targets):
        yield KeyMistake(("lora", "train_fully"), f"names {table}, and so does lora.targets", "keep one of them"), ()
    if job.is_on("packing") and train.steps is None:
        problem = "changes how many steps an epoch has"
        yield KeyMistake(("train", "args", "packing"), problem, "give train.steps"), ("train.steps",)
    for name in train.args:
        key = ("train", "args", name)
        if name in _HAS_A_KEY:
            yield KeyMistake(key, "has a job key of its own", f"set {_HAS_A_KEY[name]} instead"), ()
        elif name == "lr_scheduler_type" and train.args[name] in ("reduce_lr_on_plateau", "greedy"):
            yield (
                KeyMistake(
                    key, "follows TRL's evaluation, which is not used", "choose another, or evaluation.patience"
                ),
                (),
            )
        elif name in TRL_NAMES and job.get(TRL_NAMES[name]) not in {None, "auto"}:
            yield KeyMistake(key, f"is set as well as {TRL_NAMES[name]}", "keep one of them"), ()
        elif name == "chat_template_kwargs" and not isinstance(train.args[name], dict | None):
            yield KeyMistake(key, "is not a set of variables", "write it like {enable_thinking: false}"), ()
        elif name == "warmup_steps" and not re.fullmatch(r"\d+(\.0)?|0\.\d+", str(train.args[name])):
            yield KeyMistake(key, "is neither a share nor a number of steps", "write train.warmup: 5%"), ()
        elif name in _BREAKS_RESUME or (
            name == "train_sampling_strategy" and train.args[name] not in ("random", "sequential")
        ):
            yield KeyMistake(key, "would keep the run from resuming exactly", "remove it"), ()
    for name in job.env:
        if name in job.secrets or looks_secret(name):
            yield (
                KeyMistake(("env", name), "would store a secret", f"remove it, and write secrets: [{name}]"),
                (),
            )
        elif not name.isidentifier():
            yield KeyMistake(("env", name), "is not a variable's name", "use letters, digits and _"), ()


def _command_conflicts(job: Job) -> Iterator[Conflict]:
    if not (job.command or "").strip():
        yield KeyMistake(("command",), "is empty", "write it like python train.py"), ()
    for key in _NOT_FOR_A_COMMAND:
        if job.get(key) != Job().get(key):
            yield (
                KeyMistake((key,), "has no effect on your own command", "remove it, or pass it under env"),
                ("command",),
            )


def _batch_conflicts(job: Job) -> Iterator[Conflict]:
    job = with_defaults(job.but(method="grpo") if job.method == "auto" and job.grpo.rewards else job)
    train, args, batching = job.train, job.train.args, Batching.of(job)
    micro_batch, gpus = 1 if train.micro_batch == "auto" else train.micro_batch, job.resources.least_gpus
    rests_on = ("train.batch_size", "train.micro_batch", "grpo.generations")
    if train.batch_size % micro_batch:
        problem = f"{micro_batch} does not divide train.batch_size, which is {train.batch_size}"
        yield KeyMistake(("train", "micro_batch"), problem, "write auto, or a divisor"), rests_on
    elif train.batch_size % (micro_batch * gpus):
        problem = f"{gpus} GPUs can't share a batch of {train.batch_size} evenly"
        fix = (
            f"{'write auto, or ' * (job.resources.nodes == 1)}make train.batch_size a multiple of {micro_batch * gpus}"
        )
        yield KeyMistake(_gpu_count_key(job), problem, fix), rests_on
    for name in {"generation_batch_size", "steps_per_generation"} & set(args):
        key, whole = ("train", "args", name), math.lcm(batching.generations, micro_batch * gpus)
        if name == "steps_per_generation" and (train.micro_batch == "auto" or "generation_batch_size" in args):
            fix = "set train.args.generation_batch_size instead"
            yield KeyMistake(key, "counts micro-batches, whose size depends on the GPU", fix), rests_on
        elif batching.generation_batch % whole:
            problem = f"{batching.generation_batch} completions at a time are no whole groups and micro-batches"
            yield KeyMistake(key, problem, f"remove it, or make that a multiple of {whole}"), rests_on


def _engine_conflicts(job: Job) -> Iterator[Conflict]:
    if job.engine == "unsloth" and job.resources.least_gpus > 1:
        yield KeyMistake(_gpu_count_key(job), "Unsloth trains on one GPU", "remove it, or set engine: trl"), ()
    if job.resources.parallel == "fsdp" and (obstacle := job.cannot_shard):
        yield KeyMistake(("resources", "parallel"), f"FSDP can't shard {obstacle}", "write auto"), ()
    if job.grpo.gpu_memory_utilization == 0:
        yield KeyMistake(("grpo", "gpu_memory_utilization"), "leaves vLLM no memory", "give a share such as 0.4"), ()
    if job.grpo.vllm and job.tuning == "qlora" and job.quantization == "int8":
        yield KeyMistake(("grpo", "vllm"), "vLLM can't load an 8-bit base", "set quantization: nf4"), ()


def _gpu_count_key(job: Job) -> tuple[str, str]:
    return "resources", "nodes" if job.resources.nodes > 1 else "gpu_count"
