"""Bytes that a layer's dense MLP, its routed experts and its small extra matrices hold."""

from functools import cached_property

from orchestrator.model.weights import Linear
from orchestrator.planning.memory.block import Block
from orchestrator.planning.memory.parameters import FP32

ROUTE_BYTES = 64
"""The indexes and the weights that send one token to one expert."""
_WEIGHING_CHUNK_BYTES = 2**28
"""transformers weighs the experts' outputs in chunks of this size."""
_WEIGHING_IN_FP32 = {"gemma4_text"}


class _FeedForward(Block):
    @cached_property
    def down_proj(self) -> Linear:
        hidden = self.batch.shape.hidden
        return max(self.linears, key=lambda linear: (linear.experts, linear.outputs == hidden, linear.inputs))

    @property
    def wide_tensors(self) -> int:
        """How many tensors of its inner width it saves: the gate, its activation and what that multiplies."""
        family = self.batch.shape.family
        if not self.batch.shape.weights:
            return 3
        # gpt-oss clamps both halves and adds 1 to one. Gemma 3n cuts its gate off. Nemotron-H has no gate.
        return {"gpt_oss": 6, "gemma3n_text": 4, "nemotron_h": 1}.get(family, 3)

    def matrix_scratch_bytes(self) -> int:
        """Count a matrix's gradient before it is accumulated, or a matrix that has been dequantized."""
        batch = self.batch
        if self.down_proj in self.whole:
            return FP32 * self.down_proj.parameters
        if batch.job.tuning == "qlora":
            return batch.value_bytes * max(linear.parameters for linear in self.kind.linears if not linear.experts)
        return 0


class Mlp(_FeedForward):
    """A dense MLP, or the experts that every token shares."""

    def saved_bytes(self) -> int:
        return self.batch.tokens * (self.wide_tensors * self._wide_per_token + self.inputs_per_token())

    def scratch_bytes(self) -> int:
        batch = self.batch
        wide = batch.tokens * self._wide_per_token
        # The gradient of the gated product and those of its two factors, once the product itself has gone.
        gating = 3 * wide + self.matrix_scratch_bytes()
        if self.down_proj in self.trained:
            gating -= wide
        if self.down_proj in self.adapted and batch.upcasts:
            # On its way into the adapter the product is cast to fp32 and back, and the layer's locals still live.
            cast = FP32 * self.down_proj.inputs + 4 * batch.value_bytes * batch.shape.hidden
            return max(gating, wide + batch.tokens * cast)
        return gating

    def no_grad_bytes(self, *, autocast: bool, adapter: bool) -> int:
        batch = self.batch
        up_proj = max(self.linears, key=lambda linear: (linear.outputs, linear.name == "up_proj"))
        is_joined = up_proj.outputs == 2 * self.down_proj.inputs
        size = (4 if is_joined else 3) * self._wide_per_token
        if adapter and not batch.fused_adapters and up_proj in self.adapted:
            # The base's output, the adapter's and that scaled. Without autocast the adapter works in fp32.
            adapter_bytes = batch.value_bytes if autocast else FP32
            in_adapter = up_proj.outputs * (batch.value_bytes + 2 * adapter_bytes)
            if not is_joined:
                in_adapter += self._wide_per_token
            if batch.upcasts or (batch.mixed_precision and not autocast):
                in_adapter += FP32 * batch.shape.hidden
            size = max(size, in_adapter)
        if batch.streams > 1:
            size += (3 if autocast else 1) * self._wide_per_token  # Gemma 3n keeps every step in a variable.
        return batch.tokens * size

    @property
    def _wide_per_token(self) -> int:
        return self.batch.value_bytes * self.down_proj.inputs


class Experts(_FeedForward):
    """The routed experts with their router."""

    def saved_bytes(self) -> int:
        batch = self.batch
        shape = batch.shape
        # The experts' outputs, sorted and in order. Llama 4 keeps only the copies that it sends them.
        routed = self._routed_bytes * (1 if self._is_dense else 2)
        expert_inputs = sum(linear.inputs for linear in self.trained if linear.experts)
        per_token = self._value_bytes * expert_inputs * shape.computed_experts + self.inputs_per_token()
        if batch.flattened or shape.weights:
            per_token += FP32 * shape.experts + ROUTE_BYTES * shape.active_experts
        return self.wide_tensors * self._wide_bytes + routed + batch.tokens * per_token + self._merged_bytes

    def scratch_bytes(self) -> int:
        wide = self._wide_bytes
        routed = self._routed_bytes
        gating = 3 * wide + self.matrix_scratch_bytes()
        through_down_proj = wide - routed
        if self.down_proj in self.trained:
            gating -= wide
            through_down_proj += self._value_bytes * self.down_proj.parameters
        if self._is_dense:
            return max(gating, 2 * routed + (0 if self.down_proj in self.trained else wide))
        weighing = routed
        if self._weighs_in_fp32:
            weighing = max(routed, 5 * min(2 * routed, _WEIGHING_CHUNK_BYTES) // 2)
        activating = (self._working_tensors - self.wide_tensors) * wide - routed
        return max(gating - 2 * routed, routed + weighing, through_down_proj, activating)

    def no_grad_bytes(self, *, autocast: bool, adapter: bool) -> int:
        batch = self.batch
        routed = self._routed_bytes
        weighing = (4 if self._weighs_in_fp32 else 3) * routed
        if batch.shape.weights:
            weighing += 2 * batch.tokens * batch.shape.hidden * FP32  # The sum, and what a shared expert has given.
        size = max(self._working_tensors * self._wide_bytes + routed, weighing)
        return size + (self._merged_bytes if adapter else 0)

    @property
    def _merged_bytes(self) -> int:
        """PEFT adds an adapter to the experts' weights, and multiplies by the sum."""
        return self.batch.value_bytes * sum(linear.parameters for linear in self.adapted if linear.experts)

    @property
    def _working_tensors(self) -> int:
        """How many tensors of the inner width are alive around the activation. gpt-oss also gathers its biases."""
        return 11 if "gate_up_proj_bias" in self.kind.by_name else 4

    @property
    def _weighs_in_fp32(self) -> bool:
        shape = self.batch.shape
        return shape.weights is not None and shape.family in _WEIGHING_IN_FP32 and self._value_bytes < FP32

    @property
    def _is_dense(self) -> bool:
        shape = self.batch.shape
        return shape.family == "llama4_text" and shape.weights is not None

    @property
    def _value_bytes(self) -> int:
        """Autocast does not reach grouped products, which work in the type of their weights."""
        return FP32 if self.batch.full_tuning and not self._is_dense else self.batch.value_bytes

    @property
    def _wide_bytes(self) -> int:
        """One tensor inside the experts."""
        return self.batch.tokens * self.batch.shape.computed_experts * self.down_proj.inputs * self._value_bytes

    @property
    def _routed_bytes(self) -> int:
        """The tokens' copies for the experts that they are routed to."""
        batch = self.batch
        return batch.tokens * batch.shape.computed_experts * self.down_proj.outputs * batch.residual_bytes


class Extras(Block):
    """The matrices outside the usual blocks, such as those that bring in a per-layer embedding."""

    def saved_bytes(self) -> int:
        return self.batch.tokens * self.inputs_per_token() + self._output_bytes

    def scratch_bytes(self) -> int:
        return self._output_bytes

    def no_grad_bytes(self, *, autocast: bool, adapter: bool) -> int:
        return self._output_bytes

    @property
    def _output_bytes(self) -> int:
        return self.batch.tokens * self.batch.value_bytes * sum(linear.outputs for linear in self.linears)
