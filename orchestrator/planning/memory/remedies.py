"""Settings that make a job need less memory. They are only ever suggested."""

import math
from collections.abc import Iterator
from typing import Any

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import Offer
from orchestrator.job.batching import Batching
from orchestrator.job.spec import Job

Saver = tuple[str, Any, bool]
"""A key, its value, and whether that changes what is learned."""


class Remedy(Frozen):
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


def memory_savers(job: Job) -> Iterator[Saver]:
    train = job.train
    if train.micro_batch not in {"auto", 1}:
        yield "train.micro_batch", "auto", False
    if not train.activation_checkpointing:
        yield "train.activation_checkpointing", True, False
    if train.precision == "fp32":
        yield "train.precision", "auto", False
    if job.tuning == "full":
        yield "tuning", "lora", True
    if job.tuning != "qlora":
        yield "tuning", "qlora", True
    elif job.quantization == "int8":
        yield "quantization", "nf4", True
    if train.optimizer == "adamw":
        yield "train.optimizer", "adamw_8bit", True
    if job.tuning != "full" and job.lora.rank > 16:
        yield "lora.rank", 16, True
    if job.method == "grpo":
        yield from _generation_savers(job)
    if job.max_length >= 512:
        yield "train.max_length", job.max_length // 2, True


def _generation_savers(job: Job) -> Iterator[Saver]:
    """The first two draw other samples from the same model."""
    if job.uses_vllm:
        yield "grpo.vllm", False, True
    elif "steps_per_generation" not in job.train.args:
        counts = (job.train.micro_batch, job.resources.least_gpus)
        least = math.lcm(job.grpo.generations, math.prod(each for each in counts if isinstance(each, int)))
        if least < Batching.of(job).generation_batch:
            yield "train.args.generation_batch_size", least, True
    if job.grpo.max_completion_length >= 512:
        yield "grpo.max_completion_length", job.grpo.max_completion_length // 2, True


def setting(key: str, value: Any) -> str:
    return f"{key}={str(value).lower() if isinstance(value, bool) else value}"
