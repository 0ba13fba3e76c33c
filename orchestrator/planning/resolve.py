"""Resolves the settings that depend on how the rows come out as tokens."""

import math
import re
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from orchestrator.catalog.gpus import gpu_table, is_gpu
from orchestrator.data.dataset import Dataset
from orchestrator.data.words import Indexes
from orchestrator.job.spec import USUAL_LENGTH, Job
from orchestrator.model.lookup import Model
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.ledger import required_gib, smallest_step
from orchestrator.rendering.census import Census
from orchestrator.rendering.examples import within_length

LENGTH_STEP = 64
RARE_SHARE, ROWS_FOR_ONE_RARE = 0.01, 20
GUESSED_TEMPLATE_TOKENS = 128

_MARKUP = re.compile(r"<\|.+\|>|</?(think|tool_call)>")
_TUNED_NAME = re.compile(r"instruct|chat|[-_]it\b", re.IGNORECASE)


class Size(NamedTuple):
    """Of the training data as it is trained. Beyond a sample's rows, these are estimates."""

    examples: int
    tokens_per_example: float
    """For DPO, those of both sides."""
    left_out_rows: int = 0


def unlearnt_tokens(job: Job, model: Model, census: Census) -> list[str]:
    """The tokens in the answers that the model has probably never been taught to produce.

    A base model's tokenizer often has the tokens of its instruct version's template, and pretraining never used them.
    The sign of such a model is that it has no template, or is not set to stop where its template ends a turn.
    """
    vocabulary, chat = census.renderer.vocabulary, census.renderer.chat
    is_base = not vocabulary.templates or chat.end not in vocabulary.stops
    is_base &= not _TUNED_NAME.search(PurePath(model.name).name)
    suspects = {}
    for token, number in vocabulary.added.items():
        is_markup = bool(token.strip()) and (token in chat.template or bool(_MARKUP.fullmatch(token)))
        is_known = token in vocabulary.stops or token == vocabulary.start
        if number >= model.shape.vocab or (is_base and is_markup and not is_known):
            suspects[number] = token
    if job.method == "grpo" or not suspects:
        return []
    trained: set[int] = set()
    for row in census.rendered:
        for example in row.examples:
            trained.update(np.asarray(example.ids)[np.frombuffer(example.trained, bool)].tolist())
    return [token for number, token in suspects.items() if number in trained]


def with_length(job: Job, shape: Shape, dataset: Dataset | None, census: Census | None) -> Job:
    """Resolve `train.max_length: auto`."""
    if job.train.max_length != "auto":
        return job
    window = int(min(USUAL_LENGTH, context_of(job, shape)))
    lengths, others = [window], []
    if census:
        lengths = [min(row.length, window) if row.form == "text" else row.length for row in census.rendered]
        others = census.other_lengths
    elif dataset:
        # Without the tokenizer, a generous guess: three bytes a token.
        guesses = _bytes_of(dataset) // 3 + GUESSED_TEMPLATE_TOKENS
        lengths = (np.minimum(guesses, window) if dataset.kind == "text" else guesses).tolist()
    return job.changed("train.max_length", _fitting_length(job, shape, lengths, others))


def size_of(job: Job, dataset: Dataset, census: Census | None) -> Size:
    rows = len(dataset.train)
    if census is None:
        tokens = _bytes_of(dataset) / 4
        if dataset.kind == "text" and not job.train.truncate:
            windows = int(np.ceil(tokens / job.max_length).sum())
            return Size(windows, float(tokens.sum() / windows))
        return Size(rows, float(np.minimum(tokens, job.max_length).mean()))
    kept = [within_length(row, job) for row in census.rendered]
    examples = sum(map(len, kept)) / (2 if job.method == "dpo" else 1)
    total = sum(len(example.ids) for row in kept for example in row)
    scale = rows / len(kept)
    return Size(round(examples * scale), total / max(examples, 1), round(kept.count([]) * scale))


def context_of(job: Job, shape: Shape) -> float:
    """The longest row that the model takes. For GRPO it leaves room for the completion."""
    completion = job.grpo.max_completion_length if job.method == "grpo" else 0
    return max(shape.context - completion, 2) if shape.context else math.inf


def _bytes_of(dataset: Dataset) -> Indexes:
    return dataset.train.spool.sizes()[dataset.train.indexes]


def _fitting_length(job: Job, shape: Shape, lengths: list[int], others: list[int]) -> int:
    """It holds every row within the model's context, except for rare ones that alone would call for a larger GPU."""
    context = context_of(job, shape)

    def rounded(length: int) -> int:
        return int(min(math.ceil(length / LENGTH_STEP) * LENGTH_STEP, context))

    usable = sorted(length for length in lengths if length <= context) or [int(context)]
    rare = max(int(RARE_SHARE * len(usable)), int(len(usable) >= ROWS_FOR_ONE_RARE))
    usual = rounded(usable[-1 - rare])
    longer = {rounded(length) for length in (*usable[-1 - rare :], *others) if usual < length <= context}
    room_gib = _room_gib(job, _required_gib(job, shape, usual)) if longer else 0
    fitting = (length for length in sorted(longer, reverse=True) if _required_gib(job, shape, length) <= room_gib)
    return next(fitting, usual)


def _required_gib(job: Job, shape: Shape, length: int) -> float:
    return required_gib(smallest_step(job.changed("train.max_length", length), shape))


def _room_gib(job: Job, needed_gib: float) -> float:
    """That of the smallest GPU that would do. Prices are left out, so that the same job always gets the same rows."""
    wanted = job.resources
    allowed = [
        gpu.vram_gib
        for gpu in gpu_table().values()
        if not wanted.gpus or any(is_gpu(name, gpu.variant) for name in wanted.gpus)
    ]
    return min((gib for gib in allowed if gib >= max(needed_gib, wanted.vram or 0)), default=math.inf)
