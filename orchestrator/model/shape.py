"""The sizes of a decoder: those in its config.json, and its tensors."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from pydantic import Field

from orchestrator.base.frozen import Frozen
from orchestrator.model.config import read_size, text_config
from orchestrator.model.guess import guess_weights, plain_weights
from orchestrator.model.support import engine_support
from orchestrator.model.weights import HEADS, PER_LAYER_EMBEDDINGS, Linear, Weights

PLAIN_FAMILIES = {
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi3",
}
# From FORCE_FLOAT32 in unsloth_zoo 2026.10.9. Each also stands for the names that begin with it.
_BROKEN_IN_FP16 = ("gemma", "glm4_moe", "gpt_oss", "qwen3_5", "qwen3_moe")
_TIED_BY_DEFAULT = ("bloom", "gemma", "gpt2", "gpt_bigcode", "opt", "starcoder2")
_FULL_ATTENTION_EVERY = {
    "gemma2": 2,
    "gemma3_text": 6,
    "gemma3n_text": 5,
    "gemma4_text": 6,
    "gpt_oss": 2,
    "llama4_text": 4,
}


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
    """It has parts that its family's plain decoder lacks: a vision tower, or dense layers among those with experts."""
    context: int = 0
    """The most tokens that it takes at once, or 0 if its config does not say."""
    state_size: int = Field(0, exclude_if=lambda size: not size)
    """Of a scan's heads, for each of their values."""
    scan_chunk: int = Field(0, exclude_if=lambda size: not size)
    """The tokens that a scan takes at a time, if its config says."""
    weights: Weights | None = Field(None, exclude_if=lambda weights: weights is None)
    """None stands for the tensors of a plain decoder with these sizes."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Shape":
        """Work out the shape from a config.json alone. Raises `ValueError` if it does not describe a decoder."""
        if config.get("is_encoder_decoder"):
            raise ValueError("it is an encoder-decoder, and only causal language models can be tuned")
        config = text_config(config)
        family = str(config.get("model_type", "unknown"))
        size = partial(read_size, config)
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
        shape = cls(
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
            active_experts=size("num_experts_per_tok", "top_k_experts", default=min(experts, 2)),
            window=window,
            window_layers=_window_layers(config, family, layers) if window else 0,
            context=size("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", default=0),
            capped_logits=bool(config.get("final_logit_softcapping", family == "gemma2")),
            irregular=has_other_parts or config.get("decoder_sparse_step", 1) != 1,
            state_size=size("linear_key_head_dim", "ssm_state_size", "mamba_d_state", "state_size", default=0),
            scan_chunk=size("chunk_size", "mamba_chunk_size", default=0),
        )
        return shape if shape.plain else shape.with_weights(guess_weights(shape, config))

    def with_weights(self, weights: Weights) -> "Shape":
        """Give the shape these tensors, which also show whether the head is tied."""
        fields = {name: getattr(self, name) for name in Shape.model_fields}
        return Shape(**fields | {"weights": weights, "tied_head": weights.outside.keys().isdisjoint(HEADS)})

    @property
    def plain(self) -> bool:
        """Whether it is built like a Llama or a Mixtral, so that its tensors follow from its config."""
        return self.family in PLAIN_FAMILIES and not self.irregular

    @property
    def exact(self) -> bool:
        """Whether the counts are exact. Otherwise they are guessed from the config."""
        return not self.weights.guessed if self.weights else self.plain

    @property
    def eager_attention(self) -> bool:
        """Whether attention scores are built in full, as where SDPA can't cap them or lacks the model's sinks."""
        if self.plain or not self.weights:
            return self.family == "gemma2"
        support = engine_support("trl").models.get(self.family)
        return support is not None and "sdpa" not in support.can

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
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    @cached_property
    def tensors(self) -> Weights:
        """Its tensors, whether they were read or follow from its sizes."""
        return self.weights or plain_weights(self)

    def linears(self) -> list[Linear]:
        """The matrices of each kind of layer."""
        return [linear for kind in self.tensors.kinds for linear in kind.linears]

    @property
    def parameters(self) -> int:
        return self.tensors.parameters

    @property
    def computed_experts(self) -> int:
        """How many experts a token passes through. Llama 4 sends it to all, with a weight of 0 for most."""
        return self.experts if self.family == "llama4_text" and self.weights else self.active_experts

    @cached_property
    def active_parameters(self) -> int:
        """The number of parameters that one token is multiplied by."""
        layers = 0
        for kind in self.tensors.kinds:
            for linear in kind.linears:
                copies = self.computed_experts if linear.experts else 1
                layers += kind.count * linear.inputs * linear.outputs * copies
        return layers + self.embedding_parameters

    @cached_property
    def expert_parameters(self) -> int:
        """Those of all routed experts."""
        kinds = self.tensors.kinds
        return sum(kind.count * linear.parameters for kind in kinds for linear in kind.linears if linear.experts)

    def read_parameters(self, tokens: float) -> float:
        """Count the parameters that a pass of so many tokens reads, if they are routed evenly.

        Text never reaches the towers, and takes only its own rows of the per-layer embeddings.
        """
        weights = self.tensors
        idle_share: float = max(1 - self.computed_experts / self.experts, 0) ** tokens if self.experts else 0
        unread = weights.towers + weights.outside.get(PER_LAYER_EMBEDDINGS, 0) + idle_share * self.expert_parameters
        return weights.parameters - unread

    @cached_property
    def attention_layers(self) -> int:
        """How many layers attend to earlier tokens. The others carry a state of one size, or only feed forward."""
        return sum(kind.count for kind in self.tensors.kinds if "attention" in kind.blocks)


def _sliding_window(config: Mapping[str, Any]) -> int:
    window = config.get("sliding_window") or config.get("attention_chunk_size")
    if config.get("use_sliding_window", True) and isinstance(window, int) and window > 0:
        return window
    return 0


def _window_layers(config: Mapping[str, Any], family: str, layers: int) -> int:
    kinds = config.get("layer_types")
    if isinstance(kinds, list):
        return kinds.count("sliding_attention") + kinds.count("chunked_attention")
    if family in _FULL_ATTENTION_EVERY:
        return layers - layers // _FULL_ATTENTION_EVERY[family]
    first = config.get("max_window_layers")
    return max(layers - first, 0) if isinstance(first, int) else layers
