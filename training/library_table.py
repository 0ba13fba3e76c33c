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

_METHODS = ("SFT", "DPO", "GRPO", "KTO", "Reward", "RLOO")


def describe_values(field: dataclasses.Field[Any]) -> str | list[str]:
    """Say what a setting takes: `bool`, `int`, `float`, a list of choices, or nothing if it takes several kinds."""
    if "str" in str(field.type) and "bool" not in str(field.type) and "choices" in field.metadata:
        return list(field.metadata["choices"])
    is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
    alternatives = typing.get_args(field.type) if is_union else [field.type]
    kinds = [kind for kind in alternatives if kind is not type(None)]
    for kind in kinds:
        if isinstance(kind, type) and issubclass(kind, enum.Enum) and set(kinds) <= {kind, str}:
            return [member.value for member in kind]
    return kinds[0].__name__ if kinds in ([bool], [int], [float]) else ""


def describe_settings(config: Any) -> dict[str, Any]:
    return {field.name: describe_values(field) for field in dataclasses.fields(config) if field.init}


def find_losses(trainer: Any) -> list[str]:
    """Find the names that a trainer compares `loss_type` with. Its config does not list them."""
    nodes = ast.walk(ast.parse(inspect.getsource(trainer)))
    tests = (node for node in nodes if isinstance(node, ast.Compare) and ast.unparse(node.left).endswith("loss_type"))
    return sorted({str(node.value) for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)})


def table() -> dict[str, Any]:
    shared = describe_settings(transformers.TrainingArguments)
    configs = {f"{method}Config": getattr(trl, f"{method}Config") for method in _METHODS}
    configs["Seq2SeqTrainingArguments"] = transformers.Seq2SeqTrainingArguments
    trainers = {f"{method}Trainer": getattr(trl, f"{method}Trainer") for method in _METHODS}
    trainers |= {"Trainer": transformers.Trainer, "Seq2SeqTrainer": transformers.Seq2SeqTrainer}
    own_settings = {}
    for name, config in configs.items():
        settings = describe_settings(config)
        own_settings[name] = {setting: values for setting, values in settings.items() if shared.get(setting) != values}
    for method in ("DPO", "GRPO"):
        own_settings[f"{method}Config"]["loss_type"] = find_losses(trainers[f"{method}Trainer"])
    arguments = {name: list(inspect.signature(trainer.__init__).parameters)[1:] for name, trainer in trainers.items()}
    return {
        "versions": {name: version(name) for name in ("transformers", "trl")},
        "shared": shared,
        "configs": {"TrainingArguments": {}} | own_settings,
        "trainers": arguments,
        "trl": sorted(trl.__all__),
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
