"""The settings that a sweep tries. No I/O."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.job.document import parse
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.spec import Sweeping, job_keys
from orchestrator.job.values import option
from orchestrator.job.variations import MOST_TRIALS, Range, read_grid

Settings = dict[str, str]
GridOption = Iterable[str] | Mapping[str, Any]
"""Texts such as `lora.rank=8,16`, or a mapping such as `{"lora.rank": [8, 16]}`."""

SEED = "train.seed"
_SHARED = ("sweep", "limits", "output", "checkpoint", "name", "secrets", "version", "tags")


def read_grid_option(grid: GridOption) -> dict[str, tuple[str, ...]]:
    if isinstance(grid, Mapping):
        return option("--grid", read_grid, dict(grid))
    values: dict[str, Any] = {}
    for text in [grid] if isinstance(grid, str) else grid:
        key, equals, listed = (part.strip() for part in text.partition("="))
        if not (equals and key) or key in values:
            problem = f"{quoted(key)} is repeated" if key in values else f"{quoted(text)} is not KEY=A,B"
            raise BadInput(Mistake(problem, "write it once, like lora.rank=8,16", "--grid"))
        found = parse(f"[{listed}]", "--grid").data
        values[key] = found[0] if len(found) == 1 and isinstance(found[0], list) else found
    return option("--grid", read_grid, values)


def expand_trials(source: JobFile, grid: Mapping[str, tuple[str, ...]]) -> list[Settings]:
    """`grid` is added to the job's own. All settings get their first seed before any gets its second."""
    wanted = source.job.sweep
    wanted = wanted.but(grid={**wanted.grid, **grid}, random={k: v for k, v in wanted.random.items() if k not in grid})
    refuse(_mistakes(source, wanted, grid))
    seeds = [{SEED: str(seed)} for seed in dict.fromkeys(wanted.seeds)] or [{}]
    draws = [_draw(wanted.random, number) for number in range(wanted.samples)] if wanted.random else [{}]
    if (count := len(seeds) * len(draws) * math.prod(map(len, wanted.grid.values()))) > MOST_TRIALS:
        problem = f"that makes {count:,} trials, and a sweep has {MOST_TRIALS} at most"
        raise BadInput(mistake_at(source, grid, next(iter(grid), ""), problem, "try fewer values, or sweep.random"))
    points = [dict(zip(wanted.grid, values, strict=True)) for values in itertools.product(*wanted.grid.values())]
    return [point | draw | seed for seed in seeds for draw in draws for point in points]


def mistake_at(source: JobFile, grid: Iterable[str], key: str, problem: str, fix: str) -> Mistake:
    """Placed where the values of `key` were given."""
    if key in grid:
        return Mistake(problem, fix, "--grid", key=key)
    wanted = source.job.sweep
    part = ("grid", key) if key in wanted.grid else ("random", key) if key in wanted.random else ()
    return source.mistake(("sweep", *(("seeds",) if key == SEED and not part else part)), problem, fix)


def _mistakes(source: JobFile, wanted: Sweeping, grid: Iterable[str]) -> Iterator[Mistake]:
    if not wanted.varies:
        yield Mistake("there is nothing to vary", "pass --grid KEY=A,B, or add a sweep: block", str(source.path))
    for key in dict.fromkeys((*wanted.grid, *wanted.random)):
        if key.partition(".")[0] in _SHARED:
            yield mistake_at(source, grid, key, "is the same for all trials", "give it one value, outside the sweep")
        elif any(other.startswith(f"{key}.") for other in job_keys()):
            yield mistake_at(source, grid, key, "is a section", f"vary one of its keys, such as {key}.KEY")
        elif (key in wanted.grid) + (key in wanted.random) + (key == SEED and bool(wanted.seeds)) > 1:
            yield mistake_at(source, grid, key, "is varied twice", "keep one of them")


def _draw(draws: Mapping[str, tuple[str, ...] | Range], number: int) -> Settings:
    """Each value depends on its key and number alone, so that a sweep which is run again asks for the same."""
    settings = {}
    for key, among in draws.items():
        share = random.Random(f"{key} {number}").random()
        settings[key] = _within(among, share) if isinstance(among, Range) else among[int(share * len(among))]
    return settings


def _within(among: Range, share: float) -> str:
    is_whole = isinstance(among.min, int)
    low, high = among.min, among.max + is_whole
    value = low * (high / low) ** share if among.log else low + (high - low) * share
    return str(math.floor(value)) if is_whole else f"{min(max(float(f'{value:.3g}'), low), high):.12g}"
