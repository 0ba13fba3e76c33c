"""How many rows each source of a mix gives, and which."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from orchestrator.data.words import Indexes
from orchestrator.job.spec import Source


def rows_on_offer(source: Source, rows: int) -> int:
    """Count the different rows that a source with that many may give."""
    if source.rows is None:
        return rows
    if source.rows < 1:
        return max(round(source.rows * rows), 1)
    return min(int(source.rows), rows)


def rows_to_draw(sources: Sequence[Source], available: Sequence[int]) -> list[int]:
    """Count the training rows of each source in the largest mix that has their weights.

    No row is drawn more often than its source's `repeat`, so the source that is scarcest for its weight sets the size.
    """
    most = [rows_on_offer(source, rows) * source.repeat for source, rows in zip(sources, available, strict=True)]
    if not any(source.weight for source in sources):
        return most
    # A source that has a number of rows in place of a weight gives just those.
    weights = [Fraction(source.weight or (0 if source.rows else 1)) for source in sources]
    scale = min(rows / weight for rows, weight in zip(most, weights, strict=True) if weight)
    return [max(round(scale * weight), 1) if weight else rows for rows, weight in zip(most, weights, strict=True)]


def draw(indexes: Indexes, count: int, seed: int) -> Indexes:
    """Draw that many of the indexes, each once before any twice. A larger draw holds all of a smaller one."""
    if count == len(indexes):
        return indexes
    # A generator whose stream never changes, so that every release draws the same rows.
    shuffled = np.random.RandomState(seed).permutation(indexes)
    passes, rest = divmod(count, len(indexes))
    return np.concatenate([np.tile(indexes, passes), np.sort(shuffled[:rest])])


def draw_source(source: Source, train: Indexes, held_out: Indexes, count: int, seed: int) -> tuple[Indexes, Indexes]:
    """Draw `count` training rows of a source, and the same share of its holdout."""
    different = min(count, rows_on_offer(source, len(train)))
    held_count = math.ceil(len(held_out) * different / len(train))
    return draw(draw(train, different, seed), count, seed), draw(held_out, held_count, seed)
