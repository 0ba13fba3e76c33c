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
from transformers.core_model_loading import revert_weight_conversion

from orchestrator.model.quantization import method_of
from orchestrator_training.trainer.adapters import attach_adapter
from orchestrator_training.trainer.published import add_unloaded_weights, build_empty, load_published
from orchestrator_training.trainer.stored import SHARD_BYTES, StoredWeights, add_tensors, find_processor_files
from orchestrator_training.trainer.tokenizers import CONFIG, GENERATION_CONFIG, load_tokenizer, read_config, write_stops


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
    if getattr(model, "quantization_method", None) == "bitsandbytes":
        # Rounding to 4 bits again would undo much of the adapter.
        model = model.dequantize()
    grow_embeddings(model, count_embedded_tokens(adapter))
    merged = attach_adapter(model, adapter).merge_and_unload(safe_merge=True)
    # A head that was trained whole is no longer the embeddings.
    if merged.get_output_embeddings().weight is not merged.get_input_embeddings().weight:
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    merged.save_pretrained(folder, max_shard_size=SHARD_BYTES)
    add_unloaded_weights(merged, source, revision, folder)


def _merge_by_shards(source: str, revision: str | None, adapter: Path, folder: Path) -> bool:
    """Merge with one shard in memory. PEFT's merge holds the whole model, which the host of a cheap GPU can't.

    It writes nothing and returns False, unless the adapter only adds to matrices that the base's files hold.
    """
    stored = StoredWeights(source, revision)
    if method_of(stored.config) or not _only_adds(adapter):
        return False
    model = build_empty(source, revision)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            # PEFT puts an adapter where its weight is. This one is on the CPU, and takes no memory.
            setattr(module, name, torch.nn.Parameter(torch.zeros(()).expand(parameter.shape), requires_grad=False))
    attach_adapter(model, adapter)
    layers = dict(_adapted_weights(model))
    if any(layer.lora_variant for layer in layers.values()):
        return False
    for name, layer in layers.items():
        weight = getattr(layer.get_base_layer(), name.rpartition(".")[2])
        if not all(part in stored for part in _as_stored(model, stored, name, weight.to("meta"))):
            return False
    add_tensors(_merged_tensors(model, stored, layers), folder)
    configs = {CONFIG: stored.config, GENERATION_CONFIG: read_config(GENERATION_CONFIG, source, revision)}
    for name, config in configs.items():
        if config:
            (folder / name).write_text(json.dumps(config, indent=2))
    return True


def _only_adds(adapter: Path) -> bool:
    """Whether the adapter is LoRA's two matrices and nothing else, on a base that it has left as it was."""
    changes_base = PeftConfig.from_pretrained(str(adapter)).init_lora_weights not in {True, False, "gaussian"}
    names = load_peft_weights(str(adapter), device="cpu")
    return not changes_base and all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in names)


def _adapted_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """Give the name that each adapted weight has in the model, with PEFT's layer for it."""
    for path, module in model.named_modules():
        if isinstance(module, LoraLayer):
            yield f"{path.replace('.base_layer', '')}.{getattr(module, 'parameter_name', 'weight')}", module


def _as_stored(model: Any, stored: StoredWeights, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Rename a weight of the model, or cut it into one for each expert, as the base's files have it."""
    return {name: tensor} if name in stored else dict(revert_weight_conversion(model, {name: tensor}))


def _merged_tensors(model: Any, stored: StoredWeights, layers: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    untouched = dict.fromkeys(stored)
    for name, layer in layers.items():
        for part, change in _as_stored(model, stored, name, layer.get_delta_weight("default").detach()).items():
            weight = stored[part]
            del untouched[part]
            yield part, change.add_(weight).to(weight.dtype, copy=True)
    for name in untouched:
        yield name, stored[name]


def main(source: str, revision: str, adapter: str, folder: str, options: str) -> None:
    merge(source, revision or None, Path(adapter), Path(folder), json.loads(options))


if __name__ == "__main__":
    main(*sys.argv[1:])
