"""The order of the data. It follows from the seed and the step alone, whatever the micro-batch and GPU count."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from orchestrator.job.batching import Batching


@dataclass
class ResumableSampler:
    """Yields the numbers of one epoch's rows, in the order in which they are trained.

    It asks for the step instead of being told the epoch, which a resumed loader does not pass on.
    """

    batching: Batching
    rows: int
    seed: int | None
    """None keeps the file's order."""
    step: Callable[[], int]
    repeats: int = 1
    """TRL's GRPO loader hands over a whole generation batch for each micro-batch that is made from it."""

    def __len__(self) -> int:
        return self._rows_in_epoch * self.batching.generations * self.repeats

    def __iter__(self) -> Iterator[int]:
        epoch, _ = self.batching.position(self.step(), self.rows)
        order = list(range(self.rows))
        if self.seed is not None:
            order = torch.randperm(self.rows, generator=seeded_generator(self.seed, epoch)).tolist()
        generations = self.batching.generations
        batch_rows = self.batching.generation_batch // generations
        for start in range(0, self._rows_in_epoch, batch_rows):
            rows = [order[place % self.rows] for place in range(start, start + batch_rows)]
            batch = [row for row in rows for _ in range(generations)]
            yield from batch * self.repeats

    @property
    def _rows_in_epoch(self) -> int:
        return self.batching.steps_in_epoch(self.rows) // self.batching.cycle_steps * self.batching.cycle_rows


def derive_seed(*parts: int) -> int:
    """Make one seed of several numbers, the same in every process."""
    return zlib.crc32(repr(parts).encode())


def seeded_generator(*parts: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))
