"""Settings that are allowed, and probably not meant."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from orchestrator.base.errors import BadInput, quoted
from orchestrator.base.wording import closest, listed
from orchestrator.job.defaults import learning_rate
from orchestrator.job.load import JobFile
from orchestrator.job.spec import SWITCH_WORDS
from orchestrator.job.user_code import UserCode
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.planning.checks.libraries import arguments_of, pinned_versions, suggest_fix
from orchestrator.planning.checks.script import Script
from orchestrator.planning.placement.workload import Workload

HIGHEST_PREFERENCE_RATE = {"full": 1e-5, "lora": 5e-5, "qlora": 5e-5}
SMALLEST_GROUP = 4


def check_settings(source: JobFile, workload: Workload) -> Iterator[Finding]:
    job, rate = source.job, learning_rate(source.job)
    if job.method in {"dpo", "grpo"} and rate > HIGHEST_PREFERENCE_RATE[job.tuning]:
        problem = f"{rate:g} is a rate for SFT, at which {job.method.upper()} tends to wreck the model"
        yield warning(source.mistake("train.learning_rate", problem, "remove it, for the default"), "degrades")
    if job.method == "grpo" and job.grpo.generations < SMALLEST_GROUP:
        problem = f"in a group of {job.grpo.generations}, all completions often score the same, which teaches nothing"
        yield warning(source.mistake("grpo.generations", problem, f"use {SMALLEST_GROUP} or more"), "wastes")
    if job.method != "grpo" and job.grpo.rewards:
        problem = f"has no effect, because the method is {job.method}"
        yield warning(source.mistake("grpo.rewards", problem, "remove it, or write method: grpo"), "degrades")
    if (model := workload.model) and model.source == "bundled" and model.needs_token:
        fix = f"accept its terms at huggingface.co/{model.name}, and export HF_TOKEN"
        yield warning(source.mistake("model", "is gated, and this computer has no access to it", fix), "stops")
    if model and model.quantized and job.tuning == "full":
        problem = "is stored quantized, and such weights can't be trained"
        yield error(source.mistake("model", problem, "name the unquantized model, or write tuning: qlora"))
    config = f"{job.method.upper()}Config"
    taken = arguments_of(config) or {}
    for name, value in job.train.args.items():
        key = ("train", "args", name)
        if name not in taken:
            mistake = source.mistake(
                key, f"{config} does not take it in {pinned_versions()}", suggest_fix(name, config)
            )
            # Unsloth has older versions of both, and adds settings of its own.
            yield warning(mistake, "stops") if job.engine == "unsloth" else error(mistake)
            continue
        # DPO can mix several losses.
        for each in value if isinstance(value, list) and (job.method, name) == ("dpo", "loss_type") else [value]:
            if each is not None and (mend := _wrong_value(each, taken[name])):
                yield error(source.mistake(key, f"can't be {quoted(each)}", mend))
    weights = job.train.args.get("reward_weights")
    if job.method == "grpo" and weights and not (isinstance(weights, list) and len(weights) == len(job.grpo.rewards)):
        yield error(source.mistake("train.args.reward_weights", "does not match grpo.rewards", "give one for each"))


def check_command(source: JobFile, code: UserCode) -> Iterator[Finding]:
    """The scripts that it names. With `image` or `setup`, they may run on other versions than ours."""
    job, words = source.job, []
    with suppress(ValueError):
        words = shlex.split(job.command or "")
    for name in dict.fromkeys(word.removeprefix("./") for word in words if word.endswith(".py")):
        if name in code.files:
            # It may be written for a newer Python than this one.
            with suppress(BadInput):
                found = (finding for finding, _ in Script(code.files[name]).findings())
                found = (each for each in found if each.effect != "stops" or not (job.image or job.setup))
                yield from (each.but(severity="warning") for each in found)
        elif not (job.setup or job.image or "cd" in words or re.search(r"^/|[$=*]", name)):
            problem = f"{name} is not among the files that are sent"
            yield warning(
                source.mistake("command", problem, "check workdir and .gitignore, or name it under include"), "stops"
            )


def _wrong_value(value: Any, kind: str | list[str]) -> str | None:
    if isinstance(kind, list):
        guess = closest(str(value), kind)
        return None if value in kind else f"did you mean {guess}?" if guess else f"choose from {listed(kind)}"
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind == "bool" and str(value).lower() not in SWITCH_WORDS:
        return "write true or false"
    if kind == "int" and is_number and value % 1:
        return "write a whole number"
    return "write a number" if kind in {"int", "float"} and not is_number else None
