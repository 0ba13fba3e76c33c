"""Prints the arguments that the installed transformers and TRL take, for planning/checks/libraries.json."""

import ast
import dataclasses
import enum
import inspect
import json
import types
import typing
from importlib.metadata import version
from typing import Any

import transformers
import trl

_CONFIGS = ("SFTConfig", "DPOConfig", "GRPOConfig", "KTOConfig", "RewardConfig", "RLOOConfig")


def kind(field: dataclasses.Field[Any]) -> str | list[str]:
    """`bool`, `int`, `float`, a list of choices, or nothing if it takes more than one kind of value."""
    if "str" in str(field.type) and "bool" not in str(field.type) and "choices" in field.metadata:
        return list(field.metadata["choices"])
    is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
    kinds = [each for each in (typing.get_args(field.type) if is_union else [field.type]) if each is not type(None)]
    for each in kinds:
        if isinstance(each, type) and issubclass(each, enum.Enum) and set(kinds) <= {each, str}:
            return [member.value for member in each]
    return kinds[0].__name__ if kinds in ([bool], [int], [float]) else ""


def losses(trainer: Any) -> list[str]:
    """The names that a trainer compares `loss_type` with. Its config does not list them."""
    nodes = ast.walk(ast.parse(inspect.getsource(trainer)))
    tests = (each for each in nodes if isinstance(each, ast.Compare) and ast.unparse(each.left).endswith("loss_type"))
    return sorted({str(each.value) for test in tests for each in ast.walk(test) if isinstance(each, ast.Constant)})


def table() -> dict[str, Any]:
    def settings(config: Any) -> dict[str, Any]:
        return {field.name: kind(field) for field in dataclasses.fields(config) if field.init}

    shared = settings(transformers.TrainingArguments)
    configs = {name: getattr(trl, name) for name in _CONFIGS}
    configs["Seq2SeqTrainingArguments"] = transformers.Seq2SeqTrainingArguments
    trainers = {(name := each.replace("Config", "Trainer")): getattr(trl, name) for each in _CONFIGS}
    trainers |= {"Trainer": transformers.Trainer, "Seq2SeqTrainer": transformers.Seq2SeqTrainer}
    own = {name: {k: v for k, v in settings(each).items() if shared.get(k) != v} for name, each in configs.items()}
    for method in ("DPO", "GRPO"):
        own[f"{method}Config"]["loss_type"] = losses(trainers[f"{method}Trainer"])
    return {
        "versions": {name: version(name) for name in ("transformers", "trl")},
        "shared": shared,
        "configs": {"TrainingArguments": {}} | own,
        "trainers": {name: list(inspect.signature(each.__init__).parameters)[1:] for name, each in trainers.items()},
        "trl": sorted(trl.__all__),
    }


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table().items()) + "\n}")
