"""A model's tensors as they follow from its config: exactly for a plain decoder, and roughly for any other."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator.model.config import read_size
from orchestrator.model.weights import Dimensions, LayerKind, Weights, group_layers

if TYPE_CHECKING:
    from orchestrator.model.shape import Shape

_UNGATED = {
    "bloom",
    "falcon",
    "gpt2",
    "gpt_bigcode",
    "gpt_neo",
    "gpt_neox",
    "gptj",
    "opt",
    "phi",
    "starcoder2",
}
_SCANS = ("linear_attention", "mamba")
_UNSIZED_TOWER = 1_000_000_000
"""For a tower whose config gives no width or depth. Gemma 3n's two have about this many together."""


def plain_weights(shape: "Shape") -> Weights:
    """List the tensors of a decoder that is built like a Llama or a Mixtral."""
    layer = _attention(shape) | _mlp(shape) | _norms(shape)
    outside = {"embed_tokens": shape.embedding_parameters, "norm": shape.hidden}
    if not shape.tied_head:
        outside["lm_head"] = shape.embedding_parameters
    return Weights(kinds=(LayerKind(positions=tuple(range(shape.layers)), tensors=layer),), outside=outside)


def guess_weights(shape: "Shape", config: Mapping[str, Any]) -> Weights:
    """Add to a plain decoder the other large parts that its config names."""
    size = partial(read_size, config, default=0)
    rest = _mlp(shape) | _norms(shape)
    shared = size("shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size")
    beside_experts = shared or shape.intermediate * size("n_shared_experts")
    if shape.family.startswith(("gemma4", "llama4")):
        beside_experts = size("intermediate_size")
    if shape.experts and beside_experts:
        rest |= _gated_mlp(shape.hidden, beside_experts)
    elif config.get("use_double_wide_mlp"):
        rest |= _gated_mlp(shape.hidden, 2 * shape.intermediate)

    types = config.get("layer_types")
    layers = {}
    for position in range(shape.layers):
        # A layer of which the config does not say whether it has attention or a scan gets both.
        is_scan = types[position] in _SCANS if isinstance(types, list) and position < len(types) else None
        layers[position] = dict(rest)
        if not is_scan:
            layers[position] |= _attention(shape)
        if shape.state_size and is_scan is not False:
            layers[position] |= _scan(shape, config)

    outside = dict(plain_weights(shape).outside)
    per_layer_width = shape.layers * size("hidden_size_per_layer_input")
    if per_layer_width:
        outside["embed_tokens_per_layer"] = per_layer_width * (size("vocab_size_per_layer_input") or shape.vocab)
    towers = (config.get(name) for name in ("vision_config", "audio_config"))
    tower_parameters = sum(_tower_parameters(tower) for tower in towers if isinstance(tower, Mapping))
    return Weights(
        kinds=group_layers(layers),
        outside=outside,
        towers=tower_parameters,
        guessed=True,
    )


def _attention(shape: "Shape") -> dict[str, Dimensions]:
    widths = {"q_proj": shape.query_width, "k_proj": shape.kv_width, "v_proj": shape.kv_width}
    joined = sum(widths.values())
    if shape.family == "phi3":
        widths = {"qkv_proj": joined}
    tensors: dict[str, Dimensions] = {name: (width, shape.hidden) for name, width in widths.items()}
    tensors["o_proj"] = (shape.hidden, shape.query_width)
    if shape.family.startswith(("qwen3", "gemma3")):
        tensors |= dict.fromkeys(("q_norm", "k_norm"), (shape.head_dim,))
    if shape.family == "qwen2":
        tensors["biases"] = (joined,)
    elif shape.attention_bias:
        tensors["biases"] = (joined + shape.hidden,)
    return {f"self_attn.{name}": dimensions for name, dimensions in tensors.items()}


def _mlp(shape: "Shape") -> dict[str, Dimensions]:
    hidden = shape.hidden
    wide = shape.intermediate
    tensors: dict[str, Dimensions]
    if shape.experts:
        tensors = {
            "mlp.gate": (shape.experts, hidden),
            "mlp.experts.gate_up_proj": (shape.experts, 2 * wide, hidden),
            "mlp.experts.down_proj": (shape.experts, hidden, wide),
        }
    elif shape.family == "phi3":
        tensors = {"mlp.gate_up_proj": (2 * wide, hidden), "mlp.down_proj": (hidden, wide)}
    elif shape.family in _UNGATED:
        tensors = {"mlp.up_proj": (wide, hidden), "mlp.down_proj": (hidden, wide)}
    else:
        tensors = _gated_mlp(hidden, wide)
    if shape.mlp_bias:
        tensors["mlp.biases"] = (2 * wide + hidden,)
    return tensors


def _gated_mlp(hidden: int, wide: int) -> dict[str, Dimensions]:
    return {"mlp.gate_proj": (wide, hidden), "mlp.up_proj": (wide, hidden), "mlp.down_proj": (hidden, wide)}


def _norms(shape: "Shape") -> dict[str, Dimensions]:
    names = ["input_layernorm", "post_attention_layernorm"]
    if shape.family.startswith(("gemma2", "gemma3")):
        names += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    return dict.fromkeys(names, (shape.hidden,))


def _scan(shape: "Shape", config: Mapping[str, Any]) -> dict[str, Dimensions]:
    size = partial(read_size, config, default=0)
    heads = size("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")
    width = heads * size("linear_value_head_dim", "mamba_head_dim", "mamba_d_head") or 2 * shape.hidden
    groups = size("linear_num_key_heads", "n_groups", "mamba_n_groups") or 1
    channels = width + 2 * groups * shape.state_size
    return {
        "scan.in_proj": (width + channels, shape.hidden),
        "scan.conv1d": (channels, 1, 4),
        "scan.A_log": (heads or width * shape.state_size,),
        "scan.out_proj": (shape.hidden, width),
    }


def _tower_parameters(tower: Mapping[str, Any]) -> int:
    """Size it as a transformer with a gated MLP, which is the largest of the usual kinds."""
    size = partial(read_size, tower, default=0)
    width = size("embed_dim", "hidden_size")
    layer = 4 * width**2 + 3 * width * (size("intermediate_size") or 4 * width)
    return layer * size("num_hidden_layers", "depth") or _UNSIZED_TOWER
