"""Turns pydantic's errors into a problem and a fix."""

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.base.errors import quoted
from orchestrator.base.wording import closest, listed
from orchestrator.job.descriptions import description
from orchestrator.job.document import Key, dotted
from orchestrator.job.spec import Source, job_keys
from orchestrator.job.values import InvalidValue

# What TRL, PEFT, Axolotl and SkyPilot call our keys.
OTHER_NAMES = {
    "accelerators": "resources.gpus",
    "base_model": "model",
    "cloud": "resources.providers",
    "dataset": "data.train",
    "datasets": "data.train",
    "early_stopping_patience": "evaluation.patience",
    "fast_inference": "grpo.vllm",
    "gradient_checkpointing": "train.activation_checkpointing",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_r": "lora.rank",
    "lr": "train.learning_rate",
    "max_seq_length": "train.max_length",
    "max_steps": "train.steps",
    "model_name_or_path": "model",
    "modules_to_save": "lora.train_fully",
    "num_generations": "grpo.generations",
    "num_train_epochs": "train.epochs",
    "optim": "train.optimizer",
    "output_dir": "output.dir",
    "per_device_train_batch_size": "train.micro_batch",
    "r": "lora.rank",
    "save_steps": "checkpoint.every",
    "target_modules": "lora.targets",
    "use_dora": "lora.dora",
    "use_rslora": "lora.rslora",
    "use_spot": "resources.market",
    "use_vllm": "grpo.vllm",
    "vllm_gpu_memory_utilization": "grpo.gpu_memory_utilization",
}


class KeyMistake(NamedTuple):
    """A mistake that has a key but no line yet."""

    key: Key
    problem: str
    fix: str


def explain(error: ValidationError) -> Iterator[KeyMistake]:
    """Yield each of pydantic's errors as a key, a problem and a fix."""
    details = error.errors()
    for detail in details:
        key = tuple(part for part in detail["loc"] if part != "[key]")
        # A list that is too short only because its items were wrong has been reported already.
        if detail["type"] != "too_short" or not any(other["loc"][:-1] == key for other in details):
            yield KeyMistake(key, *_problem_and_fix(key, detail))


def _problem_and_fix(key: Key, detail: ErrorDetails) -> tuple[str, str]:
    context = detail.get("ctx", {})
    given = quoted(detail["input"])
    wrong = context.get("error")
    if isinstance(wrong, InvalidValue):
        return wrong.problem, wrong.fix
    match detail["type"]:
        case "extra_forbidden":
            return "is not a known key", _suggest_key(key)
        case "missing":
            return "is missing", "write it like {path: FILE, weight: 3}"
        case "model_type":
            return "is a section, not a value", f"put its keys under it: {listed(_names_in(key))}"
        case "dict_type":
            return "takes names with values", "write it like {name: value}"
        case "tuple_type" | "too_short":
            return "takes a list of values", "write it like [a, b]"
        case "bool_parsing" | "bool_type":
            return f"{given} is neither true nor false", "write true or false"
        case "string_type":
            return "takes text", "give one value, in quotes if it has brackets or a colon"
        case "greater_than_equal":
            return f"{given} is too small", f"give {context['ge']} or more"
        case "less_than_equal" | "less_than":
            return f"{given} is too large", f"give {context.get('le') or context['lt'] - 1} or less"
        case "string_unicode":
            return "is not UTF-8 text", "type it again"
    described = key[:2] if dotted(key[:2]) in job_keys() else key[:1]
    return detail["msg"].lower(), description(dotted(described))


def _names_in(section: Key) -> list[str]:
    if section[:1] == ("data",) and isinstance(section[-1], int):
        return list(Source.model_fields)
    return [key.rpartition(".")[2] for key in job_keys() if key.rpartition(".")[0] == dotted(section)]


def _suggest_key(key: Key) -> str:
    name = str(key[-1]).lower().replace("-", "_")
    siblings = _names_in(key[:-1])
    if name in siblings:
        return f"did you mean {name}?"
    if name in OTHER_NAMES:
        return f"here it is called {OTHER_NAMES[name]}"
    if "." in name and name in job_keys():
        return "write {} as a section, with {} indented under it".format(*name.split("."))
    by_last = {full.rpartition(".")[2]: full for full in reversed(job_keys())}
    guess = closest(name, siblings)
    if guess and name not in by_last:
        return f"did you mean {guess}?"
    guess = closest(name, by_last)
    if guess:
        return f"did you mean {by_last[guess]}? check the indentation"
    fix = f"remove it, or use one of {listed(siblings)}"
    if key[:-1] == ("train",):
        fix += "; TRL's own settings go under train.args"
    return fix
