"""Bytes that all of a decoder's layers hold for a batch, with what they share."""

from orchestrator.planning.memory.attention import Attention
from orchestrator.planning.memory.block import BOOL, Batch
from orchestrator.planning.memory.layer import Layer
from orchestrator.planning.memory.scan import Scan


class Stack:
    """The layers of every kind that a model has."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.layers = [Layer(batch, kind) for kind in batch.shape.tensors.kinds]

    @property
    def stream_bytes(self) -> int:
        """What one layer hands to the next."""
        batch = self.batch
        return batch.tokens * batch.shape.hidden * batch.residual_bytes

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

    def no_grad_bytes(self, *, autocast: bool = True, adapter: bool = True) -> int:
        """Count the most that is alive in a forward pass that saves nothing."""
        return self.mask_bytes + max(layer.no_grad_bytes(autocast=autocast, adapter=adapter) for layer in self.layers)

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
