"""Bytes of GPU memory at each moment of a run that could be its peak, counted from the tensors that are alive."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from orchestrator.job.batching import Batching
from orchestrator.job.spec import Job, Precision
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.layer import Layer, attention_kernel
from orchestrator.planning.memory.parameters import FP32 as FP32
from orchestrator.planning.memory.parameters import adapted_linears as adapted_linears
from orchestrator.planning.memory.parameters import compute_bytes, frozen_bytes, has_reference, whole_tables
from orchestrator.planning.memory.parameters import optimizer_bytes as optimizer_bytes
from orchestrator.planning.memory.parameters import trainable_parameters as trainable_parameters

# TRL's loss head works on one tile of logits at a time. Its PyTorch version holds this many fp32 temporaries
# beside the tile. The Triton version that CUDA uses should need less, but has not been measured.
TILE_TOKENS = 4096
TILE_VOCAB = 32768
TILE_TEMPORARIES = 7
FORWARD_TILE_TEMPORARIES = 4
PADDED_TO = 128  # by TRL, under SDPA

Phase = Literal["training", "generation", "evaluation"]
Moment = dict[str, float]


@dataclass(frozen=True)
class Step:
    """One training step of a job, on one GPU, with the generation before it and an evaluation after it."""

    job: Job
    shape: Shape
    micro_batch: int
    precision: Precision
    gpus: int = 1
    sharded: bool = False
    padded: bool = False
    """Whether a batch has padding, for which transformers builds an attention mask."""

    def moments(self) -> list[Moment]:
        """What is alive at each moment that could be the peak."""
        return [moment for moments in self.phases.values() for moment in moments]

    def peak(self) -> float:
        return max(sum(moment.values()) for moment in self.moments())

    @cached_property
    def phases(self) -> dict[Phase, list[Moment]]:
        job, state = self.job, self._state()
        phases: dict[Phase, list[Moment]] = {"training": self._training()}
        if job.method != "grpo":
            layer = self._layer(self.micro_batch, job.max_length)
            phases["evaluation"] = self._forward(layer, 0)
        elif job.uses_vllm:
            phases["evaluation"] = self._generation(self.micro_batch, sampling=False)
        else:
            batching = Batching.of(job)
            rows = batching.generation_batch // self.gpus
            within_a_step = batching.generation_batch * batching.iterations % batching.batch_size > 0
            kept = {"gradients": self._gradients * within_a_step}
            phases["generation"] = [kept | moment for moment in self._generation(rows, sampling=True)]
            phases["evaluation"] = self._generation(rows, sampling=False)
        return {phase: [state | moment for moment in moments] for phase, moments in phases.items()}

    def frozen_weights(self) -> float:
        return frozen_bytes(self.job, self.shape, self.precision)

    def vllm_bytes(self) -> float:
        """The least that vLLM starts with: a copy of the weights, and the cache of one group."""
        # TRL hands it the model unquantized.
        weights = (self.job.engine == "unsloth" and self.frozen_weights()) or self._bytes * self.shape.parameters
        tokens = self.job.grpo.generations * (self.job.max_length + self.job.grpo.max_completion_length)
        return weights + tokens * 2 * self.shape.layers * self.shape.kv_width * self._bytes

    def offloaded_bytes(self) -> int:
        """Unsloth's checkpointing keeps the layers' inputs in host memory."""
        if self.job.engine != "unsloth" or not self.job.train.activation_checkpointing:
            return 0
        return (self.shape.layers - 1) * self._trained_layer.tokens * self.shape.hidden * self._residual_bytes

    def _state(self) -> Moment:
        job, shards = self.job, self._shards
        state = {
            "weights": self.frozen_weights() / shards + self._gradients + self._gathered_weights(),
            "optimizer": optimizer_bytes(job) * self._gradients / FP32,
        }
        if has_reference(job):
            # TRL shards the reference as one unit, so it is gathered whole.
            state["reference"] = (FP32 / shards + self._bytes * self.sharded) * self.shape.parameters
        if self.gpus > 1 and not self.sharded:
            state["gradient_buckets"] = self._gradients
        return state

    def _training(self) -> list[Moment]:
        job, shape, layer = self.job, self.shape, self._trained_layer
        full, checkpointing = job.tuning == "full", job.train.activation_checkpointing
        stream = layer.tokens * shape.hidden
        whole_layer = layer.saved() + self._cast_weights(layer)
        if checkpointing:
            saved = shape.layers * stream * self._residual_bytes - self.offloaded_bytes() + layer.masks()
            # An fp32 input is the very tensor that the first norm saves.
            recomputed = whole_layer - stream * FP32 * (self._residual_bytes == FP32)
            first_layer = stream * self._residual_bytes + layer.masks() + recomputed
        else:
            saved, recomputed, first_layer = shape.layers * whole_layer, 0, whole_layer
        last_norm = stream * (FP32 * (1 + full) + self._residual_bytes)
        scratch = layer.backward(recomputed=checkpointing)

        # Between micro-batches the gradients stay. Otherwise they only appear in the backward pass.
        accumulates = self.micro_batch * self.gpus < job.train.batch_size
        kept = self._gradients * accumulates
        table = FP32 * shape.embedding_parameters * (full or bool(whole_tables(job)))
        tables = 2 - shape.tied_head if full else whole_tables(job)
        # A tied head's gradient waits for that of the embeddings.
        waiting = table if shape.tied_head or not accumulates else 0
        layers_gradients = (self._gradients - table * tables / self._shards) * (1 - 1 / shape.layers)
        moments: list[Moment] = [
            # The loss head's backward pass, with every saved activation still there.
            {"gradients": kept + table, "activations": saved + last_norm, "loss_head": self._head_backward(layer)},
            # The last layer's backward pass, and the first layer's.
            {"gradients": kept + waiting, "activations": saved + recomputed + scratch},
            {"gradients": (kept or layers_gradients) + waiting, "activations": first_layer + scratch},
            # The embeddings'. With a tied head, two gradients and their sum exist at once.
            {"gradients": self._gradients + table * (2 * (full and shape.tied_head) + accumulates)},
        ]
        # The end of a forward pass: the model's own, or the reference's, which DPO runs before the backward pass.
        if job.method == "dpo":
            moments += [{"gradients": kept} | each for each in self._forward(layer, saved + last_norm, adapter=False)]
        if checkpointing:
            moments += [{"gradients": kept} | each for each in self._forward(layer, saved - layer.masks())]
        return moments

    def _forward(self, layer: Layer, held: float, *, adapter: bool = True) -> list[Moment]:
        """The last layer and the loss head, in a pass that saves nothing. Autocast keeps its copies to the end."""
        if adapter or has_reference(self.job):
            held += self.shape.layers * self._cast_weights(layer)
        temporaries = FP32 * FORWARD_TILE_TEMPORARIES + 2  # and two boolean masks
        return [
            {"activations": held + layer.without_gradients(adapter=adapter)},
            {
                "activations": held + 2 * layer.tokens * self.shape.hidden * self._residual_bytes,
                "loss_head": self._tile(layer) * (self._bytes + temporaries),
            },
        ]

    def _generation(self, rows: int, *, sampling: bool) -> list[Moment]:
        """The prefill of all prompts at once, and the last token's decoding."""
        job, shape = self.job, self.shape
        full = job.tuning == "full"
        # TRL samples from the model inside PEFT's wrapper, and so outside autocast. Evaluation is within it.
        autocast = full or not sampling
        prompt = self._rounded(job.max_length)
        length = prompt + job.grpo.max_completion_length
        prefill, decoding = self._layer(rows, prompt), self._layer(rows, 1)
        copies = shape.layers * self._cast_weights(prefill) * autocast
        head_copy = self._bytes * shape.embedding_parameters * (full and self._cast_weights(prefill) > 0)
        # Rotary embeddings give the keys the type of the residual stream.
        position = rows * shape.kv_width * (self._residual_bytes + self._bytes)
        cache = position * (shape.layers * length - shape.window_layers * max(length - shape.window, 0))
        # A layer's keys are copied to make room for one more; eager attention repeats them for every head.
        width = 2 * shape.query_width if decoding.eager else shape.kv_width
        growing = rows * length * width * self._residual_bytes + decoding.without_gradients(autocast=autocast)
        logits = rows * shape.vocab * (self._bytes + FP32 * (1 + sampling))
        return [
            {
                "generation_cache": position * shape.layers * prompt,
                "activations": copies + prefill.without_gradients(autocast=autocast),
            },
            {"generation_cache": cache, "activations": copies + head_copy + max(growing, logits)},
        ]

    def _head_backward(self, layer: Layer) -> int:
        shape, tile = self.shape, self._tile(layer)
        matrix = min(shape.vocab, TILE_VOCAB) * shape.hidden
        folding = tile * (FP32 * (TILE_TEMPORARIES + shape.capped_logits) + 1)  # and a boolean mask
        # Then the tile and its part of the head are multiplied in fp32.
        multiplying = FP32 * (tile + matrix) * (self._bytes < FP32)
        cast = self._bytes * matrix * (self._bytes < self._residual_bytes)
        return tile * self._bytes + max(folding, multiplying) + cast + FP32 * layer.tokens * shape.hidden

    def _tile(self, layer: Layer) -> int:
        return min(layer.tokens, TILE_TOKENS) * min(self.shape.vocab, TILE_VOCAB)

    def _gathered_weights(self) -> float:
        """FSDP holds whole the embeddings, the head, the layer at work and the next, with gradients to reduce."""
        if not self.sharded:
            return 0
        layer = sum(linear.parameters for linear in self.shape.linears())
        whole = 2 * layer + self.shape.embedding_parameters * (1 if self.shape.tied_head else 2)
        return whole * (self._bytes + FP32 * (self.job.tuning == "full"))

    def _cast_weights(self, layer: Layer) -> int:
        """FSDP gathers weights in the training precision, which leaves autocast nothing to copy."""
        return 0 if self.sharded else layer.cast_weights()

    def _layer(self, rows: int, length: int) -> Layer:
        return Layer(self.job, self.shape, self.precision, rows, length, padded=self.padded)

    def _rounded(self, length: int) -> int:
        pads = self.padded and attention_kernel(self.job, self.shape) == "sdpa"
        return length + -length % PADDED_TO * pads

    @cached_property
    def _trained_layer(self) -> Layer:
        job = self.job
        completion = job.grpo.max_completion_length if job.method == "grpo" else 0
        rows = self.micro_batch * (2 if job.method == "dpo" else 1)
        return self._layer(rows, self._rounded(job.max_length) + self._rounded(completion))

    @cached_property
    def _gradients(self) -> float:
        return FP32 * trainable_parameters(self.job, self.shape) / self._shards

    @property
    def _shards(self) -> int:
        return self.gpus if self.sharded else 1

    @property
    def _bytes(self) -> int:
        return compute_bytes(self.precision)

    @property
    def _residual_bytes(self) -> int:
        return self._trained_layer.residual_bytes


def bytes_between_nodes(step: Step) -> float:
    """In a ring over all GPUs, each gather or scatter sends nearly the whole tensor over every link."""
    job, shape = step.job, step.shape
    if job.resources.nodes == 1:
        return 0
    ring, trained = (step.gpus - 1) / step.gpus, trainable_parameters(job, shape)
    if not step.sharded:
        return ring * 2 * FP32 * trained
    # For each micro-batch the weights are gathered going forward and going back, and the gradients are scattered.
    width, gathers = FP32 if step.precision == "fp32" else 2, 2 + (job.method == "dpo" or has_reference(job))
    micro_batches = job.train.batch_size // (step.micro_batch * step.gpus)
    return ring * width * micro_batches * (gathers * shape.parameters + trained)
