"""What each source gives to the training data."""

from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.base.frozen import Frozen
from orchestrator.data.dataset import Dataset, Part
from orchestrator.job.load import JobFile
from orchestrator.job.spec import Job
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.rendering.examples import within_length
from orchestrator.rendering.token_sample import TokenSample

MIN_DRAWN_SHARE = 0.5
"""If the weights draw less of the source that has the most weight, or of the first such, the user is warned."""
_SHAPES = {"chosen": "pair", "messages": "conversation", "prompt": "problem"}


class Contribution(Frozen):
    """What one source of `data.train` gives."""

    name: str
    path: str
    shape: str
    rows: int
    """All that were read from it."""
    dropped: dict[str, int]
    train_rows: int
    """A row that is repeated counts each time."""
    eval_rows: int
    share: float
    """Of the training rows."""
    token_share: float | None
    """Of the tokens that are trained. Null for GRPO, and if none of its rows was tokenized."""


def measure_sources(job: Job, dataset: Dataset, token_sample: TokenSample | None) -> tuple[Contribution, ...]:
    """Count the rows and the trained tokens of each source."""
    sampled = np.empty(0, np.int64)
    tokens = np.empty(0, np.int64)
    if token_sample:
        sampled = token_sample.rows.indexes
        kept_by_row = (within_length(row, job) for row in token_sample.rendered)
        tokens = np.array([sum(example.trained_count for example in kept) for kept in kept_by_row])
    contributions = []
    for part in dataset.parts:
        own_tokens = tokens[part.holds(sampled)]
        contributions.append(
            Contribution(
                name=part.name,
                path=part.read.source.path,
                shape=_SHAPES.get(part.read.kind, part.read.kind),
                rows=len(part.read.span),
                dropped=_count_dropped(dataset, part),
                train_rows=len(part.train),
                eval_rows=len(part.held_out),
                share=len(part.train) / len(dataset.train),
                token_share=own_tokens.sum() / tokens.sum() if len(own_tokens) and tokens.any() else None,
            )
        )
    return tuple(contributions)


def check_sources(job_file: JobFile, dataset: Dataset, contributions: Sequence[Contribution]) -> Iterator[Finding]:
    """Find a source that teaches nothing, and weights that leave out most of the main source."""
    for part, contribution in zip(dataset.parts, contributions, strict=True):
        if contribution.token_share == 0:
            problem = f"no row of {part.name} has its answer within {job_file.job.max_length:,} tokens"
            yield error(job_file.mistake(part.read.key, problem, "raise train.max_length, or remove it"), "degrades")
    weighted = [part for part in dataset.parts if part.read.source.weight or not part.read.source.rows]
    if not weighted:
        return
    main = max(weighted, key=lambda part: part.read.source.weight or 1)
    if len(main.train) < MIN_DRAWN_SHARE * main.on_offer:
        scarcest = min(weighted, key=lambda part: part.on_offer * part.read.source.repeat / len(part.train))
        problem = (
            f"only {len(main.train):,} of the {main.on_offer:,} rows of {main.name} are drawn, "
            f"because {scarcest.name} has no more than {len(scarcest.train):,} to go with them"
        )
        fix = f"lower the weight of {scarcest.name}, or let its rows be drawn several times with repeat: N"
        yield warning(job_file.mistake(main.read.key, problem, fix), "degrades")


def _count_dropped(dataset: Dataset, part: Part) -> dict[str, int]:
    dropped = dict.fromkeys(dataset.dropped, 0)
    for drop in dataset.drops:
        dropped[drop.reason] += int(part.holds(drop.rows).sum())
    return dropped
