"""Works out from the tensors in a checkpoint what transformers will hold once it has loaded them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from orchestrator.model.config import text_config
from orchestrator.model.packing import StoredTensor, is_from_bitsandbytes, unpack
from orchestrator.model.shape import Shape
from orchestrator.model.weights import HEADS, Dimensions, Weights, group_layers, is_routed

# Layers for speculative decoding, and the tables that old versions of transformers saved.
_NOT_LOADED = re.compile(r"(^|\.)mtp[._]|\.inv_freq$|\.(attn|attention)\.(masked_)?bias$")
_TOWER = re.compile(r"vision|visual|image|audio|speech|multi_modal|mm_projector")
_IN_LIST = re.compile(r"(.+?)\.(\d+)\.(.+)")
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.(.+)")
_SHARED_KEYS = re.compile(r"self_attn\.[kv]_")
_WRAPPERS = re.compile(r"((model|language_model|transformer|backbone|gpt_neox|decoder)\.)*")
_STORED_TRANSPOSED = {"gpt2", "openai-gpt"}
# transformers joins these as it loads.
_FUSED_EXPERTS = {
    **dict.fromkeys(("gate_proj", "w1", "w3", "input_linear"), "gate_up_proj"),
    **dict.fromkeys(("w2", "output_linear"), "down_proj"),
}


def read_weights(stored: Mapping[str, StoredTensor], config: Mapping[str, Any], shape: Shape) -> Weights:
    """Sort a checkpoint's tensors into layers, towers and the rest. Raises `ValueError` if they don't fit `shape`."""
    tensors = {
        name: size for name, size in unpack(stored, config, shape.hidden).items() if not _NOT_LOADED.search(name)
    }
    towers = {name for name in tensors if _TOWER.search(name)}
    list_sizes: Counter[str] = Counter()
    for name in tensors.keys() - towers:
        if match := _IN_LIST.fullmatch(name):
            list_sizes[match[1]] += math.prod(tensors[name])
    decoder = max(list_sizes, key=list_sizes.__getitem__, default=None)

    first_sharing = shape.layers - (text_config(config).get("num_kv_shared_layers") or 0)
    layers: dict[int, dict[str, Dimensions]] = defaultdict(dict)
    outside: Counter[str] = Counter()
    prequantized = 0
    for name in sorted(tensors.keys() - towers):
        match = _IN_LIST.fullmatch(name)
        if not match or match[1] != decoder:
            outside[_WRAPPERS.sub("", name, count=1).partition(".")[0]] += math.prod(tensors[name])
            continue
        position = int(match[2])
        # GLM and DeepSeek store their layers for speculative decoding after the last.
        if position >= shape.layers or (position >= first_sharing and _SHARED_KEYS.match(match[3])):
            continue
        layers[position][match[3]] = tensors[name]
        if is_from_bitsandbytes(name, stored) and not is_routed(name):
            prequantized += math.prod(tensors[name])
    if len(layers) != shape.layers:
        raise ValueError(f"they have {len(layers)} layers, and its config has {shape.layers}")
    if shape.tied_head and config.get("tie_word_embeddings", True):
        outside = Counter({name: size for name, size in outside.items() if name not in HEADS})
    return Weights(
        kinds=group_layers({position: _as_loaded(layer, shape) for position, layer in layers.items()}),
        outside=dict(outside),
        towers=sum(math.prod(tensors[name]) for name in towers),
        prequantized=prequantized,
    )


def _as_loaded(layer: Mapping[str, Dimensions], shape: Shape) -> dict[str, Dimensions]:
    """Stack and join the experts of a layer, and give every tensor the form that `Dimensions` describes."""
    tensors: dict[str, Dimensions] = {}
    experts: dict[str, Dimensions] = {}
    for name, size in layer.items():
        path = name.removesuffix(".weight")
        module, _, last = path.rpartition(".")
        if one := _ONE_EXPERT.fullmatch(path):
            stack = f"{one[1]}.{one[2]}"
            experts[stack] = (experts.get(stack, (0,))[0] + 1, *size)
        elif len(size) == 3 and size[0] == shape.experts and size[1] > 1:
            stack = path if is_routed(path) else f"{module}.experts.{last}"
            experts[stack] = _outputs_first(last, size, shape.hidden)
        elif name.endswith(".weight") and len(size) == 2:
            tensors[path] = size[::-1] if shape.family in _STORED_TRANSPOSED else size
        else:
            tensors[path] = size if len(size) == 3 and "conv" in last else (math.prod(size),)
    for stack, size in experts.items():
        module, _, last = stack.rpartition(".")
        if len(size) != 3:
            tensors[stack] = (math.prod(size),)
            continue
        is_gated = last == "up_proj" and f"{module}.gate_proj" in experts
        path = f"{module}.{'gate_up_proj' if is_gated else _FUSED_EXPERTS.get(last, last)}"
        earlier_outputs = tensors[path][1] if path in tensors else 0
        tensors[path] = (size[0], earlier_outputs + size[1], size[2])
    return tensors


def _outputs_first(name: str, size: Dimensions, hidden: int) -> Dimensions:
    """gpt-oss and Llama 4 store their experts' matrices the other way round."""
    experts, first, second = size
    hidden_first = _FUSED_EXPERTS.get(name, name) == "down_proj"
    is_transposed = (second if hidden_first else first) == hidden
    return (experts, second, first) if is_transposed else size
