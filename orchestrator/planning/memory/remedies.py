"""Settings that make a job need less memory. They are only ever suggested."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Offer
from orchestrator.job.batching import Batching
from orchestrator.job.spec import Job


class SettingChange(NamedTuple):
    """A new value for one key of a job."""

    key: str
    value: Any
    changes_result: bool = False
    """Whether it changes what is learned."""


class Remedy(Frozen):
    """A setting that lowers the memory which a job needs, and by how much."""

    setting: str
    """As `--set` takes it."""
    saves_gib: float
    required_gib: float
    changes_result: bool
    """Whether the tuned model would differ by more than rounding."""
    moves_dominant: bool = False
    """Whether it lowers the largest term by a tenth or more."""
    unlocks: Offer | None = None
    """The offer with the lowest hourly price that fits with it, if that is lower than any that fits without."""


def memory_savers(job: Job) -> Iterator[SettingChange]:
    """Yield the changes that could make the job need less memory, first those that keep its result."""
    train = job.train
    if train.micro_batch not in {"auto", 1}:
        yield SettingChange("train.micro_batch", "auto")
    if not train.activation_checkpointing:
        yield SettingChange("train.activation_checkpointing", True)
    if train.precision == "fp32":
        yield SettingChange("train.precision", "auto")
    if job.tuning == "full":
        yield SettingChange("tuning", "lora", changes_result=True)
    if job.tuning != "qlora":
        yield SettingChange("tuning", "qlora", changes_result=True)
    elif job.quantization == "int8":
        yield SettingChange("quantization", "nf4", changes_result=True)
    if train.optimizer == "adamw":
        yield SettingChange("train.optimizer", "adamw_8bit", changes_result=True)
    if job.tuning != "full" and job.lora.rank > 16:
        yield SettingChange("lora.rank", 16, changes_result=True)
    if job.method == "grpo":
        yield from _generation_savers(job)
    if job.max_length >= 512:
        yield SettingChange("train.max_length", job.max_length // 2, changes_result=True)


def _generation_savers(job: Job) -> Iterator[SettingChange]:
    """The first two change the result only in that they draw other samples from the same model."""
    if job.uses_vllm:
        yield SettingChange("grpo.vllm", False, changes_result=True)
    elif "steps_per_generation" not in job.train.args:
        rows_at_once = job.resources.least_gpus
        if job.train.micro_batch != "auto":
            rows_at_once *= job.train.micro_batch
        smallest_batch = math.lcm(job.grpo.generations, rows_at_once)
        if smallest_batch < Batching.of(job).generation_batch:
            yield SettingChange("train.args.generation_batch_size", smallest_batch, changes_result=True)
    if job.grpo.max_completion_length >= 512:
        yield SettingChange("grpo.max_completion_length", job.grpo.max_completion_length // 2, changes_result=True)


def setting(key: str, value: Any) -> str:
    """Write a key and its value as `--set` takes them."""
    if isinstance(value, bool):
        value = str(value).lower()
    return f"{key}={value}"
