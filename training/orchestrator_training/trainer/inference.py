"""Runs a model on many rows, in batches that fit the memory which the ledger has counted."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from orchestrator.job.evaluations import MOST_ANSWERS_AT_ONCE, answer_batch_tokens
from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer import ranks

T = TypeVar("T")
U = TypeVar("U")
Ids = Sequence[int]

SOFTMAX_TOKENS = 64
"""Logits become probabilities for this many tokens at a time, so that no second copy of them all is made."""


class Interrupted(Exception):
    """The machine must save, and has no time for the rest of the evaluation."""


class Inference:
    """Has a model answer prompts and weigh continuations. All processes call it together, and get the same results."""

    def __init__(self, model: Any, tokenizer: Any, stop_ids: list[int], spec: AttemptSpec) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.must_stop: Callable[[], bool] = lambda: False
        """It can interrupt the work: before each batch, and in a process that works alone also after each token."""
        self.context: float = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._device = torch.device("cpu" if spec.assignment.on_cpu else f"cuda:{ranks.local_rank()}")
        self._batch_tokens = answer_batch_tokens(spec.task.job, spec.assignment.micro_batch_tokens)

    def answer(
        self,
        prompts: Sequence[Ids],
        tokens: int,
        *,
        rows: int | None = None,
        until: Sequence[str] = (),
        limit_s: float | None = None,
    ) -> list[list[int]]:
        """Answer each prompt greedily, in at most `tokens`, and up to a stop token or one of the texts `until`.

        `rows` go at a time, or else as many as the budget of tokens holds. A batch is cut off after `limit_s`.
        """
        # A prompt that leaves less room in the model's context must not shorten the answers of others.
        by_room = defaultdict(list)
        for place, prompt in enumerate(prompts):
            by_room[int(min(tokens, self.context - len(prompt)))].append(place)
        answers: dict[int, list[int]] = {}
        for room, places in by_room.items():
            group = [prompts[place] for place in places]
            batches = longest_first(group, rows) if rows else longest_first(group, tokens=self._batch_tokens, plus=room)
            found = self.in_batches(partial(self.generate, tokens=room, until=until, limit_s=limit_s), group, batches)
            answers.update(zip(places, found, strict=True))
        return [answers[place] for place in range(len(prompts))]

    def generate(
        self,
        prompts: list[Ids],
        tokens: int,
        until: Sequence[str] = (),
        streamer: Any = None,
        limit_s: float | None = None,
    ) -> list[list[int]]:
        """Answer one batch. An answer ends with its stop token, if it has reached one. Raises `Interrupted`."""
        if tokens < 1:
            return [[] for _ in prompts]
        inputs = self.padded(prompts, "left")
        start = inputs["input_ids"].shape[1]

        def has_ended(ids: Any, *_: Any, **__: Any) -> Any:
            tail = max(start, ids.shape[1] - max(len(text.encode()) for text in until) - 1)
            texts = self.tokenizer.batch_decode(ids[:, tail:].tolist())
            return torch.tensor([any(end in text for end in until) for text in texts], device=ids.device)

        def is_interrupted() -> bool:
            # Several processes would have to ask together, and their answers end at different times.
            return ranks.world_size() == 1 and self.must_stop()

        def must_end(ids: Any, *_: Any, **__: Any) -> Any:
            return torch.full((len(ids),), is_interrupted(), device=ids.device)

        greedy = GenerationConfig(
            do_sample=False,
            repetition_penalty=1.0,
            use_cache=True,
            disable_compile=True,
            max_new_tokens=tokens,
            max_time=limit_s,
            eos_token_id=self.stop_ids,
            pad_token_id=self.stop_ids[0],
        )
        criteria = [must_end, has_ended] if until else [must_end]
        generated = self.model.generate(
            **inputs, generation_config=greedy, stopping_criteria=criteria, streamer=streamer
        )
        if is_interrupted():
            raise Interrupted
        return [self._cut_after_stop(ids) for ids in generated[:, start:].tolist()]

    def weigh(self, pairs: Sequence[tuple[Ids, Ids]], tokens: int) -> list[tuple[float, bool]]:
        """Give each continuation's log-probability after its context, and whether it is the greedy one.

        A batch has up to `tokens`, and a longer pair loses the start of its context.
        """
        rows = [[*context, *continuation][-tokens - 1 : -1] for context, continuation in pairs]

        def forward(places: list[int]) -> list[tuple[float, bool]]:
            logits = self.model(**self.padded([rows[place] for place in places], "right"), use_cache=False).logits
            return [
                _weigh_end(row_logits[: len(rows[place])], pairs[place][1][-tokens:])
                for place, row_logits in zip(places, logits, strict=True)
            ]

        return self.in_batches(forward, range(len(rows)), longest_first(rows, tokens=tokens))

    def in_batches(
        self, function: Callable[[list[T]], Sequence[U]], rows: Sequence[T], batches: list[list[int]]
    ) -> list[U]:
        """Apply `function` to the batches, which hold places in `rows`, and return its results in the rows' order.

        Each process takes as many batches as the others, which FSDP needs. Raises `Interrupted`.
        """
        results: dict[int, U] = {}
        for first in range(0, len(batches), ranks.world_size()):
            if self.must_stop():
                raise Interrupted
            batch = batches[min(first + ranks.rank(), len(batches) - 1)]
            results.update(zip(batch, function([rows[place] for place in batch]), strict=True))
        results = {place: result for share in ranks.all_gather(results) for place, result in share.items()}
        return [results[place] for place in range(len(rows))]

    def padded(self, rows: Sequence[Ids], side: str, filler: int | None = None) -> dict[str, Any]:
        if filler is None:
            filler = self.tokenizer.pad_token_id or 0
        tensors = [torch.tensor(list(row), device=self._device) for row in rows]
        return {
            "input_ids": pad_sequence(tensors, True, filler, side),
            "attention_mask": pad_sequence([torch.ones_like(tensor) for tensor in tensors], True, 0, side),
        }

    def text_of(self, ids: Ids) -> str:
        """Decode an answer, without its stop token."""
        kept = [token for token in ids if token not in self.stop_ids]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True))

    def _cut_after_stop(self, ids: list[int]) -> list[int]:
        for place, token in enumerate(ids):
            if token in self.stop_ids:
                return ids[: place + 1]
        return ids


def longest_first(
    rows: Sequence[Ids], size: int = MOST_ANSWERS_AT_ONCE, *, tokens: int | None = None, plus: int = 0
) -> list[list[int]]:
    """Cut rows of like length into batches of `size` places, or fewer if with `plus` more each they pass `tokens`."""
    places = sorted(range(len(rows)), key=lambda place: -len(rows[place]))
    batches = []
    start = 0
    while start < len(places):
        fitting = tokens // (len(rows[places[start]]) + plus) if tokens else size
        end = start + min(max(fitting, 1), size)
        batches.append(places[start:end])
        start = end
    return batches


def _weigh_end(logits: Any, continuation: Ids) -> tuple[float, bool]:
    logits = logits[len(logits) - len(continuation) :]
    wanted = torch.tensor(list(continuation), dtype=torch.long, device=logits.device)
    pieces = zip(logits.split(SOFTMAX_TOKENS), wanted.split(SOFTMAX_TOKENS), strict=True)
    loss = sum(torch.nn.functional.cross_entropy(piece.float(), ids, reduction="sum").item() for piece, ids in pieces)
    return -loss, bool((logits.argmax(dim=-1) == wanted).all())
