"""Bytes that one decoder layer holds while a batch passes through it, following transformers' and PEFT's code."""

from orchestrator.job.spec import Job, Precision
from orchestrator.model.shape import Linear, Shape
from orchestrator.planning.memory.parameters import FP32, adapted_linears, adapter_parameters, compute_bytes

_ATTENTION = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"}


def attention_kernel(job: Job, shape: Shape) -> str:
    options = job.train.args.get("model_init_kwargs")
    chosen = options.get("attn_implementation") if isinstance(options, dict) else None
    return str(chosen or ("eager" if shape.eager_attention else "sdpa"))


class Layer:
    """Sizes whose names end in `_each` are for one token."""

    def __init__(self, job: Job, shape: Shape, precision: Precision, rows: int, length: int, *, padded: bool) -> None:
        self._job, self._shape, self._length = job, shape, length
        self.tokens = rows * length
        self._full = job.tuning == "full"
        self._bytes = compute_bytes(precision)
        self._mixed = precision != "fp32"
        self.residual_bytes = FP32 if self._full else self._bytes
        """Full tuning keeps fp32 weights, and the residual stream takes the embeddings' type."""
        self._linears = shape.linears()
        self._trained = self._linears if self._full else adapted_linears(job, shape)
        kernel = attention_kernel(job, shape)
        self.eager = kernel == "eager"
        # SDPA goes without a mask only if nothing is padded and no window is reached.
        self._masked = kernel == "sdpa" and (padded or bool(shape.window_layers and length >= shape.window))
        self._wide = shape.intermediate * max(shape.active_experts, 1)
        self._routed = shape.hidden * shape.active_experts
        # Autocast does not reach the experts, which work in the type of their weights.
        self._wide_bytes = self.residual_bytes if shape.experts else self._bytes
        self._down = self._linears[-1]

    def cast_weights(self) -> int:
        """Autocast makes a 16-bit copy of each fp32 matrix that it multiplies by."""
        if self._full:
            return self._mixed * self._bytes * sum(each.parameters for each in self._linears if not each.experts)
        return self._mixed * self._bytes * sum(adapter_parameters(self._job, each) for each in self._trained)

    def masks(self) -> int:
        """What all layers share."""
        kinds = 2 if 0 < self._shape.window_layers < self._shape.layers else 1
        return kinds * self.tokens * self._length * (self.residual_bytes if self.eager else self._masked)

    def saved(self) -> int:
        """What the forward pass keeps for the backward pass, without `cast_weights`."""
        return self.tokens * (self._attention_each() + self._feed_forward_each()) + self._merged_experts()

    def backward(self, *, recomputed: bool) -> int:
        """The most that is alive beside `saved`, until the layer's backward pass has ended."""
        shape, tokens, wide = self._shape, self.tokens, self._wide_bytes * self._wide
        down_trained = self._down in self._trained
        # The gradient of the gated product and those of its two factors, once the product itself has gone.
        peaks = [tokens * (3 - down_trained) * wide + self._matrix_scratch()]
        if shape.experts:
            routed = self._wide_bytes * self._routed
            matrix = self._wide_bytes * self._down.parameters * down_trained
            peaks = [peaks[0] - tokens * 2 * routed, tokens * 2 * routed, tokens * (wide - routed) + matrix]
        elif recomputed and down_trained and self._upcasts:
            # On its way into the adapter the product is cast to fp32 and back, and the layer's locals still live.
            peaks.append(tokens * (wide + FP32 * self._wide + 4 * self._bytes * shape.hidden))
        if self.eager:
            # Softmax's backward pass has two more fp32 sets of scores. All that follows it has gone by then.
            scores = shape.heads * self._length * (2 * FP32 - self._bytes * self._mixed)
            peaks.append(tokens * (scores - self._feed_forward_each()))
        return max(peaks) + tokens * shape.hidden * self.residual_bytes

    def without_gradients(self, *, autocast: bool = True, adapter: bool = True) -> int:
        """The most that is alive in a forward pass that saves nothing."""
        shape, wide = self._shape, self._wide_bytes * self._wide
        up = self._linears[-2]
        fused = up.name == "gate_up_proj"
        peaks = [(3 + fused) * wide + self._wide_bytes * self._routed, 3 * self._wide_bytes * self._routed]
        if adapter and not self._full and not shape.experts and up in self._trained:
            # The base's output, the adapter's and that scaled. Without autocast the adapter works in fp32.
            outputs = up.outputs * (self._bytes + 2 * (self._bytes if autocast else FP32))
            upcast = self._upcasts or (self._mixed and not autocast)
            peaks.append((not fused) * wide + outputs + upcast * FP32 * shape.hidden)
        if self.eager:
            peaks.append(shape.heads * self._length * (self._bytes + 2 * FP32) + 3 * self._bytes * shape.query_width)
        elif self._masked:
            peaks.append(self._bytes * (self._length + 4 * shape.query_width))
        # The embeddings, the layer's input, the sum after attention, and its norm.
        residuals = 4 * self.residual_bytes * shape.hidden
        return self.tokens * (residuals + max(peaks)) + self.masks() + adapter * self._merged_experts()

    @property
    def _upcasts(self) -> bool:
        """PEFT casts an adapter's input to fp32, and autocast casts it back. Quantized layers skip that."""
        return self._mixed and self._job.tuning == "lora"

    def _attention_each(self) -> int:
        shape = self._shape
        queries, keys = shape.query_width, shape.query_width if self._masked or self.eager else shape.kv_width
        # Queries, keys, values and the result. With a mask, keys and values are repeated for every head.
        size = self._bytes * (2 * queries + 2 * keys)
        if self._linears[0].name == "qkv_proj":
            size += self._bytes * (queries + keys)  # The values are a view that keeps the fused output alive.
        if self.eager:
            size += shape.heads * self._length * (FP32 + self._bytes * (self._mixed + shape.eager_attention))
            size -= self._bytes * queries * (not self._full and self._upcasts)
        elif self._masked:
            size += self._bytes * self._length  # SDPA turns the boolean mask into one that it can add.
        size += shape.head_norm_width * (FP32 + self._bytes * self._full)
        return size + self._norms_each() + self._inputs_each([e for e in self._trained if e.name in _ATTENTION])

    def _feed_forward_each(self) -> int:
        trained = [each for each in self._trained if each.name not in _ATTENTION]
        # The gate, its activation and what that multiplies; and the experts' outputs, sorted and in order.
        size = self._wide_bytes * (3 * self._wide + 2 * self._routed) + self._norms_each()
        size += sum(self._wide_bytes * each.inputs * self._shape.active_experts for each in trained if each.experts)
        return size + self._inputs_each([each for each in trained if not each.experts])

    def _norms_each(self) -> int:
        """Half of a layer's. A norm saves its input in fp32, and what it has normalised if its scale is trained."""
        return self._shape.norms // 2 * self._shape.hidden * FP32 * (1 + self._full)

    def _inputs_each(self, trained: list[Linear]) -> int:
        """A matrix saves its input only if it, or an adapter on it, is trained."""
        dropout = not self._full and self._job.lora.dropout > 0
        ranks = 0 if self._full else self._bytes * self._job.lora.rank * len(trained)
        if self._upcasts or dropout:
            return ranks + (self._bytes + dropout) * sum(each.inputs for each in trained)
        # Without a cast, matrices that read the same tensor share it. The result of attention is counted already.
        normed = sum(each.name not in {"o_proj", "down_proj"} for each in trained)
        copies = normed if self._full and self._mixed else min(normed, 1)
        return ranks + self._bytes * (copies * self._shape.hidden + self._down.inputs * (self._down in trained))

    def _merged_experts(self) -> int:
        """PEFT adds an adapter to the experts' weights, and multiplies by the sum."""
        return 0 if self._full else self._bytes * sum(each.parameters for each in self._trained if each.experts)

    def _matrix_scratch(self) -> int:
        """A matrix's gradient before it is accumulated, or a matrix that has been dequantized."""
        if self._full:
            return FP32 * self._down.parameters
        widest = max(each.parameters for each in self._linears if not each.experts)
        return self._bytes * widest if self._job.tuning == "qlora" else 0
