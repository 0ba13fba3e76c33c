"""Bytes that linear attention and Mamba hold, in transformers' own code. Their fused GPU kernels hold less."""

import math
from functools import cached_property
from typing import NamedTuple

from orchestrator.planning.memory.block import Block
from orchestrator.planning.memory.parameters import FP32

_DELTA_CHUNK = 64


class _Sizes(NamedTuple):
    """The values for each token that a scan has in fp32, and those that it has in the precision of its products."""

    in_fp32: int
    as_computed: int


class Scan(Block):
    """A convolution along the row, and a state that each head carries from one chunk of tokens to the next."""

    def saved_bytes(self) -> int:
        values, keys, scores, states = self._values, self._keys, self._scores, self._states
        # The convolution saves its input, and its activation the output.
        unchunked = 2 * self.batch.value_bytes * self._channels
        if self._is_mamba:
            sizes = _Sizes(5 * values + keys + scores, 4 * values + 4 * keys + 2 * scores + 2 * states)
        else:
            sizes = _Sizes(2 * values + 4 * keys + 2 * scores + states, 2 * values + 7 * keys + 3 * scores + 2 * states)
            # The norms of the queries and keys come before the padding to chunks, and the gated norm after it.
            unchunked += FP32 * (3 * values + 2 * keys) + self.batch.value_bytes * values
        if self._is_mamba and self.batch.full_tuning:
            # Its convolution's input is cast, and D and the norm's scale each save what they multiply.
            sizes = _Sizes(sizes.in_fp32 + 2 * values, sizes.as_computed + self._channels)
        return self._bytes(sizes) + self.batch.tokens * (unchunked + self.inputs_per_token())

    def scratch_bytes(self) -> int:
        values, keys, scores = self._values, self._keys, self._scores
        if self._is_mamba:
            return self._bytes(_Sizes(values + 2 * keys + scores, self._channels + values + self._states))
        return self._bytes(_Sizes(4 * values + 2 * scores, 0))

    def no_grad_bytes(self, *, autocast: bool, adapter: bool) -> int:
        values, keys, scores, channels = self._values, self._keys, self._scores, self._channels
        if self._is_mamba:
            sizes = _Sizes(3 * values + 4 * keys + 2 * scores, 2 * channels + 3 * values + keys + scores + self._states)
        else:
            sizes = _Sizes(4 * values + 6 * keys + 3 * scores, channels + values)
        rows = self.batch.tokens // self.batch.length
        # Each row's state before a chunk and after it. The delta rule also holds what the chunk adds.
        update = 0 if self._is_mamba else self.state_bytes() * self.batch.value_bytes // FP32
        return self._bytes(sizes) + rows * (2 * self.state_bytes() + update)

    def state_bytes(self) -> int:
        """Count what generation keeps for one row, whatever its length."""
        batch = self.batch
        window = math.prod(self.kind.by_name.get("conv1d", (0,)))
        return FP32 * self._values * batch.shape.state_size + batch.residual_bytes * window

    def _bytes(self, sizes: _Sizes) -> int:
        size = self._chunked_tokens * (FP32 * sizes.in_fp32 + self.batch.value_bytes * sizes.as_computed)
        if self._decays > self._values:
            # The first Mamba has a decay for each entry of its state, and builds a few whole states for every token.
            size += self.batch.tokens * 3 * FP32 * self._decays
        return size

    @property
    def _is_mamba(self) -> bool:
        """Otherwise it is sized as a gated delta rule, which is Qwen's linear attention."""
        return "D" in self.kind.by_name

    @property
    def _states(self) -> int:
        """A token's share of the state that its chunk starts from. Mamba also keeps the one that a row ends in."""
        state = self._values * self.batch.shape.state_size
        return state // self._chunk + (state // self.batch.length if self._is_mamba else 0)

    @cached_property
    def _values(self) -> int:
        hidden = self.batch.shape.hidden
        return max((linear.inputs for linear in self.linears if linear.outputs == hidden), default=hidden)

    @property
    def _decays(self) -> int:
        return self.kind.by_name.get("A_log", (0,))[0]

    @property
    def _heads(self) -> int:
        return self._decays if self._decays <= self._values else 0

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
