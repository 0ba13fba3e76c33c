"""The matrices of a decoder, worked out from its config.json."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.base.frozen import Frozen

_EXACT = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "phi3"}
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
# From FORCE_FLOAT32 in unsloth_zoo 2026.10.9. Each also stands for the names that begin with it.
_BROKEN_IN_FP16 = ("gemma", "glm4_moe", "gpt_oss", "qwen3_5", "qwen3_moe")
_TIED_BY_DEFAULT = ("bloom", "gemma", "gpt2", "gpt_bigcode", "opt", "starcoder2")
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
# A nested config is saved without the values that equal its class's defaults in transformers.
_NESTED_DEFAULTS = {
    "gemma3_text": {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "sliding_window": 4096,
    },
    "llama": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 32000,
    },
}


class Linear(NamedTuple):
    """One weight matrix of a layer."""

    name: str
    inputs: int
    outputs: int
    experts: int = 0
    """How many experts each have this matrix; 0 for an ordinary layer."""

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * max(self.experts, 1)


class Shape(Frozen):
    """The sizes of a decoder, from which its memory and speed are worked out."""

    family: str
    layers: int
    hidden: int
    intermediate: int
    """Width of the feed-forward block, or of one expert."""
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied_head: bool
    attention_bias: bool = False
    mlp_bias: bool = False
    experts: int = 0
    active_experts: int = 0
    window: int = 0
    """How far back the `window_layers` attend."""
    window_layers: int = 0
    capped_logits: bool = False
    irregular: bool = False
    """It has parts that are not counted, such as a vision tower or dense layers among those with experts."""
    context: int = 0
    """The most tokens that it takes at once, or 0 if its config does not say."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Shape":
        """Read the shape from a config.json. Raises `ValueError` if it does not describe a decoder."""
        if config.get("is_encoder_decoder"):
            raise ValueError("it is an encoder-decoder, and only causal language models can be tuned")
        family = str(config.get("model_type", "unknown"))
        text = next((config[name] for name in _TEXT_CONFIGS if isinstance(config.get(name), Mapping)), None)
        if text:
            family = str(text.get("model_type", family))
            config = {**_NESTED_DEFAULTS.get(family, {}), **config, **text}

        def size(*names: str, default: int | None = None) -> int:
            value = next((config[name] for name in names if config.get(name)), default)
            if isinstance(value, list) and all(isinstance(width, int) for width in value):
                value = max(value)
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"it gives no usable {names[0]}")
            return value

        hidden = size("hidden_size", "n_embd", "d_model")
        heads = size("num_attention_heads", "n_head", "num_heads")
        experts = size("num_local_experts", "num_experts", "n_routed_experts", default=0)
        widths = ["intermediate_size", "n_inner", "ffn_dim"]
        if experts:
            widths.insert(0, "moe_intermediate_size")
        pattern = config.get("layers_block_type") or config.get("hybrid_override_pattern")
        layers = size("num_hidden_layers", "n_layer", "num_layers", default=len(pattern) if pattern else None)
        window = _sliding_window(config)
        has_other_parts = any(map(config.get, ("vision_config", "audio_config", "mlp_only_layers")))
        return cls(
            family=family,
            layers=layers,
            hidden=hidden,
            intermediate=size(*widths, default=4 * hidden),
            heads=heads,
            kv_heads=size("num_key_value_heads", default=heads),
            head_dim=size("head_dim", default=hidden // heads),
            vocab=size("vocab_size"),
            tied_head=bool(config.get("tie_word_embeddings", family.startswith(_TIED_BY_DEFAULT))),
            attention_bias=bool(config.get("attention_bias")),
            mlp_bias=bool(config.get("mlp_bias")),
            experts=experts,
            active_experts=size("num_experts_per_tok", default=min(experts, 2)),
            window=window,
            window_layers=_window_layers(config, family, layers) if window else 0,
            context=size("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", default=0),
            capped_logits=bool(config.get("final_logit_softcapping", family == "gemma2")),
            irregular=has_other_parts or config.get("decoder_sparse_step", 1) != 1,
        )

    @property
    def exact(self) -> bool:
        """Whether the counts are exact. Other families are sized as if they were built like these."""
        return self.family in _EXACT and not self.irregular

    @property
    def eager_attention(self) -> bool:
        """Whether attention scores are built in full. SDPA can't cap them, so transformers does that for Gemma 2."""
        return self.family == "gemma2"

    @property
    def overflows_in_fp16(self) -> bool:
        """Whether activations or gradients pass fp16's largest number. The first Gemma's do not."""
        return self.family.startswith(_BROKEN_IN_FP16) and self.family != "gemma"

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def norms(self) -> int:
        """Full-width norms in one layer."""
        return 4 if self.family.startswith(("gemma2", "gemma3")) else 2

    @property
    def head_norm_width(self) -> int:
        """Width of the queries and keys, if each head is normalised."""
        if self.family.startswith(("qwen3", "gemma3")):
            return self.query_width + self.kv_width
        return 0

    def linears(self) -> list[Linear]:
        """The matrices of one layer, under the names that LoRA targets use."""
        hidden = self.hidden
        wide = self.intermediate
        query = self.query_width
        kv = self.kv_width
        if self.family == "phi3":
            attention = [Linear("qkv_proj", hidden, query + 2 * kv)]
        else:
            attention = [
                Linear("q_proj", hidden, query),
                Linear("k_proj", hidden, kv),
                Linear("v_proj", hidden, kv),
            ]
        if self.family == "phi3" or self.experts:
            up = [Linear("gate_up_proj", hidden, 2 * wide, self.experts)]
        elif self.family in _UNGATED:
            up = [Linear("up_proj", hidden, wide)]
        else:
            up = [Linear("gate_proj", hidden, wide), Linear("up_proj", hidden, wide)]
        router = [Linear("gate", hidden, self.experts)] if self.experts else []
        return [
            *attention,
            Linear("o_proj", query, hidden),
            *router,
            *up,
            Linear("down_proj", wide, hidden, self.experts),
        ]

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    @cached_property
    def parameters(self) -> int:
        layer = sum(linear.parameters for linear in self.linears()) + self.norms * self.hidden
        if self.head_norm_width:
            layer += 2 * self.head_dim
        if self.family == "qwen2":
            layer += self.query_width + 2 * self.kv_width
        elif self.attention_bias:
            layer += self.query_width + 2 * self.kv_width + self.hidden
        if self.mlp_bias:
            layer += 2 * self.intermediate + self.hidden
        head = 0 if self.tied_head else self.embedding_parameters
        return self.layers * layer + self.hidden + self.embedding_parameters + head

    @cached_property
    def active_parameters(self) -> int:
        """The number of parameters that one token is multiplied by."""
        layer = 0
        for linear in self.linears():
            copies = self.active_experts if linear.experts else 1
            layer += linear.inputs * linear.outputs * copies
        return self.layers * layer + self.embedding_parameters


def _sliding_window(config: Mapping[str, Any]) -> int:
    window = config.get("sliding_window")
    if config.get("use_sliding_window", True) and isinstance(window, int) and window > 0:
        return window
    return 0


def _window_layers(config: Mapping[str, Any], family: str, layers: int) -> int:
    kinds = config.get("layer_types")
    if isinstance(kinds, list):
        return kinds.count("sliding_attention")
    if family.startswith(("gemma2", "gemma3")):
        full_attention_every = 2 if family == "gemma2" else 6
        return layers - layers // full_attention_every
    first = config.get("max_window_layers")
    return max(layers - first, 0) if isinstance(first, int) else layers
