"""Tells the config of another trainer from a job file."""

from collections.abc import Mapping
from typing import Any

AXOLOTL = "Axolotl"
LLAMA_FACTORY = "LLaMA-Factory"

_OF_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "dataset"}


def trainer_of(keys: Mapping[str, Any]) -> str | None:
    """Name the trainer that a file with these top-level keys was written for, if it is one that `init` reads."""
    if keys.keys() & {"data", "command", "stages", "run"}:
        return None
    if "base_model" in keys:
        return AXOLOTL
    is_of_v1 = {"model", "train_dataset"} <= keys.keys()
    if is_of_v1 or ("model_name_or_path" in keys and keys.keys() & _OF_LLAMA_FACTORY):
        return LLAMA_FACTORY
    return None
