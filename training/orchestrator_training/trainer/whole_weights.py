"""The weights that an adapter has trained whole, as they go into the files of a merged model."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import load_peft_weights
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from orchestrator_training.trainer.published import name_of
from orchestrator_training.trainer.stored import StoredWeights

_LOW_RANK = (".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector")


class WholeWeights(NamedTuple):
    """What takes the place of the base's own weights."""

    names: set[str]
    """As the model has them."""
    tensors: dict[str, Tensor]
    """Under the names and in the types of the base's files."""
    config: dict[str, Any]
    """The merged model's. A head that differs from the embeddings is no longer tied to them."""


def find_whole_weights(model: Any, stored: StoredWeights, adapter: Path) -> WholeWeights | None:
    """Read them from an adapter for an empty `model`. None if one has no place of its size in the base's files."""
    saved = load_peft_weights(str(adapter), device="cpu")
    whole = {name.removeprefix("base_model.model."): saved[name] for name in saved if not name.endswith(_LOW_RANK)}
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if any(shapes.get(name) != tensor.shape for name, tensor in whole.items()):
        return None
    names = set(whole)
    config = stored.config
    tensors = {}
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings, head = (f"{name_of(model, table)}.weight" for table in tables)
    if tables[0].weight is tables[1].weight and names & {embeddings, head}:
        (stored_embeddings,) = as_stored(model, stored, embeddings, tables[0].weight)
        if stored_embeddings not in stored:
            return None
        original = stored[stored_embeddings]
        trained_head = whole.pop(head, original)
        is_untied = not torch.equal(trained_head.float(), whole.get(embeddings, original).float())
        (stored_head,) = as_stored(model, stored, head, trained_head)
        if is_untied or stored_head in stored:
            tensors[stored_head] = trained_head.to(original.dtype, copy=True)
        if is_untied:
            config = _untied(config)
    for name, tensor in whole.items():
        for part, values in as_stored(model, stored, name, tensor).items():
            if part not in stored:
                return None
            tensors[part] = values.to(stored[part].dtype, copy=True)
    return WholeWeights(names, tensors, config)


def as_stored(model: Any, stored: StoredWeights, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Rename a weight of the model, or cut it into one for each expert, as the base's files have it."""
    return {name: tensor} if name in stored else dict(revert_weight_conversion(model, {name: tensor}))


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    untied = copy.deepcopy(config)
    for part in filter(None, (untied, untied.get("text_config"))):
        part["tie_word_embeddings"] = False
    return untied
