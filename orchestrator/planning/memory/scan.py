"""Bytes that linear attention and Mamba hold, in transformers' own code. Their fused GPU kernels hold less."""

import math
from functools import cached_property

from orchestrator.planning.memory.block import Block
from orchestrator.planning.memory.parameters import FP32

_DELTA_CHUNK = 64


class Scan(Block):
    """A convolution along the row, and a state that each head carries from one chunk of tokens to the next."""

    def saved_bytes(self) -> int:
        value_bytes = self.batch.value_bytes
        # The convolution's input and output, and the gated norm's input, gate, activation and result.
        size = 2 * value_bytes * self._channels + (3 * FP32 + value_bytes) * self._values
        size += self.inputs_per_token()
        return self.batch.tokens * size + self._chunked_tokens * self._scan_per_token()

    def scratch_bytes(self) -> int:
        return self._chunked_tokens * FP32 * (4 * self._values + 2 * self._scores)

    def no_grad_bytes(self, *, autocast: bool, adapter: bool) -> int:
        return self._chunked_tokens * FP32 * (4 * self._values + 6 * self._keys + 3 * self._scores)

    def state_bytes(self) -> int:
        """Count what generation keeps for one row, whatever its length."""
        return FP32 * self._values * self.batch.shape.state_size + 4 * self.batch.residual_bytes * self._channels

    def _scan_per_token(self) -> int:
        value_bytes = self.batch.value_bytes
        states = self._values * self.batch.shape.state_size // self._chunk
        if self._is_delta_rule:
            in_fp32 = 6 * self._keys + 2 * self._values + 2 * self._scores + states
            return FP32 * in_fp32 + value_bytes * (7 * self._keys + 2 * self._values + 3 * self._scores + 2 * states)
        return 0

    @property
    def _is_delta_rule(self) -> bool:
        return "D" not in self.kind.by_name

    @cached_property
    def _values(self) -> int:
        hidden = self.batch.shape.hidden
        return max((linear.inputs for linear in self.linears if linear.outputs == hidden), default=hidden)

    @property
    def _heads(self) -> int:
        return self.kind.by_name.get("A_log", (0,))[0]

    @property
    def _keys(self) -> int:
        """The keys are repeated for every head, and so are the queries."""
        return self._heads * self.batch.shape.state_size

    @property
    def _scores(self) -> int:
        """Within a chunk, each head scores every pair of tokens."""
        return self._heads * self._chunk

    @property
    def _channels(self) -> int:
        return self.kind.by_name.get("conv1d", (self._values,))[0]

    @property
    def _chunk(self) -> int:
        return self.batch.shape.scan_chunk or _DELTA_CHUNK

    @property
    def _chunked_tokens(self) -> int:
        """Rows are padded to whole chunks, unless they have one new token."""
        length = self.batch.length
        return self.batch.tokens * math.ceil(length / self._chunk) * self._chunk // length if length > 1 else 0
