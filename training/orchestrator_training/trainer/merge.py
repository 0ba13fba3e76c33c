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

Tensors = dict[str, Any]


def merge(source: str, revision: str | None, adapter: Path, folder: Path, options: dict[str, Any]) -> None:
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
    """How many tokens the adapter has embeddings for, or 0 if it uses those of its base."""
    weights = load_peft_weights(str(adapter), device="cpu")
    tables = [weights[name] for name in weights if re.search(r"(embed_tokens|wte|lm_head)\.(\w+\.)*weight$", name)]
    return max((len(table) for table in tables if table.dim() == 2), default=0)


def grow_embeddings(model: Any, tokens: int) -> None:
    if tokens > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(tokens, mean_resizing=False)


def _merge_by_shards(source: str, revision: str | None, adapter: Path, folder: Path) -> bool:
    """PEFT's merge holds the whole model, which is more than the host of a cheap GPU has. This holds one shard.

    False, with nothing written, unless the adapter is plain LoRA on matrices that are stored under their own names.
    """

    def find(name: str) -> Path | None:
        found = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        return found and Path(found)

    config = json.loads((adapter / "adapter_config.json").read_bytes())
    unusual = ("alpha_pattern", "rank_pattern", "fan_in_fan_out", "target_parameters", "use_dora")
    if any(map(config.get, unusual)) or not (adapter / "adapter_model.safetensors").exists():
        return False
    base_config = json.loads((find("config.json") or Path()).read_bytes())
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if (index := find(INDEX)) else None
    files = [find(name) for name in sorted(names or ["model.safetensors"])]
    if None in files or "quantization_config" in base_config:
        return False
    stored = {name: file for file in files for name in _opened(file).keys()}  # noqa: SIM118
    factors = load_file(adapter / "adapter_model.safetensors")
    if {name for each in stored for name in _factors_of(each)} & factors.keys() != factors.keys():
        return False
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
    folder.mkdir(parents=True, exist_ok=True)
    places: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(stored, factors, scale), 1):
        save_file(shard, folder / (file := f"model-{number:05d}.safetensors"), {"format": "pt"})
        places |= dict.fromkeys(shard, file)
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))
    for path in filter(None, map(find, ("config.json", "generation_config.json"))):
        shutil.copyfile(path, folder / path.name)
    return True


def _shards(stored: dict[str, Any], factors: Tensors, scale: float) -> Iterator[Tensors]:
    shard: Tensors = {}
    for name, file in stored.items():
        weight, (down, up) = _opened(file).get_tensor(name), _factors_of(name)
        if down in factors:
            weight = weight.float().addmm(factors[up].float(), factors[down].float(), alpha=scale).to(weight.dtype)
        shard[name] = weight
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def _opened(file: Path | None) -> Any:
    return safe_open(str(file), "pt")


def _factors_of(weight: str) -> tuple[str, str]:
    layer, _, kind = weight.rpartition(".")
    return f"base_model.model.{layer}.lora_A.{kind}", f"base_model.model.{layer}.lora_B.{kind}"


if __name__ == "__main__":
    base, pinned, source_folder, target_folder, settings = sys.argv[1:]
    merge(base, pinned or None, Path(source_folder), Path(target_folder), json.loads(settings))
