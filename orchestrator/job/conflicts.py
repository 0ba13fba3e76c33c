"""Mistakes that no single value shows."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.base.masking import looks_secret
from orchestrator.base.wording import listed
from orchestrator.job.batching import Batching
from orchestrator.job.defaults import TRL_NAMES, with_defaults
from orchestrator.job.document import Key
from orchestrator.job.evaluations import is_of_a_task, metrics_of
from orchestrator.job.explain import OTHER_NAMES
from orchestrator.job.spec import Job, Source


class Conflict(NamedTuple):
    """A mistake between keys, which is reported at `key`."""

    key: Key
    problem: str
    fix: str
    rests_on: tuple[str, ...] = ()
    """The other dotted keys that it follows from. It is not reported if one of them has a wrong value."""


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
    """Yield the mistakes that lie in a combination of keys."""
    if job.stages:
        yield from _pipeline_conflicts(job)
        return
    train = job.train
    if job.command is not None:
        yield from _command_conflicts(job)
    else:
        yield from _batch_conflicts(job)
        yield from _engine_conflicts(job)
        yield from _score_conflicts(job)
        if job.model is None:
            fix = "add a Hugging Face id or a folder, such as model: Qwen/Qwen2.5-3B-Instruct"
            yield Conflict(("model",), "is missing", fix, ("command",))
        if job.data.train is None:
            yield Conflict(("data", "train"), "is missing", "add data: {train: FILE}", ("command",))
    if train.steps is not None and train.epochs not in {None, "auto"}:
        yield Conflict(("train", "epochs"), "is set as well as train.steps", "keep one of them")
    if job.data.eval is not None and job.data.holdout:
        yield Conflict(("data", "holdout"), "is set as well as data.eval", "keep one of them")
    if job.evaluation.min_delta < 0:
        yield Conflict(("evaluation", "min_delta"), "is negative", "give the size of the change, such as 0.01")
    yield from _source_conflicts(job)
    yield from _adapter_conflicts(job)
    yield from _trl_setting_conflicts(job)
    for name in job.env:
        if name in job.secrets or looks_secret(name):
            yield Conflict(("env", name), "would store a secret", f"remove it, and write secrets: [{name}]")
        elif not name.isidentifier():
            yield Conflict(("env", name), "is not a variable's name", "use letters, digits and _")


def _source_conflicts(job: Job) -> Iterator[Conflict]:
    for key, sources in (("train", job.data.sources), ("eval", job.data.eval_sources)):
        for number, source in enumerate(sources):
            if any(earlier.name == source.name for earlier in sources[:number]):
                yield Conflict(("data", key, number, "name"), f"two sources are called {source.name}", "rename one")
    for number, source in enumerate(job.data.eval_sources):
        for name in ("weight", "repeat", "group"):
            if getattr(source, name) != Source.model_fields[name].default:
                yield Conflict(("data", "eval", number, name), "has no effect on what is evaluated on", "remove it")


def _score_conflicts(job: Job) -> Iterator[Conflict]:
    evaluation = job.evaluation
    names = metrics_of(job)
    for name in dict.fromkeys(name for name in names if names.count(name) > 1 and not name.startswith("reward/")):
        key = ("evaluation", "tasks" if is_of_a_task(job, name) else "scorers")
        yield Conflict(key, f"gives a second score that is called {name}", "rename its function or file, or remove it")
    if evaluation.metric and is_of_a_task(job, evaluation.metric):
        fix = "choose a scorer; sweep.metric and a schedule's --metric may name a task"
        yield Conflict(("evaluation", "metric"), "is a task's, and tasks are not run along the way", fix)
    elif evaluation.metric and evaluation.metric not in names:
        fix = f"choose from {listed(dict.fromkeys(names))}"
        yield Conflict(("evaluation", "metric"), "is not measured", fix, ("evaluation.scorers", "grpo.rewards"))
    if evaluation.tasks and evaluation.patience and job.resources.nodes > 1:
        fix = "remove it, and run `orchestrate eval` afterwards"
        yield Conflict(("evaluation", "tasks"), "would need the best weights, which only the first node keeps", fix)


def _pipeline_conflicts(job: Job) -> Iterator[Conflict]:
    """The other keys are judged in each stage, which may complete them."""
    if job.command is not None:
        yield Conflict(("stages",), "can't pass a model on to your own command", "remove it, or remove command")
    if job.sweep.varies:
        fix = "remove one of them; a job that has an earlier run as its model can be swept"
        yield Conflict(("sweep",), "is set as well as stages", fix)


def _adapter_conflicts(job: Job) -> Iterator[Conflict]:
    if job.output.merge and (job.tuning == "full" or job.command):
        yield Conflict(("output", "merge"), "is set, and there is no adapter to merge", "remove it", ("tuning",))
    if job.output.gguf and job.command:
        yield Conflict(("output", "gguf"), "is set, and your own command may write anything", "remove it", ("command",))
    if "all-linear" in job.lora.targets and set(job.lora.targets) - {"all-linear", "experts"}:
        yield Conflict(("lora", "targets"), "mixes all-linear with names", "keep one or the other")
    if "experts" in job.lora.targets and job.lora.dropout and job.tuning != "full":
        yield Conflict(("lora", "dropout"), "PEFT has no dropout for an adapter on the experts", "remove it")
    for name in ("train_fully", "dora", "rslora"):
        if getattr(job.lora, name) and job.tuning == "full":
            yield Conflict(("lora", name), "is set, and every weight is trained", "remove it", ("tuning",))
    for table in set(job.lora.train_fully or ()) & set(job.lora.targets):
        yield Conflict(("lora", "train_fully"), f"names {table}, and so does lora.targets", "keep one of them")


def _trl_setting_conflicts(job: Job) -> Iterator[Conflict]:
    if job.is_on("packing") and job.train.steps is None:
        problem = "changes how many steps an epoch has"
        yield Conflict(("train", "args", "packing"), problem, "give train.steps", ("train.steps",))
    for name, value in job.train.args.items():
        key = ("train", "args", name)
        if name in _HAS_A_KEY:
            yield Conflict(key, "has a job key of its own", f"set {_HAS_A_KEY[name]} instead")
        elif name == "lr_scheduler_type" and value in ("reduce_lr_on_plateau", "greedy"):
            yield Conflict(key, "follows TRL's evaluation, which is not used", "choose another, or evaluation.patience")
        elif name in TRL_NAMES and job.get(TRL_NAMES[name]) not in {None, "auto"}:
            yield Conflict(key, f"is set as well as {TRL_NAMES[name]}", "keep one of them")
        elif name == "chat_template_kwargs" and not isinstance(value, dict | None):
            yield Conflict(key, "is not a set of variables", "write it like {enable_thinking: false}")
        elif name == "warmup_steps" and not re.fullmatch(r"\d+(\.0)?|0\.\d+", str(value)):
            yield Conflict(key, "is neither a share nor a number of steps", "write train.warmup: 5%")
        elif name in _BREAKS_RESUME or (name == "train_sampling_strategy" and value not in ("random", "sequential")):
            yield Conflict(key, "would keep the run from resuming exactly", "remove it")


def _command_conflicts(job: Job) -> Iterator[Conflict]:
    if not (job.command or "").strip():
        yield Conflict(("command",), "is empty", "write it like python train.py")
    if job.grpo.vllm is False:  # Commands were stored with that, while it was the default.
        job = job.changed("grpo.vllm", "auto")
    for key in _NOT_FOR_A_COMMAND:
        if job.get(key) != Job().get(key):
            yield Conflict((key,), "has no effect on your own command", "remove it, or pass it under env", ("command",))


def _batch_conflicts(job: Job) -> Iterator[Conflict]:
    if job.method == "auto" and job.grpo.rewards:
        job = job.but(method="grpo")
    job = with_defaults(job)
    train = job.train
    batching = Batching.of(job)
    micro_batch = 1 if train.micro_batch == "auto" else train.micro_batch
    gpus = job.resources.least_gpus
    rests_on = ("train.batch_size", "train.micro_batch", "grpo.generations")
    if train.batch_size % micro_batch:
        problem = f"{micro_batch} does not divide train.batch_size, which is {train.batch_size}"
        yield Conflict(("train", "micro_batch"), problem, "write auto, or a divisor", rests_on)
    elif train.batch_size % (micro_batch * gpus):
        problem = f"{gpus} GPUs can't share a batch of {train.batch_size} evenly"
        fix = f"make train.batch_size a multiple of {micro_batch * gpus}"
        if job.resources.nodes == 1:
            fix = f"write auto, or {fix}"
        yield Conflict(_gpu_count_key(job), problem, fix, rests_on)
    unit = math.lcm(batching.generations, micro_batch * gpus)
    for name in {"generation_batch_size", "steps_per_generation"} & set(train.args):
        key = ("train", "args", name)
        if name == "steps_per_generation" and (train.micro_batch == "auto" or "generation_batch_size" in train.args):
            fix = "set train.args.generation_batch_size instead"
            yield Conflict(key, "counts micro-batches, whose size depends on the GPU", fix, rests_on)
        elif batching.generation_batch % unit:
            problem = f"{batching.generation_batch} completions at a time are no whole groups and micro-batches"
            yield Conflict(key, problem, f"remove it, or make that a multiple of {unit}", rests_on)


def _engine_conflicts(job: Job) -> Iterator[Conflict]:
    if job.engine == "unsloth" and job.resources.least_gpus > 1:
        yield Conflict(_gpu_count_key(job), "Unsloth trains on one GPU", "remove it, or set engine: trl")
    if job.resources.parallel == "fsdp" and job.cannot_shard:
        yield Conflict(("resources", "parallel"), f"FSDP can't shard {job.cannot_shard}", "write auto")
    if job.grpo.gpu_memory_utilization == 0:
        yield Conflict(("grpo", "gpu_memory_utilization"), "leaves vLLM no memory", "give a share such as 0.4")
    if job.grpo.vllm is True and job.tuning == "qlora" and job.quantization == "int8":
        yield Conflict(("grpo", "vllm"), "vLLM can't load an 8-bit base", "set quantization: nf4")


def _gpu_count_key(job: Job) -> Key:
    name = "nodes" if job.resources.nodes > 1 else "gpu_count"
    return "resources", name
