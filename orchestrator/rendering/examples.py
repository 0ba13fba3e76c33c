"""Rows as tokens, and how they are brought within `train.max_length`."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from orchestrator.job.spec import Job

IGNORED = -100


class Example(NamedTuple):
    """One sequence of tokens."""

    ids: Sequence[int]
    trained: bytes
    """1 for each token that the model learns to produce."""

    @property
    def trained_count(self) -> int:
        """How many tokens are trained. The first never is, since nothing predicts it."""
        return self.trained.count(1, 1)

    @property
    def labels(self) -> list[int]:
        """The token ids, with `IGNORED` in the place of those that are not trained."""
        return [token if trained else IGNORED for token, trained in zip(self.ids, self.trained, strict=True)]

    def part(self, places: slice) -> "Example":
        return Example(self.ids[places], self.trained[places])


class Rendered(NamedTuple):
    """A row's examples. A conversation has several if the template changes earlier turns as it goes on."""

    form: Literal["text", "answers", "pair", "prompt"]
    examples: list[Example]
    """For a pair, these are the chosen and the rejected."""
    start_tokens: int = 0
    """How many tokens the tokenizer has put before a text."""

    @property
    def length(self) -> int:
        """The tokens in its longest example."""
        return max(len(example.ids) for example in self.examples)


def within_length(row: Rendered, job: Job) -> list[Example]:
    """Bring a row's examples within `train.max_length`. Returns none if the row is left out."""
    if row.length <= job.max_length or _is_split_by_packing(job):
        return row.examples
    if row.form == "text" and not job.train.truncate:
        return _windows(row.examples[0], row.start_tokens, job.max_length)
    if row.form == "prompt" or not job.train.truncate:
        return []
    cut = [example.part(truncation_slice(job)) for example in row.examples]
    usable = [example for example in cut if example.trained_count]
    if row.form == "pair" and len(usable) < 2:
        return []
    return usable


def shared_tokens(one: Sequence[int], other: Sequence[int]) -> int:
    """Count the tokens that both sequences begin with."""
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


def truncation_slice(job: Job) -> slice:
    """Return the slice that is kept of an example that is cut."""
    if job.train.args.get("truncation_mode") == "keep_end":
        return slice(-job.max_length, None)
    return slice(job.max_length)


def _is_split_by_packing(job: Job) -> bool:
    """Whether packing spreads a long row over sequences. TRL's default way does not: it cuts the row."""
    return bool(job.is_on("packing")) and job.train.args.get("packing_strategy") in ("wrapped", "bfd_split")


def _windows(text: Example, start_tokens: int, limit: int) -> list[Example]:
    """Split a text into windows of even length.

    Each begins with the start token, or else with the token before it, so that every token is trained once.
    """
    lead = min(max(start_tokens, 1), limit - 1)
    count = math.ceil((len(text.ids) - lead) / (limit - lead))
    size = math.ceil((len(text.ids) - lead) / count)
    windows = []
    for first in range(lead, len(text.ids), size):
        before = text.ids[:lead] if start_tokens else text.ids[first - 1 : first]
        body = text.ids[first : first + size]
        windows.append(Example([*before, *body], bytes(lead) + b"\1" * len(body)))
    return windows
