"""python -m orchestrator_training.trainer.merge BASE REVISION ADAPTER FOLDER OPTIONS

Writes the base model, unquantized and in its own precision, with an adapter added to its weights. After training it
is a process of its own, so that a merge which runs out of memory takes nothing else with it.
"""

import json
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, load_peft_weights
from peft.tuners.lora import LoraLayer
from torch import Tensor

from orchestrator.model.quantization import BITSANDBYTES, method_of
from orchestrator_training.trainer.adapters import attach_adapter
from orchestrator_training.trainer.published import add_unloaded_weights, build_empty, load_published
from orchestrator_training.trainer.stored import SHARD_BYTES, StoredWeights, add_tensors, find_processor_files
from orchestrator_training.trainer.tokenizers import CONFIG, GENERATION_CONFIG, load_tokenizer, read_config, write_stops
from orchestrator_training.trainer.whole_weights import as_stored, find_whole_weights


def merge(source: str, revision: str | None, adapter: Path, folder: Path, options: dict[str, Any]) -> None:
    """Write the model `source`, with `adapter` merged into it, to `folder`. `options` are for `from_pretrained`."""
    tokenizer = load_tokenizer(source, revision, adapter, options)
    if options.get("trust_remote_code") or not _merge_by_shards(source, revision, adapter, folder):
        _merge_whole(source, revision, adapter, folder, options)
    tokenizer.save_pretrained(folder)
    for path in find_processor_files(source, revision):
        shutil.copyfile(path, folder / path.name)
    if (adapter / GENERATION_CONFIG).exists():
        write_stops(folder, json.loads((adapter / GENERATION_CONFIG).read_bytes()))


def count_embedded_tokens(adapter: Path) -> int:
    """Count the tokens that the adapter has embeddings for. It is 0 if it uses those of its base."""
    weights = load_peft_weights(str(adapter), device="cpu")
    tables = [weights[name] for name in weights if re.search(r"(embed_tokens|wte|lm_head)\.(\w+\.)*weight$", name)]
    return max((len(table) for table in tables if table.dim() == 2), default=0)


def grow_embeddings(model: Any, tokens: int) -> None:
    """Give the model embeddings for that many tokens, if it has fewer."""
    if tokens > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(tokens, mean_resizing=False)


def _merge_whole(source: str, revision: str | None, adapter: Path, folder: Path, options: dict[str, Any]) -> None:
    model = load_published(source, **options | {"revision": revision, "dtype": "auto"})
    if getattr(model, "quantization_method", None) == BITSANDBYTES:
        # Rounding to 4 bits again would undo much of the adapter.
        model = model.dequantize()
    grow_embeddings(model, count_embedded_tokens(adapter))
    adapted = attach_adapter(model, adapter)
    if isinstance(model.get_input_embeddings(), LoraLayer) and not adapted.peft_config["default"].ensure_weight_tying:
        # What is added to the embeddings must not reach a head that is tied to them.
        head = model.get_output_embeddings()
        head = getattr(head, "base_layer", head)
        if head.weight is model.get_input_embeddings().weight:
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
    merged = adapted.merge_and_unload(safe_merge=True)
    # A head that was trained whole is no longer the embeddings.
    if merged.get_output_embeddings().weight is not merged.get_input_embeddings().weight:
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    merged.save_pretrained(folder, max_shard_size=SHARD_BYTES)
    add_unloaded_weights(merged, source, revision, folder)


def _merge_by_shards(source: str, revision: str | None, adapter: Path, folder: Path) -> bool:
    """Merge with one shard in memory. PEFT's merge holds the whole model, which the host of a cheap GPU can't.

    It writes nothing and returns False, unless the adapter only changes weights that the base's files hold.
    """
    stored = StoredWeights(source, revision)
    if method_of(stored.config) or _changes_base(adapter):
        return False
    model = build_empty(source, revision)
    whole = find_whole_weights(model, stored, adapter)
    if whole is None:
        return False
    for path, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            # PEFT puts an adapter where its weight is. This one is on the CPU, and takes no memory unless it is loaded.
            is_loaded = f"{path}.{name}" in whole.names
            zeros = torch.zeros(parameter.shape) if is_loaded else torch.zeros(()).expand(parameter.shape)
            setattr(module, name, torch.nn.Parameter(zeros, requires_grad=False))
    attach_adapter(model, adapter)
    layers = dict(_adapted_weights(model))
    if any(layer.lora_variant and not layer.lora_magnitude_vector for layer in layers.values()):
        return False
    for name, layer in layers.items():
        weight = getattr(layer.get_base_layer(), name.rpartition(".")[2])
        parts = as_stored(model, stored, name, weight.to("meta"))
        is_reshaped = [part.shape for part in parts.values()] != [weight.shape]
        if not all(part in stored for part in parts) or (layer.lora_magnitude_vector and is_reshaped):
            return False
    add_tensors(_merged_tensors(model, stored, layers, whole.tensors), folder)
    configs = {CONFIG: whole.config, GENERATION_CONFIG: read_config(GENERATION_CONFIG, source, revision)}
    for name, config in configs.items():
        if config:
            (folder / name).write_text(json.dumps(config, indent=2))
    return True


def _changes_base(adapter: Path) -> bool:
    """Whether the adapter began with a part of the base's weights, as PiSSA's does."""
    return PeftConfig.from_pretrained(str(adapter)).init_lora_weights not in {True, False, "gaussian"}


def _adapted_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """Give the name that each adapted weight has in the model, with PEFT's layer for it."""
    for path, module in model.named_modules():
        if isinstance(module, LoraLayer):
            yield f"{path.replace('.base_layer', '')}.{getattr(module, 'parameter_name', 'weight')}", module


def _merged_tensors(
    model: Any, stored: StoredWeights, layers: dict[str, Any], whole: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    yield from whole.items()
    untouched = dict.fromkeys(name for name in stored if name not in whole)
    for name, layer in layers.items():
        for part, change in as_stored(model, stored, name, layer.get_delta_weight("default").detach()).items():
            weight = stored[part]
            del untouched[part]
            merged = change.add_(weight)
            if layer.lora_magnitude_vector:
                # DoRA gives the weights of each output the length that it has trained.
                inputs = 0 if layer.fan_in_fan_out else 1
                lengths = layer.lora_magnitude_vector["default"].weight.detach().unsqueeze(inputs)
                merged *= lengths / merged.norm(dim=inputs, keepdim=True)
            yield part, merged.to(weight.dtype, copy=True)
    for name in untouched:
        yield name, stored[name]


def main(source: str, revision: str, adapter: str, folder: str, options: str) -> None:
    merge(source, revision or None, Path(adapter), Path(folder), json.loads(options))


if __name__ == "__main__":
    main(*sys.argv[1:])
