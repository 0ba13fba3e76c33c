"""Settings that are allowed, and probably not meant."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.base.errors import BadInput, quoted
from orchestrator.base.wording import closest, listed
from orchestrator.job.defaults import learning_rate
from orchestrator.job.load import JobFile
from orchestrator.job.spec import Job
from orchestrator.job.user_code import UserCode
from orchestrator.job.values import SWITCH_WORDS
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.planning.checks.libraries import arguments_of, pinned_versions, suggest_fix
from orchestrator.planning.checks.script import Script
from orchestrator.planning.checks.weights import check_weights
from orchestrator.planning.placement.workload import Workload

MAX_RATE = {"full": 1e-3, "lora": 1e-2, "qlora": 1e-2}
"""By tuning, the highest learning rate that gets no warning. It is 50 times SFT's default."""
MAX_PREFERENCE_RATE = {"full": 1e-5, "lora": 5e-5, "qlora": 5e-5}
"""By tuning, the highest learning rate for DPO or GRPO that gets no warning."""
MIN_GUESSED_RATE = 1e-8
MIN_GENERATIONS = 4


def check_settings(source: JobFile, workload: Workload) -> Iterator[Finding]:
    """Check the settings of a job that we train, as far as that needs no data."""
    yield from _check_recipe(source)
    yield from _check_model(source, workload)
    yield from _check_trainer_arguments(source)


def check_command(source: JobFile, code: UserCode) -> Iterator[Finding]:
    """Check the scripts that a user's own command names, and that they are sent to the machine."""
    job = source.job
    try:
        words = shlex.split(job.command or "")
    except ValueError:
        return
    scripts = dict.fromkeys(word.removeprefix("./") for word in words if word.endswith(".py"))
    for name in scripts:
        may_be_elsewhere = job.setup or job.image or "cd" in words or re.search(r"^/|[$=*]", name)
        if name in code.files:
            yield from _check_script(job, code.files[name])
        elif not may_be_elsewhere:
            problem = f"{name} is not among the files that are sent"
            fix = "check workdir and .gitignore, or name it under include"
            yield warning(source.mistake("command", problem, fix), "stops")


def _check_recipe(source: JobFile) -> Iterator[Finding]:
    job = source.job
    rate = learning_rate(job)
    if rate > MAX_RATE[job.tuning]:
        problem = f"{rate:g} is so high that training is likely to diverge"
        yield warning(source.mistake("train.learning_rate", problem, _fix_for_rate(job, rate)), "degrades")
    elif job.method in {"dpo", "grpo"} and rate > MAX_PREFERENCE_RATE[job.tuning]:
        problem = f"{rate:g} is a rate for SFT, at which {job.method.upper()} tends to wreck the model"
        yield warning(source.mistake("train.learning_rate", problem, "remove it, for the default"), "degrades")
    if job.method == "grpo" and job.grpo.generations < MIN_GENERATIONS:
        problem = f"in a group of {job.grpo.generations}, all completions often score the same, which teaches nothing"
        yield warning(source.mistake("grpo.generations", problem, f"use {MIN_GENERATIONS} or more"), "wastes")
    if job.method != "grpo" and job.grpo.rewards:
        problem = f"has no effect, because the method is {job.method}"
        yield warning(source.mistake("grpo.rewards", problem, "remove it, or write method: grpo"), "degrades")


def _fix_for_rate(job: Job, rate: float) -> str:
    """Suggest the rate with a minus in its exponent, if that gives a sound one."""
    digits, _, exponent = f"{rate:e}".partition("e")
    guess = f"{float(digits):g}e-{int(exponent)}"
    highest = MAX_RATE if job.method == "sft" else MAX_PREFERENCE_RATE
    if rate > 1 and MIN_GUESSED_RATE <= float(guess) <= highest[job.tuning]:
        return f"did you mean {guess}?"
    return "remove it, for the default"


def _check_model(source: JobFile, workload: Workload) -> Iterator[Finding]:
    model = workload.model
    if model and model.source == "bundled" and model.needs_token:
        fix = f"accept its terms at huggingface.co/{model.name}, and export HF_TOKEN"
        yield warning(source.mistake("model", "is gated, and this computer has no access to it", fix), "stops")
    if model:
        yield from check_weights(source, model)


def _check_trainer_arguments(source: JobFile) -> Iterator[Finding]:
    """Hold `train.args` against what TRL's config for the method takes."""
    job = source.job
    config = f"{job.method.upper()}Config"
    taken = arguments_of(config)
    for name, given in job.train.args.items():
        key = ("train", "args", name)
        if name == "chat_template_kwargs":
            continue  # Only GRPO's config has it, and our renderer reads it for every method.
        if name not in taken:
            problem = f"{config} does not take it in {pinned_versions()}"
            mistake = source.mistake(key, problem, suggest_fix(name, config))
            # Unsloth has older versions of both, and adds settings of its own.
            yield warning(mistake, "stops") if job.engine == "unsloth" else error(mistake)
            continue
        values = [given]
        if job.method == "dpo" and name == "loss_type" and isinstance(given, list):
            values = given  # DPO can mix several losses.
        for value in values:
            fix = _fix_for_value(value, taken[name])
            if fix:
                yield error(source.mistake(key, f"can't be {quoted(value)}", fix))
    weights = job.train.args.get("reward_weights")
    if job.method == "grpo" and weights and not (isinstance(weights, list) and len(weights) == len(job.grpo.rewards)):
        yield error(source.mistake("train.args.reward_weights", "does not match grpo.rewards", "give one for each"))


def _check_script(job: Job, path: Path) -> Iterator[Finding]:
    """Give a script's findings as warnings. With `image` or `setup`, it may run on other versions than ours."""
    try:
        script = Script(path)
    except BadInput:
        return  # It may be written for a newer Python than this one.
    has_own_versions = job.image or job.setup
    for finding, _ in script.findings():
        if finding.effect != "stops" or not has_own_versions:
            yield finding.but(severity="warning")


def _fix_for_value(value: Any, kind: str | list[str]) -> str | None:
    """Say what to write instead, if a value is not of this kind. A list holds the only values that are allowed."""
    if value is None:
        return None
    if isinstance(kind, list):
        if value in kind:
            return None
        guess = closest(str(value), kind)
        return f"did you mean {guess}?" if guess else f"choose from {listed(kind)}"
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind == "bool" and str(value).lower() not in SWITCH_WORDS:
        return "write true or false"
    if kind == "int" and is_number and value % 1:
        return "write a whole number"
    if kind in {"int", "float"} and not is_number:
        return "write a number"
    return None
