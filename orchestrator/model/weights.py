"""The tensors that transformers loads for a model, in few enough words to be stored with every run."""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

from orchestrator.base.frozen import Frozen

Dimensions = tuple[int, ...]
"""A matrix has (outputs, inputs), those of routed experts (experts, outputs, inputs), and a convolution
(channels, 1, kernel). Any other tensor has only its size."""

Block = Literal["attention", "scan", "mlp", "experts", "router", "other"]
"""The part of a layer that a matrix is in. A scan carries a state along the row: linear attention, or Mamba."""

HEADS = ("lm_head", "embed_out", "output")
EMBEDDINGS = ("embed_tokens", "embeddings", "embed_in", "word_embeddings", "wte")
PER_LAYER_EMBEDDINGS = "embed_tokens_per_layer"

_ATTENTION_MODULES = {"attention", "attn", "self_attention", "self_attn"}
_ATTENTION_MATRICES = {"q_proj", "k_proj", "v_proj", "o_proj"}
_MLP_MODULES = {"block_sparse_moe", "feed_forward", "ffn", "mixer", "mlp", "shared_mlp"}
_NORM = re.compile(r"^(ln_\w+|\w*norm\w*|router\.scale|(altup|laurel)\.\w+_norm)$")
_ROUTERS = {"gate", "router"}


class Linear(NamedTuple):
    """One weight matrix of a layer."""

    path: str
    """Its name within the layer, such as `self_attn.q_proj`."""
    block: Block
    inputs: int
    outputs: int
    experts: int = 0
    """How many experts each have this matrix; 0 for an ordinary layer."""

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * max(self.experts, 1)


class LayerKind(Frozen):
    """The layers of a decoder that have the same tensors."""

    positions: tuple[int, ...]
    tensors: dict[str, Dimensions]
    """By their names within a layer, without `.weight`."""

    @property
    def count(self) -> int:
        return len(self.positions)

    def count_in(self, positions: range) -> int:
        """Count those of its layers that are in a run of positions."""
        return max(bisect_left(self.positions, positions.stop) - bisect_left(self.positions, positions.start), 0)

    @cached_property
    def parameters(self) -> int:
        """Those of one layer."""
        return sum(map(math.prod, self.tensors.values()))

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        linears = []
        for path, dimensions in self.tensors.items():
            if len(dimensions) == 2:
                linears.append(Linear(path, self._block_of(path), dimensions[1], dimensions[0]))
            elif len(dimensions) == 3 and is_routed(path):
                linears.append(Linear(path, "experts", dimensions[2], dimensions[1], dimensions[0]))
        return tuple(linears)

    @cached_property
    def blocks(self) -> dict[str, tuple[Linear, ...]]:
        """The matrices of each block that it has."""
        names = dict.fromkeys(linear.block for linear in self.linears)
        return {name: tuple(linear for linear in self.linears if linear.block == name) for name in names}

    @cached_property
    def by_name(self) -> dict[str, Dimensions]:
        """The tensors by the last part of their names."""
        return {path.rpartition(".")[2]: dimensions for path, dimensions in self.tensors.items()}

    def norms(self, hidden: int) -> list[str]:
        """Name the norms that take the whole residual stream."""
        paths = (path for path, dimensions in self.tensors.items() if dimensions == (hidden,))
        return [path for path in paths if _NORM.search(path)]

    def _block_of(self, path: str) -> Block:
        parts = path.split(".")
        if any(f"{parts[0]}.{name}" in self.tensors for name in ("A_log", "conv1d", "conv")):
            return "scan"
        if _ATTENTION_MODULES.intersection(parts) or parts[-1] in _ATTENTION_MATRICES:
            return "attention"
        # Gemma 3n's altup routes between its residual streams.
        if parts[0] == "altup" or (_ROUTERS.intersection(parts) and any(map(is_routed, self.tensors))):
            return "router"
        return "mlp" if parts[0] in _MLP_MODULES else "other"


class Weights(Frozen):
    """A model's tensors, at their sizes before any quantization."""

    kinds: tuple[LayerKind, ...]
    outside: dict[str, int]
    """The language model's parameters outside its layers, by module: the embeddings, the head, the last norm."""
    towers: int = 0
    """The parameters for images and sound, which are loaded and never used."""
    prequantized: int = 0
    """The parameters that bitsandbytes has quantized already. Those that it has passed over stay as they are."""
    guessed: bool = False
    """Whether they are worked out from a config, for want of the headers of its safetensors files."""

    def __hash__(self) -> int:
        return self.parameters

    @cached_property
    def parameters(self) -> int:
        layers = sum(kind.count * kind.parameters for kind in self.kinds)
        return layers + sum(self.outside.values()) + self.towers


def group_layers(layers: Mapping[int, dict[str, Dimensions]]) -> tuple[LayerKind, ...]:
    """Put together the layers that have the same tensors."""
    positions: dict[tuple[tuple[str, Dimensions], ...], list[int]] = {}
    for position, tensors in sorted(layers.items()):
        positions.setdefault(tuple(sorted(tensors.items())), []).append(position)
    return tuple(LayerKind(positions=tuple(found), tensors=dict(tensors)) for tensors, found in positions.items())


def is_routed(path: str) -> bool:
    """Whether a layer's tensor belongs to its routed experts. Shared experts go by other names."""
    return "experts" in path.split(".")
