"""What the blocks of a layer have in common: the batch that passes through, and what their matrices keep of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.job.spec import Job, Precision
from orchestrator.model.shape import Shape
from orchestrator.model.weights import LayerKind, Linear
from orchestrator.planning.memory.layout import attention_kernel
from orchestrator.planning.memory.parameters import FP32, compute_bytes

BOOL = 1
"""The bytes of one entry of a boolean mask."""


@dataclass
class Batch:
    """A batch of `tokens` in rows of at most `length`, and the way that the trainer takes it through the model."""

    job: Job
    shape: Shape
    precision: Precision
    tokens: int
    length: int
    padded: bool
    flattened: bool = False
    fused_norms: bool = False
    fused_adapters: bool = False

    def __post_init__(self) -> None:
        self.full_tuning = self.job.tuning == "full"
        self.mixed_precision = self.precision != "fp32"
        self.value_bytes = compute_bytes(self.precision)
        # Full tuning keeps fp32 weights, and the residual stream takes the embeddings' type.
        self.residual_bytes = FP32 if self.full_tuning else self.value_bytes
        self.streams = self.shape.tensors.kinds[0].by_name.get("modality_router", (1,))[0]
        self.stream_bytes = self.streams * self.tokens * self.shape.hidden * self.residual_bytes
        """What one layer hands to the next."""
        # PEFT casts an adapter's input to fp32, and autocast casts it back. Quantized layers skip that.
        self.upcasts = self.mixed_precision and self.job.tuning == "lora" and not self.fused_adapters

        kernel = attention_kernel(self.job, self.shape)
        self.eager = kernel == "eager"
        # Only the GPUs that have bf16 are sure to have the flash kernel, which takes a window and grouped keys.
        self.has_flash = self.precision == "bf16"
        self.by_rows = self.flattened and not self.has_flash
        # SDPA goes without a mask only if nothing is padded and no window is reached.
        reaches_window = self.shape.window_layers > 0 and self.length >= self.shape.window
        needs_mask = (reaches_window and not self.has_flash) if self.flattened else (reaches_window or self.padded)
        self.masked = kernel == "sdpa" and needs_mask


class Block(ABC):
    """Counts the bytes that one part of a layer holds, following transformers' and PEFT's code."""

    def __init__(
        self, batch: Batch, kind: LayerKind, linears: Sequence[Linear], adapted: list[Linear], whole: list[Linear]
    ) -> None:
        self.batch = batch
        self.kind = kind
        self.linears = linears
        self.adapted = [linear for linear in linears if linear in adapted]
        self.whole = [linear for linear in linears if linear in whole]
        self.trained = self.adapted + self.whole

    @abstractmethod
    def saved_bytes(self) -> int:
        """Count what its forward pass keeps for the backward pass."""

    @abstractmethod
    def scratch_bytes(self) -> int:
        """Count the most that is alive beside `saved_bytes`, in its forward pass or its backward pass."""

    @abstractmethod
    def no_grad_bytes(self, *, autocast: bool, adapter: bool) -> int:
        """Count the most that is alive in a forward pass that saves nothing."""

    def inputs_per_token(self) -> int:
        """A matrix saves its input only if it, or an adapter on it, is trained."""
        batch = self.batch
        lora = batch.job.lora
        adapted = [linear for linear in self.adapted if not linear.experts]
        sharing = [linear for linear in self.whole if not linear.experts]
        size = batch.value_bytes * lora.rank * len(adapted)
        if lora.dora:
            # The products with the matrix and with the adapter, which the magnitudes scale.
            size += 2 * batch.value_bytes * sum(linear.outputs for linear in adapted)
        inputs = sum(linear.inputs for linear in adapted)
        if lora.dropout > 0:
            size += (batch.value_bytes + BOOL) * inputs
        elif batch.upcasts:
            size += batch.value_bytes * inputs
        else:
            sharing += adapted
        # Without a cast, matrices that read the same tensor share it. The result of attention is counted already.
        own_inputs = [
            linear.inputs for linear in sharing if self.reads_inner_tensor(linear) and linear.name != "o_proj"
        ]
        copies = sum(not self.reads_inner_tensor(linear) for linear in sharing)
        if batch.residual_bytes == batch.value_bytes:
            copies = min(copies, 1)
        return size + batch.value_bytes * (copies * batch.shape.hidden + sum(own_inputs))

    def dora_bytes(self) -> int:
        """Count what DoRA needs at most to get the lengths of an adapted matrix's rows, and to scale its output."""
        batch = self.batch
        if not batch.job.lora.dora:
            return 0
        peaks = [0]
        for linear in self.adapted:
            # PEFT multiplies the adapter by an identity matrix, and adds the product to a copy of the base's.
            identity = (FP32 + batch.value_bytes) * linear.inputs**2 + batch.value_bytes * linear.parameters
            matrices = 4 * FP32 * linear.parameters
            scaling = 2 * FP32 * linear.parameters + 3 * FP32 * batch.tokens * linear.outputs
            # Its input in fp32, and the locals of the block and the layer.
            beside = FP32 * linear.inputs if batch.upcasts else 0
            beside += batch.value_bytes * (max(linear.inputs, linear.outputs) + 4 * batch.shape.hidden)
            peaks.append(max(identity, matrices, scaling) + batch.tokens * beside)
        return max(peaks)

    def reads_inner_tensor(self, linear: Linear) -> bool:
        """Whether a matrix reads something else than the block's input."""
        return linear.name in {"o_proj", "out_proj", "down_proj"} or linear.inputs != self.batch.shape.hidden
