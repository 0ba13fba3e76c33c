"""Bytes that one decoder layer holds while a batch passes through it."""

from functools import cached_property

from orchestrator.model.weights import LayerKind
from orchestrator.planning.memory.attention import Attention
from orchestrator.planning.memory.block import Batch, Block
from orchestrator.planning.memory.feed_forward import Experts, Extras, Mlp
from orchestrator.planning.memory.parameters import FP32, adapted_linears, adapter_parameters, whole_tensors
from orchestrator.planning.memory.scan import Scan

# In the order that a token meets them.
_BLOCKS: dict[str, type[Block]] = {
    "scan": Scan,
    "attention": Attention,
    "mlp": Mlp,
    "experts": Experts,
    "other": Extras,
}


class Layer:
    """Counts the bytes that a layer of one kind holds for a batch."""

    def __init__(self, batch: Batch, kind: LayerKind) -> None:
        self.kind = kind
        self._batch = batch
        self._adapted = adapted_linears(batch.job, batch.shape, kind)
        self._whole_paths = kind.tensors.keys() if batch.full_tuning else whole_tensors(batch.job, kind).keys()
        self._whole = [linear for linear in kind.linears if linear.path in self._whole_paths]
        self.blocks = []
        for name, block_class in _BLOCKS.items():
            linears = kind.blocks.get(name, ())
            if linears and name == "experts":
                linears += kind.blocks.get("router", ())
            if linears:
                self.blocks.append(block_class(batch, kind, linears, self._adapted, self._whole))

    @property
    def shares_keys(self) -> bool:
        return any(isinstance(block, Attention) and not block.has_own_keys for block in self.blocks)

    @cached_property
    def cast_weight_bytes(self) -> int:
        """The 16-bit copies that autocast makes of each fp32 matrix that it multiplies by."""
        batch = self._batch
        if not batch.mixed_precision:
            return 0
        casts_experts = batch.shape.computed_experts > batch.shape.active_experts
        whole = sum(linear.parameters for linear in self._whole if casts_experts or not linear.experts)
        return batch.value_bytes * (whole + sum(adapter_parameters(batch.job, linear) for linear in self._adapted))

    @cached_property
    def saved_bytes(self) -> int:
        """What the forward pass keeps for the backward pass, without `cast_weight_bytes`."""
        size = self._norm_bytes + sum(block.saved_bytes() for block in self.blocks)
        if self._batch.streams > 1:
            # Gemma 3n predicts its streams from each other before the layer's work, and corrects them after it.
            size += (5 if self._batch.full_tuning else 2) * self._batch.stream_bytes
        return size

    @cached_property
    def scratch_bytes(self) -> int:
        """The most that is alive beside `saved_bytes`, in the layer's forward pass or its backward pass."""
        batch = self._batch
        peaks = [0]
        later = 0
        for block in reversed(self.blocks):
            # While a block works, those that follow it have not begun or have gone, and so have their norms.
            gone = later + self._norm_bytes // 2 if later and isinstance(block, Attention | Scan) else later
            peaks.append(max(block.scratch_bytes(), block.dora_bytes()) - gone)
            later += block.saved_bytes()
        # The gradient that comes in, and Gemma 3n's correction of its streams.
        return max(peaks) + min(batch.streams, 2) * batch.stream_bytes

    def no_grad_bytes(self, *, autocast: bool, adapter: bool) -> int:
        """Count the most that is alive in a forward pass that saves nothing."""
        batch = self._batch
        # The embeddings, the layer's input, the sum after attention, and its norm.
        residuals = 4 * batch.stream_bytes
        peaks = [block.no_grad_bytes(autocast=autocast, adapter=adapter) for block in self.blocks]
        if adapter and batch.job.lora.dora:
            peaks += [block.dora_bytes() for block in self.blocks]
        return residuals + max(peaks, default=0)

    @cached_property
    def _norm_bytes(self) -> int:
        """A norm saves its input in fp32, and what it has normalised if its scale is trained.

        A fused one saves its input, and a factor.
        """
        batch = self._batch
        hidden = batch.shape.hidden
        size = 0
        for path in self.kind.norms(hidden):
            if batch.flattened:
                size += FP32
            if batch.fused_norms:
                size += hidden * batch.residual_bytes
            else:
                size += hidden * FP32 * (2 if path in self._whole_paths else 1)
        return batch.tokens * size
