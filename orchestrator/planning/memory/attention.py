"""Bytes that a layer's softmax attention holds."""

from functools import cached_property

from orchestrator.planning.memory.block import Block
from orchestrator.planning.memory.parameters import FP32

KEY_SHARING_FAMILIES = ("gemma3n_text", "gemma4_text")
"""These also normalize their values."""
_WIDEST_GROUPED_HEAD = 256
"""transformers repeats the keys of wider heads, since no fused kernel takes those grouped."""


class Attention(Block):
    """Attention over a whole row or a window of it."""

    @cached_property
    def query_width(self) -> int:
        return self.kind.by_name.get("o_proj", (0, self.batch.shape.query_width))[-1]

    @cached_property
    def kv_width(self) -> int:
        """A layer without keys of its own attends to those of an earlier one."""
        shape = self.batch.shape
        return self.kind.by_name.get("k_proj", (shape.kv_heads * self._head_dim,))[0]

    @property
    def has_own_keys(self) -> bool:
        return "k_proj" in self.kind.by_name or self.batch.shape.family not in KEY_SHARING_FAMILIES

    def saved_bytes(self) -> int:
        batch = self.batch
        heads = batch.shape.heads
        queries = self.query_width
        keys = queries if self._repeats_keys else self.kv_width
        # Queries, keys, values and the result.
        values = 2 * queries + 2 * keys
        is_joined = "qkv_proj" in self.kind.by_name
        if batch.by_rows or (batch.flattened and is_joined):
            values += queries  # The result is copied, to join its rows or to put Phi-3's tokens first.
        elif batch.shape.weights and batch.shape.family == "glm4_moe" and not batch.upcasts:
            values += queries  # So is GLM's, whose rotary embedding leaves the heads first.
        if is_joined:
            values += queries + keys  # The values are a view that keeps the fused output alive.
        if self._is_gated:
            values += 2 * queries  # The gate, and the result before it.
        if batch.eager:
            if batch.upcasts:
                values -= queries
        elif batch.masked:
            values += batch.length  # SDPA turns the boolean mask into one that it can add.
        size = batch.value_bytes * values + self._head_norms_per_token() + self.inputs_per_token()
        if batch.eager:
            size += heads * batch.length * self._saved_score_bytes
        if batch.flattened:
            # The kernels keep a factor for each head, and for each norm.
            size += FP32 * (heads + self._normalized_width // self._head_dim)
        return batch.tokens * size

    def scratch_bytes(self) -> int:
        batch = self.batch
        if not batch.eager:
            return 0
        if self._has_sinks:
            score_bytes = 2 * batch.residual_bytes
        else:
            # Softmax's backward pass has two more fp32 sets of scores.
            score_bytes = 2 * FP32 - (batch.value_bytes if batch.mixed_precision else 0)
        return batch.tokens * batch.shape.heads * batch.length * score_bytes

    def no_grad_bytes(self, *, autocast: bool, adapter: bool) -> int:
        batch = self.batch
        queries = self.query_width
        size = 0
        if batch.eager:
            score_bytes = 3 * batch.residual_bytes if self._has_sinks else batch.value_bytes + 2 * FP32
            size = batch.shape.heads * batch.length * score_bytes + 3 * batch.value_bytes * queries
        elif batch.masked:
            size = batch.value_bytes * (batch.length + 4 * queries)
        elif batch.flattened:
            # The projections, and the rotary embedding's two products of the queries with their sum.
            size = batch.value_bytes * (queries + 2 * self.kv_width) + 3 * batch.residual_bytes * queries
        return batch.tokens * size

    def _head_norms_per_token(self) -> int:
        batch = self.batch
        size = 0 if batch.fused_norms else FP32
        if batch.full_tuning or batch.fused_norms:
            size += batch.value_bytes
        return size * self._normalized_width

    @cached_property
    def _normalized_width(self) -> int:
        """Width of the queries, keys and values whose heads are normalized."""
        names = self.kind.by_name
        family = self.batch.shape.family if self.batch.shape.weights else ""
        # Some norms have no weights to show for themselves.
        if family == "llama4_text":
            return self.query_width + self.kv_width
        key_norms = 2 if family in KEY_SHARING_FAMILIES else 1
        return ("q_norm" in names) * self.query_width + ("k_norm" in names) * key_norms * self.kv_width

    @property
    def _saved_score_bytes(self) -> int:
        batch = self.batch
        if self._has_sinks:
            # Its softmax keeps the type of the mask.
            return batch.residual_bytes + (batch.value_bytes if batch.value_bytes < batch.residual_bytes else 0)
        size = FP32 + (batch.value_bytes if batch.mixed_precision else 0)
        return size + (batch.value_bytes if batch.shape.eager_attention else 0)  # Capping keeps one more set.

    @property
    def _head_dim(self) -> int:
        return max(self.query_width // self.batch.shape.heads, 1)

    @property
    def _repeats_keys(self) -> bool:
        batch = self.batch
        return batch.masked or batch.eager or not batch.has_flash or self._head_dim > _WIDEST_GROUPED_HEAD

    @property
    def _is_gated(self) -> bool:
        return self.kind.by_name.get("q_proj", (0,))[0] == 2 * self.query_width

    @property
    def _has_sinks(self) -> bool:
        return "sinks" in self.kind.by_name and self.batch.shape.family == "gpt_oss"
