"""Bytes of GPU memory at each moment of a run that could be its peak, counted from the tensors that are alive."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from orchestrator.job.batching import Batching, layout_of, sides
from orchestrator.job.evaluations import MOST_ANSWERS_AT_ONCE, answer_batch_tokens, answer_tokens, answered_rows
from orchestrator.job.spec import Job, Precision
from orchestrator.model.shape import Shape
from orchestrator.model.weights import EMBEDDINGS, HEADS, PER_LAYER_EMBEDDINGS
from orchestrator.planning.memory.block import Batch
from orchestrator.planning.memory.layer import Layer
from orchestrator.planning.memory.layout import attention_kernel, is_traced
from orchestrator.planning.memory.parameters import (
    FP32,
    compute_bytes,
    frozen_bytes,
    has_reference,
    optimizer_bytes,
    trainable_parameters,
    trains_whole,
    whole_tables,
)
from orchestrator.planning.memory.stack import Stack

# TRL's loss head works on one tile of logits at a time. Its PyTorch version holds this many fp32 temporaries
# beside the tile. The Triton version, which a GPU uses, works within the tile.
TILE_TOKENS = 4096
TILE_VOCAB = 32768
TILE_TEMPORARIES = 7
FORWARD_TILE_TEMPORARIES = 4
INDEX_BYTES = 256
FEW_ROWS = 4
"""So few short rows need no more than one long row of as many tokens."""
PADDED_TO = 128
"""The trainer of a run with the first edition of the defaults may pad rows to a multiple of this, under SDPA."""
TRACED_ALLOWANCE = 0.025
"""Of the activations, for the small tensors that the blocks leave out."""
UNKNOWN_ALLOWANCE = 1.0
"""Of the activations, for an architecture whose code the ledger does not follow."""
GUESSED_ALLOWANCE = 0.1
"""Of all that grows with the parameters, if those are guessed."""
_GROWS_WITH_PARAMETERS = ("weights", "gradients", "gradient_buckets", "optimizer", "reference")

Phase = Literal["training", "generation", "evaluation", "answers", "tasks"]
Moment = dict[str, float]
"""The bytes that are alive at one moment, by the ledger's term, such as `weights` or `activations`."""


class _Gradients(NamedTuple):
    """The bytes of gradients that are alive as the backward pass goes from the head to the embeddings."""

    before: float
    at_head: float
    at_last_layer: float
    at_first_layer: float
    at_embeddings: float


@dataclass(frozen=True)
class StepMemory:
    """Counts the memory of one training step on one GPU, with the generation before it and an evaluation after it."""

    job: Job
    shape: Shape
    micro_batch: int
    precision: Precision
    gpus: int = 1
    sharded: bool = False
    padded: bool = False
    """Whether rows differ in length. Unless they are `flattened`, transformers then builds an attention mask."""
    flattened: bool = False
    """Whether rows are laid end to end, and pass through the trainer's fused layers."""
    token_budget: int = 0
    """Above 0, a micro-batch has this many tokens, and not `micro_batch` rows of the greatest length."""
    recomputed_layers: int | None = None
    """None is all of them, unless the job turns activation checkpointing off."""
    on_cpu: bool = False

    @property
    def recomputed(self) -> int:
        """How many layers keep only their input for the backward pass. They are the first ones."""
        if self.recomputed_layers is not None:
            return self.recomputed_layers
        return self.shape.layers if self.job.train.activation_checkpointing else 0

    def moments(self) -> list[Moment]:
        """List what is alive at each moment that could be the peak."""
        return [moment for moments in self.phases.values() for moment in moments]

    def peak(self) -> float:
        """Give the most bytes that are alive at once."""
        return max(map(total_bytes, self.moments()))

    @cached_property
    def phases(self) -> dict[Phase, list[Moment]]:
        """The moments that could be the peak, for each phase."""
        job = self.job
        phases: dict[Phase, list[Moment]] = {"training": self._training()}
        if job.method != "grpo":
            stack = self._stack(self.token_budget or self.micro_batch * job.max_length, job.max_length)
            phases["evaluation"] = self._forward(stack, 0)
        elif job.uses_vllm:
            phases["evaluation"] = self._generation(self.micro_batch, sampling=False)
        else:
            batching = Batching.of(job)
            rows = batching.generation_batch // self.gpus
            generates_within_a_step = batching.generation_batch * batching.iterations % batching.batch_size > 0
            gradients = {"gradients": self._gradient_bytes if generates_within_a_step else 0.0}
            phases["generation"] = [gradients | moment for moment in self._generation(rows, sampling=True)]
            phases["evaluation"] = self._generation(rows, sampling=False)
        if job.method != "grpo" and answered_rows(job):
            phases["answers"] = self._answering(job.max_length, answer_tokens(job, job.max_length))
        if job.evaluation.tasks:
            phases["tasks"] = self._tasks()
        always_alive = self._model_state()
        return {
            phase: [self._with_allowance(always_alive | moment) for moment in moments]
            for phase, moments in phases.items()
        }

    def frozen_weight_bytes(self) -> float:
        """Count the weights that are not trained, before any sharding."""
        return frozen_bytes(self.job, self.shape, self.precision)

    def vllm_bytes(self) -> float:
        """Count the least that vLLM starts with: the weights, and the cache of one group."""
        job = self.job
        if self.shared_bytes():
            weights = self.shared_bytes() + self._bytes * trainable_parameters(job, self.shape)  # and its own adapter
        else:
            weights = self._bytes * self.shape.parameters  # TRL hands it the model unquantized.
        length = job.max_length + job.grpo.max_completion_length
        return weights + job.grpo.generations * self._trained_stack.cache_bytes(length, value_bytes=2 * self._bytes)

    def shared_bytes(self) -> float:
        """Count the weights that the trainer and vLLM have in common, which lie in vLLM's share of the GPU.

        Unsloth builds the trainer's model on vLLM's tensors: `convert_vllm_to_huggingface` in unsloth_zoo 2026.10.9.
        """
        if self.job.uses_vllm and self.job.engine == "unsloth":
            return self.frozen_weight_bytes()
        return 0

    def offloaded_bytes(self) -> int:
        """Count the layers' inputs that Unsloth's checkpointing keeps in host memory."""
        if self.job.engine != "unsloth" or not self.recomputed:
            return 0
        return (self.shape.layers - 1) * self._trained_stack.batch.stream_bytes

    def _with_allowance(self, moment: Moment) -> Moment:
        """Add room for what the count may have missed."""
        shape = self.shape
        if not self._has_allowance:
            return moment
        share = TRACED_ALLOWANCE if is_traced(shape) else UNKNOWN_ALLOWANCE
        allowance = share * (moment.get("activations", 0) + moment.get("generation_cache", 0))
        if not shape.exact:
            allowance += GUESSED_ALLOWANCE * sum(moment.get(term, 0) for term in _GROWS_WITH_PARAMETERS)
        return moment | {"allowance": allowance}

    def _model_state(self) -> Moment:
        """Count what is alive at every moment."""
        # The trained weights are as large as their gradients.
        state = {
            "weights": self.frozen_weight_bytes() / self._shards + self._gradient_bytes + self._gathered_bytes(),
            "optimizer": optimizer_bytes(self.job) * self._gradient_bytes / FP32,
        }
        if has_reference(self.job):
            bytes_per_parameter = FP32 / self._shards
            if self.sharded:
                bytes_per_parameter += self._bytes  # TRL shards the reference as one unit, so it is gathered whole.
            state["reference"] = bytes_per_parameter * self.shape.parameters
        if self.gpus > 1 and not self.sharded:
            state["gradient_buckets"] = self._gradient_bytes
        return state

    def _training(self) -> list[Moment]:
        """List the moments of the backward pass, and the ends of the forward passes that save nothing."""
        job = self.job
        shape = self.shape
        stack = self._trained_stack
        batch = stack.batch
        stream_values = batch.tokens * shape.hidden
        layer_input = stream_values * self._residual_bytes
        kept_layers = shape.layers - self.recomputed
        # Recomputation has the embeddings take gradients even where they are frozen.
        side = stack.side_bytes(with_gradients=bool(self.recomputed) or trains_whole(job, EMBEDDINGS))
        shared = side + (stack.mask_bytes if self.recomputed else 0)
        beside_layers = shared + self._position_bytes(batch) - self.offloaded_bytes()
        saved = beside_layers + self._held_before(shape.layers)
        # Of each kind of layer, the last has the most activations below it, and the first the most gradients above.
        last_layer = beside_layers + max(self._at_work(layer, layer.kind.positions[-1]) for layer in stack.layers)
        first_layer = shared + max(self._at_work(layer, layer.kind.positions[0]) for layer in stack.layers)
        if batch.fused_norms:
            last_norm = 2 * layer_input
        else:
            last_norm = stream_values * (FP32 + self._residual_bytes)
            if job.tuning == "full":
                last_norm += stream_values * FP32
        at_embeddings = 0
        if self._sides_apart:
            # The first pass to go back may be a short one, which leaves nearly all that the others have saved.
            # It shares autocast's saved weights with them, and the gradients of those wait until it ends.
            left = last_norm + self._cast_weight_bytes(stack, range(self.recomputed, shape.layers))
            first_layer = last_layer = last_layer + left
            at_embeddings = saved + left

        gradients = self._gradients_in_backward()
        head = self._head_backward_bytes(batch)
        moments: list[Moment] = [
            # In the loss head's backward pass, every saved activation is still there.
            {"gradients": gradients.at_head, "activations": saved + last_norm, "loss_head": head},
            {"gradients": gradients.at_last_layer, "activations": last_layer},
            {"gradients": gradients.at_first_layer, "activations": first_layer},
            {"gradients": gradients.at_embeddings, "activations": at_embeddings},
        ]
        # The end of a forward pass: the model's own, or the reference's, which DPO runs before the backward pass.
        forward_moments = []
        if job.method == "dpo":
            forward_moments += self._forward(stack, saved + last_norm, adapter=False)
        if not kept_layers:
            forward_moments += self._forward(stack, saved - stack.mask_bytes - stack.side_bytes(with_gradients=False))
        elif self.recomputed:
            # Until the pass ends, autocast also keeps its copies for the layers that will be recomputed.
            copies = self._cast_weight_bytes(stack, range(self.recomputed))
            forward_moments.append({"activations": saved + last_norm + copies, "loss_head": self._head_bytes(batch)})
        return moments + [{"gradients": gradients.before} | moment for moment in forward_moments]

    def _held_before(self, position: int) -> int:
        """Count what the layers below a position keep for the backward pass."""
        stack = self._trained_stack
        kept = range(self.recomputed, position)
        saved = sum(layer.saved_bytes * layer.kind.count_in(kept) for layer in stack.layers)
        return min(position, self.recomputed) * stack.batch.stream_bytes + saved + self._cast_weight_bytes(stack, kept)

    def _at_work(self, layer: Layer, position: int) -> int:
        """Count the activations while the backward pass is in the layer at a position."""
        stack = self._trained_stack
        size = self._held_before(position) + layer.saved_bytes + layer.scratch_bytes
        size += self._cast_weight_bytes(stack, range(position, position + 1))
        # In fp32 or with fused norms, the input of a recomputed layer is the very tensor that its first norm saves.
        if position < self.recomputed and self._residual_bytes != FP32 and not stack.batch.fused_norms:
            size += stack.batch.stream_bytes
        return size

    def _gradients_in_backward(self) -> _Gradients:
        job = self.job
        shape = self.shape
        # Between micro-batches the gradients stay. Otherwise they only appear in the backward pass.
        # Padded rows are also cut where that saves padding, however large the budget of tokens.
        fewest_rows = 1 if self.token_budget and not self.flattened else self.micro_batch
        accumulates = fewest_rows * self.gpus < job.train.batch_size or self._sides_apart
        kept = self._gradient_bytes if accumulates else 0.0
        # A table is the embeddings or the head.
        trained_tables = whole_tables(job, shape)
        table = FP32 * shape.embedding_parameters if trained_tables else 0
        # A tied head's gradient waits for that of the embeddings.
        waiting = table if shape.tied_head or not accumulates else 0
        per_layer_table = 0
        if trains_whole(job, (PER_LAYER_EMBEDDINGS,)):
            per_layer_table = FP32 * shape.tensors.outside.get(PER_LAYER_EMBEDDINGS, 0)
        tables = (table * trained_tables + per_layer_table) / self._shards
        later_layers = (self._gradient_bytes - tables) * (1 - 1 / shape.layers)
        extra_tables = 0
        if accumulates:
            extra_tables += 1
        if shape.tied_head and trains_whole(job, EMBEDDINGS) and trains_whole(job, HEADS):
            extra_tables += 2  # Two gradients and their sum exist at once.
        at_per_layer_table = waiting + per_layer_table if accumulates and per_layer_table else 0
        return _Gradients(
            before=kept,
            at_head=kept + table,
            at_last_layer=kept + waiting,
            at_first_layer=(kept or later_layers) + waiting,
            at_embeddings=self._gradient_bytes + max(table * extra_tables, at_per_layer_table),
        )

    def _forward(self, stack: Stack, held_bytes: float, *, adapter: bool = True) -> list[Moment]:
        """List the moments in the last layer and in the loss head, of a pass that saves nothing."""
        batch = stack.batch
        held_bytes += self._position_bytes(batch)
        if adapter or has_reference(self.job):
            held_bytes += self._cast_weight_bytes(stack)  # Autocast keeps its copies to the end.
        return [
            {"activations": held_bytes + stack.no_grad_bytes(adapter=adapter)},
            {
                "activations": held_bytes + 2 * batch.tokens * self.shape.hidden * self._residual_bytes,
                "loss_head": self._head_bytes(batch),
            },
        ]

    def _answering(self, prompt_length: int, answer_length: int) -> list[Moment]:
        """List the moments of the fullest batches of answers: one of the longest rows, and one of the most rows."""
        job = self.job
        tokens = answer_batch_tokens(job, self.token_budget)
        most_rows = MOST_ANSWERS_AT_ONCE if job.evaluation.tasks else min(answered_rows(job), MOST_ANSWERS_AT_ONCE)
        longest = prompt_length + answer_length
        moments = []
        if longest >= tokens:
            moments += self._generation(1, sampling=False, lengths=(prompt_length, answer_length))
            if most_rows <= FEW_ROWS:
                return moments
        for rows in {min(math.ceil(tokens / longest), most_rows), most_rows}:
            moments += self._generation(rows, sampling=False, lengths=(min(math.ceil(tokens / rows), longest), 0))
        return moments

    def _tasks(self) -> list[Moment]:
        """List the moments of a task's answers, and of its likelihoods, for which all logits are computed."""
        length = self.job.evaluation.task_length
        copies = 2 if self.shape.capped_logits else 1
        logits = length * self.shape.vocab * (copies * self._bytes + FP32)
        in_layer, in_head = self._forward(self._stack(length, length, generates=True), 0)
        cast_head = self._bytes * self.shape.embedding_parameters if self._cast_head_bytes else 0
        return [*self._answering(length, 0), in_layer, in_head | {"loss_head": logits + cast_head}]

    def _generation(self, rows: int, *, sampling: bool, lengths: tuple[int, int] | None = None) -> list[Moment]:
        """List the moments of the prefill of all prompts at once, and of the last token's decoding.

        `lengths` are those of a prompt and of its answer, unless they are GRPO's.
        """
        job = self.job
        shape = self.shape
        # TRL samples from the model inside PEFT's wrapper, and so outside autocast. Evaluation is within it.
        autocast = job.tuning == "full" or not sampling
        prompt_length, answer_length = lengths or (self._padded_length(job.max_length), job.grpo.max_completion_length)
        length = prompt_length + answer_length
        prefill = self._stack(rows * prompt_length, prompt_length, generates=True)
        decoding = self._stack(rows, 1, generates=True)
        cast_layers = self._cast_weight_bytes(prefill) if autocast else 0
        cast_head = 0
        if job.tuning == "full" and cast_layers:
            cast_head = self._bytes * shape.embedding_parameters
        # Rotary embeddings give the keys the type of the residual stream.
        value_bytes = self._residual_bytes + self._bytes
        # A layer's keys are copied to make room for one more; eager attention repeats them for every head.
        copied_width = 2 * shape.query_width if decoding.batch.eager else shape.kv_width
        growing = rows * length * copied_width * self._residual_bytes + decoding.no_grad_bytes(autocast=autocast)
        fp32_logit_copies = 2 if sampling else 1
        logits = rows * shape.vocab * (self._bytes + FP32 * fp32_logit_copies)
        return [
            {
                "generation_cache": rows * prefill.cache_bytes(prompt_length, value_bytes=value_bytes),
                "activations": cast_layers + prefill.no_grad_bytes(autocast=autocast, prefill=True),
            },
            {
                "generation_cache": rows * decoding.cache_bytes(length, value_bytes=value_bytes, within_window=True),
                "activations": cast_layers + cast_head + max(growing, logits),
            },
        ]

    def _position_bytes(self, batch: Batch) -> int:
        """Count the rotary tables and the few indexes that each token has, unless the batches are TRL's own."""
        if not (self.flattened or self.token_budget or self._has_allowance):
            return 0
        return batch.tokens * (2 * self.shape.head_dim * self._residual_bytes + INDEX_BYTES)

    def _head_bytes(self, batch: Batch) -> int:
        """Count what the loss head holds in a forward pass."""
        if self._has_torch_head:
            scratch = self._tile_logits(batch) * (FP32 * FORWARD_TILE_TEMPORARIES + 2)  # and two boolean masks
            return self._tile_bytes(batch) + scratch
        # A copy of the scored tokens, and one tile of them in the precision of the product.
        copies = batch.tokens * self._residual_bytes + min(batch.tokens, TILE_TOKENS) * self._bytes
        return self._tile_bytes(batch) + copies * self.shape.hidden + self._cast_head_bytes

    def _head_backward_bytes(self, batch: Batch) -> int:
        shape = self.shape
        gradient = FP32 * batch.tokens * shape.hidden
        if not self._has_torch_head:
            # The next tile's part of the head is cast before the last one's has gone.
            next_part = self._cast_head_bytes if shape.vocab > TILE_VOCAB else 0
            return self._head_bytes(batch) + gradient + next_part
        logits = self._tile_logits(batch)
        head_weights = min(shape.vocab, TILE_VOCAB) * shape.hidden
        temporaries = TILE_TEMPORARIES
        if shape.capped_logits:
            temporaries += 1
        scratch = logits * (FP32 * temporaries + 1)  # and a boolean mask
        if self._bytes < FP32:
            # Then the tile and its part of the head are multiplied in fp32.
            scratch = max(scratch, FP32 * (logits + head_weights))
        if self._bytes < self._residual_bytes:
            scratch += self._bytes * min(batch.tokens, TILE_TOKENS) * shape.hidden  # The tile's tokens are cast too.
        return self._tile_bytes(batch) + scratch + gradient + self._cast_head_bytes

    @property
    def _cast_head_bytes(self) -> int:
        """Count the 16-bit copy of one tile's part of an fp32 head."""
        if self._bytes == FP32 or not trains_whole(self.job, HEADS):
            return 0
        return self._bytes * min(self.shape.vocab, TILE_VOCAB) * self.shape.hidden

    def _tile_bytes(self, batch: Batch) -> int:
        """TRL allocates a tile at its full width, even for a smaller vocabulary."""
        return self._bytes * min(batch.tokens, TILE_TOKENS) * TILE_VOCAB

    def _tile_logits(self, batch: Batch) -> int:
        return min(batch.tokens, TILE_TOKENS) * min(self.shape.vocab, TILE_VOCAB)

    def _gathered_bytes(self) -> float:
        """FSDP holds whole the embeddings, the head, the layer at work and the next, with gradients to reduce."""
        if not self.sharded:
            return 0
        weights = self.shape.tensors
        layer_parameters = max(sum(linear.parameters for linear in kind.linears) for kind in weights.kinds)
        parameters = 2 * layer_parameters + self.shape.embedding_parameters * self._table_count
        parameters += weights.towers + weights.outside.get(PER_LAYER_EMBEDDINGS, 0)
        if self.job.tuning == "full":
            return parameters * (self._bytes + FP32)
        return parameters * self._bytes

    def _cast_weight_bytes(self, stack: Stack, positions: range | None = None) -> int:
        """Count autocast's copies for these layers, or for all. FSDP gathers weights as they are needed instead."""
        if self.sharded:
            return 0
        positions = range(self.shape.layers) if positions is None else positions
        return sum(layer.cast_weight_bytes * layer.kind.count_in(positions) for layer in stack.layers)

    def _stack(self, tokens: int, length: int, *, generates: bool = False) -> Stack:
        job = self.job
        is_int8 = job.tuning == "qlora" and job.quantization == "int8"
        batch = Batch(
            job,
            self.shape,
            self.precision,
            tokens,
            length,
            padded=self.padded,
            flattened=self.flattened and not generates,
            # Gemma's norms add 1 to their scale, and GPT-2's are no RMS norms.
            fused_norms=self.flattened and not self.shape.family.startswith(("gemma", "gpt2")),
            fused_adapters=self.flattened and not (self.sharded or job.lora.dropout or job.lora.dora or is_int8),
        )
        return Stack(batch)

    def _padded_length(self, length: int) -> int:
        if self.padded and self.job.defaults == 1 and attention_kernel(self.job, self.shape) == "sdpa":
            return math.ceil(length / PADDED_TO) * PADDED_TO
        return length

    @cached_property
    def _trained_stack(self) -> Stack:
        length = self._padded_length(self.job.max_length) + self._padded_length(generated_tokens(self.job))
        return self._stack(self.token_budget or self.micro_batch * sides(self.job) * length, length)

    @cached_property
    def _gradient_bytes(self) -> float:
        return FP32 * trainable_parameters(self.job, self.shape) / self._shards

    @property
    def _has_allowance(self) -> bool:
        """A plain decoder with a plain adapter needs none, and a stored shape without tensors keeps its figures."""
        lora = self.job.lora
        return bool(lora.dora or lora.train_fully or (self.shape.weights and not self.shape.plain))

    @property
    def _sides_apart(self) -> bool:
        """Whether a micro-batch of pairs goes forward in several passes, which then go back one by one."""
        return layout_of(self.job, flattened=self.flattened, budget=self.token_budget) == "sides_apart"

    @property
    def _has_torch_head(self) -> bool:
        """Only flattened batches have been traced with the Triton head, so no others get credit for it."""
        return self.on_cpu or not self.flattened

    @property
    def _table_count(self) -> int:
        """The embeddings and the head are two tables, unless they are tied."""
        return 1 if self.shape.tied_head else 2

    @property
    def _shards(self) -> int:
        return self.gpus if self.sharded else 1

    @property
    def _bytes(self) -> int:
        return compute_bytes(self.precision)

    @property
    def _residual_bytes(self) -> int:
        return self._trained_stack.batch.residual_bytes


def total_bytes(moment: Moment) -> float:
    return sum(moment.values())


def generated_tokens(job: Job) -> int:
    """Give the most tokens that are generated after a prompt. Only GRPO generates any."""
    return job.grpo.max_completion_length if job.method == "grpo" else 0
