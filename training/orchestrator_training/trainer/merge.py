"""python -m orchestrator_training.trainer.merge BASE REVISION ADAPTER FOLDER OPTIONS

Writes the base model, unquantized and in its own precision, with an adapter added to its weights. After training it
is a process of its own, so that a merge which runs out of memory takes nothing else with it.
"""

import json
import math
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft import PeftModel, load_peft_weights
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

from orchestrator_training.trainer.tokenizers import GENERATION_CONFIG, load_tokenizer, write_stops

SHARD_BYTES = 2 * 2**30
INDEX = "model.safetensors.index.json"

_UNUSUAL_LORA_KEYS = ("alpha_pattern", "rank_pattern", "fan_in_fan_out", "target_parameters", "use_dora")

Tensors = dict[str, Any]


def merge(source: str, revision: str | None, adapter: Path, folder: Path, options: dict[str, Any]) -> None:
    """Write the model `source`, with `adapter` merged into it, to `folder`. `options` are for `from_pretrained`."""
    tokenizer = load_tokenizer(source, revision, adapter, options)
    if options.get("trust_remote_code") or not _merge_by_shards(source, revision, adapter, folder):
        model = AutoModelForCausalLM.from_pretrained(source, **options | {"revision": revision, "dtype": "auto"})
        grow_embeddings(model, count_embedded_tokens(adapter))
        merged = PeftModel.from_pretrained(model, adapter).merge_and_unload(safe_merge=True)
        # A head that was trained whole is no longer the embeddings.
        if merged.get_output_embeddings().weight is not merged.get_input_embeddings().weight:
            merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
        merged.save_pretrained(folder, max_shard_size=SHARD_BYTES)
    tokenizer.save_pretrained(folder)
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


def _merge_by_shards(source: str, revision: str | None, adapter: Path, folder: Path) -> bool:
    """Merge with one shard in memory. PEFT's merge holds the whole model, which the host of a cheap GPU can't.

    It writes nothing and returns False, unless the adapter is plain LoRA on matrices stored under their own names.
    """

    def find(name: str) -> Path | None:
        found = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    config = json.loads((adapter / "adapter_config.json").read_bytes())
    if any(map(config.get, _UNUSUAL_LORA_KEYS)) or not (adapter / "adapter_model.safetensors").exists():
        return False
    base_config = json.loads((find("config.json") or Path()).read_bytes())
    files = [find(name) for name in _weight_files(find(INDEX))]
    if None in files or "quantization_config" in base_config:
        return False
    file_of_weight = {name: file for file in files for name in _open_weights(file).keys()}  # noqa: SIM118
    factors = load_file(adapter / "adapter_model.safetensors")
    mergeable = {factor for weight in file_of_weight for factor in _factor_names(weight)}
    if not factors.keys() <= mergeable:
        return False
    divisor = math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]
    _write_shards(_merged_shards(file_of_weight, factors, config["lora_alpha"] / divisor), folder)
    for name in ("config.json", "generation_config.json"):
        path = find(name)
        if path:
            shutil.copyfile(path, folder / path.name)
    return True


def _weight_files(index: Path | None) -> list[str]:
    """List the names of a model's weight files, by its index if it has one."""
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index else set()
    return sorted(names) or ["model.safetensors"]


def _merged_shards(file_of_weight: dict[str, Any], factors: Tensors, scale: float) -> Iterator[Tensors]:
    shard: Tensors = {}
    for name, file in file_of_weight.items():
        weight = _open_weights(file).get_tensor(name)
        down, up = _factor_names(name)
        if down in factors:
            weight = weight.float().addmm(factors[up].float(), factors[down].float(), alpha=scale).to(weight.dtype)
        shard[name] = weight
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def _write_shards(shards: Iterator[Tensors], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        # Otherwise it would stay in memory while the next is made.
        shard.clear()
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def _open_weights(file: Path | None) -> Any:
    return safe_open(str(file), "pt")


def _factor_names(weight: str) -> tuple[str, str]:
    """The names under which an adapter stores LoRA's A and B for a weight."""
    layer, _, kind = weight.rpartition(".")
    return f"base_model.model.{layer}.lora_A.{kind}", f"base_model.model.{layer}.lora_B.{kind}"


def main(source: str, revision: str, adapter: str, folder: str, options: str) -> None:
    merge(source, revision or None, Path(adapter), Path(folder), json.loads(options))


if __name__ == "__main__":
    main(*sys.argv[1:])
