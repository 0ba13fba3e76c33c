"""Resolves the settings that depend on how the rows come out as tokens."""

import math
import re
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from orchestrator.catalog.builds import OLDEST_CAPABILITY
from orchestrator.catalog.gpus import gpu_table
from orchestrator.data.dataset import Dataset
from orchestrator.data.words import Indexes
from orchestrator.job.batching import sides
from orchestrator.job.spec import USUAL_LENGTH, Job
from orchestrator.model.lookup import Model
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.ledger import required_gib, smallest_step
from orchestrator.planning.memory.step import generated_tokens
from orchestrator.planning.placement.lengths import Lengths, sample_lengths
from orchestrator.rendering.examples import Example, within_length
from orchestrator.rendering.token_sample import TokenSample

LENGTH_STEP = 64
"""A `train.max_length` that we choose is a multiple of this."""
RARE_SHARE = 0.01
"""This share of the rows, the longest, may be left out if they alone would call for a larger GPU."""
ROWS_FOR_ONE_RARE = 20
"""From this many rows on, at least one may be left out like that."""
GUESSED_TEMPLATE_TOKENS = 128

_MARKUP = re.compile(r"<\|.+\|>|</?(think|tool_call)>")
_TUNED_NAME = re.compile(r"instruct|chat|[-_]it\b", re.IGNORECASE)


class DataSize(NamedTuple):
    """The size of the training data as it is trained. Beyond a sample's rows, these are estimates."""

    examples: int
    tokens_per_example: float
    """For DPO, those of both sides."""
    left_out_rows: int = 0
    lengths: Lengths | None = None


def unlearnt_tokens(job: Job, model: Model, token_sample: TokenSample) -> list[str]:
    """List the tokens in the answers that the model has probably never been taught to produce.

    A base model's tokenizer often has the tokens of its instruct version's template, and pretraining never used them.
    The sign of such a model is that it has no template, or is not set to stop where its template ends a turn.
    """
    vocabulary = token_sample.renderer.vocabulary
    chat = token_sample.renderer.chat
    looks_untuned = not vocabulary.templates or chat.end not in vocabulary.stops
    is_base = looks_untuned and not _TUNED_NAME.search(PurePath(model.name).name)
    suspects = {}
    for token, token_id in vocabulary.added.items():
        is_markup = bool(token.strip()) and (token in chat.template or bool(_MARKUP.fullmatch(token)))
        is_known = token in vocabulary.stops or token == vocabulary.start
        if token_id >= model.shape.vocab or (is_base and is_markup and not is_known):
            suspects[token_id] = token
    if job.method == "grpo" or not suspects:
        return []
    trained: set[int] = set()
    for row in token_sample.rendered:
        for example in row.examples:
            trained.update(np.asarray(example.ids)[np.frombuffer(example.trained, bool)].tolist())
    return [token for token_id, token in suspects.items() if token_id in trained]


def with_max_length(job: Job, shape: Shape, dataset: Dataset | None, token_sample: TokenSample | None) -> Job:
    """Resolve `train.max_length: auto`."""
    if job.train.max_length != "auto":
        return job
    # Plain text is trained in windows of this length, so no row of it counts as longer.
    window = int(min(USUAL_LENGTH, longest_row_tokens(job, shape)))
    lengths = [window]
    other_lengths = []
    if token_sample:
        lengths = [min(row.length, window) if row.form == "text" else row.length for row in token_sample.rendered]
        other_lengths = token_sample.other_lengths
    elif dataset:
        # Without the tokenizer, a generous guess: three bytes a token.
        guesses = _row_bytes(dataset) // 3 + GUESSED_TEMPLATE_TOKENS
        lengths = np.where(dataset.is_text, np.minimum(guesses, window), guesses).tolist()
    return job.changed("train.max_length", _choose_max_length(job, shape, lengths, other_lengths))


def measure_data(job: Job, dataset: Dataset, token_sample: TokenSample | None) -> DataSize:
    """Count the examples that the rows make at the job's `train.max_length`, and their tokens."""
    if token_sample is None:
        return _guess_data_size(job, dataset)
    kept_by_row = [within_length(row, job) for row in token_sample.rendered]
    sequences = [example for kept in kept_by_row for example in kept]
    lengths = _measure_lengths(job, token_sample, sequences) if sequences else None
    rows_per_sampled_row = len(dataset.train) / len(kept_by_row)
    return DataSize(
        examples=round(len(sequences) / sides(job) * rows_per_sampled_row),
        tokens_per_example=lengths.mean if lengths else 0,
        left_out_rows=round(kept_by_row.count([]) * rows_per_sampled_row),
        lengths=None if job.is_on("packing") else lengths,
    )


def _measure_lengths(job: Job, token_sample: TokenSample, sequences: list[Example]) -> Lengths:
    lengths = np.array([len(sequence.ids) for sequence in sequences])
    side_lengths = lengths.reshape(-1, sides(job))
    examples = side_lengths.sum(axis=1)
    return Lengths(
        mean=examples.mean(),
        deviation=examples.std(),
        attended=(lengths**2).sum() / lengths.sum(),
        trained_share=sum(sequence.trained_count for sequence in sequences) / lengths.sum(),
        longest=max([lengths.max(), *token_sample.other_lengths]) if token_sample.has_every_length else 0,
        sample=sample_lengths(side_lengths.tolist()),
    )


def longest_row_tokens(job: Job, shape: Shape) -> float:
    """Give the longest row that the model's context takes. For GRPO it leaves room for the completion."""
    if not shape.context:
        return math.inf
    return max(shape.context - generated_tokens(job), 2)


def round_up_length(length: int) -> int:
    """Round a length up to a multiple of `LENGTH_STEP`."""
    return math.ceil(length / LENGTH_STEP) * LENGTH_STEP


def _guess_data_size(job: Job, dataset: Dataset) -> DataSize:
    """Without the tokenizer, a token is taken to be four bytes."""
    tokens = _row_bytes(dataset) / 4
    is_split = dataset.is_text & (not job.train.truncate)
    examples = int(np.where(is_split, np.ceil(tokens / job.max_length), 1).sum())
    return DataSize(examples, float(np.where(is_split, tokens, np.minimum(tokens, job.max_length)).sum() / examples))


def _row_bytes(dataset: Dataset) -> Indexes:
    return dataset.train.row_file.sizes()[dataset.train.indexes]


def _choose_max_length(job: Job, shape: Shape, lengths: list[int], other_lengths: list[int]) -> int:
    """Hold every row within the model's context, except for rare ones that alone would call for a larger GPU."""
    context = longest_row_tokens(job, shape)

    def rounded(length: int) -> int:
        return int(min(round_up_length(length), context))

    usable = sorted(length for length in lengths if length <= context) or [int(context)]
    rare_rows = int(RARE_SHARE * len(usable))
    if len(usable) >= ROWS_FOR_ONE_RARE:
        rare_rows = max(rare_rows, 1)
    longest_usual, *rare_lengths = usable[-1 - rare_rows :]
    usual = rounded(longest_usual)
    longer = {rounded(length) for length in (*rare_lengths, *other_lengths) if usual < length <= context}
    if not longer:
        return usual
    room_gib = _smallest_gpu_gib(job, _required_gib(job, shape, usual))
    for length in sorted(longer, reverse=True):
        if _required_gib(job, shape, length) <= room_gib:
            return length
    return usual


def _required_gib(job: Job, shape: Shape, length: int) -> float:
    return required_gib(smallest_step(job.changed("train.max_length", length), shape))


def _smallest_gpu_gib(job: Job, needed_gib: float) -> float:
    """Give the memory of the smallest GPU that would do.

    Prices are left out, so that the same job always gets the same rows.
    """
    wanted = job.resources
    least_gib = max(needed_gib, wanted.vram or 0)
    usable = [gpu for gpu in gpu_table().values() if gpu.compute_capability >= OLDEST_CAPABILITY]
    allowed = [gpu for gpu in usable if wanted.allows_gpu(gpu.variant)]
    return min((gpu.vram_gib for gpu in allowed if gpu.vram_gib >= least_gib), default=math.inf)
