"""Bytes that all of a decoder's layers hold for a batch, with what they share."""

from orchestrator.planning.memory.attention import KEY_SHARING_FAMILIES, Attention
from orchestrator.planning.memory.block import BOOL, Batch
from orchestrator.planning.memory.layer import Layer
from orchestrator.planning.memory.parameters import FP32
from orchestrator.planning.memory.scan import Scan


class Stack:
    """The layers of every kind that a model has."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.layers = [Layer(batch, kind) for kind in batch.shape.tensors.kinds]

    def side_bytes(self, *, with_gradients: bool) -> int:
        """Count what Gemma 3n and 4 hand to every layer beside the stream: embeddings, and earlier layers' keys."""
        batch = self.batch
        shape = batch.shape
        if not shape.weights or shape.family not in KEY_SHARING_FAMILIES:
            return 0
        attentions = [block for layer in self.layers for block in layer.blocks if isinstance(block, Attention)]
        keys = 2 * sum({block.kv_width for block in attentions})
        gates = ((layer.kind.count, layer.kind.by_name.get("per_layer_input_gate", (0,))) for layer in self.layers)
        embedded = sum(count * gate[0] for count, gate in gates)
        # The embeddings, and their sum with the projected stream. Each further stream starts as a projection too.
        size = batch.residual_bytes * (keys + 2 * embedded + 2 * (batch.streams - 1) * shape.hidden)
        if with_gradients:
            # The input of their norm, and one layer's part of their gradient on its way into the sum.
            size += embedded * (FP32 + batch.residual_bytes) + keys * batch.residual_bytes
            size += 4 * (batch.streams - 1) * shape.hidden * batch.residual_bytes  # They are joined again at the end.
        if batch.full_tuning:
            size += embedded * FP32  # What that norm has normalized.
        return batch.tokens * size

    @property
    def mask_bytes(self) -> int:
        """The attention masks, which all layers share."""
        batch = self.batch
        entries = batch.tokens * batch.length
        if 0 < batch.shape.window_layers < batch.shape.layers:
            entries *= 2  # Layers with a window and layers without have a mask each.
        if batch.eager:
            return entries * batch.residual_bytes
        if batch.masked and not batch.by_rows:
            return entries * BOOL
        return 0

    def no_grad_bytes(self, *, autocast: bool = True, adapter: bool = True, prefill: bool = False) -> int:
        """Count the most that is alive in a forward pass that saves nothing."""
        # In a prefill, the layers that add nothing to the cache take only the last token.
        layers = [layer for layer in self.layers if not (prefill and layer.shares_keys)] or self.layers
        working = max(layer.no_grad_bytes(autocast=autocast, adapter=adapter) for layer in layers)
        return self.mask_bytes + self.side_bytes(with_gradients=False) + working

    def cache_bytes(self, length: int, *, value_bytes: int, within_window: bool = False) -> float:
        """Count what generation keeps of one row. A key and its value take `value_bytes` together."""
        shape = self.batch.shape
        width = 0
        states = 0
        for layer in self.layers:
            for block in layer.blocks:
                if isinstance(block, Attention) and block.has_own_keys:
                    width += layer.kind.count * block.kv_width
                elif isinstance(block, Scan):
                    states += layer.kind.count * block.state_bytes()
        forgotten = 0.0
        if within_window:
            # Where the layers with a window are the narrower ones, they have less than their share of the width.
            windowed_width = min(width / shape.layers, shape.kv_width) * shape.window_layers
            forgotten = windowed_width * max(length - shape.window, 0)
        return (width * length - forgotten) * value_bytes + states
